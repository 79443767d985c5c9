"""Whole PPO runs on a tiny model, pmapped over four devices unless a test says otherwise."""

import dataclasses
import logging
import os
import shutil
import signal

import datasets
import jax
import pytest
from filelock import FileLock
from pytest import approx

from rlhfjax.errors import UserError
from rlhfjax.runs import loop
from rlhfjax.runs.online import OnlineJob
from rlhfjax.training import PPOSettings, train_ppo
from tests.tiny import read_jsonl, timeless, write_jsonl

ROWS = [{"prompt": "The film" + " is" * (i % 4), "Row Id": i} for i in range(10)] + [{"prompt": "<b>it"}]
DESIGNED = """step loss grad_norm learning_rate step_seconds reward kl kl_exact kl_coef entropy logprob ref_logprob
policy_loss value_loss explained_variance approx_kl clipfrac response_length skipped start_ratio_error"""


def scripted(actions=None):
    """A reward that counts letters, and does something else on the calls that `actions` number."""
    calls = []

    def reward(prompts, responses, **columns):
        calls.append((prompts, columns))
        return (actions or {}).get(len(calls) - 1, lambda: None)() or [text.count("e") for text in responses]

    reward.calls = calls
    return reward


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """The settings of a run of four steps."""
    folder = tmp_path_factory.mktemp("ppo")
    settings = PPOSettings(
        model=tiny_model,
        data=write_jsonl(folder / "prompts.jsonl", ROWS),
        reward=scripted(),
        out=folder / "run",
        steps=4,
        batch_size=8,
        minibatch_size=4,
        ppo_epochs=2,
        max_new_tokens=6,
        shortest_limit=2,
        scale_scores=True,
        learning_rate=0.003,
        warmup_steps=1,
    )
    train_ppo(settings)
    return settings


@pytest.fixture
def again(finished, tmp_path):
    return lambda **changes: train_ppo(dataclasses.replace(finished, **{"out": tmp_path / "run", **changes}))


def outcome(run):
    lines = list(map(timeless, read_jsonl(run / "metrics.jsonl")))
    return lines, [
        (run / f).read_bytes() for f in ("samples.jsonl", "model/model.safetensors", "model/value_head.safetensors")
    ]


def test_the_run_folder(finished):
    lines = read_jsonl(finished.out / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert all(set(DESIGNED.split()) <= set(line) for line in lines)
    assert [line["learning_rate"] for line in lines] == approx([0.0006, 0.003, 0.003, 0.003])
    assert all(2 <= line["response_length"] < 6 for line in lines)
    assert {"config.json", "checkpoints", "samples.jsonl"} < {path.name for path in finished.out.iterdir()}


def test_a_reward_gets_each_rows_other_columns(finished):
    for prompts, columns in finished.reward.calls[:4]:
        assert prompts == [ROWS[-1 if i is None else i]["prompt"] for i in columns["Row Id"]]


@pytest.mark.usefixtures("own_programs")
def test_a_larger_steps_resumes_bit_for_bit_and_nothing_compiles_after_the_first_step(
    finished, again, tmp_path, caplog, monkeypatch
):
    again(steps=2)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:  # as a killed run leaves it
        log.write('{"step": 2, "loss": 1.0}\n{"step": 3, "lo')
    compiled = []
    monkeypatch.setattr(loop, "figures", lambda *_: compiled.append(caplog.text.count("Compiling")) or "")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        again()
    assert compiled[0] == compiled[1] > 0
    assert outcome(tmp_path / "run") == outcome(finished.out)


@pytest.mark.slow
def test_one_device_gives_the_run_of_four_and_resumes_it(finished, again, tmp_path, request):
    again(steps=1)
    request.getfixturevalue("one_device")
    for one, four in zip(again(), read_jsonl(finished.out / "metrics.jsonl"), strict=True):
        assert timeless(one) == approx(timeless(four), rel=1e-3, abs=1e-4)


def test_work_done_before_a_failing_reward_or_a_signal_is_kept(finished, again, tmp_path):
    with pytest.raises(UserError, match=r"raised ZeroDivisionError at .*test_ppo_run.py, line \d+"):
        again(reward=scripted({1: lambda: 1 / 0}))
    with pytest.raises(KeyboardInterrupt):
        again(reward=scripted({0: lambda: os.kill(os.getpid(), signal.SIGTERM)}))
    rest = scripted()
    again(reward=rest)
    assert len(rest.calls) == 2
    assert outcome(tmp_path / "run") == outcome(finished.out)


def test_a_batch_with_no_score_has_null_figures_and_no_update(again, capsys):
    first, second, *_ = again(reward=scripted({0: lambda: [None] * 8}), steps=7)
    assert [first[name] for name in ("reward", "entropy", "kl", "response_length")] == [None] * 4
    assert (first["updates"], first["unscored"], second["updates"]) == (0, 8, 4)
    said = capsys.readouterr().err
    assert "Self-check passed" in said and "Unscored" in said and "collapse" not in said and "too large" not in said


def test_a_branch_with_another_reward_starts_its_score_moments_anew(finished, again, tmp_path, monkeypatch):
    def hundreds(prompts, responses):
        return [100 + len(text) for text in responses]

    started, start = [], OnlineJob.start
    monkeypatch.setattr(OnlineJob, "start", lambda *x: started.append(float(x[1].score_moments.count)) or start(*x))
    for name, reward in (("same", scripted()), ("other", hundreds)):
        again(branch_from=finished.out, out=tmp_path / name, reward=reward, steps=5)
    assert started == [32, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kl_coef": 0.1}, r"its --kl-coef is 0.2, not 0.1"),
        ({"data": datasets.Dataset.from_dict({"prompt": ["Other"]})}, "its --data, .* had other contents"),
    ],
)
def test_a_different_run_is_refused_and_left_whole(finished, again, changes, message):
    before = outcome(finished.out), (finished.out / "config.json").read_text()
    with pytest.raises(UserError, match=message):
        again(out=finished.out, **changes)
    assert (outcome(finished.out), (finished.out / "config.json").read_text()) == before


def test_a_folder_of_other_files_or_of_a_live_run_is_refused(again, tiny_model, tmp_path):
    with pytest.raises(UserError, match="not a run's"):
        again(out=tiny_model)
    with FileLock(tmp_path / "run/.lock"), pytest.raises(UserError, match="in use"):
        again()


def test_a_damaged_checkpoint_is_named(finished, again, tmp_path):
    shutil.copytree(finished.out, tmp_path / "run")
    for path in (tmp_path / "run/checkpoints/4").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"Cannot read the checkpoint .*4"):
        again(steps=5)


def test_held_out_prompts_are_scored_once_each_and_changed_code_is_noted(finished, again, tmp_path, capsys):
    shutil.copytree(finished.out, tmp_path / "run")

    def reward(prompts, responses, row_id):
        return [i or 0 for i in row_id]

    assert again(eval_data=finished.data, reward=reward)[-1]["eval_reward"] == approx(45 / 11)
    assert "The reward's code has changed" in capsys.readouterr().err


def test_debug_passes_a_healthy_step_and_names_the_check_that_fails(again):
    with pytest.raises(UserError, match=r"--debug: a check failed at step 1: .*(NaN|finite)"):
        again(debug=True, learning_rate=1e30, ppo_epochs=1, minibatch_size=None)


def test_a_finished_run_is_never_cut_short_or_started_over(finished, again, tmp_path):
    shutil.copytree(finished.out, tmp_path / "run")
    with pytest.raises(UserError, match="has 4 steps already"):
        again(steps=2)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(UserError, match="finished run with no checkpoint"):
        again()
    assert outcome(tmp_path / "run") == outcome(finished.out)
