"""Ctrl-C, SIGTERM and a hang-up let the step under way finish, and never leave an environment open."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlhfjax.reports.console import complain

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_usual: dict[int, Any] = {}
"""The handlers that ours stand in for."""
_cleanups: list[Callable[[], None]] = []
_forking = threading.local()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first signal sets the event. A second acts as usual."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def restore() -> None:
        while _usual:
            number, handler = _usual.popitem()
            signal.signal(number, handler or signal.SIG_DFL)
        _stand_in_for_default()

    def defer(number: int, _: Any) -> None:
        restore()  # first, or a second signal that follows the event would be deferred too
        interrupted.set()
        acknowledge(number)

    with _acknowledging() as acknowledge:
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                _usual[number] = signal.signal(number, defer)
        try:
            yield interrupted
        finally:
            restore()


@contextmanager
def before_a_fatal_signal(clean_up: Callable[[], None]) -> Iterator[None]:
    """A signal that ends the process unwinds nothing, so `clean_up` is called first."""
    _cleanups.append(clean_up)
    _stand_in_for_default()
    try:
        yield
    finally:
        if clean_up in _cleanups:  # a forked child has none
            _cleanups.remove(clean_up)
        _stand_in_for_default()


def _stand_in_for_default() -> None:
    """Only while there is something to clean up, since a handler of ours must wait for XLA."""
    for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) in (signal.SIG_DFL, _clean_up_and_end):
            signal.signal(number, _clean_up_and_end if _cleanups else signal.SIG_DFL)


def _clean_up_and_end(number: int, _: Any) -> None:
    signal.signal(number, signal.SIG_DFL)
    cleanups, _cleanups[:] = [*_cleanups], []  # one may leave the context of another
    try:
        for clean_up in cleanups:
            clean_up()
    finally:
        signal.raise_signal(number)


@contextmanager
def _acknowledging() -> Iterator[Callable[[int], object]]:
    """No handler runs while XLA compiles or computes, but Python writes the signal's number to a socket at once."""
    receiver, sender = socket.socketpair()

    def listen() -> None:
        while number := receiver.recv(1):
            if number[0] in SIGNALS:
                return complain("Stopping after this step, to save. A second signal stops without saving.")

    with receiver, sender:
        sender.setblocking(False)
        (listener := threading.Thread(target=listen, daemon=True)).start()
        earlier = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        try:
            yield lambda number: sender.send(bytes([number]))  # in case an event loop has taken the socket's place
        finally:
            signal.set_wakeup_fd(earlier)
            sender.shutdown(socket.SHUT_WR)
            listener.join()


# A pool ends its workers with SIGTERM, so a forked child must not defer it. Python drops a signal that comes just after
# the fork, so it is blocked until the child has its usual handler back.
def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if signal.SIGTERM in _usual:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, _usual.pop(signal.SIGTERM) or signal.SIG_DFL)
    if _cleanups:
        _cleanups.clear()
        _stand_in_for_default()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
