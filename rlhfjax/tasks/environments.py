"""The life of one instance of a user's environment: it is made, called one call at a time, and closed once."""

import atexit
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlhfjax.tasks import open_env
from rlhfjax.tasks.workers import Worker, ending_if_frozen
from rlhfjax.user_code import event_loop, import_function

_unclosed: dict["Instance", float | None] = {}
"""With the limit on each one's calls. Whoever takes an instance out of here closes it."""


def load_environment(source: str | Callable[[], Any] | None) -> Callable[[], Any] | None:
    """What makes an instance, from file.py:Class or openenv:MODULE:CLASS."""
    if not isinstance(source, str):
        return source
    is_open_env = source.startswith(open_env.PREFIX)
    return open_env.open_env_factory(source) if is_open_env else import_function("--environment", source)


class Instance:
    def __init__(self, factory: Callable[[], Any], timeout: float | None) -> None:
        self._factory, self._timeout = factory, timeout
        self.worker = Worker(timeout)
        self.environment: Any = None
        self.is_closing = False

    def make(self) -> None:
        """On the worker, so that one which is ready only after the limit is closed too."""
        self.environment = self._factory()
        _unclosed[self] = self._timeout

    async def close(self) -> BaseException | None:
        """Returns what went wrong. After a call that cannot be interrupted, `close` runs when that returns."""
        if self.is_closing:
            return None
        self.is_closing = True
        await self.worker.interrupt()
        is_stuck, closing = self.worker.is_busy, self.worker.submit(self._close_once)
        self.worker.retire()
        if is_stuck:
            return None
        with ending_if_frozen(self._timeout):
            has_ended = await closing.ends_within(self._timeout)
        return closing.outcome.result()[1] if has_ended else TimeoutError("it passed --tool-timeout")

    def _close_once(self) -> Any:
        try:
            del _unclosed[self]
        except KeyError:
            return None
        close = getattr(self.environment, "close", None)
        return close() if callable(close) else None


@atexit.register
def close_abandoned() -> None:
    """As the process ends, a call that is still stuck will never return, and its sandbox must not be left behind."""
    for instance, timeout in list(_unclosed.items()):
        with suppress(Exception), ending_if_frozen(timeout):
            if inspect.iscoroutine(result := instance._close_once()):
                event_loop.start(result).result(timeout)
