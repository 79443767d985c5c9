"""Sampling for callers who come and go, and who may go on from any earlier reply, as often as they like.

The first call to go on from a reply takes over its cache. A later one, or one whose cache had to make room, samples the
earlier turns again with their own keys. That gives the very same cache, so the order of arrival changes no bit.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlhfjax.sampling.lanes import Lane, Request, Sequence, Stop
from rlhfjax.sampling.sampler import Sampler
from rlhfjax.sampling.scheduler import Schedule, Waiting, lane_rows
from rlhfjax.sampling.slots import NOWHERE, Weights
from rlhfjax.sampling.trajectories import Observation, Trajectory

NARROWEST_PROMPT = 32
TOKENS_PER_PREFILL = {"cpu": 256, "gpu": 4096, "tpu": 4096}
"""Unless one prompt is longer. A prefill costs as much when only one prompt has arrived."""
_UNREAD = NOWHERE // 2
"""Plus its padded width, the source of a sequence whose prompt no prefill has read."""


def prompt_width(length: int, limit: int) -> int:
    """One of 32, 48, 64, 96 and so on. It follows from the prompt alone, and never from what arrived with it."""
    power = max(1 << (length - 1).bit_length(), NARROWEST_PROMPT)
    return min(power * 3 // 4 if power > NARROWEST_PROMPT and length <= power * 3 // 4 else power, limit)


@dataclass(eq=False)
class Call:
    """For one turn: the first of a sequence, or the one after its `parent`'s."""

    row: int
    """Of this host's. It chooses the lane."""
    prompt: list[int]
    parent: "Call | None"
    observation: Observation
    key: np.ndarray
    stop: Stop | None
    report: Callable[[np.ndarray], None] | None = None
    """Is given the response's tokens whenever there are more."""
    trajectory: Trajectory | None = None
    """Its answer: the whole sequence, up to the end of this turn or to a pause."""
    is_dropped: bool = False
    """Set by the caller, who wants neither its answer nor to go on from it."""
    answered_by: object = None


class Callers(Protocol):
    def take(self) -> list[Call]:
        """The new calls. It is called after each of the sampler's programs, and can then read the answers."""

    def awaited(self) -> list[Future[Any]]:
        """One of these is done when `take` has more to do. There are none once no more calls are to be answered."""


class OpenSchedule(Schedule):
    is_open = True

    def __init__(
        self, sampler: Sampler, weights: Weights, callers: Callers, rows: int, width: int, version: int, pauses: bool
    ) -> None:
        """For `rows` callers on this host, whose prompts are no longer than `width`."""
        super().__init__(sampler, weights, [[None] * rows], width, 1, version, pauses)
        self._callers, self._lane_rows = callers, lane_rows(rows, len(self.lanes), 1)
        self._turns: dict[Sequence, list[Call]] = {}
        """The one that each sequence is sampling, and those that follow."""
        self._parked: dict[Call, Sequence] = {}
        self._prefilled: dict[tuple[Any, ...], Sequence] = {}
        """By lane and prompt, a new sequence whose prefill may still be held."""
        self._mark = object()

    def blank(self) -> Trajectory:
        """One with no tokens, whose arrays are like those of the others."""
        record = self._decoded([None] * sum(len(lane.slots) for lane in self.lanes))
        empty = type(record)(*(None if x is None else x[0, :0] for x in record))
        routing = None if record.routing is None else np.zeros_like(record.routing[0, :1])
        kept = None if record.kept is None else np.zeros((0, 2), np.uint32)
        return Trajectory([0], routing, empty._replace(kept=kept), False, versions=np.zeros(0, np.int32))

    def _awaited(self) -> list[Future[Any]]:
        return self._callers.awaited()

    def _take_answers(self) -> None:
        for call in self._callers.take():
            self._begin(call)
        for call in [call for call in self._parked if call.is_dropped]:
            self._evict(call)
        for lane in self.lanes:
            if lane.queue and None not in lane.slots and not self._to_swap_out(lane, self.decodes):
                in_slots = (call for call, x in self._parked.items() if x in lane.slots)
                if oldest := next(in_slots, None):
                    self._evict(oldest)

    def _evict(self, call: Call) -> None:
        sequence = self._parked.pop(call)
        self.waiting.pop(sequence).lane.release(sequence)

    def _begin(self, call: Call) -> None:
        lane = self.lanes[call.row // self._lane_rows]
        if call.parent and (sequence := self._parked.pop(call.parent, None)):
            del self.waiting[sequence]
            self._turns[sequence] = [call]
            return self._go_on(lane, sequence)
        turns = [call]
        while turns[0].parent and turns[0].parent.answered_by is self._mark:
            turns.insert(0, turns[0].parent)
        first, so_far = turns[0], None
        if first.parent and first.parent.trajectory:  # other weights sampled it, so it is only read
            so_far = first.parent.trajectory._replace(paused=first.observation)
        request = Request(call.prompt, first.key, first.observation.turn_end, so_far=so_far, stop=first.stop)
        unread = _UNREAD + prompt_width(len(call.prompt), self.width)
        sequence = Sequence(request, 0, unread, 0, self.sampler.sampling.max_new_tokens, self.budget)
        if (twin := self._prefilled.get((lane, *call.prompt))) and twin.source in self.prefills:
            sequence.source, sequence.source_row = twin.source, twin.source_row
            sequence.prompt_routing = twin.prompt_routing if so_far is None else so_far.prompt_routing
        self._turns[sequence] = turns
        lane.queue.append(sequence)

    def _go_on(self, lane: Lane, sequence: Sequence) -> None:
        call = self._turns[sequence][0]
        sequence.request = sequence.request._replace(key=call.key, stop=call.stop)
        sequence.begin_turn(*call.observation)
        if not sequence.budget:
            lane.pause(sequence)
            self._answer(sequence)
        elif sequence.slot is None:
            lane.queue.append(sequence)

    def _admit(self, number: int) -> None:
        """Prompts that nothing has read become a source first. Equal ones are read once."""
        if number < _UNREAD:
            return super()._admit(number)
        width, source = number - _UNREAD, next(self.source_numbers)
        count = min(max(TOKENS_PER_PREFILL[self.programs.platform] // width, 1), self.capacity.slots)
        self._prefilled = {key: x for key, x in self._prefilled.items() if x.source in self.prefills}
        for lane in self.lanes:
            rows: dict[tuple[int, ...], int] = {}
            for x in (x for x in lane.queue if x.source == number):
                if (row := rows.setdefault(tuple(x.request.prompt), len(rows))) < count:
                    x.source, x.source_row = source, row
                    self._prefilled |= {} if x.request.so_far else {(lane, *x.request.prompt): x}
        self._prefill(source, count, width)

    def _after_decoding(self, lane: Lane, sequence: Sequence) -> None:
        call, *later = self._turns[sequence]
        if (later or [call])[-1].is_dropped:
            del self._turns[sequence]
            return lane.release(sequence)
        super()._after_decoding(lane, sequence)
        if sequence.is_paused and sequence in self._turns:
            self._answer(sequence)
        elif call.report and call.trajectory is None:
            call.report(sequence.response().tokens)

    def _end_turn(self, lane: Lane, sequence: Sequence) -> None:
        call, *later = self._turns[sequence]
        if not later:
            self._parked[call], self.waiting[sequence] = sequence, Waiting(Future(), lane, self.decodes)
            return self._answer(sequence)
        assert call.trajectory
        self._turns[sequence] = later
        if np.array_equal(sequence.response().tokens, call.trajectory.response.tokens):
            return self._go_on(lane, sequence)
        # Only kernels that do not repeat can lead here. The tokens that the caller saw are then read instead.
        lane.release(sequence)
        del self._turns[sequence]
        assert later[-1].parent
        later[-1].parent.answered_by = None
        self._begin(later[-1])

    def _answer(self, sequence: Sequence) -> None:
        call = self._turns.pop(sequence)[-1]
        call.trajectory, call.answered_by = sequence.trajectory(self.version), self._mark
