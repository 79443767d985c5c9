"""A run written by each released format resumes as that release would have gone on.

A format's folder holds a tiny model, its data, runs of two steps, and that release's metrics after four.
In 1-defaults, the runs had the lengths, the rendering and the optimisers that were then the defaults.
"""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from rlhfjax.cli import main
from rlhfjax.runs.generate import GenerateSettings, Generator
from tests.tiny import read_jsonl, timeless


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch, one_device):
    return lambda name: monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), tmp_path / name))


def assert_same_metrics(run, released):
    for line, expected in zip(read_jsonl(Path(run, "metrics.jsonl")), read_jsonl(Path(released)), strict=True):
        assert all(line[name] is None for name, value in expected.items() if value is None)
        expected = {name: value for name, value in timeless(expected).items() if value is not None}
        assert {name: line[name] for name in expected} == approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("command", "run", "released"), [("ppo", "run", "four_steps.jsonl"), ("reward", "judge", "judge_four_steps.jsonl")]
)
def test_the_same_command_resumes_it(command, run, released, in_a_copy, capsys):
    in_a_copy("1")
    assert main([command, "--config", f"{run}/config.json", "--steps", "4"]) == 0
    said = capsys.readouterr().err
    assert "Resuming at step 2." in said and "has changed" not in said
    assert_same_metrics(run, released)


def test_its_reward_model_scores_conversations_as_it_did(in_a_copy):
    in_a_copy("1")
    flags = "--model model --data pairs.jsonl --reward judge --out judged --steps 1 --batch-size 4 --group-size 2"
    assert main(["grpo", *flags.split(), "--max-prompt-tokens=40", "--max-new-tokens=6"]) == 0
    [line], [expected] = read_jsonl(Path("judged/metrics.jsonl")), read_jsonl(Path("judged_step.jsonl"))
    assert (line["reward"], line["reward_std"]) == approx((expected["reward"], expected["reward_std"]), abs=1e-5)


@pytest.mark.parametrize("folder", ["1-defaults", "2"])
def test_the_command_as_typed_resumes_it_with_the_settings_that_it_recorded(folder, in_a_copy, capsys, monkeypatch):
    monkeypatch.setattr("rlhfjax.runs.job.default_dtype", lambda device: "bfloat16")  # as on an accelerator
    in_a_copy(folder)
    for command in map(str.split, Path("commands.txt").read_text().splitlines()):
        run = command[-1]
        recorded = json.loads(Path(run, "config.json").read_text())["settings"]
        assert main([*command, "--steps=4"]) == 0
        assert "Resuming at step 2." in capsys.readouterr().err
        assert_same_metrics(run, f"{run}_four_steps.jsonl")
        now = json.loads(Path(run, "config.json").read_text())["settings"]
        assert all(now[name] == value for name, value in recorded.items() if value is not None and name != "steps")


def test_a_run_whose_rows_now_have_other_tokens_says_so_and_still_exports_and_branches(in_a_copy, capsys):
    in_a_copy("1")
    before = Path("chat_run/config.json").read_bytes()
    assert main(["sft", "--config", "chat_run/config.json", "--steps=3"]) == 2
    assert "read some of its rows wrongly" in capsys.readouterr().err
    assert main(["export", "chat_run", "--out=exported"]) == main(["report", "chat_run"]) == 0
    assert main(["sft", "--branch-from=chat_run", "--steps=3", "--out=branch"]) == 0
    assert len(read_jsonl(Path("branch/metrics.jsonl"))) == 3
    assert Path("chat_run/config.json").read_bytes() == before


def test_a_chat_model_that_format_1_trained_offline_gets_its_template(in_a_copy):
    in_a_copy("1-defaults")
    assert [Generator(GenerateSettings(model=f"{x}/checkpoints/2")).settings.chat for x in ("sft", "grpo")] == [
        True,
        False,
    ]
