"""What tools and environments answer, apart from any model."""

import asyncio
import sqlite3
import threading

import pytest

from rlhfjax.data.tokenizing.tool_calls import Turn
from rlhfjax.errors import UserError
from rlhfjax.tasks.episodes import Toolbox
from rlhfjax.tasks.options import EpisodeOptions
from tests.tasks.chat import add
from tests.tasks.toolboxes import calling, episode, run


def stuck() -> str:
    """Never returns."""
    threading.Event().wait()


async def stuck_async() -> str:
    """Never returns."""
    await asyncio.sleep(99)


def leaves() -> str:
    """Exits."""
    raise SystemExit(3)


def inverse(x: int) -> float:
    """Divides.

    Args:
        x: By what.
    """
    return 1 / x


@pytest.mark.parametrize(
    ("turn", "words", "counted"),
    [
        (calling("add", a=1, b=2), "3", None),
        (calling("add", a=1, b="two"), "Error: add: b: Input should be a valid integer", "tool_errors"),
        (calling("inverse", x=0), "Error: ZeroDivisionError: division by zero", "tool_errors"),
        (calling("add", a=1), "missing a required argument: 'b'", "tool_errors"),
        (calling("eval", source="1"), "there is no tool 'eval'", "tool_errors"),
        (calling("leaves"), "SystemExit(3)", "tool_errors"),
        (Turn("", "", fault="unreadable"), "Error: unreadable", "tool_errors"),
        (calling("stuck"), "timed out", "tool_timeouts"),
        (calling("stuck_async"), "timed out", "tool_timeouts"),
    ],
)
def test_results_errors_and_timeouts_become_observations(turn, words, counted):
    timeout = 0.05 if counted == "tool_timeouts" else None
    one = episode(tools=[add, inverse, stuck, stuck_async, leaves], tool_timeout=timeout)
    [message] = run(one.answer(turn, may_go_on=True))
    assert message["role"] == "tool" and words in message["content"]
    assert [name for name in ("tool_errors", "tool_timeouts") if one.counts[name]] == ([counted] if counted else [])
    assert not one.failure


class Ledger:
    """In TRL's form, with a connection that only its own thread may use."""

    def reset(self, start, **columns):
        self._sums, self._total = sqlite3.connect(":memory:"), start
        return f"You have {start}."

    def step(self, amount: int) -> str:
        """Pays in.

        Args:
            amount: How much.
        """
        [(self._total,)] = self._sums.execute("select ? + ?", (self._total, amount))
        return str(self._total)

    async def get_reward(self):
        return self._total


def test_trls_environments_have_their_public_methods_as_tools():
    one = episode(environment=Ledger)
    assert run(one.reset("", {"start": 2, "other": 1})) == "You have 2."
    assert run(one.answer(calling("step", amount="3"), True))[0]["content"] == "5"
    assert "there is no tool" in run(one.answer(calling("reset", start=9), True))[0]["content"]
    assert run(one.answer(Turn("Done.", "Done."), True)) is None
    run(one.finish())
    assert one.rewards == [0, 0, 5]


@pytest.mark.parametrize(
    ("result", "words"),
    [("text", r"must return \(observation, reward\)"), ((3, 1), "an observation must be"), ((None, "1"), "finite")],
)
def test_a_step_that_returns_the_wrong_thing_is_named(result, words):
    one = episode(environment=type("Game", (), {"step": lambda self, reply: result}))
    run(one.reset("", {}))
    with pytest.raises(UserError, match=words):
        run(one.answer(Turn("", ""), True))


def test_a_file_gives_its_own_public_functions(tmp_path):
    path = tmp_path / "tools.py"
    path.write_text('from math import sin\nfrom os.path import join\ndef _own(): 0\ndef now() -> int:\n "The time."')
    assert list(Toolbox(EpisodeOptions(tools=path), print).functions) == ["now"]
    path.write_text("def bare(x): 0")
    with pytest.raises(UserError, match="The tool bare cannot be described"):
        Toolbox(EpisodeOptions(tools=path), print)
