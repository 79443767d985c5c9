"""Causal attention on a packed list, for CPUs: FlashAttention's method (Dao et al. 2022) in plain JAX.

It visits only the pairs of blocks in which some query sees some key, and stores no scores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.attention.sinks import with_sinks
from rlhfjax.models.attention.softmax import KEPT_BY_REMAT, RunningSoftmax, attention_scores
from rlhfjax.models.layout import Layout

BLOCK = 64


def blockwise_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layout: Layout,
    window: int | None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """`[tokens, heads, head size]` in and out. `sinks` is `[tokens, heads]`."""
    (tokens, heads, size), key_heads = queries.shape, keys.shape[1]

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, -tokens % BLOCK), (0, 0), (0, 0))).reshape(-1, BLOCK, *x.shape[1:])
        return x.swapaxes(1, 2).reshape(len(x), key_heads, -1, x.shape[-1])

    mask = BlockMask.of(layout, BLOCK, window)
    sinks = None if sinks is None else in_blocks(sinks[..., None])
    mixed = with_sinks(_attend, cap, sinks, in_blocks(queries * size**-0.5), in_blocks(keys), in_blocks(values), mask)
    return mixed.reshape(-1, heads, BLOCK, size).swapaxes(1, 2).reshape(-1, heads, size)[:tokens]


def _over_key_blocks(
    mask: BlockMask, query_block: jax.Array, queries: jax.Array, visit: Callable[..., Any], start: Any
) -> Any:
    """Folds `visit(key block, what each of the queries sees of it, carry)` over the blocks that they may see."""
    seen = mask.partly_visible()[query_block]
    key_blocks = jnp.flatnonzero(seen, size=len(seen))

    def turn(index: jax.Array, carry: Any) -> Any:
        visible = mask.visible(query_block, key_blocks[index])
        return visit(key_blocks[index], jnp.tile(visible, (queries.shape[1] // BLOCK, 1)), carry)

    with jax.named_scope("attention_blocks"):
        return jax.lax.fori_loop(0, seen.sum(), turn, start)


def _forward(cap: float | None, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: BlockMask) -> Any:
    def of_query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = queries[i]

        def visit(j: jax.Array, visible: jax.Array, softmax: RunningSoftmax) -> RunningSoftmax:
            return softmax.including(attention_scores(own, keys[j], cap), visible, values[j])

        softmax = _over_key_blocks(mask, i, own, visit, RunningSoftmax.empty(own))
        return softmax.result().astype(queries.dtype), softmax.top + jnp.log(softmax.total)

    results = jax.lax.map(of_query_block, jnp.arange(len(queries)))
    mixed, log_totals = (checkpoint_name(x, KEPT_BY_REMAT) for x in results)
    return mixed, (queries, keys, values, mask, mixed, log_totals)


def _backward(cap: float | None, saved: Any, d_mixed: jax.Array) -> tuple[Any, ...]:
    queries, keys, values, mask, mixed, log_totals = saved
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)
    mean_gradient = (d_mixed.astype(jnp.float32) * mixed).sum(-1, keepdims=True)

    def of_query_block(d_keys_values: Any, block: Any) -> tuple[Any, jax.Array]:
        i, own, d_own, log_total, mean = block

        def visit(j: jax.Array, visible: jax.Array, carry: Any) -> Any:
            d_queries, d_keys, d_values = carry
            scores = attention_scores(own, keys[j], cap)
            weights = jnp.exp(jnp.where(visible, scores - log_total, -jnp.inf))
            d_scores = weights * (attention_scores(d_own, values[j]) - mean)
            d_scores = (d_scores if cap is None else d_scores * (1 - (scores / cap) ** 2)).astype(own.dtype)
            return (
                d_queries + product("hqk,hkd->hqd", d_scores, keys[j]),
                add_at(d_keys, j, product("hqk,hqd->hkd", d_scores, own)),
                add_at(d_values, j, product("hqk,hqd->hkd", weights.astype(own.dtype), d_own)),
            )

        d_queries, *d_keys_values = _over_key_blocks(mask, i, own, visit, (zeros(own), *d_keys_values))
        return d_keys_values, d_queries

    def zeros(like: jax.Array) -> jax.Array:
        return jnp.zeros(like.shape, jnp.float32)

    def add_at(x: jax.Array, index: jax.Array, more: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(x, x[index] + more, index, 0)

    by_block = jnp.arange(len(queries)), queries, d_mixed, log_totals, mean_gradient
    (d_keys, d_values), d_queries = jax.lax.scan(of_query_block, [zeros(keys), zeros(values)], by_block)
    return d_queries.astype(queries.dtype), d_keys.astype(keys.dtype), d_values.astype(values.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: BlockMask) -> jax.Array:
    """On `[blocks, key heads, heads per key head * BLOCK, head size]`."""
    return _forward(cap, queries, keys, values, mask)[0]


_attend.defvjp(_forward, _backward)
