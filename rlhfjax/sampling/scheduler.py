"""Continuous batching: a finished sequence's slot goes to the next request, and one that waits holds no one up.

A slot is a row of the cache. A lane is the slots that one host fills on one shard of the devices. A source holds caches
outside the slots: prompts that were prefilled, or sequences that were swapped out.

Again and again, the hosts run the first of admit, swap out, extend, compact and decode that any lane needs. When tools
answer decides that order, and never the shape of a program that a token passes through. So it changes no bit.
"""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from rlhfjax.errors import UserError
from rlhfjax.parallel.hosts import all_gather_hosts, fail_together
from rlhfjax.sampling.lanes import Lane, Request, Sequence
from rlhfjax.sampling.slots import NOWHERE, Cursors, Slots, Weights
from rlhfjax.sampling.trajectories import TokenRecord, Trajectory, padded_prompts
from rlhfjax.sampling.waiting import Steps

if TYPE_CHECKING:
    from rlhfjax.sampling.sampler import Sampler

STEPS_PER_CALL = {"cpu": (8, 2), "gpu": (32, 8), "tpu": (32, 8)}
"""The decode steps between two syncs with the host: usually, and where a request or a tool may be waiting."""
EXTEND_SHAPES = {"cpu": ((4, 16), (1, 128)), "gpu": ((16, 32), (2, 512)), "tpu": ((16, 32), (2, 512))}
"""The sequences, and the tokens of each, in one pass over observations: for short ones, and for long ones."""
MOST_PREFILLS_HELD = 2
"""It bounds their memory when one lane runs ahead of another."""


def lane_rows(rows: int, lanes: int, group: int) -> int:
    """Each lane's share of a batch. Where it cannot be even, a lane may take a quarter more to keep a group's rows."""
    if rows % lanes == 0:
        return rows // lanes
    shares = (part * math.ceil(rows / (lanes * part)) for part in range(group, 0, -1) if group % part == 0)
    return next(share for share in shares if share <= 1.25 * math.ceil(rows / lanes))


class _Needs(NamedTuple):
    """Of one host; or once gathered, with an entry for each host."""

    has_failed: Any
    source: Any
    """The lowest number of one that a lane can admit from, or `NOWHERE`."""
    swap: Any
    extend: Any
    """The lowest index of a shape that an observation waits for, or `NOWHERE`."""
    decode: Any
    running: Any
    """The most sequences in one lane's slots."""
    queued: Any
    waiting: Any


class Waiting(NamedTuple):
    answer: Future[Any]
    lane: Lane
    since: int
    """The number of calls of `decode` before it began to wait."""


class Schedule:
    """One call of `Sampler.steps`."""

    is_open = False
    """Whether requests may arrive later, with turns and stops of their own."""

    def __init__(
        self,
        sampler: "Sampler",
        weights: Weights,
        batches: list[list[Request | None]],
        width: int,
        group: int,
        version: int,
        pauses: bool,
    ) -> None:
        self.sampler, self.programs, self.weights, self.width = sampler, sampler.programs, weights, width
        rows, longest = lane_rows(len(batches[0]), len(self.programs.own_lanes), group), sampler.sampling.max_new_tokens
        group, self.stops = math.gcd(group, rows), sampler.sampling.stops(sampler.policy)
        self.version, self.budget = version, (pauses and sampler.pause_after) or longest
        requests = {(number, i): x for number, batch in enumerate(batches) for i, x in enumerate(batch) if x}
        prompts = {(number, i // group): x.prompt for (number, i), x in requests.items()}
        differs = any(x.prompt != prompts[number, i // group] for (number, i), x in requests.items())
        has_turns, has_stops = (
            self.is_open or any(getattr(x, name) for x in requests.values()) for name in ("responder", "stop")
        )
        any_differs, has_turns, self.has_stops = _of_hosts([differs, has_turns, has_stops]).any(0)
        group = 1 if any_differs else group
        capacity = self.capacity = sampler.capacity(rows, group, width)

        self.sequences: list[Sequence] = []
        queues: list[list[Sequence]] = [[] for _ in self.programs.own_lanes]
        numbered: list[dict[tuple[int, int], int]] = [{} for _ in queues]
        for (number, i), request in requests.items():
            prompt = numbered[i // rows].setdefault((number, i // group), len(numbered[i // rows]))
            self.sequences.append(Sequence(request, prompt, *divmod(prompt, capacity.prefilled), longest, self.budget))
            queues[i // rows].append(self.sequences[-1])
        places = (number % self.programs.lanes_per_shard for number in self.programs.own_lanes)
        self.lanes = [Lane(queue, capacity, place) for queue, place in zip(queues, places, strict=True)]
        self.prefills: dict[int, Slots] = {}
        self.swapped: dict[int, Slots] = {}
        self.source_numbers = itertools.count(rows * len(batches))  # after those of these prompts' prefills
        self.waiting: dict[Sequence, Waiting] = {}
        self.decodes, self.bytes_per_swap = 0, 0
        self.error: Exception | None = None

        platform = self.programs.platform
        self.steps_per_call = STEPS_PER_CALL[platform][
            bool(has_turns or self.has_stops or capacity.slots < rows or sampler.pause_after)
        ]
        self.extend_shapes = [(min(n, capacity.slots), min(size, longest)) for n, size in EXTEND_SHAPES[platform]]
        # Another number of slots rounds differently, and with tools the clock would decide when to change it.
        self.smaller_counts = [] if has_turns else capacity.slot_counts(longest)[1:]
        self.no_key = np.zeros(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape, np.uint32)
        lanes = np.zeros(len(self.lanes), np.int32)
        empty, _ = self.programs.empty(self.weights, None, lanes, capacity=self.capacity, width=width)
        self.slots = _moved(empty, "device")  # committed, as after a swap, or every program would compile twice

    def steps(self) -> Steps[list[Trajectory]]:
        try:
            while True:
                needs = _Needs(*_of_hosts(self._needs()).T)
                if self._act(needs):
                    yield None
                elif needs.waiting.any():
                    yield self._awaited()
                else:
                    return [x.trajectory(self.version) for x in self.sequences]
                with self._deferring_errors():
                    self._take_answers()
        finally:
            for waiting in self.waiting.values():
                waiting.answer.cancel()

    def _awaited(self) -> list[Future[Any]]:
        return [x.answer for x in self.waiting.values()]

    def _needs(self) -> _Needs:
        running = [x for lane in self.lanes for x in lane.running]
        can_decode = any(map(self._can_decode, running))
        return _Needs(
            has_failed=self.error is not None,
            source=min(map(self._next_source, self.lanes)),
            # A quick tool gets one call of `decode` in which to answer.
            swap=any(self._to_swap_out(lane, self.decodes - can_decode) for lane in self.lanes),
            extend=min((self._extend_shape(x) for x in running if x.unread), default=NOWHERE),
            decode=can_decode,
            running=max(len(lane.running) for lane in self.lanes),
            queued=any(lane.queue for lane in self.lanes),
            waiting=bool(self._awaited()),
        )

    def _act(self, needs: _Needs) -> bool:
        """Returns whether there was anything to compute."""
        fitting = [n for n in self.smaller_counts if needs.running.max() <= n < len(self.lanes[0].slots)]
        if needs.has_failed.any():
            with fail_together():
                if self.error:
                    raise self.error
        elif needs.source.min() < NOWHERE:
            self._admit(int(needs.source.min()))
        elif needs.swap.any():
            self._swap_out()
        elif needs.extend.min() < NOWHERE:
            self._extend(needs.extend.min())
        elif needs.decode.any() and fitting and not needs.queued.any():
            self._compact(fitting[-1])
        elif needs.decode.any():
            self._decode()
        else:
            return False
        return True

    def _can_decode(self, sequence: Sequence | None) -> bool:
        return sequence is not None and not sequence.unread and sequence not in self.waiting

    def _next_source(self, lane: Lane) -> int:
        """That of the first queued sequence which can have a slot now."""
        may_prefill = len(self.prefills) < MOST_PREFILLS_HELD
        at_hand = (x for x in lane.queue if may_prefill or x.source in self.prefills or x.source in self.swapped)
        return next((x.source for x in at_hand if lane.free_seats(x)), NOWHERE) if None in lane.slots else NOWHERE

    def _admit(self, number: int) -> None:
        """Forks sequences from that source into free slots."""
        if number in self.swapped:
            source, shape = _moved(self.swapped[number], "device"), (1, 1)
        else:
            if number not in self.prefills:
                self._prefill(number, self.capacity.prefilled, self.width)
            source = self.prefills[number]
            shape = source.hidden.shape[1] // self.programs.lanes_per_shard, self.capacity.seats
        slots, seats = np.full((2, len(self.lanes), *shape), NOWHERE, np.int32)
        for i, lane in enumerate(self.lanes):
            members = sorted((x for x in lane.queue if x.source == number), key=lambda x: x.source_row)
            for row, alike in itertools.groupby(members, lambda x: x.source_row):
                sequences = list(alike)
                for copy, (sequence, seat) in enumerate(zip(sequences, lane.free_seats(sequences[0]), strict=False)):
                    lane.admit(sequence, seat)
                    slots[i, row, copy], seats[i, row, copy] = lane.shard_slot(sequence), lane.shard_seat(sequence)
        places = slots.reshape(-1, shape[1]), seats.reshape(-1, shape[1])
        self.slots, _ = self.programs.admit(None, self.slots, places, source)
        self._drop_unneeded_sources()

    def _drop_unneeded_sources(self) -> None:
        held = [(sources, number) for sources in (self.prefills, self.swapped) for number in sources]
        needed = {x.source for x in itertools.chain(self.waiting, *(y.queue for y in self.lanes)) if x.slot is None}
        flags = np.pad([number in needed for _, number in held], (0, -len(held) % 256))  # few shapes compile
        for (sources, number), is_needed in zip(held, _of_hosts(flags).any(0), strict=False):
            if not is_needed:
                del sources[number]

    def _prefill(self, number: int, count: int, width: int) -> None:
        """Of `count` prompts in each lane, when the first of the lanes needs it."""
        members = [[x for x in lane.queue if x.source == number] for lane in self.lanes]
        by_row = [{x.source_row: x.request.prompt for x in own} for own in members]
        prompts = [own.get(row, [0]) for own in by_row for row in range(count)]
        self.prefills[number], routing = self.programs.prefill(self.weights, None, padded_prompts(prompts, width))
        for i, own in enumerate(members if routing is not None else ()):
            for sequence in (x for x in own if x.prompt_routing is None):
                sequence.prompt_routing = routing[i * count + sequence.source_row, -len(sequence.request.prompt) :]

    def _to_swap_out(self, lane: Lane, waiting_since: int) -> Sequence | None:
        """One that waits in a slot which another needs."""
        if not lane.queue or len(self.swapped) * self.bytes_per_swap >= self.sampler.swap_bytes:
            return None
        return next((x for x in lane.running if x in self.waiting and self.waiting[x].since <= waiting_since), None)

    def _swap_out(self) -> None:
        number, chosen = next(self.source_numbers), np.full(len(self.lanes), NOWHERE, np.int32)
        for i, lane in enumerate(self.lanes):
            if sequence := self._to_swap_out(lane, self.decodes):
                chosen[i], sequence.source, sequence.source_row = lane.shard_slot(sequence), number, 0
                lane.release(sequence)
        taken, _ = self.programs.take(None, self.slots, chosen, shares_prompts=False)
        self.swapped[number] = _moved(taken, "pinned_host")
        self.bytes_per_swap = sum(shard.data.nbytes for x in jax.tree.leaves(taken) for shard in x.addressable_shards)

    def _extend_shape(self, sequence: Sequence) -> int:
        return int(len(sequence.unread) > 2 * self.extend_shapes[0][1])

    def _extend(self, shape: int) -> None:
        (count, size), lanes = self.extend_shapes[shape], len(self.lanes)
        chosen, tokens = np.full(lanes * count, NOWHERE, np.int32), np.zeros((lanes * count, size), np.int32)
        counts, readers = np.zeros_like(chosen), {}
        for i, lane in enumerate(self.lanes):
            own = [x for x in lane.running if x.unread and self._extend_shape(x) == shape]
            for row, x in enumerate(own[:count], i * count):
                readers[row], chosen[row], counts[row] = x, lane.shard_slot(x), min(len(x.unread), size)
                tokens[row, : counts[row]] = x.unread[:size]
        self.slots, routing = self.programs.extend(self.weights, self.slots, (chosen, tokens, counts))
        for row, sequence in readers.items():
            sequence.append_observed(counts[row], None if routing is None else routing[row, : counts[row]])

    def _compact(self, count: int) -> None:
        chosen = np.full((len(self.lanes), count), NOWHERE, np.int32)
        for own, lane in zip(chosen, self.lanes, strict=True):
            own[: len(lane.running)] = list(map(lane.shard_slot, lane.running))
            lane.compact(count)
        self.slots, _ = self.programs.take(None, self.slots, chosen.ravel(), shares_prompts=True)

    def _decoded(self, in_slots: list[Sequence | None]) -> TokenRecord:
        cursors = Cursors(
            np.stack([x.request.key if x else self.no_key for x in in_slots]),
            *np.array([(x.length, x.end) if x else (0, 0) for x in in_slots], np.int32).T,
        )._replace(halts=np.stack(list(map(self._halts, self.lanes))) if self.has_stops else None)
        self.slots, record = self.programs.decode(self.weights, self.slots, cursors, steps=self.steps_per_call)
        return cast(TokenRecord, record)

    def _decode(self) -> None:
        in_slots = [(lane, x if self._can_decode(x) else None) for lane in self.lanes for x in lane.slots]
        record = self._decoded([x for _, x in in_slots])
        self.decodes += 1
        for slot, ((lane, sequence), count) in enumerate(zip(in_slots, record.mask.sum(1), strict=True)):
            if sequence:
                sequence.append_sampled(type(record)(*(None if x is None else x[slot, :count] for x in record)))
                sequence.has_ended = bool(record.tokens[slot, count - 1] in self.stops) or (
                    sequence.length > self.sampler.sampling.min_new_tokens and sequence.meets_its_stop()
                )
                self._after_decoding(lane, sequence)

    def _halts(self, lane: Lane) -> np.ndarray:
        stops = {x.request.stop for x in lane.running if x.request.stop}
        return np.any([np.zeros(self.sampler.policy.vocab_size, bool), *(x.last_tokens for x in stops)], 0)

    def _after_decoding(self, lane: Lane, sequence: Sequence) -> None:
        if sequence.has_ended or sequence.length == sequence.turn_end:
            self._end_turn(lane, sequence)
        elif not sequence.budget:
            lane.pause(sequence)

    def _end_turn(self, lane: Lane, sequence: Sequence) -> None:
        if sequence.request.responder is None:
            return lane.release(sequence)
        with self._deferring_errors():
            answer = sequence.request.responder.end_turn(sequence.response().tokens.tolist())
            self.waiting[sequence] = Waiting(answer, lane, self.decodes)

    def _take_answers(self) -> None:
        for sequence in [x for x, waiting in self.waiting.items() if waiting.answer.done()]:
            assert sequence.request.responder
            answer, lane, _ = self.waiting.pop(sequence)
            if observation := sequence.request.responder.observe(answer.result()):
                sequence.begin_turn(*observation)
                if not sequence.budget:
                    lane.pause(sequence)
                elif sequence.slot is None:
                    lane.queue.append(sequence)
            else:
                lane.release(sequence)

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Until the hosts next agree, so that all stop together."""
        try:
            yield
        except (UserError, OSError) as error:
            self.error = self.error or error


def _of_hosts(numbers: Any) -> Any:
    """`[hosts, numbers]`."""
    return all_gather_hosts(np.array([numbers], np.int32))


def _moved(slots: Slots, memory: str) -> Slots:
    moved: Slots = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory)), slots)
    return moved
