"""What the scheduler knows of each sequence, and which slots and seats the sequences of a lane hold."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rlhfjax.errors import require
from rlhfjax.sampling.slots import Capacity
from rlhfjax.sampling.trajectories import TokenRecord, Trajectory, sparse_kept


class Observation(NamedTuple):
    tokens: list[int]
    turn_end: int
    """The length of the response, with these tokens, at which the next turn is cut."""


class Responder(Protocol):
    """The other side of an episode. Both methods are called on the scheduler's thread, and must not wait."""

    def end_turn(self, response: list[int]) -> Future[Any]:
        """Starts on the answer to the model's turn. `response` is all that follows the prompt."""

    def observe(self, answer: Any) -> Observation | None:
        """From the future's result. None ends the episode."""


class Request(NamedTuple):
    prompt: list[int]
    key: np.ndarray
    """Raw key data. The tokens depend on it, the prompt and the observations alone."""
    turn_end: int
    """The most tokens in the first turn."""
    responder: Responder | None = None
    """Without one, the first turn is the last."""


@dataclass(eq=False)
class Sequence:
    request: Request
    prompt_number: int
    """Those of a lane that have the same can share their prompt's cache."""
    source: int
    """While it has no slot, the number of the source that holds its cache."""
    source_row: int
    max_new_tokens: int
    slot: int | None = None
    seat: int = 0
    length: int = 0
    """Of the response, as far as the model has read it."""
    pieces: list[TokenRecord] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    prompt_routing: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.begin_turn([], self.request.turn_end)

    def begin_turn(self, observation: list[int], turn_end: int) -> None:
        start = self.length + len(observation)
        require(start < turn_end <= self.max_new_tokens, f"A turn from token {start} cannot end at {turn_end}.")
        self.unread, self.turn_end = list(observation), turn_end

    def append_sampled(self, piece: TokenRecord) -> None:
        if piece.kept is not None:
            self.kept.append(sparse_kept(piece.kept, self.length))
        self.pieces.append(piece._replace(kept=None))
        self.length += len(piece.tokens)

    def append_observed(self, count: int, routing: np.ndarray | None) -> None:
        """The model has read that many tokens of the observation."""
        blank: TokenRecord = jax.tree.map(lambda x: np.zeros(count, x.dtype), self.pieces[0])
        self.pieces.append(blank._replace(tokens=np.array(self.unread[:count], blank.tokens.dtype), routing=routing))
        self.length += count
        del self.unread[:count]

    def response(self) -> TokenRecord:
        self.pieces = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.pieces)]
        return self.pieces[0]

    def trajectory(self, stops: tuple[int, ...]) -> Trajectory:
        response = self.response()._replace(kept=np.concatenate(self.kept) if self.kept else None)
        return Trajectory(self.request.prompt, self.prompt_routing, response, response.tokens[-1] in stops)


class Lane:
    def __init__(self, sequences: list[Sequence], capacity: Capacity, place_in_shard: int) -> None:
        self.sequences, self._place_in_shard = sequences, place_in_shard
        self.queue = list(sequences)
        """Those that need a slot, in the order in which they came to."""
        self.slots: list[Sequence | None] = [None] * capacity.slots
        self._seats = np.full((capacity.prompts, capacity.seats), -1)
        """The prompt number of the sequence in each seat, or -1."""

    @property
    def running(self) -> list[Sequence]:
        return [sequence for sequence in self.slots if sequence]

    def shard_slot(self, sequence: Sequence) -> int:
        assert sequence.slot is not None
        return self._place_in_shard * len(self.slots) + sequence.slot

    def shard_seat(self, sequence: Sequence) -> int:
        return self._place_in_shard * self._seats.size + sequence.seat

    def free_seats(self, sequence: Sequence) -> list[int]:
        """Of one stored prompt: the sequence's own, or else an unused one. There are no more than free slots."""
        is_free, is_own = self._seats < 0, self._seats == sequence.prompt_number
        usable = (is_free | is_own).all(1) & is_free.any(1)
        shared = usable & is_own.any(1)
        prompt = np.argmax(shared if shared.any() else usable)
        seats = prompt * is_free.shape[1] + np.flatnonzero(is_free[prompt] & usable[prompt])
        return list(seats[: self.slots.count(None)])

    def admit(self, sequence: Sequence, seat: int) -> None:
        self.queue.remove(sequence)
        seats_are_slots = self._seats.size == len(self.slots)
        sequence.seat, sequence.slot = seat, seat if seats_are_slots else self.slots.index(None)
        self.slots[sequence.slot], self._seats.flat[seat] = sequence, sequence.prompt_number

    def release(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.slots[sequence.slot], self._seats.flat[sequence.seat], sequence.slot = None, -1, None

    def compact(self, count: int) -> None:
        """The running sequences move to the first of `count` slots. No other can be admitted after that."""
        self.slots = [*self.running, *[None] * count][:count]
        for slot, sequence in enumerate(self.running):
            sequence.slot = slot
