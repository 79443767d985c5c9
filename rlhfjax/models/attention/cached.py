"""New tokens' attention to the KV cache, which they read where it lies, and only as far as it is filled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhfjax.models.attention.softmax import RunningSoftmax, attention_scores
from rlhfjax.models.cache import KeysValues, KVCache, columns_per_read
from rlhfjax.parallel.sharding import tensor_size
from rlhfjax.parallel.shards import largest_if_tensor


def block_loop(part: str, window: int | None) -> str:
    """The name by which a plan knows the loop over that part of the cache."""
    return f"{part}_blocks" if window is None else f"sliding_{part}_blocks"


class CachedLayer(NamedTuple):
    """Queries, keys and values are `[rows * width, heads, head size]`, and results have the last two axes joined."""

    cache: KVCache
    mask: jax.Array
    """`[rows, width]`, true at the new tokens, which come first. Nothing is read for a row that has none."""
    layer: jax.Array | int
    """Its place in its stack."""
    model_width: int
    """By which the size of a read is chosen."""
    stack: int = 0
    cap: float | None = None

    def attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        """A decoder's: to the prompt, the response and the new tokens."""
        grouped = self._by_row(queries * queries.shape[-1] ** -0.5)
        return self._flat(
            self._over_response(self._over_prompt(grouped, window), grouped, keys, values, window), queries
        )

    def attend_to_prompt(self, queries: jax.Array) -> jax.Array:
        """T5's cross-attention, which is not scaled."""
        return self._flat(self._over_prompt(self._by_row(queries), None), queries)

    def attend_to_response(self, queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
        """T5's self-attention, which is not scaled. `bias` is `[distances, heads]`; its last holds beyond too."""
        grouped = self._by_row(queries)
        return self._flat(
            self._over_response(RunningSoftmax.empty(grouped), grouped, keys, values, None, bias), queries
        )

    def _by_row(self, x: jax.Array) -> jax.Array:
        """`[rows, key heads, heads per key head * width, head size]`."""
        (rows, width), key_heads = self.mask.shape, self.cache.stacks[self.stack].prompt[0].shape[2]
        return x.reshape(rows, width, -1, x.shape[-1]).swapaxes(1, 2).reshape(rows, key_heads, -1, x.shape[-1])

    def _flat(self, softmax: RunningSoftmax, queries: jax.Array) -> jax.Array:
        mixed = softmax.mixed / jnp.maximum(softmax.total, 1)  # a row that reads nothing may have seen nothing
        by_head = mixed.astype(queries.dtype).reshape(len(mixed), -1, self.mask.shape[1], mixed.shape[-1])
        return by_head.swapaxes(1, 2).reshape(len(queries), -1)

    def _offsets(self, queries: jax.Array) -> jax.Array:
        """`[queries, 1]`, each one's place among its row's new tokens."""
        return jnp.arange(queries.shape[2])[:, None] % self.mask.shape[1]

    def _over_blocks(
        self, stored: KeysValues, first: Any, end: Any, visit: Callable[..., RunningSoftmax], start: RunningSoftmax
    ) -> RunningSoftmax:
        """Folds `visit(softmax, columns, keys, values)` over the blocks that hold the columns from `first` to `end`."""
        _, rows, heads, columns, size = stored[0].shape
        block = columns_per_read(columns, 2 * rows * heads * size * stored[0].dtype.itemsize, self.model_width)
        if heads % tensor_size():  # the compiler may then move data within the loop, so all shards must take its turns
            first, end = -largest_if_tensor(-jnp.asarray(first)), largest_if_tensor(jnp.asarray(end))

        def turn(index: Any, softmax: RunningSoftmax) -> RunningSoftmax:
            corner, shape = (self.layer, 0, 0, index * block, 0), (1, rows, heads, block, size)
            keys, values = (jax.lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)[0] for x in stored)
            return visit(softmax, index * block + jnp.arange(block), keys, values)

        return turn(0, start) if block == columns else jax.lax.fori_loop(first // block, -(-end // block), turn, start)

    def _over_prompt(self, queries: jax.Array, window: int | None) -> RunningSoftmax:
        """The rows of a group ask together, so their prompt is read once."""
        cache, stored, reads = self.cache, self.cache.stacks[self.stack].prompt, self.mask[:, 0]
        (_, prompts, heads, end, _), each = stored[0].shape, queries.shape[2]

        def seated(x: jax.Array) -> jax.Array:
            """`[rows, heads, n, ...]` to `[prompts, heads, group * n, ...]`. An idle row's seat may be another's."""
            if cache.seats is not None:
                seats = jnp.where(reads, cache.seats, prompts * cache.group)
                x = jnp.zeros((prompts * cache.group, *x.shape[1:]), x.dtype).at[seats].set(x, mode="drop")
            x = x.reshape(prompts, cache.group, *x.shape[1:]).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1, x.shape[-1])

        def unseated(x: jax.Array) -> jax.Array:
            x = x.reshape(prompts, heads, cache.group, each, -1).swapaxes(1, 2)
            x = x.reshape(-1, *x.shape[2:])
            return x if cache.seats is None else x.at[cache.seats].get(mode="clip")

        asking, first = seated(queries), (end - cache.prompt_lengths)[:, None, None, None]
        first_of_row = end - cache.prompt_lengths.at[cache.prompt_of_row].get(mode="clip")
        if window is not None:
            oldest = end + cache.lengths - window + 1
            first = jnp.maximum(first, seated(oldest[:, None, None, None] + self._offsets(queries)))
            first_of_row = jnp.maximum(first_of_row, oldest)

        def visit(softmax: RunningSoftmax, columns: jax.Array, keys: jax.Array, values: jax.Array) -> RunningSoftmax:
            return softmax.including(attention_scores(asking, keys, self.cap), columns >= first, values)

        with jax.named_scope(block_loop("prompt", window)):
            start = first_of_row.min(where=reads, initial=end)
            softmax = self._over_blocks(stored, start, end, visit, RunningSoftmax.empty(asking))
        found: RunningSoftmax = jax.tree.map(unseated, softmax)
        return found

    def _over_response(
        self,
        softmax: RunningSoftmax,
        queries: jax.Array,
        new_keys: jax.Array,
        new_values: jax.Array,
        window: int | None,
        bias: jax.Array | None = None,
    ) -> RunningSoftmax:
        """The new tokens are attended to apart, so that no layer writes the cache that it reads."""
        stored, lengths = self.cache.stacks[self.stack].response, self.cache.lengths[:, None, None]
        capacity, offsets = stored[0].shape[-2], self._offsets(queries)

        def including(
            softmax: RunningSoftmax, distances: jax.Array, exists: jax.Array, keys: jax.Array, values: jax.Array
        ) -> RunningSoftmax:
            """`distances` is `[rows or 1, queries, keys]`: how far back each key lies."""
            scores = attention_scores(queries, keys, self.cap)
            if bias is not None:
                scores += jnp.moveaxis(bias[jnp.clip(distances, 0, len(bias) - 1)], -1, 1)
            visible = exists if window is None else exists & (distances < window)
            return softmax.including(scores, visible[:, None], values)

        def visit(softmax: RunningSoftmax, columns: jax.Array, keys: jax.Array, values: jax.Array) -> RunningSoftmax:
            return including(softmax, (lengths - 1 - columns) % capacity + 1 + offsets, columns < lengths, keys, values)

        with jax.named_scope(block_loop("response", window)):
            longest = self.cache.lengths.max(where=self.mask[:, 0], initial=0)
            softmax = self._over_blocks(stored, 0, jnp.minimum(longest, capacity), visit, softmax)
        distances = (offsets - jnp.arange(self.mask.shape[1]))[None]
        return including(softmax, distances, distances >= 0, self._by_row(new_keys), self._by_row(new_values))
