"""Several steps' batches in the making at once. One thread takes turns among them, so all hosts keep in step.

The clock decides whose turn it is. It never decides which weights sample a batch, or at which step an error is raised.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rlhfjax.errors import UserError
from rlhfjax.runs.job import Stopwatch
from rlhfjax.sampling import Weights
from rlhfjax.sampling.waiting import Steps, on_all_hosts, wait_for_any
from rlhfjax.tasks.attempts import Collected


@dataclass(eq=False)
class Order:
    """For one step's batch."""

    step: int
    version: int
    """The step whose weights sample it."""
    weights: Weights | None
    """None once they are no longer needed."""
    phase: str = "sampling"
    collected: Collected | None = None
    result: Any = None
    error: BaseException | None = None


class Overlap:
    def __init__(self, fill: Callable[[Order], Steps[Any]]) -> None:
        self._fill = fill
        self.orders: dict[int, Order] = {}
        self._under_way: dict[Order, Steps[Any]] = {}
        self.tool_seconds = 0.0
        """How long nothing could be done, because all that was being sampled waited for tools."""

    def place(self, order: Order) -> None:
        self.orders[order.step], self._under_way[order] = order, self._fill(order)

    def until(self, order: Order, is_ready: Callable[[], object], watch: Stopwatch) -> None:
        """Raises that order's error. Any later order's waits until its own step."""
        while not (order.error or is_ready()):
            self._turn(watch, waits=True)
        if order.error:
            raise order.error

    def while_busy(self, watch: Stopwatch) -> None:
        """Until all that is left must wait for tools or rewards."""
        while self._turn(watch, waits=False):
            pass

    def beside(self, update: Any, watch: Stopwatch) -> float:
        """Samples while other devices compute the array `update`. Returns how long they then had nothing to do."""
        ready_at = None
        while self._is_sampling:
            is_ready = on_all_hosts(update.is_ready())
            ready_at = ready_at or (time.perf_counter() if is_ready else None)
            if not self._turn(watch, waits=not is_ready, polls=True) and is_ready:
                break
        return time.perf_counter() - ready_at if ready_at else 0.0

    def finish_sampling(self) -> None:
        """After this no order needs older weights, so a checkpoint can do without them."""
        while self._is_sampling:
            self._turn(Stopwatch(), waits=True)

    def close(self) -> None:
        for steps in self._under_way.values():
            steps.close()

    @property
    def _is_sampling(self) -> bool:
        return any(order.weights is not None for order in self._under_way)

    def _turn(self, watch: Stopwatch, waits: bool, polls: bool = False) -> bool:
        """The earliest order that can do something does. Returns whether any could."""
        awaited: list[Future[Any]] = []
        for order in [*self._under_way]:
            phase, futures = order.phase, self._advance(order)
            if futures is None:
                watch.lap(phase)
                return True
            awaited += futures
        if waits and self._under_way:
            began, phase = time.perf_counter(), next(iter(self._under_way)).phase
            wait_for_any(awaited, polls)
            self.tool_seconds += (time.perf_counter() - began) * (phase == "sampling")
            watch.lap(phase)
        return False

    def _advance(self, order: Order) -> list[Future[Any]] | None:
        try:
            return next(self._under_way[order])
        except StopIteration as end:
            order.result = end.value
        except BaseException as error:
            order.error = error
        order.weights = None
        del self._under_way[order]
        if order.error and not isinstance(order.error, UserError | OSError):  # only those come on all hosts at once
            raise order.error
        return None
