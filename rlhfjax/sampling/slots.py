"""The sampler's pure functions, on one device's slots. The scheduler and `generate` both compose them.

A sequence in a slot has read all of its tokens, and holds the hidden state that its next one is drawn from. So it can
go on, wait, read an observation or move elsewhere, whatever the other slots do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Cache, CachedModel, Params, Policy
from rlhfjax.core.sampling import draw_tokens, log_partition, policy_logits, truncate
from rlhfjax.core.values import head_values
from rlhfjax.parallel.sharding import platform
from rlhfjax.parallel.shards import any_while_decoding
from rlhfjax.sampling.own_caches import cached_model
from rlhfjax.sampling.settings import Sampling, allowed_at, is_stop
from rlhfjax.sampling.trajectories import Prompts, TokenRecord

NOWHERE = 2**30
"""An index past the end of any array. What is written there is dropped."""
MOST_PREFILLED = 16_384
"""Tokens at once, unless one prompt is longer. More would take memory and be no faster."""
SHORTEST_COMPACTED = 33
"""With a lower limit on responses, compiling the model again for fewer slots takes longer than it saves."""
FEWEST_SLOTS = {"cpu": 1, "tpu": 8, "gpu": 8}
MOST_HALVINGS = 3
ROWS_DRAWN_AT_ONCE = 32
"""Top-k and top-p pass over the logits many times, so those should fit in a chip's fast memory."""
GPU_BITS_A_PASS = 3
"""On a GPU the launches would cost more. It draws all rows at once, and tries several thresholds in each pass."""


def _largest_divisor(whole: int, most: int) -> int:
    return max(size for size in range(1, max(most, 1) + 1) if whole % size == 0)


class Capacity(NamedTuple):
    """The sizes of one device's cache."""

    slots: int
    prompts: int
    """Those that it stores."""
    seats: int
    """Of each prompt: how many sequences can continue it. With as many seats as slots, slot i has seat i."""
    prefilled: int
    """The prompts that are prefilled at once."""

    @classmethod
    def of(cls, rows: int, group: int, slots: int | None, width: int) -> Self:
        """For `rows` sequences, of which each `group` adjacent ones have one prompt of that padded `width`."""
        slots, group = min(slots or rows, rows), math.gcd(group, rows)
        group = group if slots == rows else _largest_divisor(group, slots // 2)
        # Twice the prompts that full slots need, since a group's last sequence keeps its prompt.
        prompts = slots if group == 1 else -(-min(2 * slots, rows) // group)
        at_once = prompts if slots == rows else slots // group // 4  # more would leave slots idle for longer
        return cls(slots, prompts, group, _largest_divisor(rows // group, min(at_once, MOST_PREFILLED // width)))

    def slot_counts(self, max_new_tokens: int) -> list[int]:
        """Those that decoding is compiled for: all, and then half as many each time, for when sequences have ended."""
        halves = [self.slots >> n for n in range(1, MOST_HALVINGS + 1) if max_new_tokens >= SHORTEST_COMPACTED]
        return [self.slots, *(count for count in halves if count >= FEWEST_SLOTS[platform()])]


class Weights(NamedTuple):
    model: Params
    value_head: Params = None


class Slots(NamedTuple):
    """The sampler's whole state. Prompts that have been prefilled, and sequences that were taken out, are one too."""

    cache: Cache
    hidden: jax.Array
    """`[slots, D]`."""

    def take(self, slots: jax.Array, *, shares_prompts: bool = False) -> "Slots":
        return Slots(self.cache.take(slots, shares_prompts=shares_prompts), self.hidden.at[slots].get(mode="clip"))

    def put(self, other: "Slots", slots: jax.Array, seats: jax.Array | None) -> "Slots":
        """Forks each of the other's sequences into its `slots`, `[sequences, copies]`. See `Cache.put`."""
        hidden = self.hidden.at[slots].set(other.hidden[:, None], mode="drop")
        return Slots(self.cache.put(other.cache, slots, seats), hidden)


class Cursors(NamedTuple):
    """What each slot is to sample. A slot whose length has reached its end sits still."""

    keys: Any
    lengths: Any
    """Of the response so far. A token depends on its sequence's key and on this."""
    ends: Any
    halts: Any = None
    """`[lanes, V]`, true at tokens after which a slot sits still, so that the host can look at its text."""

    @property
    def is_active(self) -> Any:
        return self.lengths < self.ends


@dataclass(frozen=True)
class SlotFunctions:
    policy: Policy
    sampling: Sampling
    rows_wait: bool = False
    """Whether a slot that has sat still may go on."""
    top_tokens: int = 0
    """How many of the likeliest tokens are recorded at each place."""

    @cached_property
    def model(self) -> CachedModel:
        return cached_model(self.policy, self.sampling.max_new_tokens, self.rows_wait)

    def empty(self, weights: Weights, capacity: Capacity, width: int) -> Slots:
        row = Prompts(jnp.zeros((1, width), int), jnp.ones((1, width), bool))
        (cache, hidden), _ = jax.eval_shape(lambda: self.prefill(weights, row, self.sampling.max_new_tokens))
        cache = cache.emptied(capacity.slots, capacity.prompts, capacity.seats)
        return Slots(cache, jnp.zeros((capacity.slots, hidden.shape[1]), hidden.dtype))

    def prefill(self, weights: Weights, prompts: Prompts, more_tokens: int = 0) -> tuple[Slots, Any]:
        """Of left-padded prompts, with their routing."""
        with jax.named_scope("prefill"):
            hidden, cache, routing = self.model.prefill(weights.model, prompts.tokens, prompts.mask, more_tokens)
        return Slots(cache, hidden), routing

    def extend(self, weights: Weights, slots: Slots, tokens: jax.Array, counts: jax.Array) -> tuple[Slots, Any]:
        """Each slot reads the first `counts` of its `tokens`, `[slots, width]`. Returns their routing too."""
        hidden, cache, routing = self.model.extend(weights.model, slots.cache, tokens, counts)
        return Slots(cache, jnp.where(counts[:, None] > 0, hidden, slots.hidden)), routing

    def step(self, weights: Weights, slots: Slots, cursors: Cursors) -> tuple[Slots, Cursors, TokenRecord]:
        """Each active slot draws one token, and reads it."""
        is_active, logits = cursors.is_active, self.policy.logits(weights.model, slots.hidden)
        tokens, logprobs, entropy, kept, *top = self._draw(cursors.keys, cursors.lengths, logits)
        values = None if weights.value_head is None else head_values(weights.value_head, slots.hidden)
        slots, routing = self.extend(weights, slots, tokens[:, None], is_active.astype(int))
        halts = is_stop(self.policy, self.sampling, tokens)
        ends = jnp.where(halts if cursors.halts is None else halts | cursors.halts[:, tokens].any(0), 0, cursors.ends)
        record = TokenRecord(
            tokens, is_active, logprobs, entropy, values, kept, jax.tree.map(lambda x: x[:, 0], routing), *top
        )
        return slots, cursors._replace(lengths=cursors.lengths + is_active, ends=ends), record

    def blank_record(self, weights: Weights, slots: Slots, cursors: Cursors, rows: int, columns: int) -> TokenRecord:
        shapes: TokenRecord = jax.eval_shape(self.step, weights, slots, cursors)[2]
        blank: TokenRecord = jax.tree.map(lambda x: jnp.zeros((rows, columns, *x.shape[1:]), x.dtype), shapes)
        return blank

    def decode(
        self,
        weights: Weights,
        start: tuple[Slots, Cursors, TokenRecord],
        rows: jax.Array,
        first_column: jax.Array | int,
        goes_on: Callable[[Cursors], jax.Array],
        scope: str = "decode",
    ) -> tuple[Slots, Cursors, TokenRecord]:
        """The token loop. A slot writes its token t to its one of the record's `rows`, at t - `first_column`."""

        def next_token(now: tuple[Slots, Cursors, TokenRecord]) -> tuple[Slots, Cursors, TokenRecord]:
            slots, cursors, record = now
            place = jnp.where(cursors.is_active, rows, NOWHERE), cursors.lengths - first_column
            slots, cursors, drawn = self.step(weights, slots, cursors)
            return slots, cursors, jax.tree.map(lambda x, new: x.at[place].set(new, mode="drop"), record, drawn)

        with jax.named_scope(scope):
            return jax.lax.while_loop(lambda now: any_while_decoding(goes_on(now[1])), next_token, start)

    def _draw(self, keys: jax.Array, places: jax.Array, logits: jax.Array) -> Any:
        sampling, is_gpu = self.sampling, platform() == "gpu"

        def of_row(row: tuple[jax.Array, ...]) -> tuple[Any, ...]:
            key, place, logits = row
            is_allowed, kept = allowed_at(self.policy, sampling, place[None], None), None
            logits = policy_logits(logits[None], sampling.temperature, is_allowed)[0]
            if sampling.records_kept:
                top_p = sampling.top_p if sampling.top_p < 1 else None
                allowed = truncate(logits, sampling.top_k, top_p, GPU_BITS_A_PASS if is_gpu else 1)
                logits, kept = (
                    jnp.where(allowed, logits, -jnp.inf),
                    jnp.packbits(jnp.pad(allowed, (0, -len(allowed) % 32))),
                )
            drawn = *draw_tokens(jax.random.fold_in(key, place), logits), kept
            if not self.top_tokens:
                return drawn
            top_logits, top_tokens = jax.lax.top_k(logits, min(self.top_tokens, len(logits)))
            return *drawn, top_tokens, top_logits - log_partition(logits)

        at_once = _largest_divisor(len(logits), ROWS_DRAWN_AT_ONCE)
        if is_gpu or at_once == len(logits) or at_once < ROWS_DRAWN_AT_ONCE // 4:
            return jax.vmap(of_row)((keys, places, logits))
        return jax.lax.map(of_row, (keys, places, logits), batch_size=at_once)
