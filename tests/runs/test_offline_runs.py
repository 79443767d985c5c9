"""Whole SFT, reward, DPO and KTO runs on a tiny model, pmapped over four devices unless a test says otherwise."""

import json
import os
import signal

import jax
import numpy as np
import optax
import pytest
from pytest import approx

from rlhfjax.algorithms import KTOConfig, make_kto
from rlhfjax.cli import main
from rlhfjax.hub import load_policy
from rlhfjax.recipes import kto
from rlhfjax.runs import offline
from rlhfjax.runs.checkpoints import Checkpoints
from rlhfjax.training import ClassifierReward, encode_batch
from tests.tiny import read_jsonl, timeless, write_jsonl

PAIRS = [{"prompt": f"{i}: it is", "chosen": " the", "rejected": " a"} for i in range(10)]


@pytest.fixture
def run(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)

    def run(command, flags="", out="run", status=0, evaluate=True):
        common = f"--model {tiny_model} --data {data} --out {tmp_path / out} --batch-size 8"
        common += f" --eval-data {data}" * evaluate
        assert main([command, *common.split(), "--learning-rate", "0.01", *flags.split()]) == status
        return None if status else read_jsonl(tmp_path / out / "metrics.jsonl")

    return run


def test_sft_learns_over_epochs_and_evaluates_on_the_way(run):
    lines = run("sft", "--epochs 4 --eval-every 2 --schedule linear")
    assert [line["step"] for line in lines if "eval_loss" in line] == [1, 3, 4]
    assert lines[-1]["eval_loss"] < lines[1]["eval_loss"] < lines[0]["loss"]
    assert [line["learning_rate"] for line in lines] == approx([0.01, 0.008, 0.006, 0.004, 0.002])


def test_dpo_with_lora_starts_at_ln_2_and_ranks_the_pairs(run):
    lines = run("dpo", "--steps 6 --lora-rank 2")
    assert lines[0]["loss"] == approx(np.log(2), abs=1e-5)
    assert lines[-1]["eval_accuracy"] == 1


def test_kto_starts_at_a_half_and_resumes_bit_for_bit(run, tmp_path, one_device):
    whole = run("kto", "--unpair --steps 6")
    assert whole[0]["loss"] == approx(0.5, abs=1e-5)
    assert {"z0", "z0_unclamped", "desirable_reward", "undesirable_reward", "margin"} < set(whole[0])
    assert whole[-1]["eval_auc"] > 0.9

    run("kto", "--unpair --steps 3", "resumed", evaluate=False)
    assert timeless(run("kto", "--unpair --steps 6", "resumed")[-1]) == timeless(whole[-1])
    assert len({(tmp_path / out / "model/model.safetensors").read_bytes() for out in ("run", "resumed")}) == 1


@pytest.mark.slow
def test_a_reference_computed_ahead_is_dropped_and_changes_nothing(run, monkeypatch):
    live = run("kto", "--unpair --steps 4")
    references, step = [], offline.OfflineJob.step
    monkeypatch.setattr(
        offline.OfflineJob, "step", lambda job, *a: references.append(job.frozen.reference) or step(job, *a)
    )
    run("kto", "--unpair --steps 2 --precompute-reference", "ahead", evaluate=False)
    ahead = run("kto", "--unpair --steps 4 --precompute-reference", "ahead")
    assert references == [None] * 4
    assert timeless(ahead[-1]) == approx(timeless(live[-1]), abs=1e-4)


def test_a_reward_run_scores_as_a_reward_what_it_scored_in_training(run, tmp_path):
    last = run("reward", "--steps 5")[-1]
    assert (last["eval_accuracy"], last["eval_longer_accuracy"]) == (1, 1)
    reward = ClassifierReward(tmp_path / "run")
    for side in ("chosen", "rejected"):
        scores = reward([pair["prompt"] for pair in PAIRS], [pair[side] for pair in PAIRS])
        assert scores.mean() == approx(last[f"eval_{side}_reward"], abs=1e-5)


def test_new_weights_follow_the_seed(run, tmp_path, one_device):
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        run("reward", f"--steps 2 --lora-rank 2 --seed {seed}", out, evaluate=False)
    a, b, c = ((tmp_path / out / "model/model.safetensors").read_bytes() for out in "abc")
    assert a == b != c


def test_another_commands_folder_and_impossible_sizes_are_refused(run, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(json.dumps({"rlhfjax_format": 1, "command": "ppo"}))
    write_jsonl(tmp_path / "run/metrics.jsonl", [{"step": 0}])
    for command, flags, out, message in [
        ("sft", "", "run", "it is a ppo run"),
        ("sft", "--max-length 65", "new", "passes the model's 64 positions"),
        ("kto", "--batch-size 1", "new", "--batch-size of 2 or more"),
        ("dpo", "--microbatch-size 2", "new", "cannot be shared among 4 devices"),
    ]:
        run(command, flags, out, status=2)
        assert message in capsys.readouterr().err


def test_a_one_sided_batch_of_ones_own_is_finite(tiny_model):
    model, params = load_policy(tiny_model)
    rows = [{"prompt": "It is", "completion": f" {i}", "label": True} for i in range(3)]
    kto = make_kto(model.network, optax.adam(1e-3), KTOConfig(microbatch_size=1))
    _, metrics = kto.train_step(*kto.init(jax.random.key(0), params), encode_batch("kto", model.tokenizer, rows, 12))
    assert np.isfinite(list(metrics.values())).all()
    assert (metrics["loss"], metrics["skipped"]) == approx((0.5, 0), abs=1e-5)


def test_advice_on_imbalance_and_the_automatic_weights(run, capsys, one_device):
    assert "--desirable-weight 5 to 6.67" in kto.advice(1, 5, 1, 1)
    assert "--undesirable-weight 3 to 4" in kto.advice(4, 1, 1, 1)
    assert "one class" in kto.advice(4, 0, 1, 1)
    for counts, weights in {(1, 5): (5, 1), (4, 1): (1, 3), (6, 5): (1, 1)}.items():
        assert kto.balanced(*counts, 1, 1) == approx(weights)
        assert "try" not in kto.advice(*counts, *weights)
    lines = run("kto", "--unpair --steps 1 --undesirable-weight 3 --balance-classes", evaluate=False)
    assert "10 good and 10 bad rows, weighted 3 and 3." in capsys.readouterr().err
    assert lines[0]["loss"] == approx(1.5, abs=1e-5)


def test_a_diverged_run_stops_and_saves_no_such_weights(run, tmp_path, capsys, one_device):
    run("sft", "--steps 9 --learning-rate 1e30", status=2, evaluate=False)
    assert "diverged" in capsys.readouterr().err
    assert [line["loss"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")][1:] == [None, None]
    assert not {"model", "checkpoints"} & {path.name for path in (tmp_path / "run").iterdir()}


def test_a_signal_during_the_last_save_loses_nothing(run, tmp_path, monkeypatch, one_device):
    save = Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *a: os.kill(os.getpid(), signal.SIGINT) or save(*a))
    run("sft", "--steps 1", evaluate=False)
    assert (tmp_path / "run/checkpoints/1").exists()
