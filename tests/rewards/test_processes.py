"""Rewards that start processes, hang or crash."""

import subprocess
import sys
from pathlib import Path

import pytest

from rlhfjax.errors import UserError
from rlhfjax.rewards import watchdog
from rlhfjax.tasks.interrupts import deferred_interrupt
from tests.rewards.batches import sampled, values

POOLS = """
import multiprocessing, signal

def length(text):
    return len(text) if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else -1

def pooled(prompts, responses, method):
    with multiprocessing.get_context(method[0]).Pool(1) as pool:
        return pool.map(length, responses)
"""
STUCK = {
    "asleep": "import time\ndef f(prompts, responses):\n while True:\n  try: time.sleep(99)\n  except Exception: 0",
    "in a regex": "import re\ndef f(prompts, responses):\n\n  re.match('(a+)+$', 'a' * 99 + 'b')",
    "async": "import asyncio\nasync def f(completions):\n\n  await asyncio.sleep(99)",
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_finds_the_rewards_file_and_can_end_its_workers(tmp_path, method):
    (tmp_path / "my judge.py").write_text(POOLS)
    with deferred_interrupt():
        batch = sampled(["ab", "c"], chat=True, method=[method] * 2)
        assert values(f"{tmp_path}/my judge.py:pooled", batch, reward_timeout=60) == [2, 1]


@pytest.mark.parametrize("how", STUCK)
def test_a_stuck_reward_is_ended_and_its_line_named(tmp_path, how):
    (tmp_path / "judge.py").write_text(STUCK[how])
    with pytest.raises(UserError, match=r"judge.py:f passed --reward-timeout 0.2 at .*judge.py, line 4"):
        values(f"{tmp_path}/judge.py:f", reward_timeout=0.2)


def test_a_slow_reward_says_where_it_is_and_goes_on(monkeypatch):
    monkeypatch.setattr(watchdog, "SLOW_SECONDS", 0.05)
    told = []

    def patient(prompts, responses):
        while not told:
            pass
        return [1, 2]

    assert values(patient, tell=told.append, reward_timeout=60) == [1, 2]
    assert "The reward patient has taken" in told[0]


@pytest.mark.slow
def test_a_crash_leaves_a_trace(tmp_path):
    (tmp_path / "judge.py").write_text("import ctypes\ndef f(prompts, responses):\n    ctypes.string_at(0)")
    code = f"from tests.rewards.batches import values; values({f'{tmp_path}/judge.py:f'!r})"
    crashed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert crashed.returncode < 0 and 'judge.py", line 3 in f' in crashed.stderr
