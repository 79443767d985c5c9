"""A model of the user's own, behind the two operations that the sampler asks of any model."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.core.protocols import CachedFunction, CachedModel, Params, Policy, Read


class RowCaches(struct.PyTreeNode):
    """For each row, the cache of a batch of one. So nothing need be known of its form, not even its axes."""

    arrays: Any

    def emptied(self, slots: int, prompts: int, group: int) -> Self:
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), self)

    def take(self, rows: jax.Array, *, shares_prompts: bool = False) -> Self:
        return jax.tree.map(lambda x: x.at[rows].get(mode="clip"), self)

    def put(self, other: Self, rows: jax.Array, seats: jax.Array | None) -> Self:
        return jax.tree.map(lambda x, new: x.at[rows].set(new[:, None], mode="drop"), self, other)


def cached_model(policy: Policy, max_new_tokens: int, rows_wait: bool) -> CachedModel:
    """Ours, unless `prefill` or `decode` is the user's. Those are then mapped over the rows with `vmap`."""
    if isinstance(policy.prefill, CachedFunction) and isinstance(policy.decode, CachedFunction):
        return policy.decode.model

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, more_tokens: int) -> Read:
        def of_row(tokens: jax.Array, mask: jax.Array) -> Any:
            return policy.prefill(params, tokens[None], mask[None], max_new_tokens)

        hidden, caches = jax.vmap(of_row)(tokens, mask)
        return Read(hidden[:, 0], RowCaches(caches))

    def extend(params: Params, cache: RowCaches, tokens: jax.Array, counts: jax.Array) -> Read:
        def of_row(cache: Any, tokens: jax.Array, count: jax.Array) -> Any:
            def next_token(column: jax.Array, before: Any) -> Any:
                after = policy.decode(params, before[1], tokens[column, None])
                if len(tokens) == 1 and not rows_wait:  # to keep an idle row's cache would be to copy all, each token
                    return after
                return jax.tree.map(lambda new, old: jnp.where(column < count, new, old), after, before)

            hidden = jax.eval_shape(policy.decode, params, cache, tokens[:1])[0]
            return jax.lax.fori_loop(0, len(tokens), next_token, (jnp.zeros_like(hidden), cache))

        hidden, caches = jax.vmap(of_row)(cache.arrays, tokens, counts)
        return Read(hidden[:, 0], RowCaches(caches))

    return CachedModel(prefill, extend)
