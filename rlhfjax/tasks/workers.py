"""Runs a user's calls on a thread, one at a time, and limits their time as far as a thread allows."""

import asyncio
import ctypes
import faulthandler
import inspect
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from rlhfjax.tasks.tool_server import Raised, as_text, raised
from rlhfjax.user_code import event_loop

STOPPING_SECONDS = 1.0
"""How long an interrupted call may take to unwind."""
FROZEN_SECONDS = 30.0
_watched_calls: list[None] = []


class TimedOutError(Exception):
    """Apart from TimeoutError, which a tool may raise itself."""


class CallError(Exception):
    """Holds what a user's call raised, which may be a SystemExit or StopIteration that asyncio cannot carry."""

    def __init__(self, cause: BaseException) -> None:
        self.cause = cause


class _Interrupted(BaseException):
    """Not an Exception, which the call might catch."""


class Call:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function, self._lock, self._is_interrupted = function, threading.Lock(), False
        self._thread: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self.outcome: Future[tuple[Any, BaseException | None]] = Future()

    def run(self) -> None:
        """The thread waits for an async function too, which runs on the event loop. So no next call can overlap it."""
        try:
            try:
                self._thread = threading.get_ident()
                if self._is_interrupted:
                    raise _Interrupted
                result = self._function()
            finally:
                with self._lock:
                    self._thread = None
            outcome = event_loop.start(self._awaited(result)).result() if inspect.isawaitable(result) else result, None
        except BaseException as error:
            self.outcome.set_result((None, error))
        else:
            self.outcome.set_result(outcome)

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        self._task = asyncio.current_task()
        if self._is_interrupted and self._task:
            self._task.cancel()
        return await awaitable

    def interrupt(self) -> None:
        """From the event loop. A thread gets the exception at its next line of Python."""
        if self._is_interrupted:
            return
        with self._lock:
            self._is_interrupted = True
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(_Interrupted))
        if self._task:
            self._task.cancel()

    async def ends_within(self, seconds: float | None) -> bool:
        if not self.outcome.done():
            await asyncio.wait([asyncio.wrap_future(self.outcome)], timeout=seconds)
        return self.outcome.done()


class Worker:
    """One thread for a series of calls, since what they hold, such as an SQLite connection, may be bound to it.

    Unlike an executor's, the thread is a daemon: a call that never returns cannot keep the process alive.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._latest: Call | None = None
        threading.Thread(target=_serve, args=[self._calls], name="rlhfjax-tool", daemon=True).start()
        self.retire = weakref.finalize(self, self._calls.put, None)
        """Ends the thread after the calls that it has."""

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.outcome.done()

    def submit(self, function: Callable[[], Any]) -> Call:
        self._latest = Call(function)
        self._calls.put(self._latest)
        return self._latest

    async def call(self, function: Callable[[], Any]) -> Any:
        """Raises TimedOutError or CallError."""
        with ending_if_frozen(self._timeout):
            call = self.submit(function)
            if not await call.ends_within(self._timeout):
                await self.interrupt()
                raise TimedOutError
        result, error = call.outcome.result()
        if error is not None:
            raise CallError(error)
        return result

    async def outcome(self, tool: Callable[..., Any], arguments: dict[str, Any]) -> str | Raised:
        """As a tool's process gives it."""
        try:
            result = await self.call(partial(tool, **arguments))
        except CallError as error:
            return raised(error.cause)
        try:
            return as_text(result)
        except Exception as error:
            return raised(error)

    async def interrupt(self) -> None:
        if self._latest is not None:
            self._latest.interrupt()
            await self._latest.ends_within(STOPPING_SECONDS)


def _serve(calls: SimpleQueue[Call | None]) -> None:
    while call := calls.get():
        call.run()
        del call  # it may hold the worker, which ends this thread by being collected


@contextmanager
def ending_if_frozen(timeout: float | None) -> Iterator[None]:
    """A call that keeps the GIL stops all Python, signal handlers included. faulthandler's timer needs no GIL.

    It prints each thread's stack and ends the process, if no call has begun or ended for longer than any may take.
    """

    def rewind() -> None:
        if _watched_calls and timeout is not None and sys.__stderr__:
            faulthandler.dump_traceback_later(timeout + FROZEN_SECONDS, exit=True, file=sys.__stderr__)
        else:
            faulthandler.cancel_dump_traceback_later()

    _watched_calls.append(None)
    rewind()
    try:
        yield
    finally:
        _watched_calls.pop()
        rewind()
