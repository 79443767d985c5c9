"""The process that loads the tools once, and forks a worker for each call that finds none free.

A process that runs JAX cannot be forked safely, so this file is started as a script, and imports nothing of rlhfjax.
"""

import asyncio
import inspect
import json
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import psutil

LENGTH = struct.Struct("!Q")
Raised = tuple[str, str, list[tuple[str, int | None, str]]]
"""An exception's kind, text and frames. The exception itself might not survive pickling."""


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def as_text(result: Any) -> str:
    try:
        return json.dumps(result, ensure_ascii=False) if isinstance(result, dict | list) else str(result)
    except TypeError:  # no JSON
        return repr(result)


def raised(error: BaseException) -> Raised:
    frames = [(x.filename, x.lineno, x.name) for x in traceback.extract_tb(error.__traceback__)]
    return type(error).__name__, str(error) if isinstance(error, Exception) else repr(error), frames


def kill(process: psutil.Process) -> None:
    """With all that it started: its descendants may have left its group, and its group may have lost their parents."""
    family = [process]
    with suppress(psutil.Error):
        family += process.children(recursive=True)
    if process.is_running() or not psutil.pid_exists(process.pid):  # or else the number is another's by now
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.Error):
            member.kill()


def _received(stream: BinaryIO) -> Any:
    header = stream.read(LENGTH.size)
    return pickle.loads(stream.read(*LENGTH.unpack(header))) if header else None


def _serve(control: socket.socket) -> None:
    """Until the run closes `control`, which it also does by dying."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # a scheduler tells every process, but the run finishes its step
        signal.signal(number, lambda *_: None)
    with control.makefile("rb") as stream:
        sys.path[:], sys.argv[:], pickled = _received(stream)
    tools, problems = {}, {}
    for name, data in pickled.items():
        try:
            tools[name] = pickle.loads(data)
        except BaseException as error:
            problems[name] = f"loading it there raised {error!r}"
    backends = sys.modules.get("jax._src.xla_bridge")
    if threading.active_count() > 1 or (backends and backends.backends_are_initialized()):
        problems = dict.fromkeys(pickled, "loading the tools starts threads, which a fork would lose")
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # what is left are an allocator's or BLAS's threads
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended workers are reaped
    try:
        control.sendall(framed(problems))
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                _flush()
                if os.fork() == 0:
                    try:
                        control.close()
                        _work(connection, tools)
                    finally:
                        os._exit(0)
    finally:
        for child in psutil.Process().children():
            kill(child)


def _work(connection: socket.socket, tools: dict[str, Callable[..., Any]]) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # a pool relies on it
    connection.set_inheritable(False)
    if random := sys.modules.get("numpy.random"):  # or every worker would draw the same numbers
        random.seed()
    connection.sendall(framed(os.getpid()))
    stream, runner = connection.makefile("rb"), asyncio.Runner()
    while call := _received(stream):
        name, arguments = call
        outcome: str | Raised
        try:
            result = tools[name](**pickle.loads(arguments))
            outcome = as_text(runner.get_loop().run_until_complete(result) if inspect.isawaitable(result) else result)
        except BaseException as error:
            outcome = raised(error)
        _flush()
        connection.sendall(framed(outcome))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


if __name__ == "__main__":
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
