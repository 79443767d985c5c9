"""The scheduler's books: the sequences of one lane, and which slots and seats they hold."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rlhfjax.sampling.slots import Capacity
from rlhfjax.sampling.trajectories import TokenRecord, Trajectory


class Observation(NamedTuple):
    tokens: list[int]
    turn_end: int
    """The length of the response, with these tokens, at which the next turn is cut."""


class Responder(Protocol):
    """The other side of an episode. Both methods are called on the scheduler's thread, and must not wait."""

    def ask(self, response: list[int]) -> Future[Any]:
        """A turn has ended. `response` is all that follows the prompt."""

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
    source: tuple[int, int]
    """While it has no slot: the number of the `Slots` that hold its cache, and its row there."""
    turn_end: int
    slot: int | None = None
    seat: int = 0
    length: int = 0
    """Of the response, as far as the model has read it."""
    unread: list[int] = field(default_factory=list)
    answer: Future[Any] | None = None
    """While it waits for a tool."""
    pieces: list[TokenRecord] = field(default_factory=list)
    prompt_routing: np.ndarray | None = None

    @property
    def can_decode(self) -> bool:
        return self.answer is None and not self.unread

    def append(self, piece: TokenRecord) -> None:
        self.pieces.append(piece)
        self.length += len(piece.tokens)

    def append_read(self, count: int, routing: np.ndarray | None) -> None:
        """The model has read that many tokens of the observation."""
        blank: TokenRecord = jax.tree.map(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), self.pieces[0])
        self.append(blank._replace(tokens=np.array(self.unread[:count], blank.tokens.dtype), routing=routing))
        del self.unread[:count]

    def response(self) -> TokenRecord:
        self.pieces = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.pieces)]
        return self.pieces[0]

    def trajectory(self, stops: tuple[int, ...]) -> Trajectory:
        response = self.response()
        return Trajectory(self.request.prompt, self.prompt_routing, response, response.tokens[-1] in stops)


class Lane:
    def __init__(self, sequences: list[Sequence], capacity: Capacity, place_in_shard: int) -> None:
        self.sequences, self._place_in_shard = sequences, place_in_shard
        self.queue = list(sequences)
        """Those that need a slot, in the order in which they came to."""
        self.slots: list[Sequence | None] = [None] * capacity.slots
        self._seats = np.full((capacity.prompts, capacity.group), -1)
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
        prompt = np.argmax(usable * (1 + is_own.any(1)))
        seats = prompt * is_free.shape[1] + np.flatnonzero(is_free[prompt] & usable[prompt])
        return list(seats[: self.slots.count(None)])

    def admit(self, sequence: Sequence, seat: int) -> None:
        self.queue.remove(sequence)
        sequence.seat, sequence.slot = seat, seat if self._seats.size == len(self.slots) else self.slots.index(None)
        self.slots[sequence.slot], self._seats.flat[seat] = sequence, sequence.prompt_number

    def release(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.slots[sequence.slot], self._seats.flat[sequence.seat], sequence.slot = None, -1, None

    def compact(self, count: int) -> None:
        """The running sequences move to the first of `count` slots. No other can be admitted after that."""
        self.slots = [*self.running, *[None] * count][:count]
        for slot, sequence in enumerate(self.running):
            sequence.slot = slot
