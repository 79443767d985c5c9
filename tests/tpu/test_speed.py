"""The estimated speed of real workloads, from the TPU compiler. A tiny model's cache would fit in VMEM."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SHAPES = Path(__file__).parents[2] / "scripts/pods/shapes"
COMMON = "--batch-size 256 --microbatch-size 32 --max-prompt-tokens 512 --top-p 0.95 --dtype bfloat16 --remat --json"
WORKLOADS = {
    "qwen-2.5-1.5b": "grpo --topology v6e:2x4 --mesh fsdp=8 --max-new-tokens 1024",
    "llama-3-8b": "ppo --topology v5e:8x8 --mesh fsdp=16,tensor=4 --max-new-tokens 512",
}


def printed(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def check_decoding(decode):
    assert 0.95 < decode["bytes_ratio"] <= 1.25
    assert decode["largest_copy_bytes"] < decode["cache_bytes"] / 10
    assert decode["widest_sort"] == 0


@pytest.mark.parametrize("shape", WORKLOADS)
def test_decoding_moves_little_more_than_it_needs_and_the_update_keeps_the_chips_busy(shape):
    plan = printed("-m", "rlhfjax", "plan", *WORKLOADS[shape].split(), *COMMON.split(), "--model", SHAPES / shape)
    check_decoding(plan["estimates"]["decode"])
    assert 0.30 <= plan["estimates"]["update"]["mfu"] < 0.6
    # The tokens that top-p kept in the whole batch would add 4 GiB or more.
    assert plan["phases"]["step"]["working_bytes"] < {"qwen-2.5-1.5b": 11, "llama-3-8b": 7}[shape] * 2**30


def test_under_pmap_decoding_moves_as_little_and_the_step_compiles(tmp_path):
    config = json.loads((SHAPES / "qwen-2.5-1.5b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 14}))  # so that one chip holds it
    check_decoding(printed(Path(__file__).with_name("pmapped_estimates.py"), tmp_path)["decode"])
