"""Whole runs with episodes. The tiny model's random tokens do not survive decoding and encoding again."""

import random
import signal
import threading
import time

import datasets
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlhfjax import training
from rlhfjax.data.tokenizing.tool_calls import CallParser, Turn
from rlhfjax.hub import load_policy
from rlhfjax.runs.online import OnlineJob
from tests.tasks.chat import TEMPLATE
from tests.tiny import assert_same_gradient, flat, read_jsonl, tiny_tokenizer

DATA = datasets.Dataset.from_dict({"prompt": ["It", "It is the", "The film is", "A"], "turns": [3, 3, 2, 3]})
RAGGED = {"max_new_tokens": 32, "max_turn_tokens": 6, "stop_tokens": tuple(range(100, 150)), "batch_size": 8}


class Echo:
    """Answers after a random wait."""

    def reset(self, turns):
        self.left = turns

    def step(self, reply):
        time.sleep(random.random() / 30)
        self.left -= 1
        return " is" * (len(reply) % 3) + "." if self.left else None, len(reply) / 10


@pytest.fixture
def trained_on(monkeypatch):
    """Each step's rollout and scores."""
    batches, step = [], OnlineJob.step

    def recorded(*arguments):
        state, result = step(*arguments)
        batches.append(jax.device_get(result.batch))
        return state, result

    monkeypatch.setattr(OnlineJob, "step", recorded)
    return batches


def ppo(model, out, **changes):
    options = RAGGED | {"environment": Echo, "steps": 1, "ppo_epochs": 1, "learning_rate": 0.01} | changes
    return training.train_ppo(training.PPOSettings(model=model, data=DATA, out=out, **options))


@pytest.mark.parametrize("slots", [None, 4])
def test_ragged_episodes_train_on_what_was_sampled_and_resume_exactly(
    slots, tiny_model, tmp_path, trained_on, one_device
):
    lines = ppo(tiny_model, tmp_path / "whole", steps=2, rollout_slots=slots)
    assert lines[0]["kl"] == 0 and max(line["start_ratio_error"] for line in lines) < 1e-4
    assert (lines[0]["turns"], lines[0]["reward/Echo"]) == (2.75, pytest.approx(lines[0]["reward"]))

    tokenizer, (rollout, scores) = tiny_tokenizer(), trained_on[0].values()
    samples, round_trips = read_jsonl(tmp_path / "whole/samples.jsonl"), []
    for tokens, mask, length, own, sample in zip(rollout.tokens, rollout.mask, rollout.lengths, scores, samples):  # noqa: B905
        ends = np.flatnonzero(mask & ~np.append(mask[1:], False))
        replies, observations = sample["episode"][::2], sample["episode"][1::2]
        assert own[ends] == pytest.approx([len(m["content"]) / 10 for m in replies])
        assert own.sum() == pytest.approx(sample["reward"])
        assert tokenizer.decode(tokens[:length][~mask[:length]]) == "".join(m["content"] for m in observations)
        round_trips.append(tokenizer.encode(tokenizer.decode(tokens[:length])) == tokens[:length].tolist())
    assert not all(round_trips) and len({*rollout.lengths}) > 3

    class Killed(Echo):
        def reset(self, turns):
            super().reset(turns)
            if first.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    first, Killed.__name__ = threading.Lock(), "Echo"
    with pytest.raises(KeyboardInterrupt):
        ppo(tiny_model, tmp_path / "killed", steps=2, rollout_slots=slots, environment=Killed)
    assert [line["loss"] for line in ppo(tiny_model, tmp_path / "killed", steps=2, rollout_slots=slots)] == [
        x["loss"] for x in lines
    ]
    assert_array_equal(*(flat(load_policy(tmp_path / name)[1]) for name in ("whole", "killed")))


@pytest.mark.slow
def test_any_slots_on_one_device_four_or_a_mesh_give_the_same_episodes_and_gradient(
    tiny_family, tmp_path, trained_on, monkeypatch
):
    def run(name, **options):
        [line] = ppo(tiny_family("llama"), tmp_path / name, chat=True, optimizer="sgd", learning_rate=1.0, **options)
        return line, flat(load_policy(tmp_path / name)[1]) - flat(load_policy(tiny_family("llama"))[1])

    runs = [run("pmap"), run("pmap-slots", rollout_slots=4), run("mesh", mesh="fsdp=2,tensor=2", rollout_slots=4)]
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    runs += [run("one-slots", rollout_slots=4), run("one")]
    for (line, change), batch in zip(runs, trained_on, strict=True):
        assert_array_equal(batch["rollout"].tokens, trained_on[-1]["rollout"].tokens)
        assert_array_equal(batch["scores"], trained_on[-1]["scores"])
        assert line["kl"] == 0 and line["start_ratio_error"] < 1e-4
        assert_same_gradient(change, runs[-1][1])


def test_all_rows_tools_run_at_once_and_limits_hold(tiny_model, tmp_path, monkeypatch, one_device):
    together, seen = threading.Barrier(8), []

    def look() -> str:
        """Waits until all rows have called it. A barrier cannot be pickled, so this runs on threads."""
        together.wait(30)
        return "It is the film " * 9

    def parse(self, text, context, ids):
        return Turn(text, "", [{"type": "function", "function": {"name": "look", "arguments": {}}}])

    def reward(completions, **columns):
        seen.extend(completions)
        return [None, *range(7)]

    def of_text(prompts, responses):
        assert set(responses) == {""}, "a call that was never run is no answer"
        return [None] + [0] * 7

    monkeypatch.setattr(CallParser, "_check_round_trip", lambda *_: None)
    monkeypatch.setattr(CallParser, "turn", parse)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    options = RAGGED | {
        "tools": [look],
        "reward": [reward, of_text],
        "max_turns": 2,
        "max_observation_tokens": 2,
        "steps": 1,
    }
    options |= {"chat_template": tmp_path / "chat.jinja", "group_size": 4, "dynamic_sampling": True}
    [line] = training.train_grpo(training.GRPOSettings(model=tiny_model, data=DATA, out=tmp_path / "run", **options))
    expected = {"turns": 2, "tool_calls": 2, "tool_errors": 0, "observations_cut": 1, "out_of_turns": 1, "unscored": 1}
    expected["ended"] = 0
    assert {name: line[name] for name in expected} == expected and line["start_ratio_error"] < 1e-4
    assert [m["role"] for m in seen[0]] == ["assistant", "tool", "assistant"]
    assert seen[0][1]["content"].endswith(" [cut]")
