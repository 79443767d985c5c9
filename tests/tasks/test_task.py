"""Scores, failures, observations and closing, as training and evaluation get them from a `Task`."""

import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlhfjax.errors import UserError
from rlhfjax.tasks.failures import Failures
from rlhfjax.tasks.runner import EpisodeRunner
from tests.tasks.scripted import TOKENIZER, scores, scripted

NAN = np.nan
CALL = '<tool_call>{"name": "%s", "arguments": {}}</tool_call>'


def fragile():
    class Fragile:
        """It goes wrong where its row or its reply says."""

        made = []  # noqa: RUF012

        def __init__(self):
            self.closed = 0
            self.made.append(self)

        def reset(self, fault=None):
            self.fault = fault
            self._go_wrong("reset")

        def step(self, reply):
            self.fault = self.fault or reply
            self._go_wrong("step")
            return None, -1

        def get_reward(self):
            self._go_wrong("get_reward")

        def close(self):
            self.closed += 1
            self._go_wrong("close")

        def _go_wrong(self, method):
            if self.fault == f"{method} raises":
                raise ConnectionError("the sandbox is gone")
            while self.fault == f"{method} hangs":
                time.sleep(0.01)

    return Fragile


def test_an_episode_whose_environment_fails_has_no_score_and_is_counted():
    faults = [f"{method} {how}" for method in ("reset", "step", "get_reward") for how in ("raises", "hangs")]
    rows = [{"prompt": "It", "fault": fault} for fault in (*faults, "close raises", "none")]
    kind = fragile()

    def reward(completions, environments, log_extra):
        log_extra("fault", [x.fault for x in environments])
        return [10 + x.closed for x in environments]

    task, play = scripted([["a"]] * 8, rows, environment=kind, reward=reward, tool_timeout=0.5)
    answered = play()
    found = task.scores(answered)
    assert_array_equal(found.values, [NAN] * 6 + [9, 9])
    assert_array_equal(found.figures["reward/Fragile"], [NAN] * 6 + [-1, -1])
    assert_array_equal(found.figures["failed"], [1] * 6 + [0, 0])
    assert found.notes == {"fault": [None] * 6 + ["close raises", "none"]}
    assert all(np.isfinite(row.episode.rewards).all() and len(row.episode.rewards) == 1 for row in answered.episodes)
    task.close()
    assert [x.closed for x in kind.made] == [1] * 9, "the probe too"


def test_a_task_whose_episodes_mostly_fail_stops_and_names_the_cause():
    with pytest.raises(
        UserError,
        match=r"56% of the responses to the latest 16 .* step raised ConnectionError at .*the sandbox is gone",
    ):
        scores([["step raises"]] * 9 + [["a"]] * 7, rows=[{"prompt": "It"}] * 16, environment=fragile())
    with pytest.raises(UserError, match="100% of the responses to the latest 2 "):
        scores([["step raises"]] * 2, rows=[{"prompt": "It"}] * 2, environment=fragile())
    task, play = scripted([["step raises"], ["a"]] * 4, environment=fragile())
    assert [task.scores(play()).figures["failed"].sum() for _ in range(3)] == [4, 4, 4]


def test_one_bad_prompt_stops_nothing_though_it_fills_a_batch():
    failures = Failures()
    failures.check(np.ones(32, bool), np.zeros(32, int), 0, "reset raised")
    failures.check(np.ones(8, bool), np.arange(8) // 4, 7, "reset raised")
    with pytest.raises(UserError, match="latest 9 prompts"):
        failures.check(np.ones(6, bool), np.arange(6), 8, "reset raised")


@pytest.mark.parametrize("how", ["no reward", "never scored", "the reward raises", "interrupted"])
def test_environments_are_closed_once_however_the_batch_ends(how, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    kind = fragile()
    reward = None if how == "no reward" else lambda prompts, responses: 1 / 0
    task, play = scripted([["a"]] * 2, environment=kind, reward=reward)
    if how == "interrupted":
        monkeypatch.setattr(EpisodeRunner, "observe", interrupt)
        with pytest.raises(KeyboardInterrupt):
            play()
    elif how == "the reward raises":
        with pytest.raises(UserError, match="ZeroDivisionError"):
            task.scores(play())
    else:
        play()
    if how == "never scored":
        task.close()
    assert [x.closed for x in kind.made] == [1] * 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_a_fatal_signal_closes_each_environment_first():
    code = """
import os, signal, threading, time
from rlhfjax.tasks import workers
from rlhfjax.tasks.interrupts import deferred_interrupt
from tests.tasks.scripted import scores

def signal_twice():
    os.kill(os.getpid(), signal.SIGTERM)
    interrupted.wait()
    os.kill(os.getpid(), signal.SIGTERM)

class Sandbox:
    def step(self, reply):
        together.wait()
        time.sleep(99)

    async def close(self):
        os.write(1, b"closed ")

workers.STOPPING_SECONDS, together = 0.05, threading.Barrier(2, signal_twice)
with deferred_interrupt() as interrupted:
    scores([["a"], ["b"]], environment=Sandbox)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (ended.returncode, ended.stdout) == (-signal.SIGTERM, "closed " * 3), ended.stderr


def test_none_for_some_responses_to_a_prompt_is_no_zero():
    def judge(prompts, responses):
        return [None if text == "?" else -1 for text in responses]

    replies, rows = [["a"], ["?"], ["?"], ["?"]], [{"prompt": "It"}, {"prompt": "The"}]
    found = scores(replies, rows=rows, environment=fragile(), reward=[judge, "pattern:."])
    assert_array_equal(found.values, [-1, NAN, 0, 0])


def test_an_environment_that_gives_only_none_makes_no_score():
    class Silent:
        def step(self, reply):
            return None, None

    class Undecided:
        def reset(self, verdict):
            self._verdict = verdict

        def wait(self) -> str:
            """Waits."""

        def get_reward(self):
            return self._verdict

    two = {"replies": [["a"]] * 2, "rows": [{"prompt": "It", "verdict": x} for x in (None, -1)]}
    assert_array_equal(scores(**two, environment=Silent).values, [0, 0])
    assert_array_equal(scores(**two, environment=Silent, reward=lambda p, r, verdict: verdict).values, [NAN, -1])
    assert_array_equal(scores(**two, environment=Undecided).values, [NAN, -1])
    assert_array_equal(scores(**two, environment=Undecided, reward="pattern:a").values, [1, 0])


def test_the_column_of_answers_is_named(capsys):
    rows = [{"question": "What is 2 + 2?", "answer": "2 + 2 = 4\n#### 4"}]
    found = scores([["4"], ["5"]], rows=rows, environment=fragile(), reward="math")
    assert_array_equal(found.figures["reward/math"], [1, 0])
    assert "--reward math reads its answers from the column 'answer'." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "end", "counts"),
    [
        ({"max_new_tokens": 2048}, "The answer is 42", {}),
        ({"max_new_tokens": 2048, "max_observation_tokens": 512}, " [cut]", {"observations_cut": 1}),
        ({"max_new_tokens": 256}, "", {"out_of_tokens": 1}),
    ],
)
def test_a_long_result_is_read_whole_if_the_episode_has_room(options, end, counts):
    class Library:
        def read(self) -> str:
            """Reads."""
            return "A dog lay by a door. " * 60 + "The answer is 42"

    _, play = scripted([[CALL % "read", "42"]], environment=Library, **options)
    [row] = play().episodes
    assert +Counter({name: row.episode.counts[name] for name in ("observations_cut", "out_of_tokens")}) == counts
    assert f"{end}<|endoftext|>\na:42" in TOKENIZER.decode(row.tokens) if end else len(row.messages) == 1


@pytest.mark.parametrize(
    ("added", "options", "width"),
    [
        (20, {}, 32),
        (40, {}, 64),
        (40, {"max_prompt_tokens": 60}, 60),
        (40, {"positions": 64 + 56}, 56),
        (40, {"max_prompt_tokens": 40}, "Raise --max-prompt-tokens"),
        (40, {"positions": 64 + 40}, "passes the model's 104 positions"),
    ],
)
def test_prompts_that_reset_lengthens_get_one_of_a_few_widths(added, options, width):
    class Opens:
        def reset(self):
            return "#" * added

        def step(self, reply):
            return None, 0

    _, play = scripted([["a"]], environment=Opens, **options)
    if isinstance(width, str):
        with pytest.raises(UserError, match=width):
            play()
    else:
        assert play().width == width
