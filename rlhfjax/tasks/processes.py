"""Runs function tools in other processes, since only a process can be ended whatever it is doing."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import cloudpickle
import psutil

from rlhfjax.errors import first_line
from rlhfjax.tasks import tool_server
from rlhfjax.tasks.arguments import ArgumentError
from rlhfjax.tasks.tool_server import LENGTH, Raised, framed, kill
from rlhfjax.tasks.tools import Tool
from rlhfjax.tasks.workers import TimedOutError, Worker
from rlhfjax.user_code.importing import origin

MOST_WORKERS = 256
"""Each takes a file descriptor, of which a process often has 1,024."""
LOADING_SECONDS = 600
EXIT_SECONDS = 5


class CrashedError(Exception):
    """A call has no outcome, because its process died or could not be started."""


class _Process(NamedTuple):
    process: psutil.Process
    connection: socket.socket


class ToolProcesses:
    """Nothing starts before the first call. Calls are made on the event loop."""

    def __init__(self, tools: dict[str, Tool], timeout: float | None, tell: Callable[[str], None]) -> None:
        self._tools, self._timeout, self._tell, self._folder = tools, timeout, tell, os.getcwd()
        self._server: subprocess.Popen[bytes] | None = None
        self._idle: list[_Process] = []
        self._on_threads: set[str] = set()
        self._starting, self._places = asyncio.Lock(), asyncio.Semaphore(MOST_WORKERS)
        self._open = ExitStack()
        weakref.finalize(self, self._open.close)

    def close(self) -> None:
        self._open.close()

    async def call(self, name: str, arguments: dict[str, Any]) -> str | Raised:
        """The wait for a process does not count towards the limit on time."""
        async with self._places:
            try:
                if worker := await self._worker(name):
                    return await self._call_in(worker, name, arguments)
            except (OSError, EOFError, psutil.Error) as error:
                raise CrashedError(first_line(error)) from error
            return await Worker(self._timeout).outcome(self._tools[name], arguments)

    async def _call_in(self, worker: _Process, name: str, arguments: dict[str, Any]) -> str | Raised:
        try:
            pickled = _pickled(arguments, self._tools[name])
        except Exception as error:  # as of a list that is nested too deeply
            self._idle.append(worker)
            raise ArgumentError(first_line(error)) from None
        try:
            async with asyncio.timeout(self._timeout):
                await _send(worker.connection, (name, pickled))
                outcome = await _receive(worker.connection)
        except BaseException as error:
            kill(worker.process)
            worker.connection.close()
            if isinstance(error, TimeoutError):
                raise TimedOutError from None
            raise
        self._idle.append(worker)
        return outcome

    async def _worker(self, name: str) -> _Process | None:
        """None for a tool that cannot leave this process."""
        async with self._starting:
            if name not in self._on_threads and (self._server is None or self._server.poll() is not None):
                await self._start_server()
            if name in self._on_threads:
                return None
            while self._idle:
                if (worker := self._idle.pop()).process.is_running():
                    return worker
                worker.connection.close()
            ours, theirs = socket.socketpair()
            with ExitStack() as unless_started:
                unless_started.enter_context(ours).setblocking(False)
                with theirs:
                    socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                worker = _Process(psutil.Process(await _receive(ours)), ours)
                unless_started.pop_all()
            return worker

    async def _start_server(self) -> None:
        self.close()
        pickled, problems = {}, {}
        for name, tool in self._tools.items():
            try:
                pickled[name] = _pickled(_ByName(tool) if origin(tool) else tool, tool)
            except Exception as error:  # each object has its own way to refuse
                problems[name] = first_line(error)
        if pickled:
            try:
                async with asyncio.timeout(LOADING_SECONDS):
                    self._spawn()
                    await _send(self._control, (sys.path, sys.argv, pickled))
                    problems |= await _receive(self._control)
            except BaseException:
                self.close()
                raise
        for name in sorted(problems.keys() - self._on_threads):
            self._on_threads.add(name)
            self._tell(
                f"The tool {name} cannot run in a process of its own: {problems[name]}. It runs on a thread, where "
                "--tool-timeout cannot end a call that is inside compiled code."
            )

    def _spawn(self) -> None:
        self._control, theirs = socket.socketpair()
        self._open.enter_context(self._control).setblocking(False)
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", tool_server.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=self._folder,
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # the accelerators are the run's
                start_new_session=True,  # Ctrl-C lets the step finish, with its calls
            )
        self._open.callback(_stop, self._server, self._control, self._idle)


def _stop(server: subprocess.Popen[bytes], control: socket.socket, idle: list[_Process]) -> None:
    with suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)
    try:
        server.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        kill(psutil.Process(server.pid))
        server.wait()
    while idle:
        idle.pop().connection.close()


class _ByName:
    """Unpickles as a file's tool. That file is imported again, so it may hold what cannot be pickled."""

    def __init__(self, tool: Tool) -> None:
        self._origin: Any = origin(tool)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._origin


def _pickled(value: Any, tool: Tool) -> bytes:
    """A tool that was given from Python takes along its module's globals as they are now, and not as on import."""
    module = sys.modules.get(tool.__module__)
    with ExitStack() as stack:
        if module and not origin(tool) and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


async def _send(connection: socket.socket, message: Any) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, framed(message))


async def _receive(connection: socket.socket) -> Any:
    async def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(connection, min(size - len(data), 2**20))):
                raise EOFError("its process died")
            data += part
        return data

    return pickle.loads(await read(*LENGTH.unpack(await read(LENGTH.size))))
