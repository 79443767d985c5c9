"""Scoring given tokens: the next-token shift, and logits in chunks of bounded size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.models.policy import Budget, Params, Policy
from rlhfjax.models.sharding import axis_size, platform

# 64 MiB of float32 logits at a time. One chunk is kept for the backward pass; several are each computed again.
LOGITS_PER_CHUNK = 2**24
ON_ACCELERATORS = 4  # times as many: their matrix units need more rows to be kept busy


def hidden_before(
    policy: Policy,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    cells: jax.Array,
    start: int | jax.Array,
    budget: Budget | None = None,
) -> jax.Array:
    """The hidden states `[K, D]` that predict the tokens at `cells` of the flattened `[B, L]` grid.

    This is the library's only next-token shift. The last column predicts nothing, so the model never sees it.
    """
    rows, columns = jnp.divmod(cells, tokens.shape[1])
    before = rows * (tokens.shape[1] - 1) + jnp.maximum(columns - 1, 0)
    return policy.hidden(params, tokens[:, :-1], mask[:, :-1], before, start, budget)


def map_chunks(function: Callable[[Any], Any], per_token: Any, vocab_size: int) -> Any:
    """`function(per_token)` for a pytree of `[K, ...]` arrays, on few enough tokens at once to bound their logits."""
    count = len(jax.tree.leaves(per_token)[0])
    room = LOGITS_PER_CHUNK * axis_size("tensor") * (1 if platform() == "cpu" else ON_ACCELERATORS)
    chunks = -(-count * vocab_size // room)
    if chunks <= 1:
        return function(per_token)
    size = -(-count // chunks)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(chunks, size, *x.shape[1:])

    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False), jax.tree.map(split, per_token))
    return jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:])[:count], results)
