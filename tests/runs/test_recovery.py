"""Runs that go wrong: what is kept, what is refused, and the way back."""

import json
import math
import shlex
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pytest import approx
from safetensors.numpy import load_file

from rlhfjax.cli import main
from rlhfjax.cli.flags import parse
from rlhfjax.hub import load_policy
from rlhfjax.reports.health import Health
from rlhfjax.runs.branches import way_back
from rlhfjax.runs.identity import new_config
from rlhfjax.training import PPOSettings
from tests.tiny import flat, read_jsonl, timeless

pytestmark = pytest.mark.usefixtures("one_device")
REWARD = "def f(prompts, responses):\n    return [text.count('a') for text in responses]\n"


@pytest.fixture
def run(tiny_model, tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a space in its name. Returns its status and what it said."""
    (folder := tmp_path / "my runs").mkdir()
    monkeypatch.chdir(folder)
    (folder / "texts.txt").write_text("It is the film\nThe film is\n" * 8)
    (folder / "judge.py").write_text(REWARD)

    def run(line):
        command, *flags = shlex.split(line)
        is_new = command in ("sft", "ppo", "grpo") and "--branch-from" not in flags
        usual = [f"--model={tiny_model}", "--data=texts.txt", "--batch-size=8", "--checkpoint-every=1"]
        return main([command, *usual * is_new, *flags]), capsys.readouterr().err

    return run


def printed_command(said):
    return next(line for line in said.splitlines() if line.startswith("  rlhfjax ")).removeprefix("  rlhfjax ")


def log(folder):
    return list(map(timeless, read_jsonl(f"{folder}/metrics.jsonl")))


def test_a_collapsed_run_is_branched_by_the_command_it_printed_and_ends_well(run, tmp_path):
    flags = "--reward judge.py:f --group-size 4 --max-new-tokens 6 --steps 14 --warmup-steps 9 --kl-coef 0.01"
    status, said = run(f"grpo {flags} --learning-rate 0.3 --out 'run 1'")
    assert "Entropy collapse at step" in said and "Read the samples before you trust" in said and status == 0
    command = printed_command(said[said.index("Entropy collapse at step") :])
    step = int(command.split("--branch-step ")[1].split()[0])
    assert step > 0 and (tmp_path / f"my runs/run 1/checkpoints/{step}").is_dir()

    status, said = run(command)
    assert status == 0 and "collapse" not in said
    parent, branch = log("run 1"), log(f"run 1-branch-{step}")
    assert branch[:step] == parent[:step] and len(branch) == 14
    assert branch[step]["kl_exact"] == parent[step]["kl_exact"] > 0  # from the first reference
    assert branch[-1]["kl_exact"] == approx(branch[step]["kl_exact"], rel=0.5)
    assert branch[-1]["entropy"] > branch[0]["entropy"] / 2 > parent[-1]["entropy"]


def test_a_branch_that_changes_nothing_is_the_run_itself_and_outlives_it(run):
    run("sft --steps 4 --learning-rate 0.01 --keep-checkpoints 3 --out first")
    expected, weights = log("first"), flat(load_policy("first")[1])
    assert run("sft --branch-from first/checkpoints/2 --steps 3 --out second")[0] == 0
    for flags, message in [
        ("--branch-step 1", "The run has: 2, 3, 4"),
        ("", "give more --steps than 4"),
        ("--branch-step 2 --optimizer sgd", "keeps its run's --optimizer, which was adam"),
        ("--branch-step 2 --model first", "keeps its run's --model"),
    ]:
        status, said = run(f"sft --branch-from first --out third {flags}")
        assert status == 2 and message in said
    assert "is a sft run" in run("dpo --branch-from first --out third")[1]
    shutil.rmtree("first")
    assert "Resuming at step 3" in run("sft --branch-from ./first/checkpoints/2/ --steps 4 --out second")[1]
    assert log("second") == expected
    assert_array_equal(flat(load_policy("second")[1]), weights)


@pytest.mark.slow
def test_settings_that_live_in_the_state_change_with_a_branch(run):
    flags = "--reward judge.py:f --max-new-tokens 4 --schedule linear --learning-rate 0.004 --kl-coef 0.1"
    run(f"ppo {flags} --ppo-epochs 4 --steps 2 --out first")
    assert run("ppo --branch-from first --kl-coef 0.5 --ppo-epochs 1 --steps 4 --out second")[0] == 0
    assert [line["kl_coef"] for line in log("second")[::2]] == approx([0.1, 0.5])  # the controller moves it after
    assert [line["learning_rate"] for line in log("second")[2:]] == approx([0.002, 0.001])
    assert run("export first --out head")[0] == 0
    exported, own = (load_file(f"{folder}/value_head.safetensors") for folder in ("head", "first/model"))
    assert_array_equal(exported["weight"], own["weight"])


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_any_checkpoint_is_exported_or_trained_on(run, lora):
    run(f"sft --steps 2 --learning-rate 0.01 {lora} --out run")
    weights = flat(load_policy("run")[1])
    run(f"sft --steps 3 --learning-rate 0.01 {lora} --out run")
    assert (
        run("export run --step 2 --out wide")[0]
        == run("export run/checkpoints/2 --dtype bfloat16 --out narrow")[0]
        == 0
    )
    assert_array_equal(flat(load_policy("wide")[1]), weights)
    assert_array_equal(flat(load_policy("narrow")[1]), np.asarray(weights).astype(jnp.bfloat16).astype(np.float32))
    assert {x.dtype.name for x in load_file("narrow/model.safetensors").values()} == {"bfloat16"}
    with open("narrow/config.json") as config:
        assert json.load(config)["dtype"] == "bfloat16"
    assert "holds files already" in run("export run --out wide")[1]
    assert run("export run --adapter --out adapter")[0] == (0 if lora else 2)

    assert run("sft --model run/checkpoints/2 --steps 1 --learning-rate 0 --out next")[0] == 0
    assert_array_equal(flat(load_policy("next")[1]), weights)
    assert run("export next --out again")[0] == 0
    assert_array_equal(flat(load_policy("again")[1]), weights)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 4 --learning-rate 100", "The loss went from 5.7"),
        ("--steps 2 --learning-rate 1e30", "step 1 had no finite loss"),
        ("--steps 9 --learning-rate 1e30", "Steps 1 and 2 had no finite loss"),
        ("--steps 1 --learning-rate 100 --eval-data texts.txt", "The held-out loss went from 5.7"),
        ("--steps 1 --learning-rate 1e39", "weights that are not finite"),
    ],
)
def test_a_diverged_model_is_never_exported_as_a_success(run, tmp_path, flags, cause):
    for _ in range(2):  # nor by running the command again
        status, said = run(f"sft {flags} --out run")
        assert status == 2 and cause in said and "Nothing was exported" in said
        assert not (tmp_path / "my runs/run/model").exists()
    assert run("export run --out model")[0] == 2
    assert run(printed_command(said))[0] == 0 and log("run-branch-0")[-1]["loss"] < 6


def test_a_run_that_skips_every_update_stops(run):
    all_masked = "--max-new-tokens 1 --min-new-tokens 1 --mask-truncated"
    status, said = run(f"grpo --reward judge.py:f --group-size 4 {all_masked} --steps 99 --out run")
    assert status == 2 and "Every update of the last 1" in said and len(log("run")) <= 11
    assert "lower rate" not in said


def health_after(losses, **others):
    health = Health({})
    for step, loss in enumerate(losses):
        health.see({"step": step, "loss": loss, "grad_norm": 1.0} | {name: x[step] for name, x in others.items()})
    return health


def test_the_last_sound_step_is_kept_from_the_first_sign_and_a_spike_that_passes_is_no_failure():
    assert health_after([5.8, 5, 4]).steps_to_keep(is_finished=False) == [2]
    rising = health_after([5.8, 5, 4, 11])
    assert (rising.steps_to_keep(False), rising.steps_to_keep(True), rising.failure) == ([2, 3], [], None)
    diverged = health_after([5.8, 5, 4, 11, 3.7e6])
    assert diverged.steps_to_keep(True) == [2] and "from 5.8 to 3.7e+06" in diverged.failure and not diverged.must_stop
    assert health_after([5.8, 5, 900, 4]).failure is None
    assert health_after([5.8, math.nan, 4]).failure is None
    assert health_after([5.8] + [900] * 20).must_stop
    policy = {"updates": [1] * 5, "response_length": [10] * 5, "kl_exact": [0, 1, 80, 90, 90]}
    assert "KL per token grew by 9" in health_after([0] * 5, reward=[1, 1, 0, 0, 0], **policy).failure
    assert health_after([0] * 5, reward=[1, 1, 2, 2, 2], **policy).failure is None


def test_an_easy_first_batch_makes_no_divergence_of_the_usual_ones():
    assert health_after([0.09, 6, 6, 6]).failure is None


@pytest.mark.parametrize(("before", "has_diverged"), [(5, False), (7e5, True)])
def test_a_branch_to_another_objective_is_judged_from_its_start_unless_that_has_diverged(before, has_diverged):
    health = health_after([5.8, before])
    health.see({"step": 2, "loss": 900, "new_objective": 1})
    assert bool(health.failure) == has_diverged


def test_a_branch_to_shorter_responses_is_no_collapse():
    health = health_after([0] * 5, response_length=[64] * 5)
    for step in range(5, 15):
        health.see({"step": step, "loss": 0, "response_length": 16} | ({"new_objective": 1} if step == 5 else {}))
    assert not health.collapses


def test_after_a_runaway_kl_the_command_raises_its_weight():
    settings = PPOSettings(model="m", data="d", out="run", reward="r", kl_coef=0.05)
    assert way_back(settings, new_config(settings), 3, has_run_away=True).endswith("1.41e-06 --kl-coef 0.2")


@pytest.mark.parametrize(("flags", "text"), [([], "stripped"), (["--reward=other"], None)])
def test_a_branch_of_a_released_run_gives_its_reward_model_the_same_text(flags, text, tmp_path):
    config = new_config(PPOSettings(model="m", data="d", out="run", reward="r")) | {"rlhfjax_format": 1}
    del config["settings"]["reward_text"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = parse(PPOSettings, "ppo", [f"--branch-from={tmp_path}", "--out=new", *flags])
    assert settings.reward_text == text
