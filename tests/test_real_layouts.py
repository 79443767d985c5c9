"""A run of distilgpt2 on every layout, in a process of its own: tiny models end too soon to meet a deadlock."""

import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from pytest import approx

from tests.tiny import DISTILGPT2, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    write_jsonl(folder / "prompts.jsonl", [{"prompt": "The film" + " was" * i} for i in range(4)])
    (folder / "reward.py").write_text("def score(prompts, responses):\n    return [len(text) for text in responses]\n")

    def run(devices, *layout):
        out = tmp_path_factory.mktemp("run")
        flags = f"--model {DISTILGPT2} --data prompts.jsonl --reward reward.py:score --optimizer sgd --steps 2"
        flags += " --batch-size 4 --ppo-epochs 1 --max-new-tokens 3"
        command = [sys.executable, "-m", "rlhfjax", "ppo", "--out", out, *flags.split(), *layout]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "XDG_CACHE_HOME": str(folder)}
        environment["HF_HOME"] = huggingface_hub.constants.HF_HOME
        # LLVM takes most of a run's time and changes no collective, so only the run on one device is optimised.
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(devices > 1)
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0 and "Self-check passed" in done.stderr, done.stderr[-3000:]
        lines = read_jsonl(out / "metrics.jsonl")
        shutil.rmtree(out)
        return [line[name] for line in lines for name in ("reward", "logprob", "grad_norm")]

    return run


@pytest.fixture(scope="module")
def on_one_device(run):
    return run(1)


@pytest.mark.parametrize("layout", ["", "--mesh fsdp=2,tensor=2", "--mesh data=2,fsdp=2"])
def test_four_devices_give_the_run_of_one(layout, run, on_one_device):
    assert run(4, *layout.split()) == approx(on_one_device, rel=1e-3)
