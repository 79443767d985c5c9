"""The KV cache. A prompt is stored once for all the rows that continue it, and each row has a length of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.parallel.sharding import constrain, platform

KeysValues = tuple[jax.Array, jax.Array]
SMALLEST_BLOCK = 64


def columns_per_read(columns: int, column_bytes: float, width: int) -> int:
    """The columns that decoding reads at a time, of a layer's keys and values in a model of that `width`.

    On a TPU each turn of the loop has a fixed cost, so a block grows while the half of it that is read in vain stays
    below about a twelfth of the layer's weights. A GPU has no loop, since it would wait for the host at each turn.
    """
    block = columns if platform() == "gpu" else min(SMALLEST_BLOCK, columns)
    while platform() == "tpu" and columns % (2 * block) == 0 and 2 * block * column_bytes <= 4 * width**2:
        block *= 2
    return block


def whole_blocks(columns: int) -> int:
    return columns if columns <= SMALLEST_BLOCK else columns + -columns % SMALLEST_BLOCK


def _by_head(tree: Any) -> Any:
    return jax.tree.map(lambda x: constrain(x, "heads", None, None), tree)


class Recurrence(NamedTuple):
    """All that a delta layer remembers of its rows. New tokens replace it, where keys and values would be added to."""

    recent: jax.Array
    """`[rows, key heads, taps - 1, channels]`, the convolution's latest inputs."""
    state: jax.Array
    """`[rows, heads, key size, value size]`, in float32."""


Memory = KeysValues | Recurrence
"""What a layer keeps of the tokens that it has read."""


class LayerCache(NamedTuple):
    """Keys and values, each `[prompts or rows, heads, columns, head size]`. The columns in use come first."""

    prompt: KeysValues
    """From its last token backwards. With a sliding window, only as many as that."""
    response: KeysValues
    """Token t lies in column t modulo the columns, so layers with a sliding window need hold no more than that."""


class KVCache(struct.PyTreeNode):
    """A `protocols.Cache` of keys and values, and of the recurrences of layers that have none."""

    layers: tuple[LayerCache, ...]
    """A recurrent layer's has an empty `prompt`, and its `Recurrence` as the `response`: each row has its own."""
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
        prompts: Sequence[Memory],
        mask: jax.Array,
        more_tokens: int,
        windows: Sequence[int | None],
        first: Sequence[KeysValues] | None = None,
    ) -> Self:
        """From each layer's left-padded prompts, with columns for `more_tokens`. A decoder's start token is `first`."""
        stored = 0 if first is None else 1

        def fitted(keys_values: KeysValues, tokens: int, window: int | None) -> KeysValues:
            kept = min(tokens, window or tokens)
            padding = [(0, 0), (0, 0), (0, whole_blocks(kept) - min(kept, keys_values[0].shape[2])), (0, 0)]
            return jax.tree.map(lambda x: jnp.pad(x[:, :, ::-1][:, :, :kept], padding), keys_values)

        responses = first or jax.tree.map(lambda x: x[:, :, :0], prompts)
        layers = tuple(
            LayerCache(cast(Any, ()), prompt)
            if isinstance(prompt, Recurrence)
            else LayerCache(fitted(prompt, mask.shape[1], window), fitted(response, stored + more_tokens, window))
            for prompt, response, window in zip(prompts, responses, windows, strict=True)
        )
        return cls(_by_head(layers), mask.sum(-1), jnp.full(len(mask), stored, int))

    def of_layer(self, layer: int) -> Self:
        return self.replace(layers=(self.layers[layer],))

    @property
    def prompt_of_row(self) -> jax.Array:
        return (jnp.arange(len(self.lengths)) if self.seats is None else self.seats) // self.group

    def positions(self, mask: jax.Array) -> jax.Array:
        """`[rows * width]`, of a decoder's next tokens. Those under the `mask` have 0."""
        first = self.prompt_lengths.at[self.prompt_of_row].get(mode="clip") + self.lengths
        return jnp.where(mask, first[:, None] + jnp.arange(mask.shape[1]), 0).ravel()

    def extended(self, counts: jax.Array, new: Sequence[Memory]) -> Self:
        """With more tokens, written in place. Each layer's `new` keys and values are `[rows * width, heads, size]`."""

        @jax.jit
        def written(stored: jax.Array, tokens: jax.Array) -> jax.Array:
            # Left to the compiler, a cache whose heads cannot be shared evenly is split and gathered for each token.
            tokens = constrain(tokens.reshape(len(counts), -1, *tokens.shape[1:]), "heads", None)
            stored, capacity = _by_head(stored), stored.shape[2]
            rows, offsets, heads = jnp.indices(tokens.shape[:3], sparse=True)
            stays = (offsets < counts[rows]) & (offsets >= counts[rows] - capacity)
            columns = jnp.where(stays, (self.lengths[rows] + offsets) % capacity, capacity + offsets)
            return stored.at[rows, heads, columns].set(tokens, unique_indices=True, mode="drop")

        layers = tuple(
            layer._replace(response=own if isinstance(own, Recurrence) else jax.tree.map(written, layer.response, own))
            for layer, own in zip(self.layers, new, strict=True)
        )
        return self.replace(layers=_by_head(layers), lengths=self.lengths + counts)

    def emptied(self, slots: int, prompts: int, group: int) -> Self:
        def zeros(keys_values: KeysValues, count: int) -> KeysValues:
            return jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), keys_values)

        return self.replace(
            layers=_by_head(tuple(LayerCache(zeros(x.prompt, prompts), zeros(x.response, slots)) for x in self.layers)),
            prompt_lengths=jnp.zeros(prompts, int),
            lengths=jnp.zeros(slots, int),
            seats=None if slots == prompts * group else jnp.zeros(slots, int),
            group=group,
        )

    def take(self, rows: jax.Array, *, shares_prompts: bool = False) -> Self:
        rows = jnp.minimum(rows, len(self.lengths) - 1)
        cache = self._changed("response", lambda x: x.at[rows].get(mode="clip")).replace(lengths=self.lengths[rows])
        if shares_prompts and self.group > 1:
            return cache.replace(seats=rows if self.seats is None else self.seats[rows])
        prompts = self.prompt_of_row[rows]
        cache = cache._changed("prompt", lambda x: x.at[prompts].get(mode="clip"))
        return cache.replace(prompt_lengths=self.prompt_lengths[prompts], seats=None, group=1)

    def put(self, other: Self, rows: jax.Array, seats: jax.Array | None) -> Self:
        def placed(places: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[places, :, : new.shape[2]].set(new[:, None], mode="drop")

        cache = self._changed("response", partial(placed, rows), [x.response for x in other.layers])
        cache = cache.replace(lengths=self.lengths.at[rows].set(other.lengths[:, None], mode="drop"))
        if seats is None:
            return cache
        prompts = seats[:, :1] // self.group
        return cache._changed("prompt", partial(placed, prompts), [x.prompt for x in other.layers]).replace(
            prompt_lengths=self.prompt_lengths.at[prompts].set(other.prompt_lengths[:, None], mode="drop"),
            seats=None if self.seats is None else self.seats.at[rows].set(seats, mode="drop"),
        )

    def _changed(self, part: str, change: Callable[..., jax.Array], *others: list[KeysValues]) -> Self:
        """Maps `change` over that part's arrays. It is jitted, so that equal layers are traced once."""
        changed = _by_head(jax.tree.map(jax.jit(change), [getattr(x, part) for x in self.layers], *others))
        return self.replace(layers=tuple(x._replace(**{part: y}) for x, y in zip(self.layers, changed, strict=True)))
