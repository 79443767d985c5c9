"""No command loses a file, or takes other weights for the right ones."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.hub import export, export_model, load_policy
from rlhfjax.plan.hlo_files import check_writable
from rlhfjax.recipes.best import Best
from rlhfjax.runs import run_folder
from rlhfjax.runs.batches import Batches
from rlhfjax.runs.offline import OfflineJob
from tests.tiny import edit_json, flat

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def run(tiny_model, tmp_path, monkeypatch, capsys):
    """Runs a command line. Returns its status and what it said."""
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("It is the film\nThe film is\n" * 8)

    def run(line):
        command, *flags = line.split()
        usual = [f"--model={tiny_model}", "--data=texts.txt", "--batch-size=8", "--learning-rate=0.01", "--out=run"]
        return main([command, *usual * (command == "sft"), *flags]), capsys.readouterr().err

    return run


def weights(name):
    return flat(load_policy(name)[1])


def kept():
    return sorted(map(int, os.listdir("run/checkpoints")))


def test_an_export_replaces_only_its_own_files_and_a_finished_run_none(run, monkeypatch):
    run("sft --steps 1")
    Path("run/model/.git").mkdir()
    theirs = [Path("run/model", name) for name in ("README.md", ".git/HEAD", "mine.safetensors")]
    for path in theirs:
        path.write_text("mine")
    first, written = weights("run"), Path("run/model/model.safetensors").stat()
    assert run("sft --steps 1")[0] == 0
    assert Path("run/model/model.safetensors").stat().st_ino == written.st_ino

    def killed(*_, **__):
        raise KeyboardInterrupt

    for owner, name in ((export, "_write_shards"), (run_folder, "move_export")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, killed)
            assert run("sft --steps 2")[0] == 130
        assert_array_equal(weights("run"), first)
    assert run("sft --steps 2")[0] == 0 and (weights("run") != first).any()
    assert [path.read_text() for path in theirs] == ["mine"] * 3 and not Path("run/model.partial").exists()

    second = weights("run")
    Path("run/model/model.safetensors").unlink()
    assert run("sft --steps 2")[0] == 0 and (weights("run") == second).all()
    shutil.rmtree("run/checkpoints/2")
    monkeypatch.setattr(Batches, "at", lambda batches, step, at=Batches.at: at(batches, step + 1))
    assert run("sft --steps 2")[0] == 0 and (weights("run") != second).any()

    for name in ("texts.txt", "run/metrics.jsonl"):
        before, (status, said) = Path(name).read_bytes(), run(f"report run --out {name}")
        assert status == 2 and "is not a report" in said and Path(name).read_bytes() == before
    assert run("report run --out run/report.html")[0] == 0


def test_a_plan_replaces_only_hlo(tmp_path):
    (tmp_path / "a.step.hlo").write_text("HloModule jit_step")
    (tmp_path / "a.rollout.hlo").write_text("my notes")
    check_writable(tmp_path / "a", ["step"])
    with pytest.raises(UserError, match=r"rollout\.hlo exists"):
        check_writable(tmp_path / "a", ["step", "rollout"])


def test_an_adapter_refuses_a_base_that_has_been_trained_on(run):
    run("sft --steps 1")
    assert run("sft --model run --lora-rank 2 --steps 1 --out child")[0] == 0
    load_policy("child/adapter")
    run("sft --steps 2")
    status, said = run("eval --model child/adapter --data texts.txt")
    assert status == 2 and "was trained over other weights" in said


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_a_run_from_a_checkpoint_outlives_it(run, lora):
    run(f"sft --steps 1 {lora}")
    run("sft --model run/checkpoints/1 --steps 2 --out unbroken")
    run("sft --model run/checkpoints/1 --steps 1 --out child")
    shutil.rmtree("run")
    assert "Resuming at step 1" in run("sft --model run/checkpoints/1 --steps 2 --out child")[1]
    assert main(["sft", "--branch-from=child", "--branch-step=1", "--out=branch"]) == 0
    assert run("export child --out exported")[0] == 0
    shutil.rmtree("child")
    assert run("export branch --out of_branch")[0] == 0
    for name in ("exported", "of_branch"):
        assert_array_equal(weights(name), weights("unbroken"))


def test_every_evaluated_step_competes_to_be_the_best(run, monkeypatch):
    losses = np.float32([5.6, 5.38, 4.65, 5.5])
    monkeypatch.setattr(OfflineJob, "evaluate", lambda _, state: {"loss": losses[int(state.step)]})
    status, said = run("sft --steps 3 --eval-data texts.txt --eval-every 1 --keep-best eval_loss --keep-checkpoints 1")
    assert status == 0 and "best at step 1" in said and kept() == [2, 3]
    run("sft --steps 2 --out short")
    assert_array_equal(weights("run/best"), weights("short"))
    status, said = run("sft --keep-best tokens --out other")
    assert status == 2 and "tokens:min or tokens:max" in said and not Path("other").exists()


def test_each_metric_declares_its_direction():
    signs = {"eval_reward/checklist": 1, "reward/lossless": 1, "eval_kl_exact": -1, "eval_auc": 1, "tool_errors": -1}
    signs |= {"entropy": 0, "reward/judge/seconds": 0, "entropy:max": 1, "eval_reward:min": -1}
    assert {name: Best.of(name).sign for name in signs} == signs
    assert Best.of("reward/length", (1, -0.1)).sign == 0


@pytest.mark.parametrize("steps", [3, 5])
def test_a_sound_checkpoint_stays_though_only_one_is_kept(run, monkeypatch, steps):
    step = OfflineJob.step

    def diverging_at_the_third(job, state, *arguments):
        state, result = step(job, state, *arguments)
        diverged = jax.tree.map(lambda x: x * np.nan, state.params)
        return state.replace(params=diverged) if state.step == 3 else state, result

    monkeypatch.setattr(OfflineJob, "step", diverging_at_the_third)
    status, said = run(f"sft --steps {steps} --checkpoint-every 1 --keep-checkpoints 1")
    assert status == 2 and "--branch-step 2" in said and 2 in kept()


def test_a_step_that_changes_directory_loses_nothing(run, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setattr(OfflineJob, "self_check", lambda *_: os.chdir(tmp_path / "elsewhere"))
    shutil.copytree(tiny_model, "model")
    assert run("sft --model model --steps 2")[0] == 0
    assert Path.cwd() == tmp_path and kept() == [2] and len(weights("run")) and not os.listdir("elsewhere")


def test_a_narrow_export_says_how_much_of_the_update_survives(run, tiny_model):
    run("sft --steps 1 --learning-rate 1e-5")
    status, said = run("export run --dtype bfloat16 --out narrow")
    start, narrow = weights(tiny_model), weights("narrow")
    share = (narrow != start.astype("bfloat16").astype("f")).sum() / (weights("run") != start).sum()
    assert status == 0 and 0 < share < 0.5 and f"{share:.0%} survive in bfloat16" in said


def test_an_export_names_its_own_weights_and_no_missing_code(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.Model"})
    model, params = load_policy(source)
    export_model(tmp_path / "out", model, params, {"kernel": np.zeros(16, "f"), "bias": np.float32(0)})
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert index == dict.fromkeys(load_file(tmp_path / "out/model.safetensors"), "model.safetensors")
