"""Work that can wait for the background without holding up other work. All hosts take the same steps, on one thread."""

from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import numpy as np

from rlhfjax.parallel.hosts import all_gather_hosts

Result = TypeVar("Result")
Steps = Generator[list[Future[Any]] | None, None, Result]
"""It yields None when it has done something. When no host can do anything, it yields what this one waits for."""
POLLING_SECONDS = 0.05
"""A wait is short: it keeps the other hosts, and Python leaves a signal that comes as it begins until it ends."""


def on_all_hosts(holds: bool) -> bool:
    return bool(all_gather_hosts(np.array([holds])).all())


def until_done(futures: list[Future[Any]]) -> Steps[None]:
    while not on_all_hosts(all(future.done() for future in futures)):
        yield [future for future in futures if not future.done()]


def wait_for_any(futures: Iterable[Future[Any]]) -> None:
    wait(futures, POLLING_SECONDS, FIRST_COMPLETED)


def to_the_end(steps: Steps[Result]) -> Result:
    try:
        while True:
            if (futures := next(steps)) is not None:
                wait_for_any(futures)
    except StopIteration as end:
        result: Result = end.value
        return result
    finally:
        steps.close()
