"""Continuous batching: a finished sequence's slot goes to the next request, and one that waits holds no one up.

The scheduler repeats one thing: it does the first of admit, swap out, extend, compact and decode that any lane of any
host needs. When tools answer decides the order, and never the shape of a program that a token passes through. So it
changes no bit of a trajectory.
"""

import itertools
import math
import time
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from rlhfjax.core.protocols import Policy
from rlhfjax.errors import UserError
from rlhfjax.parallel.hosts import all_gather_hosts, fail_together
from rlhfjax.sampling.lanes import Lane, Request, Sequence
from rlhfjax.sampling.programs import Programs
from rlhfjax.sampling.settings import Sampling, check_fits
from rlhfjax.sampling.slots import NOWHERE, Capacity, SlotFunctions, Slots, Turns, Weights
from rlhfjax.sampling.trajectories import Trajectory, padded_prompts

STEPS_AT_ONCE = {"cpu": 2, "gpu": 8, "tpu": 8}
"""Between two looks by the host, where a request or a tool may be waiting. A look costs an accelerator more."""
STEPS_UNWATCHED = {"cpu": 8, "gpu": 32, "tpu": 32}
READ_SHAPES = {"cpu": ((4, 16), (1, 128)), "gpu": ((16, 32), (2, 512)), "tpu": ((16, 32), (2, 512))}
"""The sequences and the tokens of each in one pass over observations: for short ones, and for long ones."""
MOST_PREFILLS_HELD = 2
"""So far may one lane run ahead of another."""
SWAP_SHARE = 0.25
"""Of the host's memory, for the caches of sequences that gave up their slots. Past it they keep them."""
HOSTS_WAIT_SECONDS = 0.05
"""All hosts run each program together, so one whose sequences all wait must not keep the others for long."""


class Sampled(NamedTuple):
    trajectories: list[Trajectory]
    idle_seconds: float
    """How long there was nothing to compute, because every unfinished sequence was waiting."""


class Sampler:
    """`slots` is the most sequences that decode at once, over all devices. `mesh` has the axes of `make_mesh`."""

    def __init__(self, policy: Policy, sampling: Sampling, mesh: Mesh | None = None, slots: int | None = None) -> None:
        self.policy, self.sampling, self.mesh = policy, sampling, mesh
        self.programs = Programs(SlotFunctions(policy, sampling), mesh)
        self.slots_per_lane = slots and max(slots // self.programs.lanes, 1)

    def sample(self, weights: Weights, requests: list[Request], width: int, group: int = 1) -> Sampled:
        """A trajectory for each of this host's requests. Every host calls it with as many, and with the same sizes.

        Prompts are padded to `width`. If each stands in `group` adjacent requests, a lane computes it once.
        """
        check_fits(self.policy, self.sampling, width)
        return _Schedule(self, weights, requests, width, group).run()


class _Needs(NamedTuple):
    """Numbers of which all hosts take the largest."""

    has_failed: int
    unneeded: int
    """`NOWHERE` less the lowest source that may no longer be needed, or 0."""
    admission: int
    """Likewise, for the sources that a lane can admit from."""
    swap: int
    short_read: int
    long_read: int
    decoding: int
    running: int
    """The most sequences in one lane's slots."""
    queued: int
    waiting: int


class _Schedule:
    """One call of `Sampler.sample`."""

    def __init__(self, sampler: Sampler, weights: Weights, requests: list[Request], width: int, group: int) -> None:
        self.programs, self.width, self.stops = sampler.programs, width, sampler.sampling.stops(sampler.policy)
        rows, longest = len(requests) // len(self.programs.own_lanes), sampler.sampling.max_new_tokens
        group = math.gcd(group, rows)
        differs = any(x.prompt != requests[i - i % group].prompt for i, x in enumerate(requests))
        any_differs, has_turns = _on_any_host(differs, any(x.responder for x in requests))
        self.group = 1 if any_differs else group
        capacity = Capacity.of(rows, self.group, sampler.slots_per_lane, width)
        self.capacity = capacity._replace(prefilled=min(capacity.prefilled, rows // self.group))

        def lane(first: int, number: int) -> Lane:
            sequences = [
                Sequence(request, i // self.group, divmod(i // self.group, self.capacity.prefilled), request.turn_end)
                for i, request in enumerate(requests[first : first + rows])
            ]
            return Lane(sequences, self.capacity, number % self.programs.lanes_per_shard)

        self.lanes = [lane(i * rows, number) for i, number in enumerate(self.programs.own_lanes)]
        self.prefills = self.lanes[0].sequences[-1].source[0] + 1
        self.sources: dict[int, Slots] = {}
        """Caches outside the slots: first the prefills, and from `prefills` on those that were swapped out."""
        self.swaps, self.maybe_unneeded = itertools.count(self.prefills), set[int]()
        self.waiting: dict[Sequence, tuple[Lane, int]] = {}
        """With the number of decoding calls before each began to."""
        self.decodes, self.swapped_bytes, self.idle_seconds = 0, 0, 0.0

        platform = jax.default_backend()
        self.steps = (STEPS_AT_ONCE if has_turns or self.capacity.slots < rows else STEPS_UNWATCHED)[platform]
        self.read_shapes = [(min(n, self.capacity.slots), min(size, longest)) for n, size in READ_SHAPES[platform]]
        # Fewer slots round otherwise, and with tools the moment at which they would do is the clock's.
        self.smaller_counts = [] if has_turns else self.capacity.slot_counts(longest)[1:]
        self.weights = self.programs.for_decoding(weights)
        lanes = np.zeros(len(self.lanes), np.int32)
        self.slots, _ = self.programs.empty(self.weights, None, lanes, capacity=self.capacity, width=width)

    def run(self) -> Sampled:
        self.error: Exception | None = None
        try:
            while self._act(_Needs(*_on_any_host(*self._needs()))):
                self._with_hosts_told(self._take_answers)
        finally:
            for sequence in self.waiting:
                assert sequence.answer
                sequence.answer.cancel()
        sequences = [sequence for lane in self.lanes for sequence in lane.sequences]
        return Sampled([sequence.trajectory(self.stops) for sequence in sequences], self.idle_seconds)

    def _needs(self) -> _Needs:
        running = [lane.running for lane in self.lanes]
        reads = {self._read_kind(x) for own in running for x in own if x.unread}
        decoding = any(x.can_decode for own in running for x in own)
        return _Needs(
            has_failed=self.error is not None,
            unneeded=NOWHERE - min(self.maybe_unneeded, default=NOWHERE),
            admission=NOWHERE - min(map(self._next_source, self.lanes)),
            swap=any(self._to_swap_out(lane, decoding) for lane in self.lanes),
            short_read=0 in reads,
            long_read=1 in reads,
            decoding=decoding,
            running=max(map(len, running)),
            queued=any(lane.queue for lane in self.lanes),
            waiting=bool(self.waiting),
        )

    def _act(self, needs: _Needs) -> bool:
        """Returns whether there was anything left to do."""
        fitting = [n for n in self.smaller_counts if needs.running <= n < len(self.lanes[0].slots)]
        if needs.has_failed:
            with fail_together():
                if self.error:
                    raise self.error
        elif needs.unneeded:
            self._drop_if_unneeded(NOWHERE - needs.unneeded)
        elif needs.admission:
            self._admit(NOWHERE - needs.admission)
        elif needs.swap:
            self._swap_out()
        elif needs.short_read or needs.long_read:
            self._read(0 if needs.short_read else 1)
        elif needs.decoding and fitting and not needs.queued:
            self._compact(fitting[-1])
        elif needs.decoding:
            self._decode()
        elif needs.waiting:
            self._wait()
        else:
            return False
        return True

    def _next_source(self, lane: Lane) -> int:
        """That of the first queued sequence which can have a slot now."""
        may_prefill = sum(number < self.prefills for number in self.sources) < MOST_PREFILLS_HELD
        at_hand = (x for x in lane.queue if may_prefill or x.source[0] in self.sources) if None in lane.slots else ()
        return next((x.source[0] for x in at_hand if lane.free_seats(x)), NOWHERE)

    def _admit(self, number: int) -> None:
        """Forks sequences from that source into free slots, which for a prefill computes it if none has yet."""
        is_prefill = number < self.prefills
        if number not in self.sources:
            self._prefill(number)
        shape = (self.capacity.prefilled, self.capacity.group) if is_prefill else (1, 1)
        slots, seats = np.full((2, len(self.lanes), *shape), NOWHERE, np.int32)
        for i, lane in enumerate(self.lanes):
            for row, alike in itertools.groupby(
                [x for x in lane.queue if x.source[0] == number], lambda x: x.source[1]
            ):
                sequences = list(alike)
                for copy, (sequence, seat) in enumerate(zip(sequences, lane.free_seats(sequences[0]), strict=False)):
                    lane.admit(sequence, seat)
                    slots[i, row, copy], seats[i, row, copy] = lane.shard_slot(sequence), lane.shard_seat(sequence)
        source = self.sources[number] if is_prefill else _moved(self.sources[number], "device")
        places = slots.reshape(-1, shape[1]), seats.reshape(-1, shape[1])
        self.slots, _ = self.programs.admit(None, self.slots, places, source)
        self._drop_if_unneeded(number)

    def _drop_if_unneeded(self, number: int) -> None:
        self.maybe_unneeded.discard(number)
        outside = itertools.chain(self.waiting, *(lane.queue for lane in self.lanes))
        if not _on_any_host(any(x.slot is None and x.source[0] == number for x in outside))[0]:
            self.sources.pop(number, None)

    def _prefill(self, number: int) -> None:
        count, members = self.capacity.prefilled, [[x for x in y.queue if x.source[0] == number] for y in self.lanes]
        prompts = [own[min(row * self.group, len(own) - 1)].request.prompt for own in members for row in range(count)]
        self.sources[number], routing = self.programs.prefill(self.weights, None, padded_prompts(prompts, self.width))
        for i, own in enumerate(members if routing is not None else ()):
            for sequence in own:
                sequence.prompt_routing = routing[i * count + sequence.source[1], -len(sequence.request.prompt) :]

    def _to_swap_out(self, lane: Lane, is_decoding: bool) -> Sequence | None:
        """One that waits in a slot which another needs. A quick tool gets one call of decoding to answer in."""
        swapped = sum(number >= self.prefills for number in self.sources)
        if (
            not lane.queue
            or not self.waiting
            or swapped * self.swapped_bytes > SWAP_SHARE * psutil.virtual_memory().total
        ):
            return None
        return next(
            (x for x in lane.running if x.answer and self.waiting[x][1] < self.decodes + (not is_decoding)), None
        )

    def _swap_out(self) -> None:
        number, chosen = next(self.swaps), np.full(len(self.lanes), NOWHERE, np.int32)
        for i, lane in enumerate(self.lanes):
            if sequence := self._to_swap_out(lane, is_decoding=False):
                chosen[i], sequence.source = lane.shard_slot(sequence), (number, 0)
                lane.release(sequence)
        taken, _ = self.programs.take(None, self.slots, chosen, shares_prompts=False)
        self.sources[number] = _moved(taken, "pinned_host")
        self.swapped_bytes = sum(shard.data.nbytes for x in jax.tree.leaves(taken) for shard in x.addressable_shards)

    def _read_kind(self, sequence: Sequence) -> int:
        return int(len(sequence.unread) > 2 * self.read_shapes[0][1])

    def _read(self, kind: int) -> None:
        """One pass over observations."""
        count, size = self.read_shapes[kind]
        chosen, tokens = (
            np.full(len(self.lanes) * count, NOWHERE, np.int32),
            np.zeros((len(self.lanes) * count, size), np.int32),
        )
        counts, readers = np.zeros_like(chosen), {}
        for i, lane in enumerate(self.lanes):
            for row, x in enumerate(
                [x for x in lane.running if x.unread and self._read_kind(x) == kind][:count], i * count
            ):
                readers[row], chosen[row], counts[row] = x, lane.shard_slot(x), min(len(x.unread), size)
                tokens[row, : counts[row]] = x.unread[:size]
        self.slots, routing = self.programs.extend(self.weights, self.slots, (chosen, tokens, counts))
        for row, sequence in readers.items():
            sequence.append_read(counts[row], None if routing is None else routing[row, : counts[row]])

    def _compact(self, count: int) -> None:
        chosen = np.full((len(self.lanes), count), NOWHERE, np.int32)
        for own, lane in zip(chosen, self.lanes, strict=True):
            own[: len(lane.running)] = list(map(lane.shard_slot, lane.running))
            lane.compact(count)
        self.slots, _ = self.programs.take(None, self.slots, chosen.ravel(), shares_prompts=True)

    def _decode(self) -> None:
        in_slots = [(lane, x if x and x.can_decode else None) for lane in self.lanes for x in lane.slots]
        any_key = self.lanes[0].sequences[0].request.key
        turns = Turns(
            np.stack([x.request.key if x else any_key for _, x in in_slots]),
            *np.array([(x.length, x.turn_end) if x else (0, 0) for _, x in in_slots], np.int32).T,
        )
        self.slots, record = self.programs.decode(self.weights, self.slots, turns, steps=self.steps)
        self.decodes += 1
        for slot, ((lane, sequence), count) in enumerate(zip(in_slots, record.mask.sum(1), strict=True)):
            if sequence:
                sequence.append(type(record)(*(None if x is None else x[slot, :count].copy() for x in record)))
                if sequence.length == sequence.turn_end or record.tokens[slot, count - 1] in self.stops:
                    self._with_hosts_told(self._end_turn, lane, sequence)

    def _end_turn(self, lane: Lane, sequence: Sequence) -> None:
        if sequence.request.responder is None:
            lane.release(sequence)
        else:
            sequence.answer = sequence.request.responder.ask(sequence.response().tokens.tolist())
            self.waiting[sequence] = lane, self.decodes

    def _take_answers(self) -> None:
        for sequence in [x for x in self.waiting if x.answer and x.answer.done()]:
            assert sequence.request.responder and sequence.answer
            observation = sequence.request.responder.observe(sequence.answer.result())
            lane, sequence.answer = self.waiting.pop(sequence)[0], None
            if observation is None:
                self.maybe_unneeded |= {sequence.source[0]} if sequence.slot is None else set()
                lane.release(sequence)
                continue
            sequence.unread, sequence.turn_end = list(observation.tokens), observation.turn_end
            if sequence.slot is None:
                lane.queue.append(sequence)

    def _wait(self) -> None:
        began, answers = time.perf_counter(), [x.answer for x in self.waiting if x.answer]
        wait(answers, None if jax.process_count() == 1 else HOSTS_WAIT_SECONDS, FIRST_COMPLETED)
        self.idle_seconds += time.perf_counter() - began

    def _with_hosts_told(self, function: Any, *arguments: Any) -> None:
        """Holds back an error in the user's code until the hosts next agree, so that all stop together."""
        try:
            function(*arguments)
        except (UserError, OSError) as error:
            self.error = self.error or error


def _on_any_host(*numbers: int) -> list[int]:
    """The largest of each."""
    largest: list[int] = all_gather_hosts(np.array([numbers], np.int32)).max(0).tolist()
    return largest


def _moved(slots: Slots, memory: str) -> Slots:
    moved: Slots = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory)), slots)
    return moved
