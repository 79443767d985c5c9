"""New tokens' attention to the KV cache, which they read where it lies, and only as far as it is filled."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhfjax.models.attention import cudnn
from rlhfjax.models.attention.softmax import RunningSoftmax, attention_scores, soft_capped
from rlhfjax.models.cache import KeysValues, KVCache, columns_per_read
from rlhfjax.parallel.sharding import on_own_heads, tensor_size
from rlhfjax.parallel.shards import largest_if_tensor


def block_loop(part: str, window: int | None) -> str:
    """The name by which a plan knows the loop over that part of the cache."""
    return f"{part}_blocks" if window is None else f"sliding_{part}_blocks"


class CachedLayer(NamedTuple):
    """Queries, keys and values are `[rows * width, heads, head size]`, and results have the last two axes joined."""

    cache: KVCache
    """Of this layer alone."""
    mask: jax.Array
    """`[rows, width]`, true at the new tokens, which come first. Nothing is read for a row that has none."""
    scale: float = 1.0
    cap: float | None = None
    window: int | None = None

    def attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array, sinks: Any = None) -> jax.Array:
        """A decoder's: to the prompt, the response, the new tokens and any `sinks`, `[heads]`."""
        grouped = self._by_row(queries)
        softmax = self._over_prompt(grouped).merged(self._over_response(grouped, keys, values))
        if sinks is not None:
            scores = self._by_row(jnp.broadcast_to(sinks[:, None], (*queries.shape[:2], 1)))
            softmax = softmax.merged(RunningSoftmax(scores, jnp.ones_like(scores), jnp.zeros_like(scores)))
        return self._flat(softmax, queries)

    def attend_to_prompt(self, queries: jax.Array) -> jax.Array:
        """T5's cross-attention."""
        return self._flat(self._over_prompt(self._by_row(queries)), queries)

    def attend_to_response(self, queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
        """T5's self-attention. `bias` is `[distances, heads]`; its last holds beyond too."""
        return self._flat(self._over_response(self._by_row(queries), keys, values, bias), queries)

    def _by_row(self, x: jax.Array) -> jax.Array:
        """`[rows, key heads, heads per key head * width, head size]`."""
        (rows, width), key_heads = self.mask.shape, self.cache.layers[0].prompt[0].shape[1]
        return x.reshape(rows, width, -1, x.shape[-1]).swapaxes(1, 2).reshape(rows, key_heads, -1, x.shape[-1])

    def _flat(self, softmax: RunningSoftmax, queries: jax.Array) -> jax.Array:
        mixed = softmax.mixed / jnp.maximum(softmax.total, 1)  # a row that reads nothing may have seen nothing
        by_head = mixed.astype(queries.dtype).reshape(len(mixed), -1, self.mask.shape[1], mixed.shape[-1])
        return by_head.swapaxes(1, 2).reshape(len(queries), -1)

    def _offsets(self, queries: jax.Array) -> jax.Array:
        """`[queries, 1]`, each one's place among its row's new tokens."""
        return jnp.arange(queries.shape[2])[:, None] % self.mask.shape[1]

    def _scores(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        return soft_capped(self.scale * attention_scores(queries, keys), self.cap)

    def _over_columns(
        self,
        queries: jax.Array,
        stored: KeysValues,
        lengths: jax.Array,
        visit: Callable[..., RunningSoftmax],
        is_biased: bool = False,
    ) -> RunningSoftmax:
        """Over each row's first `lengths`: by cuDNN, or in blocks by `visit(softmax, columns, keys, values)`."""
        (rows, heads, columns, size), end, start = stored[0].shape, lengths.max(), RunningSoftmax.empty(queries)
        # cuDNN is told only how many columns to read, so no window may end within them.
        is_whole = self.window is None or sum(keys.shape[2] for keys, _ in self.cache.layers[0]) < self.window
        if is_whole and self.cap is None and not is_biased and cudnn.serves(size, queries.dtype):
            return on_own_heads(partial(cudnn.over_cache, scale=self.scale), heads)(queries, *stored, lengths)

        askers = 1 if stored is self.cache.layers[0].response else self.cache.group
        model_width = queries[0].size // (askers * self.mask.shape[1])
        block = columns_per_read(columns, 2 * rows * heads * size * stored[0].dtype.itemsize, model_width)
        if heads % tensor_size():  # the compiler may then move data within the loop, so all shards must take its turns
            end = largest_if_tensor(end)

        def turn(index: Any, softmax: RunningSoftmax) -> RunningSoftmax:
            cut = (
                jax.lax.dynamic_slice_in_dim(x, index * block, block, 2, allow_negative_indices=False) for x in stored
            )
            return visit(softmax, index * block + jnp.arange(block), *cut)

        return turn(0, start) if block == columns else jax.lax.fori_loop(0, -(-end // block), turn, start)

    def _over_prompt(self, queries: jax.Array) -> RunningSoftmax:
        """The rows of a group ask together, so their prompt is read once."""
        cache, stored, reads = self.cache, self.cache.layers[0].prompt, self.mask[:, 0]
        (prompts, heads, columns, _), each = stored[0].shape, queries.shape[2]

        def seated(x: jax.Array) -> jax.Array:
            """`[rows, heads, n, ...]` to `[prompts, heads, group * n, ...]`. An idle row's seat may be another's."""
            if cache.seats is not None:
                seats, rows = jnp.where(reads, cache.seats, prompts * cache.group), jnp.arange(len(x))
                row_of_seat = jnp.full(prompts * cache.group, len(x)).at[seats].set(rows, mode="drop")
                x = x.at[row_of_seat].get(mode="fill", fill_value=0)
            x = x.reshape(prompts, cache.group, *x.shape[1:]).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1, x.shape[-1])

        def unseated(x: jax.Array) -> jax.Array:
            x = x.reshape(prompts, heads, cache.group, each, -1).swapaxes(1, 2)
            x = x.reshape(-1, *x.shape[2:])
            return x if cache.seats is None else x.at[cache.seats].get(mode="clip")

        lengths = jnp.minimum(cache.prompt_lengths.at[cache.prompt_of_row].get(mode="clip"), columns) * reads
        seen = jnp.broadcast_to(lengths[:, None, None, None], (len(reads), 1, each, 1))
        if self.window is not None:
            seen = jnp.minimum(seen, self.window - 1 - cache.lengths[:, None, None, None] - self._offsets(queries))
        asking, seen = seated(queries), seated(seen)

        def visit(softmax: RunningSoftmax, columns: jax.Array, keys: jax.Array, values: jax.Array) -> RunningSoftmax:
            return softmax.including(self._scores(asking, keys), columns < seen, values)

        with jax.named_scope(block_loop("prompt", self.window)):
            softmax = self._over_columns(asking, stored, seen.max((1, 2, 3)), visit)
        found: RunningSoftmax = jax.tree.map(unseated, softmax)
        return found

    def _over_response(
        self, queries: jax.Array, new_keys: jax.Array, new_values: jax.Array, bias: jax.Array | None = None
    ) -> RunningSoftmax:
        """The new tokens are attended to apart, so that no layer writes the cache that it reads."""
        stored, lengths = self.cache.layers[0].response, self.cache.lengths[:, None, None]
        capacity, offsets = stored[0].shape[2], self._offsets(queries)

        def including(
            softmax: RunningSoftmax, distances: jax.Array, exists: jax.Array, keys: jax.Array, values: jax.Array
        ) -> RunningSoftmax:
            """`distances` is `[rows or 1, queries, keys]`: how far back each key lies."""
            scores = self._scores(queries, keys)
            if bias is not None:
                scores += jnp.moveaxis(bias[jnp.clip(distances, 0, len(bias) - 1)], -1, 1)
            visible = exists if self.window is None else exists & (distances < self.window)
            return softmax.including(scores, visible[:, None], values)

        def visit(softmax: RunningSoftmax, columns: jax.Array, keys: jax.Array, values: jax.Array) -> RunningSoftmax:
            return including(softmax, (lengths - 1 - columns) % capacity + 1 + offsets, columns < lengths, keys, values)

        with jax.named_scope(block_loop("response", self.window)):
            filled = jnp.minimum(self.cache.lengths, capacity) * self.mask[:, 0]
            softmax = self._over_columns(queries, stored, filled, visit, is_biased=bias is not None)
        distances = (offsets - jnp.arange(self.mask.shape[1]))[None]
        return including(softmax, distances, distances >= 0, self._by_row(new_keys), self._by_row(new_values))
