"""Real tiny runs, each made to go wrong in one way; and what they leave behind."""

import dataclasses
import math
import re
from html.parser import HTMLParser

import datasets
import jax
import numpy as np
import optax
import pytest
from pytest import approx

from rlhfjax import training
from rlhfjax.algorithms import make_ppo, make_sft
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.learning.rollouts import to_rollout
from rlhfjax.reports import charts, console
from rlhfjax.reports.diagnoses import diagnose
from rlhfjax.runs.job import Job
from rlhfjax.runs.loop import figures
from tests.tiny import edit_json, read_jsonl

pytestmark = pytest.mark.usefixtures("one_device")
PROMPTS = datasets.Dataset.from_dict({"prompt": ["<script>alert(1)</script>"]})


def letters(prompts, responses):
    return [text.count("e") for text in responses]


@pytest.fixture
def run_ppo(tiny_model, tmp_path):
    def run_ppo(out="run", **changes):
        settings = {"reward": letters, "batch_size": 32, "max_new_tokens": 8, "ppo_epochs": 2, "learning_rate": 0.02}
        settings |= {
            "model": tiny_model,
            "data": PROMPTS,
            "out": tmp_path / out,
            "kl_coef": 0.0,
            "max_prompt_tokens": 40,
        }
        training.train_ppo(settings := training.PPOSettings(**settings | changes))
        return settings

    return run_ppo


@pytest.fixture
def fired(tmp_path, capsys):
    def fired(*names):
        said, page = capsys.readouterr().err, (tmp_path / "run/report.html").read_text()
        for name in names:
            assert said.count(f"\n{name} at step") == page.count(f"{name} at step") == 1, said

    return fired


@pytest.mark.slow
def test_with_no_kl_penalty_the_kl_runs_away_and_entropy_collapses(run_ppo, fired):
    run_ppo(steps=60)
    fired("Runaway KL", "Entropy collapse", "Truncated responses")


@pytest.mark.slow
def test_a_reward_for_brevity_collapses_the_length(run_ppo, fired):
    run_ppo(steps=25, stop_tokens=tuple(range(1, 20)), reward=lambda _, responses: [-len(x) for x in responses])
    fired("Length collapse")


@pytest.mark.slow
def test_a_reward_that_ignores_its_text_is_constant(run_ppo, fired):
    run_ppo(steps=3, reward=lambda _, responses: [0.3] * len(responses))
    fired("Constant rewards")


@pytest.mark.slow
def test_a_sampler_with_a_hidden_preference_gives_a_negative_kl(run_ppo, fired, monkeypatch):
    """As a top-k that the scorer ignores does: tokens come from one distribution, and their logprobs from another."""

    def with_edited_tokens(*arguments):
        honest = to_rollout(*arguments)
        return honest.replace(tokens=0 * honest.tokens + 5, logprobs=honest.logprobs)

    monkeypatch.setattr("rlhfjax.runs.online.to_rollout", with_edited_tokens)
    monkeypatch.setattr(Job, "self_check", lambda *_: None)  # which would stop the run at its first step
    run_ppo(steps=12, reward=lambda _, responses: np.arange(len(responses)), ratio_threshold=None)
    fired("Negative KL")


def test_a_negative_kl_within_four_standard_errors_is_noise():
    line = {"step": 0, "kl": -0.07, "kl_exact": 0.012, "response_length": 16, "reward": 0}
    assert diagnose([line | {"kl_stderr": 0.05}], {}) == []
    assert "exact KL is 0.012" in diagnose([line | {"kl_stderr": 0.01}], {})[0].advice


@pytest.mark.slow
def test_bad_rows_alone_hold_z0_at_0(tiny_model, tmp_path, fired):
    rows = datasets.Dataset.from_list([{"prompt": f"{i} is", "completion": f" {i}", "label": False} for i in range(4)])
    training.train_kto(
        training.KTOSettings(
            model=tiny_model, data=rows, out=tmp_path / "run", steps=12, batch_size=4, learning_rate=0.01
        )
    )
    fired("z0 stuck at 0")


@pytest.mark.slow
def test_a_diverged_run_skips_updates_and_leaves_its_report_and_a_batch_that_replays(
    run_ppo, fired, tiny_model, tmp_path
):
    with pytest.raises(UserError, match="diverged"):
        run_ppo(steps=4, learning_rate=1e30, reward=lambda _, responses: np.arange(len(responses)))
    fired("Skipped updates")
    (model, params), settings = load_policy(tiny_model), run_ppo("again", steps=1)
    algorithm = make_ppo(model.network, optax.adam(1e30), settings)
    batch = training.load_batch(tmp_path / "run/batch-0.npz")
    _, metrics = algorithm.train_step(*algorithm.init(jax.random.key(0), params), *batch)
    logged = read_jsonl(tmp_path / "run/metrics.jsonl")[0]
    assert not np.isfinite(metrics["loss"])
    assert [metrics[name] for name in ("reward", "entropy", "skipped")] == approx(
        [15.5, logged["entropy"], 1], abs=1e-4
    )


@pytest.mark.slow
def test_the_batch_of_a_spike_is_saved(tiny_model, tmp_path, capsys):
    rows = datasets.Dataset.from_dict({"text": ["It is the film"]})
    settings = training.SFTSettings(
        model=tiny_model, data=rows, out=tmp_path, steps=60, batch_size=1, learning_rate=0.03
    )
    training.train_sft(settings)
    assert not list(tmp_path.glob("batch-*"))

    rows = datasets.Dataset.from_dict({"text": ["It is the film"] * 19 + ["Quite another thing"]})
    settings = dataclasses.replace(
        settings, model=tmp_path, data=rows, out=tmp_path / "next", steps=40, learning_rate=0
    )
    lines = training.train_sft(settings)
    assert "times its usual size" in capsys.readouterr().err
    path, (model, params) = min(settings.out.glob("batch-*.npz")), load_policy(tmp_path)
    sft = make_sft(model.network, optax.sgd(0), settings)
    _, metrics = sft.train_step(*sft.init(jax.random.key(0), params), *training.load_batch(path))
    assert metrics["grad_norm"] == approx(lines[int(path.stem[6:])]["grad_norm"], rel=1e-4)


def test_the_report_overlays_runs_shades_tokens_and_keeps_text_as_text(run_ppo, real_charts, tmp_path, monkeypatch):
    for out, seed in (("a", 0), ("<b>", 1)):
        run_ppo(out, steps=2, seed=seed)
    samples, lines = (read_jsonl(tmp_path / "a" / name) for name in ("samples.jsonl", "metrics.jsonl"))
    assert all(len(x["tokens"]) == len(x["kl"]) for x in samples)
    assert any("".join(x["tokens"]) == x["response"] for x in samples)
    assert not any(samples[0]["kl"]) and any(samples[-1]["kl"]) and "token_kl" not in lines[0]

    monkeypatch.setattr(charts, "charts", real_charts)
    assert main(["report", str(tmp_path / "a"), str(tmp_path / "<b>"), "--out", str(tmp_path / "both.html")]) == 0
    page, tags, parser = (tmp_path / "both.html").read_text(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page)
    assert tags.count("svg") == 9
    assert not {"script", "link", "img"} & set(tags)
    assert all(
        text in page for text in ("&lt;script&gt;", "&lt;b&gt;", "<th>seed</th>", charts.COLOURS[1], "rgb(230 130 0")
    )


@pytest.mark.slow
def test_trackers_get_every_step_across_a_resume(run_ppo, tmp_path, monkeypatch):
    from tensorboardX.proto.event_pb2 import Event

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
        "X_DISABLE_STATS": "true",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for steps in (1, 2):
        run_ppo(steps=steps, log_with=("tensorboard", "wandb"))
    rewards = {}
    for file in (tmp_path / "run/tensorboard").iterdir():
        records = file.read_bytes()
        while records:  # each is a length, a checksum, an event and a checksum
            size = int.from_bytes(records[:8], "little")
            event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
            rewards.update((event.step, x.simple_value) for x in event.summary.value if x.tag == "reward")
    assert rewards == {line["step"]: line["reward"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")}
    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert all(b"kl_exact" in log.read_bytes() for log in logs)


@pytest.mark.parametrize(
    ("seconds", "settings", "words"),
    [
        ({"step": 8, "scoring": 6, "reward": 6}, {}, "With --max-staleness 3"),
        ({"step": 8, "scoring": 0, "reward": 0, "tool": 5}, {}, "With --max-staleness 2"),
        ({"step": 8, "scoring": 6, "reward": 0.1}, {}, None),  # a classifier needs the devices
        ({"step": 8, "scoring": 0.1, "reward": 16}, {"max_staleness": 2}, None),
        ({"step": 0.8, "scoring": 0.7, "reward": 0.7}, {}, None),
        ({"step": 8, "learner_wait": 5, "sampler_wait": 0}, {"max_staleness": 1, "sampler_devices": 2}, "more --sam"),
        ({"step": 8, "learner_wait": 0, "sampler_wait": 5}, {"max_staleness": 1, "sampler_devices": 2}, "fewer --sam"),
        ({"step": 8, "learner_wait": 1, "sampler_wait": 0}, {"max_staleness": 1, "sampler_devices": 2}, None),
    ],
)
def test_a_run_that_waits_is_told_what_would_be_faster(seconds, settings, words):
    lines = [{"step": step} | {f"{name}_seconds": x for name, x in seconds.items()} for step in range(5)]
    assert [words in x.advice for x in diagnose(lines, settings)] == [True] * bool(words)


def test_the_progress_line_has_what_is_watched_and_a_long_first_step_its_phases(capfd, monkeypatch):
    line = {"reward": 0.5, "kl": math.nan, "response_length": 12.2, "ended": 0.75, "entropy": 1.5, "equal_groups": 0.5}
    monkeypatch.setattr(console, "LONG_SECONDS", -1)
    with console.progress("grpo", 3, 5) as advance:
        for _ in range(2):
            advance.phase("scoring")
            advance(figures(line, ("reward", "kl")))
    first, *steps = capfd.readouterr().err.splitlines()
    assert first.startswith("grpo step 3: scoring, after ") and len(steps) == 2
    assert steps[0] == "grpo step 3  reward 0.500  length 12  cut off 25%  entropy 1.50  equal groups 50%  (80%)"


def test_the_report_of_an_unfinished_run_says_how_long_it_has_left(run_ppo, tmp_path):
    run_ppo(steps=3)
    edit_json(tmp_path / "run/config.json", total_steps=10**7)
    assert re.search(
        r"3 steps of 10000000, with about [\d.]+ h left", training.write_report(tmp_path / "run").read_text()
    )
