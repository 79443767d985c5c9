"""Sampling while training: who samples what, and that neither the clock nor a restart changes a bit."""

import json
import signal
import threading
from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from rlhfjax import training
from rlhfjax.data.batching.order import batch_rows
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.runs.online import OnlineJob
from rlhfjax.sampling.scheduler import Schedule
from scripts.pods.kill_and_resume import outcome
from tests.runs.overlapping import RAGGED, ROWS, Counting, late
from tests.tiny import flat, full_logits, read_jsonl

EPISODES = {"environment": Counting, "max_turn_tokens": 6}
slow = pytest.mark.slow


@pytest.fixture
def grpo(tiny_model, tmp_path):
    def run(out="run", **changes):
        settings = RAGGED | {"model": tiny_model, "data": ROWS, "reward": late, "steps": 6} | changes
        return training.train_grpo(training.GRPOSettings(out=tmp_path / out, **settings))

    return run


@pytest.fixture
def seen(monkeypatch):
    """Each step's weights and trajectories, and the latest job."""
    found, step, rollout = SimpleNamespace(weights=[], batches=[]), OnlineJob.step, OnlineJob._rollout

    def recorded_step(job, state, *arguments):
        found.job = job
        found.weights.append(jax.tree.map(np.array, state.params["model"]))
        return step(job, state, *arguments)

    monkeypatch.setattr(OnlineJob, "step", recorded_step)
    monkeypatch.setattr(
        OnlineJob, "_rollout", lambda job, *x: found.batches.append([y for [y] in x[0]]) or rollout(job, *x)
    )
    return found


@pytest.mark.parametrize(("pause", "options"), [(None, {}), (12, {}), (7, EPISODES)], ids=["whole", "partial", "turns"])
def test_each_token_has_the_logprob_of_a_plain_pass_of_its_version(pause, options, grpo, seen, tiny_model, one_device):
    lines, policy = grpo(partial_rollout_tokens=pause, **options), load_policy(tiny_model)[0].network
    for step, (line, batch) in enumerate(zip(lines, seen.batches, strict=True)):
        for x in batch:
            tokens = x.prompt + x.response.tokens.tolist()
            for version in set(x.versions):
                logits = full_logits(policy, seen.weights[version], tokens, width=40)[len(x.prompt) - 1 : -1]
                plain = np.asarray(log_softmax(logits, -1))[np.arange(len(logits)), x.response.tokens]
                own = x.response.mask & (x.versions == version)
                assert_allclose(x.response.logprobs[own], plain[own], atol=1e-4)
                assert own.sum() <= (pause or 24) or version == 0  # under which three batches must finish
        versions = np.concatenate([x.versions[x.response.mask] for x in batch])
        assert versions.max() <= max(step - 2, 0) and line["staleness"] == pytest.approx(step - versions.mean())
        assert pause or versions.min() == max(step - 2, 0)
        assert (line["sampler_ratio_error"] > 1e-3) == (step > 0) and line["start_ratio_error"] < 1e-4
    spans_versions = any(len(set(x.versions)) > 1 for batch in seen.batches for x in batch)
    assert spans_versions == bool(pause)


def test_the_first_steps_draw_what_a_run_without_overlap_draws(grpo, seen, one_device):
    grpo("plain", max_staleness=0, partial_rollout_tokens=None, learning_rate=0.0, steps=3)
    grpo("stale", partial_rollout_tokens=None, steps=3)
    tokens = [[x.response.tokens.tolist() for x in batch] for batch in seen.batches]
    assert tokens[:3] == tokens[3:]


def test_the_rewards_of_three_batches_run_at_once(grpo, one_device):
    together, steps = threading.Barrier(3, timeout=60), []

    def reward(completions, trainer_state):
        steps.append(trainer_state.global_step)
        together.wait()
        return list(map(len, completions))

    grpo(reward=reward, steps=3)
    assert sorted(steps) == [0, 1, 2]  # the batches that no step is to train are not scored


@pytest.mark.parametrize(
    "options",
    [
        EPISODES | {"sampler_devices": 2},
        pytest.param({"top_p": 0.9, "score_centering": True, "sampler_devices": 3}, marks=slow),
        pytest.param(EPISODES | {"partial_rollout_tokens": None, "dynamic_sampling": True}, marks=slow),
    ],
)
def test_delays_a_signal_a_failing_reward_and_a_longer_run_change_no_bit(options, grpo, tmp_path):
    def troubled(completions, trainer_state, environments=None):
        if troubles.get(trainer_state.global_step) == "signal" and troubles.pop(trainer_state.global_step):
            signal.raise_signal(signal.SIGTERM)
        if troubles.pop(trainer_state.global_step, None):
            raise ConnectionError
        return late(completions, environments)

    troubles = {}
    grpo("whole", reward=troubled, **options)
    grpo("broken", reward=troubled, steps=1, **options)
    troubles = {3: "signal"}
    with pytest.raises(KeyboardInterrupt):
        grpo("broken", reward=troubled, **options)
    troubles = {4: "error"}
    with pytest.raises(UserError, match="ConnectionError"):
        grpo("broken", reward=troubled, **options)
    assert len(read_jsonl(tmp_path / "broken/metrics.jsonl")) == 4 and (tmp_path / "broken/checkpoints/4").exists()
    grpo("broken", reward=troubled, **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    "layout",
    [
        {"sampler_devices": 2},
        pytest.param({"sampler_devices": 2, "mesh": "fsdp=2", "lora_rank": 2}, marks=slow),
        pytest.param({"sampler_devices": 2, "mesh": "tensor=2"}, marks=slow),
        pytest.param({}, marks=slow),
    ],
)
def test_four_devices_differ_from_one_by_rounding(layout, grpo, tmp_path, monkeypatch):
    four = grpo("four", **EPISODES, **layout)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    one = grpo("one", **EPISODES, lora_rank=layout.get("lora_rank"))
    assert [(x["reward"], x["staleness"]) for x in four] == [pytest.approx((x["reward"], x["staleness"])) for x in one]
    assert_allclose(*(flat(load_policy(tmp_path / name)[1]) for name in ("four", "one")), atol=2e-5)


def test_every_prompt_that_was_drawn_is_trained_once_or_is_in_flight(grpo, seen, one_device):
    trained = {}

    def reward(completions, row, trainer_state):
        trained[trainer_state.global_step] = row
        return late(completions)

    for steps in (2, 3, 7):
        grpo(reward=reward, steps=steps)
    flight = seen.job._orders.in_flight
    waiting = [x.columns["row"] for drawn in flight._drawn.values() for x in drawn.attempts.values()]
    drawn = np.concatenate([seen.job._prompts((number, 0))[0].table_rows for number in range(flight._next_number)])
    assert Counter(drawn.tolist()) == Counter(waiting) + Counter(row for rows in trained.values() for row in rows)
    assert len(waiting) > 2 * 8 and set(Counter(drawn.tolist()).values()) == {2}


def test_an_environment_that_answers_otherwise_after_a_restart_starts_again_and_all_are_closed(grpo, one_device):
    class Moody(Counting):
        def reset(self, turns):
            opened.append(self)
            return super().reset(turns)

        def step(self, reply):
            observation, reward = super().step(reply)
            return observation and observation + mood, reward

        def close(self):
            closed.append(self)

    opened, closed, restarted = [], [], []
    for steps, mood in ((2, ""), (3, ""), (5, " a")):  # noqa: B007
        lines = grpo(**EPISODES | {"environment": Moody}, steps=steps)
        restarted = [line["restarted"] for line in lines]
        assert all(closed.count(x) == 1 for x in opened)
    assert restarted[3] > 0 and restarted[:3] + restarted[4:] == [0] * 4 and not any(x["unscored"] for x in lines)


def test_after_an_outage_that_stopped_the_run_its_episodes_are_played_again(grpo, one_device, tmp_path):
    class Sandbox(Counting):
        def reset(self, row):
            if is_down and row in later_rows:
                raise ConnectionError
            return super().reset(1)

    later_rows = {*np.concatenate([batch_rows(64, 16, 0, step) for step in (1, 2, 3)])}
    is_down, options = True, EPISODES | {"environment": Sandbox, "partial_rollout_tokens": None, "batch_size": 32}
    with pytest.raises(UserError, match="have no score"):
        grpo(**options, steps=4)
    stopped_at, is_down = len(read_jsonl(tmp_path / "run/metrics.jsonl")), False
    assert not any(line["failed"] for line in grpo(**options, steps=4)[stopped_at:])


def test_the_default_correction_is_not_recorded_so_a_branch_can_do_without_it(grpo, one_device, tmp_path):
    assert "importance_weight" in grpo(steps=1)[0]
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["importance_cap"] is None


def test_finished_episodes_are_not_played_again_after_a_restart(grpo, one_device):
    class Unrepeatable(Counting):
        def step(self, reply):
            calls.append(reply)
            return None, 1.0

    calls, options = [], EPISODES | {"environment": Unrepeatable, "reward": None, "partial_rollout_tokens": None}
    for steps in (2, 4):
        grpo(**options, steps=steps)
    assert len(calls) == (4 + 2) * 8


def test_a_reward_that_is_stuck_in_the_background_stops_the_run_at_its_own_step(grpo, one_device, tmp_path):
    def reward(completions, trainer_state):
        if trainer_state.global_step == 2:
            released.wait()
        return late(completions)

    released = threading.Event()
    with pytest.raises(UserError, match=r"passed --reward-timeout 1 at .*test_overlap.py"):
        grpo(reward=reward, reward_timeout=1)
    released.set()
    assert (tmp_path / "run/checkpoints/2").exists()


def test_a_reward_that_sets_an_alarm_is_told_why_it_cannot(grpo, one_device):
    with pytest.raises(UserError, match="runs on a thread"):
        grpo(reward=lambda prompts, responses: signal.signal(signal.SIGALRM, print))


@slow
def test_partial_rollouts_at_least_halve_the_decode_steps_of_a_long_tail(grpo, monkeypatch, one_device):
    """One response in sixteen has 40 tokens, and the others 4."""
    batch, decode, counts = OnlineJob._prompt_batch, Schedule._decode, []

    def with_a_tail(job, split, rows, number, width):
        is_long = np.random.default_rng(number).permutation(len(rows)) < len(rows) // 16
        return batch(job, split, rows, number, width)._replace(limits=np.where(is_long, 40, 4))

    def counted(schedule):
        before = [x.length for x in schedule.sequences]
        decode(schedule)
        counts.append(max(x.length - n for x, n in zip(schedule.sequences, before, strict=True)))

    def steps_per_token(pause):
        counts.clear()
        sizes = {"batch_size": 64, "group_size": 8, "max_new_tokens": 40, "stop_tokens": (), "ignore_eos": True}
        lines = grpo(str(pause), **sizes, steps=15, max_staleness=0, partial_rollout_tokens=pause, learning_rate=0.0)
        return sum(counts) / sum(64 * line["response_length"] for line in lines)

    monkeypatch.setattr(OnlineJob, "_prompt_batch", with_a_tail)
    monkeypatch.setattr(Schedule, "_decode", counted)
    assert steps_per_token(4) < steps_per_token(None) / 2


def test_responses_that_are_all_longer_than_a_pause_still_finish(grpo, one_device):
    assert [line["response_length"] for line in grpo(min_new_tokens=24, steps=2)] == [24, 24]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_staleness": -1}, "--max-staleness"),
        ({"partial_rollout_tokens": 0}, "--partial-rollout-tokens"),
        ({"sampler_devices": 0}, "leaves the sampler no device"),
        ({"sampler_devices": 4}, "leaves the learner no device"),
        ({"sampler_devices": 1}, "3 devices"),
        ({"sampler_devices": 1, "mesh": "tensor=3"}, "needs a multiple of 3"),
        ({"ratio_mask": (2, 0.5)}, "LOW HIGH"),
        ({"max_staleness": 0, "partial_rollout_tokens": None, "score_centering": True}, "Give one of them"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, words, grpo, tmp_path):
    with pytest.raises(UserError, match=words):
        grpo(**options)
    assert not (tmp_path / "run").exists()
