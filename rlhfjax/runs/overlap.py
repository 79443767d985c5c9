"""Several steps' batches in the making at once. One thread takes turns among them, so all hosts keep in step.

The clock decides whose turn it is. It never decides which weights sample a batch, or at which step an error is raised.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from rlhfjax.errors import UserError
from rlhfjax.rewards.responses import Scores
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
    phase: Literal["sampling", "scoring"] = "sampling"
    collected: list[Collected] = field(default_factory=list)
    """One for each round of dynamic sampling, as are the `scores`."""
    scores: list[Scores] = field(default_factory=list)
    result: Any = None
    error: BaseException | None = None


class Overlap:
    def __init__(self, fill: Callable[[Order], Steps[Any]]) -> None:
        self._fill = fill
        self._under_way: dict[Order, Steps[Any]] = {}
        self.tool_seconds = 0.0
        """How long nothing could be done, because all that was being sampled waited for tools."""

    def add(self, order: Order) -> None:
        self._under_way[order] = self._fill(order)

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

    def beside(self, update: Any, watch: Stopwatch, may_score: bool) -> float:
        """Samples while other devices compute the array `update`. Returns how long they then had nothing to do.

        Scoring that needs those devices would hold this thread until the update is done.
        """
        ready_at = None
        while orders := [x for x in self._under_way if x.phase == "sampling" or (may_score and x.weights)]:
            is_ready = on_all_hosts(update.is_ready())
            ready_at = ready_at or (time.perf_counter() if is_ready else None)
            if not self._turn(watch, waits=not is_ready, among=orders) and is_ready:
                break
        return time.perf_counter() - ready_at if ready_at else 0.0

    def finish_sampling(self) -> None:
        """After this no order needs older weights, so a checkpoint can do without them."""
        while any(order.weights for order in self._under_way):
            self._turn(Stopwatch(), waits=True)

    def close(self) -> None:
        for steps in self._under_way.values():
            steps.close()

    def _turn(self, watch: Stopwatch, waits: bool, among: list[Order] | None = None) -> bool:
        """The earliest order that can do something does. Returns whether any could."""
        orders, awaited = among or [*self._under_way], list[Future[Any]]()
        for order in orders:
            phase, futures = order.phase, self._advance(order)
            if futures is None:
                watch.lap(phase)
                return True
            awaited += futures
        if waits and orders:
            began, phase = time.perf_counter(), orders[0].phase
            wait_for_any(awaited)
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
