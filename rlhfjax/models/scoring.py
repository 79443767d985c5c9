"""Scoring given tokens: the next-token shift, and logits in chunks of bounded size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Budget, PackedFunction, Params, Policy, SharedBudget, router_of
from rlhfjax.core.sampling import SOFTMAX_STATISTICS
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.parallel.sharding import platform, tensor_size
from rlhfjax.parallel.shards import largest_if_tensor

LOGITS_PER_CHUNK = 2**25
"""On a CPU: 128 MiB. A single chunk is kept for the backward pass, and several are each computed again."""
ON_ACCELERATORS, LONGEST_CHUNK = 10, 2048
"""Times as many logits, up to that many tokens: each chunk adds to the whole projection's gradient."""
KEPT_ON_CPU = 3
"""Up to that many chunks' worth stay whole where a backward pass follows, which then need not compute them again."""
FEW_LOGITS = 2**22
"""So few are not worth a loop."""


def hidden_before(
    policy: Policy,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    token_indices: jax.Array,
    start: int | jax.Array,
    budget: Budget | SharedBudget | None = None,
    replay: jax.Array | None = None,
) -> tuple[jax.Array, RouterUsage | None]:
    """The hidden states `[K, D]` that predict the tokens at `token_indices` of the flattened `[B, L]` grid.

    This is the library's only next-token shift. The last column predicts nothing, so the model never sees it.
    A mixture of experts follows any routing `replay`, `[B, L, layers * chosen]`, and tells how its router was used.
    """
    rows, columns = jnp.divmod(token_indices, tokens.shape[1])
    before = rows * (tokens.shape[1] - 1) + jnp.maximum(columns - 1, 0)
    hidden: Any = policy.hidden
    given = None if isinstance(budget, SharedBudget) and not isinstance(hidden, PackedFunction) else budget
    arguments = params, tokens[:, :-1], mask[:, :-1], before, start, given
    if router_of(hidden) is None:
        return hidden(*arguments), None
    return hidden.routed(*arguments, replay=None if replay is None else replay[:, :-1])


def map_chunks(
    function: Callable[[Any], Any],
    per_token: Any,
    vocab_size: int,
    real: jax.Array | None = None,
    usual: int | None = None,
    differentiated: bool = False,
) -> Any:
    """`function(per_token)` for a pytree of `[K, ...]` arrays, on few enough tokens at once to bound their logits.

    If only the first `real` tokens matter, the chunks after them are not computed, and their results are 0.
    `usual` is the number to expect.
    """
    count = len(jax.tree.leaves(per_token)[0])
    chunks, size = chunk_shape(count, vocab_size, usual, differentiated)
    if chunks == 1:
        return function(per_token)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(chunks, size, *x.shape[1:])

    inputs = jax.tree.map(split, per_token)
    on_chunk, weights = jax.closure_convert(function, _chunk(inputs, 0))
    results = _map_first(on_chunk, chunks if real is None else largest_if_tensor(-(-real // size)), inputs, weights)
    return jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:])[:count], results)


def chunk_shape(
    tokens: int, vocab_size: int, usual: int | None = None, differentiated: bool = False
) -> tuple[int, int]:
    """The number of chunks, and the tokens in each, where `usual` of the tokens are expected to be real."""
    most = max(LOGITS_PER_CHUNK * tensor_size() // vocab_size, 1)
    if platform() != "cpu":
        most *= ON_ACCELERATORS
        # A power of two, as limits on lengths tend to be.
        size = tokens if tokens <= most else min(2 ** (most.bit_length() - 1), LONGEST_CHUNK)
        if platform() == "gpu" and tokens >= 8 * size:  # a pack of twice the size has chunks of twice the size
            size *= 2
        return -(-tokens // size), size
    if usual is not None and usual < 0.75 * tokens and tokens * vocab_size > FEW_LOGITS:
        most = min(most, usual)  # to skip the padding saves more than it costs to compute the rest again
    elif differentiated and tokens <= KEPT_ON_CPU * most:
        return 1, tokens
    chunks = -(-tokens // most)
    return chunks, -(-tokens // chunks)


def _chunk(chunks: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], chunks)


def _with_chunk(chunks: Any, index: jax.Array, chunk: Any) -> Any:
    return jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), chunks, chunk)


# JAX cannot differentiate a loop whose length is known only when it runs, so the backward loop is written out.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _map_first(function: Callable[..., Any], needed: Any, inputs: Any, weights: list[jax.Array]) -> Any:
    chunks, shapes = len(jax.tree.leaves(inputs)[0]), jax.eval_shape(function, _chunk(inputs, 0), *weights)
    empty = jax.tree.map(lambda x: jnp.zeros((chunks, *x.shape), x.dtype), shapes)
    with jax.named_scope("logit_chunks"):
        return jax.lax.fori_loop(
            0, needed, lambda i, out: _with_chunk(out, i, function(_chunk(inputs, i), *weights)), empty
        )


def _linearised(function: Callable[..., Any], chunk: Any, weights: list[jax.Array]) -> tuple[Any, Any, dict[int, Any]]:
    """The results, their backward pass, and what that keeps of each token's softmax, by its place among its leaves."""
    policy = jax.checkpoint_policies.save_only_these_names(SOFTMAX_STATISTICS)
    results, backward = jax.vjp(jax.checkpoint(function, prevent_cse=False, policy=policy), chunk, *weights)
    tokens = len(jax.tree.leaves(chunk)[0])
    return results, backward, {i: x for i, x in enumerate(jax.tree.leaves(backward)) if jnp.size(x) == tokens}


def _map_first_forward(function: Callable[..., Any], *arguments: Any) -> Any:
    results, statistics = _map_first(lambda chunk, *weights: _linearised(function, chunk, [*weights])[::2], *arguments)
    return results, (*arguments, statistics)


def _map_first_backward(function: Callable[..., Any], saved: Any, d_results: Any) -> Any:
    """It computes each chunk's logits again, and with their saved statistics needs only one pass over them."""
    needed, inputs, weights, statistics = saved

    def of_floats(tree: Any) -> Any:
        return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)

    def add_chunk(i: jax.Array, totals: Any) -> Any:
        leaves, structure = jax.tree.flatten(_linearised(function, _chunk(inputs, i), weights)[1])
        backward = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | _chunk(statistics, i)).values())
        d_chunk, *d_weights = of_floats(backward(_chunk(d_results, i)))
        return _with_chunk(totals[0], i, d_chunk), jax.tree.map(jnp.add, totals[1], d_weights)

    # The sums are float32 even if the weights were narrowed.
    d_inputs, narrow = jax.tree.map(jnp.zeros_like, of_floats((inputs, weights)))
    wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), narrow)
    with jax.named_scope("logit_chunks"):
        d_inputs, wide = jax.lax.fori_loop(0, needed, add_chunk, (d_inputs, wide))
    return None, d_inputs, jax.tree.map(lambda x, like: x.astype(like.dtype), wide, narrow)


_map_first.defvjp(_map_first_forward, _map_first_backward)
