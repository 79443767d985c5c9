"""What the scheduler knows of each sequence, and which slots and seats the sequences of a lane hold."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rlhfjax.errors import require
from rlhfjax.sampling.slots import Capacity
from rlhfjax.sampling.trajectories import Observation, TokenRecord, Trajectory, sparse_kept


class Responder(Protocol):
    """The other side of an episode. Both methods are called on the scheduler's thread, and must not wait."""

    def end_turn(self, response: list[int]) -> Future[Any]:
        """Starts on the answer to the model's turn. `response` is all that follows the prompt."""

    def observe(self, answer: Any) -> Observation | None:
        """From the future's result. None ends the episode."""


class Stop(Protocol):
    """Ends a turn by what it says, which the devices cannot know."""

    @property
    def last_tokens(self) -> np.ndarray:
        """`[V]`, true at every token that might end it."""

    def is_met(self, turn: list[int]) -> bool:
        """Whether the last of these tokens does."""


class Request(NamedTuple):
    prompt: list[int]
    key: np.ndarray
    """Raw key data. The tokens depend on it, the prompt and the observations alone."""
    turn_end: int
    """The most tokens in the first turn."""
    responder: Responder | None = None
    """Without one, the first turn is the last."""
    so_far: Trajectory | None = None
    """A paused one to go on from. Its cache is computed again."""
    stop: Stop | None = None


@dataclass(eq=False)
class Sequence:
    request: Request
    prompt_number: int
    """Those of a lane that have the same can share their prompt's cache."""
    source: int
    """While it has no slot, the number of the source that holds its cache."""
    source_row: int
    max_new_tokens: int
    budget: int
    """How many more tokens it may sample before it is paused."""
    is_paused: bool = False
    has_ended: bool = False
    """Whether its latest token ended a turn by itself."""
    slot: int | None = None
    seat: int = 0
    length: int = 0
    """Of the response, as far as the model has read it."""
    pieces: list[TokenRecord] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    prompt_routing: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._versions = np.zeros(0, np.int32)
        if (earlier := self.request.so_far) is None:
            return self.begin_turn([], self.request.turn_end)
        assert earlier.paused is not None
        self.pieces, self.prompt_routing = [earlier.response._replace(kept=None)], earlier.prompt_routing
        self.kept, self._versions = [] if earlier.response.kept is None else [earlier.response.kept], earlier.versions
        self.begin_turn(earlier.response.tokens.tolist() + earlier.paused.tokens, earlier.paused.turn_end)

    @property
    def end(self) -> int:
        """The length at which its turn ends, or it is paused."""
        return min(self.turn_end, self.length + self.budget)

    def begin_turn(self, observation: list[int], turn_end: int) -> None:
        start = self.length + len(observation)
        require(start < turn_end <= self.max_new_tokens, f"A turn from token {start} cannot end at {turn_end}.")
        self.unread, self.turn_end = list(observation), turn_end

    def append_sampled(self, piece: TokenRecord) -> None:
        if piece.kept is not None:
            self.kept.append(sparse_kept(piece.kept, self.length))
        self.pieces.append(piece._replace(kept=None))
        self.length += len(piece.tokens)
        self.budget -= len(piece.tokens)

    def meets_its_stop(self) -> bool:
        stop, response = self.request.stop, self.pieces[-1]
        if stop is None or not stop.last_tokens[response.tokens[-1]]:
            return False
        response = self.response()
        return stop.is_met(response.tokens[np.flatnonzero(~response.mask).max(initial=-1) + 1 :].tolist())

    def append_observed(self, count: int, routing: np.ndarray | None) -> None:
        """The model has read that many tokens. Those from before a pause keep what was recorded of them then."""
        new = slice(max(len(self._versions) - self.length, 0), count)
        tokens = np.array(self.unread[new], self.pieces[0].tokens.dtype)
        blank: TokenRecord = jax.tree.map(lambda x: np.zeros((len(tokens), *x.shape[1:]), x.dtype), self.pieces[0])
        self.pieces.append(blank._replace(tokens=tokens, routing=None if routing is None else routing[new]))
        self.length += count
        del self.unread[:count]

    def response(self) -> TokenRecord:
        self.pieces = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.pieces)]
        return self.pieces[0]

    def trajectory(self, version: int) -> Trajectory:
        response = self.response()._replace(kept=np.concatenate(self.kept) if self.kept else None)
        return Trajectory(
            self.request.prompt,
            self.prompt_routing,
            response,
            ended=self.has_ended and not self.is_paused,
            versions=np.pad(self._versions, (0, self.length - len(self._versions)), constant_values=version),
            paused=Observation(self.unread, self.turn_end) if self.is_paused else None,
        )


class Lane:
    def __init__(self, sequences: list[Sequence], capacity: Capacity, place_in_shard: int) -> None:
        self._place_in_shard = place_in_shard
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

    def pause(self, sequence: Sequence) -> None:
        sequence.is_paused = True
        self.release(sequence)

    def compact(self, count: int) -> None:
        """The running sequences move to the first of `count` slots. No other can be admitted after that."""
        self.slots = [*self.running, *[None] * count][:count]
        for slot, sequence in enumerate(self.running):
            sequence.slot = slot
