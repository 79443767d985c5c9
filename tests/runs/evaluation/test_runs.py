"""A run's own evaluation, and `evaluate` on its result and its checkpoints."""

import datasets
import numpy as np
import pytest
from pytest import approx
from scipy import stats

from rlhfjax import training
from rlhfjax.errors import UserError
from tests.tiny import edit_json

PAIRS = datasets.Dataset.from_list(
    [{"prompt": f"{i}: it is", "chosen": " the", "rejected": " a" if i % 3 else " not so"} for i in range(7)]
)


def offline(model, **changes):
    return training.evaluate(training.EvalSettings(model=model, data=PAIRS, batch_size=4, **changes))


@pytest.mark.slow
def test_a_lora_run_and_its_checkpoints_evaluate_as_the_run_logged(tiny_model, tmp_path, capsys, one_device):
    options = {"steps": 2, "batch_size": 8, "lora_rank": 2, "learning_rate": 0.01, "beta": 0.5, "checkpoint_every": 1}
    lines = training.train_dpo(
        training.DPOSettings(model=tiny_model, data=PAIRS, eval_data=PAIRS, eval_every=1, out=tmp_path, **options)
    )
    assert (lines[0]["baseline_loss"], lines[0]["baseline_accuracy"]) == (approx(np.log(2)), 0.5)
    assert len(lines) == 2 and "baseline_loss" not in lines[1]
    assert f"before and after training: loss 0.693 -> {lines[1]['eval_loss']:.3f}" in capsys.readouterr().err

    result = offline([tmp_path / "checkpoints/1", tmp_path])
    for model, line in zip(result["models"], lines, strict=True):
        logged = {name.removeprefix("eval_"): value for name, value in line.items() if name.startswith("eval_")}
        assert {name: x["mean"] for name, x in model["offline"].items()} == approx(logged, abs=1e-5)
    difference = result["differences"][0]["offline"]["loss"]
    assert difference["mean"] == approx(lines[1]["eval_loss"] - lines[0]["eval_loss"], abs=1e-5)
    assert difference["low"] < difference["mean"] < difference["high"]

    with pytest.raises(UserError, match=r"no checkpoint 3 in .*\. The run has: 1, 2"):
        offline(tmp_path / "checkpoints/3")
    edit_json(tmp_path / "config.json", digests={"model": "other"})
    with pytest.raises(UserError, match="needs the weights that its run started from"):
        offline(tmp_path / "checkpoints/1")


@pytest.mark.slow
def test_a_reward_models_checkpoint_has_the_margins_that_the_reward_gives(tiny_model, tmp_path, one_device):
    options = {"steps": 1, "batch_size": 4, "learning_rate": 0.1}
    training.train_reward(training.RewardSettings(model=tiny_model, data=PAIRS, out=tmp_path, **options))
    reward, rows = training.ClassifierReward(tmp_path), PAIRS[:]
    margins = reward(rows["prompt"], rows["chosen"]) - reward(rows["prompt"], rows["rejected"])
    found = offline(tmp_path / "checkpoints/1")["models"][0]["offline"]
    assert stats.sem(margins) > 0.01
    assert found["margin"] == approx({"mean": margins.mean(), "stderr": stats.sem(margins)}, abs=1e-5)


def length(prompts, responses):
    return list(map(len, responses))


@pytest.mark.slow
def test_a_baseline_is_taken_once_and_compared_only_with_its_like(tiny_model, tmp_path, capsys, one_device):
    def run(steps, **changes):
        options = {"batch_size": 8, "max_new_tokens": 3, "ppo_epochs": 1, "eval_temperature": 0.0} | changes
        paths = {"model": tiny_model, "data": PAIRS, "eval_data": PAIRS, "out": tmp_path}
        lines = training.train_ppo(training.PPOSettings(reward=length, steps=steps, **paths, **options))
        return lines, capsys.readouterr().err

    greedy = training.GenerateSettings(model=tiny_model, temperature=0, max_new_tokens=6)
    before = np.mean(length(None, training.generate_text(greedy, PAIRS[:]["prompt"])))
    (first,), _ = run(1, eval_max_new_tokens=6)
    assert first["baseline_reward"] == approx(before)

    lines, said = run(1, eval_max_new_tokens=6)
    assert lines == [first] and "baseline_reward" not in said and "before and after training: reward" in said

    (line,), said = run(1)
    assert "before and after" not in said and "cannot be compared" in said
    assert "baseline_reward" not in line and line["earlier_baseline_reward"] == approx(before)
    assert line["eval_reward"] < first["eval_reward"]


def test_sampling_for_evaluation_needs_data_to_evaluate():
    with pytest.raises(UserError, match="--eval-top-k needs --eval-data"):
        training.GRPOSettings(model="m", data="d", out="o", eval_top_k=3)
