"""The KV cache. A prompt is stored once for all the rows that continue it, and each row has a length of its own."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.parallel.sharding import constrain, platform

KeysValues = tuple[jax.Array, jax.Array]
SMALLEST_BLOCK = 64


def columns_per_read(columns: int, column_bytes: float, width: int) -> int:
    """The columns that decoding reads at a time, of a layer's keys and values in a model of that `width`.

    On an accelerator each turn of the loop has a fixed cost, so a block grows while the half of it that is read in
    vain stays below about a twelfth of the layer's weights.
    """
    block = min(SMALLEST_BLOCK, columns)
    while platform() != "cpu" and columns % (2 * block) == 0 and 2 * block * column_bytes <= 4 * width**2:
        block *= 2
    return block


def whole_blocks(columns: int) -> int:
    return columns if columns <= SMALLEST_BLOCK else columns + -columns % SMALLEST_BLOCK


def _pad_columns(keys_values: KeysValues, before: int, after: int) -> KeysValues:
    return jax.tree.map(
        lambda x: constrain(jnp.pad(x, [(0, 0)] * 3 + [(before, after), (0, 0)]), "heads", None, None), keys_values
    )


class LayerStack(NamedTuple):
    """The keys and values of layers of one kind, each `[layers, prompts or rows, heads, columns, head size]`."""

    prompt: KeysValues
    """Left-padded. With a sliding window, only as much of its end as that."""
    response: KeysValues
    """Token t lies in column t modulo the columns, so layers with a sliding window need hold no more than that."""


class KVCache(struct.PyTreeNode):
    """A `protocols.Cache` of keys and values."""

    stacks: tuple[LayerStack, ...]
    prompt_lengths: jax.Array
    """`[prompts]`."""
    lengths: jax.Array
    """`[rows]`, the tokens stored after the prompt."""
    seats: jax.Array | None = None
    """`[rows]`. Prompt p has the seats from p * group. None seats row r in r."""
    group: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def prefilled(
        cls,
        prompts: Sequence[KeysValues],
        mask: jax.Array,
        more_tokens: int,
        windows: Sequence[int | None] = (None,),
        first: KeysValues | None = None,
    ) -> Self:
        """From each stack's prompts, with columns for `more_tokens`. A decoder's start token is `first`."""
        stored = 0 if first is None else 1

        def stack(prompt: KeysValues, window: int | None) -> LayerStack:
            width, columns = (min(size, window or size) for size in (mask.shape[1], stored + more_tokens))
            prompt = jax.tree.map(lambda x: x[..., -width:, :], prompt)
            response = first or jax.tree.map(lambda x: x[..., :0, :], prompt)
            return LayerStack(
                _pad_columns(prompt, whole_blocks(width) - width, 0),
                _pad_columns(response, 0, whole_blocks(columns) - stored),
            )

        return cls(tuple(map(stack, prompts, windows)), mask.sum(-1), jnp.full(len(mask), stored, int))

    @property
    def prompt_of_row(self) -> jax.Array:
        return (jnp.arange(len(self.lengths)) if self.seats is None else self.seats) // self.group

    def positions(self, mask: jax.Array) -> jax.Array:
        """`[rows * width]`, of a decoder's next tokens. Those under the `mask` have 0."""
        first = self.prompt_lengths.at[self.prompt_of_row].get(mode="clip") + self.lengths
        return jnp.where(mask, first[:, None] + jnp.arange(mask.shape[1]), 0).ravel()

    def extended(self, counts: jax.Array, *new: KeysValues) -> Self:
        """With more tokens, written in place. `new` is `[layers, rows * width, heads, head size]` for each stack."""

        def written(stored: jax.Array, tokens: jax.Array) -> jax.Array:
            tokens, capacity = tokens.reshape(len(tokens), len(counts), -1, *tokens.shape[2:]), stored.shape[-2]
            layers, rows, offsets, heads = jnp.indices(tokens.shape[:4], sparse=True)
            stays = (offsets < counts[rows]) & (offsets >= counts[rows] - capacity)
            columns = jnp.where(stays, (self.lengths[rows] + offsets) % capacity, capacity + offsets)
            return stored.at[layers, rows, heads, columns].set(tokens, unique_indices=True, mode="drop")

        stacks = (
            s._replace(response=jax.tree.map(written, s.response, x)) for s, x in zip(self.stacks, new, strict=True)
        )
        return self.replace(stacks=tuple(stacks), lengths=self.lengths + counts)

    def emptied(self, slots: int, prompts: int, group: int) -> Self:
        def zeros(keys_values: KeysValues, count: int) -> KeysValues:
            empty = jax.tree.map(lambda x: jnp.zeros((x.shape[0], count, *x.shape[2:]), x.dtype), keys_values)
            return _pad_columns(empty, 0, 0)

        return self.replace(
            stacks=tuple(LayerStack(zeros(s.prompt, prompts), zeros(s.response, slots)) for s in self.stacks),
            prompt_lengths=jnp.zeros(prompts, int),
            lengths=jnp.zeros(slots, int),
            seats=None if slots == prompts * group else jnp.zeros(slots, int),
            group=group,
        )

    def take(self, rows: jax.Array, *, shares_prompts: bool = False) -> Self:
        def taken(keys_values: KeysValues, indices: jax.Array) -> KeysValues:
            return _pad_columns(jax.tree.map(lambda x: x.at[:, indices].get(mode="clip"), keys_values), 0, 0)

        rows = jnp.minimum(rows, len(self.lengths) - 1)
        stacks, lengths = [s._replace(response=taken(s.response, rows)) for s in self.stacks], self.lengths[rows]
        if shares_prompts and self.group > 1:
            seats = rows if self.seats is None else self.seats[rows]
            return self.replace(stacks=tuple(stacks), lengths=lengths, seats=seats)
        prompts = self.prompt_of_row[rows]
        stacks = [s._replace(prompt=taken(s.prompt, prompts)) for s in stacks]
        return type(self)(tuple(stacks), self.prompt_lengths[prompts], lengths)

    def put(self, other: Self, rows: jax.Array, seats: jax.Array | None) -> Self:
        def placed(stored: KeysValues, given: KeysValues, places: jax.Array) -> KeysValues:
            def one(old: jax.Array, new: jax.Array) -> jax.Array:
                return old.at[:, places, :, : new.shape[-2]].set(new[:, :, None], mode="drop")

            return _pad_columns(jax.tree.map(one, stored, given), 0, 0)

        pairs = list(zip(self.stacks, other.stacks, strict=True))
        stacks = tuple(old._replace(response=placed(old.response, new.response, rows)) for old, new in pairs)
        cache = self.replace(stacks=stacks, lengths=self.lengths.at[rows].set(other.lengths[:, None], mode="drop"))
        if seats is None:
            return cache
        prompts = seats[:, :1] // self.group
        return cache.replace(
            stacks=tuple(
                stack._replace(prompt=placed(old.prompt, new.prompt, prompts))
                for stack, (old, new) in zip(stacks, pairs, strict=True)
            ),
            prompt_lengths=self.prompt_lengths.at[prompts].set(other.prompt_lengths[:, None], mode="drop"),
            seats=None if self.seats is None else self.seats.at[rows].set(seats, mode="drop"),
        )
