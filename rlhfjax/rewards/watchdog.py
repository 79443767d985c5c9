"""Watches reward functions as they run: says where a slow one is, and ends one that is stuck."""

import faulthandler
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from types import FrameType
from typing import Any

from rlhfjax.errors import PACKAGE_FOLDER, UserError, require, users_line

SLOW_SECONDS = 60.0


class _TimedOut(BaseException):
    """Not an Exception, which a reward might catch."""


Current = Callable[[], tuple[str, FrameType | None]]
"""Gives the reward that is under way, and its coroutine's frame if it is async."""
Tell = Callable[[str], None]


def _checker(current: Current, timeout: float | None, tell: Tell) -> Callable[[int, FrameType | None], None]:
    """A signal handler, which raises once the time is up."""
    began, next_notice, stuck_at = time.monotonic(), SLOW_SECONDS, ""

    def check(_: int, frame: FrameType | None) -> None:
        nonlocal next_notice, stuck_at
        elapsed, (name, waiting) = time.monotonic() - began, current()
        if timeout is not None and elapsed >= timeout:
            stuck_at = stuck_at or _place(waiting or frame)  # a second tick may come as the first one's error unwinds
            remedy = "Mend it, or raise the limit, and run again."
            raise _TimedOut(f"The reward {name} passed --reward-timeout {timeout:g}{stuck_at}. {remedy}")
        if elapsed >= next_notice:
            next_notice *= 2
            tell(f"The reward {name} has taken {elapsed:.0f} s{_place(waiting or frame)}. --reward-timeout ends waits.")

    return check


def watched_in_background(work: Callable[[], Any], current: Current, timeout: float | None, tell: Tell) -> Future[Any]:
    """On a thread of its own. One that passes its time is given up, and cannot keep the process alive."""
    outcome: Future[Any] = Future()
    check = _checker(current, timeout, tell)

    def run() -> None:
        with suppress(InvalidStateError):
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    def watch() -> None:
        try:
            while not wait([outcome], min(timeout or 1, 1)).done:
                check(0, sys._current_frames().get(worker.ident or 0))
        except _TimedOut as error:
            with suppress(InvalidStateError):
                outcome.set_exception(UserError(str(error)))

    (worker := threading.Thread(target=run, name="rlhfjax-reward", daemon=True)).start()
    threading.Thread(target=watch, daemon=True).start()
    return outcome


@contextmanager
def watched(current: Current, timeout: float | None, tell: Tell) -> Iterator[None]:
    """On this thread."""
    can_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")
    require(can_signal or timeout is None, "--reward-timeout needs the main thread, on Linux or macOS.")
    check = _checker(current, timeout, tell)
    try:
        with ExitStack() as stack:
            if not faulthandler.is_enabled() and sys.__stderr__:  # so that a crash in C names the reward's line
                faulthandler.enable(sys.__stderr__)
                stack.callback(faulthandler.disable)
            if can_signal:
                stack.enter_context(_ticking(check, min(SLOW_SECONDS, timeout or math.inf)))
            yield
    except _TimedOut as error:
        raise UserError(str(error)) from None


@contextmanager
def _ticking(handler: Callable[[int, FrameType | None], None], delay: float) -> Iterator[None]:
    """Each second after `delay`. SIGALRM is left to the rewards, which often set alarms of their own.

    A thread reaches code that sleeps or waits. A CPU timer reaches code that never lets a thread run, as a regex does.
    """
    done, handling, main = threading.Event(), threading.Lock(), threading.get_ident()

    def tick() -> None:
        wait = delay
        while not done.wait(wait):
            signal.pthread_kill(main, signal.SIGVTALRM)
            wait = 1

    def on_tick(number: int, frame: FrameType | None) -> None:
        if not done.is_set() and handling.acquire(blocking=False):
            try:
                handler(number, frame)
            finally:
                handling.release()

    usual = signal.signal(signal.SIGVTALRM, on_tick)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, delay, 1)
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        ticker.join()
        # By default a tick that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, usual or signal.SIG_IGN)


def _place(frame: FrameType | None) -> str:
    """The user's line on the way to `frame`, and the function that it waits for."""
    # One tick may interrupt another, and then finds the handler's frames above the reward's.
    frames = list(takewhile(lambda x: (x.filename, x.name) != (__file__, "on_tick"), traceback.extract_stack(frame)))
    called = frames[max((i + 1 for i, x in enumerate(frames) if x.filename.startswith(PACKAGE_FOLDER)), default=0) :]
    line = users_line(called)
    return line if not line or line == users_line(called[-1:]) else f"{line}, inside {called[-1].name}"
