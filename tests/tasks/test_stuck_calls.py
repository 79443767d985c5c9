"""Tools and environments that hang, crash, or start processes."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from rlhfjax.errors import UserError
from rlhfjax.tasks import environments, workers
from rlhfjax.tasks.episodes import Episode
from rlhfjax.user_code import event_loop
from tests.tasks.toolboxes import calling, results, run, toolbox

TOOLS = '''
import os, subprocess, threading, time
from pathlib import Path

HERE, LOCK = Path(__file__).parent, threading.Lock()  # a lock cannot be pickled
os.chdir(HERE)

def power() -> int:
    """Keeps the GIL, after starting a process in a session of its own."""
    child = subprocess.Popen(["sleep", "99"], start_new_session=True)
    (HERE / "pids").write_text(f"{os.getpid()} {child.pid}")
    return eval("9**9**9")

async def async_power() -> int:
    """Never awaits."""
    return power()

def crash() -> str:
    """Dies."""
    os._exit(1)

def meet() -> int:
    """Waits until 32 calls are under way."""
    with LOCK:
        (HERE / f"{os.getpid()}.here").touch()
    while len(list(HERE.glob("*.here"))) < 32:
        time.sleep(0.05)
    return os.getpid()

def wander() -> int:
    """Changes its folder."""
    os.chdir("/")
    return os.getppid()
'''


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never happened.")


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda: all(map(has_ended, pids))


@pytest.mark.parametrize("name", ["power", "async_power"])
def test_a_tool_that_keeps_the_gil_is_ended_with_all_that_it_started(tools, name):
    shared = toolbox(tools=tools, tool_timeout=0.7)
    assert results(shared, calling(name)) == [f"Error: {name} timed out."]
    until(have_ended((tools.parent / "pids").read_text().split()))


def test_calls_overlap_and_no_process_outlives_the_toolbox(tools):
    folder, shared = Path.cwd(), toolbox(tools=tools)
    answers = [event_loop.start(Episode(shared).answer(calling("meet"), True)) for _ in range(32)]
    pids = {answer.result(60)[0]["content"] for answer in answers}
    server = results(shared, calling("wander"))
    assert len(pids) == 32 and Path.cwd() == folder, "neither the import nor the call moved this process"
    shared.processes.close()
    until(have_ended([*pids, *server]))


def test_a_dead_worker_is_a_failure_and_later_calls_run(tools):
    shared = toolbox(tools=tools)
    one = Episode(shared)
    assert run(one.answer(calling("crash"), True)) is None
    assert (one.failure, one.counts["failed"]) == ("The tool crash gave no result: its process died", 1)
    [server] = results(shared, calling("wander"))
    for process in (*psutil.Process(int(server)).children(), psutil.Process(int(server))):
        process.kill()
        until(have_ended([process.pid]))
    assert results(shared, calling("wander"))[0] not in (server, str(os.getpid()))


@pytest.mark.slow
def test_no_process_outlives_a_run_that_is_killed(tools):
    code = f"from tests.tasks.toolboxes import *; results(toolbox(tools={str(tools)!r}), calling('power'))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as process:
        until(lambda: (tools.parent / "pids").exists() and (tools.parent / "pids").read_text())
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
    assert len(family) == 3
    until(have_ended(family))


GREETING = "as imported"


def greet() -> str:
    """Greets."""
    return GREETING


def test_a_tool_from_python_keeps_what_it_is_bound_to(monkeypatch):
    lock, told, notebook = threading.Lock(), [], {"__name__": "__main__", "WORD": "a cell's"}
    exec("import os\ndef typed() -> str:\n 'Typed.'\n return f'{WORD} {os.getpid()}'", notebook)
    monkeypatch.setitem(globals(), "GREETING", "as set later")

    def locked() -> int:
        """Holds what cannot be pickled."""
        with lock:
            return os.getpid()

    shared = toolbox(tools=[greet, notebook["typed"], locked], tell=told.append)
    assert results(shared, calling("greet")) == ["as set later"]
    word, _, pid = results(shared, calling("typed"))[0].rpartition(" ")
    assert word == "a cell's" and pid != str(os.getpid())
    assert results(shared, calling("locked")) == [str(os.getpid())]
    assert len(told) == 1 and "The tool locked cannot run in a process of its own" in told[0]


class Desk:
    """In TRL's form. It logs when each call starts and ends."""

    def __init__(self):
        self.log, self.gate = [], threading.Event()

    def spin(self) -> str:
        """Loops."""
        try:
            while True:
                time.sleep(0.001)
        finally:
            time.sleep(0.05)
            self.log.append("unwound")

    async def dream(self) -> str:
        """Sleeps."""
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(0.05)
            self.log.append("unwound")

    def block(self) -> str:
        """Waits where no exception reaches it."""
        try:
            self.gate.wait()
        finally:
            self.log.append("unwound")

    def note(self) -> str:
        """Notes."""
        self.log.append("note")
        return "noted"

    def get_reward(self):
        self.log.append("get_reward")

    def close(self):
        self.log.append("close")


def at_desk(first):
    one = Episode(toolbox(environment=Desk, tool_timeout=0.3))
    run(one.reset("", {}))
    turn = calling(first)
    turn.calls += calling("note").calls
    messages = run(one.answer(turn, True))
    run(one.finish())
    run(one.close())
    return one, messages


@pytest.mark.parametrize("name", ["spin", "dream"])
def test_a_method_that_timed_out_has_ended_before_the_next_call(name):
    one, messages = at_desk(name)
    assert [m["content"] for m in messages] == [f"Error: {name} timed out.", "noted"] and not one.failure
    assert one.environment.log == ["unwound", "note", "get_reward", "close"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_method_that_cannot_be_ended_fails_its_episode_and_close_waits_for_it(monkeypatch, returns):
    monkeypatch.setattr(workers, "STOPPING_SECONDS", 0.01)
    one, messages = at_desk("block")
    desk = one.environment
    assert messages is None and one.counts["failed"] == 1 and desk.log == []
    if not returns:
        environments.close_abandoned()  # as at exit
    desk.gate.set()
    until(lambda: not one._instance.worker.is_busy)
    environments.close_abandoned()
    assert desk.log == (["unwound", "close"] if returns else ["close", "unwound"])


def test_close_is_no_tool():
    assert "close" not in [x["function"]["name"] for x in toolbox(environment=Desk).schemas]
    with pytest.raises(UserError, match="gets no arguments"):
        toolbox(environment=type("Tickets", (Desk,), {"close": lambda self, ticket: None}))


@pytest.mark.slow
def test_a_method_that_keeps_the_gil_ends_the_process_and_shows_its_line():
    code = """
from rlhfjax.tasks import workers
from tests.tasks.toolboxes import *
class Calculator:
    def step(self, reply):
        return None, eval(reply)
workers.FROZEN_SECONDS = 0.5
one = episode(environment=Calculator, tool_timeout=0.5)
run(one.reset("", {}))
run(one.answer(Turn("9**9**9", ""), True))
"""
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120
    )
    assert ended.returncode == 1 and "line 6 in step" in ended.stderr
