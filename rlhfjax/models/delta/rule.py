"""The gated delta rule (Yang et al. 2024), by token and by chunks. All of it is float32.

Each head has a state S, `[key size, value size]`. A token decays it, corrects what it holds for the token's key, and
then reads it with its query:

    S <- decay * S;   S <- S + key (x) write * (value - key @ S);   output = query @ S
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhfjax.models.delta.chunks import Chunks

_exact_product = partial(jnp.matmul, precision="highest")


class Steps(NamedTuple):
    """What each token does to the state. A key head serves a group of heads. All zeros leave the state as it is."""

    queries: jax.Array
    """`[tokens, key heads, 1, key size]`, as are the keys."""
    keys: jax.Array
    values: jax.Array
    """`[tokens, key heads, group, value size]`."""
    write: jax.Array
    """`[tokens, key heads, group, 1]`, as is the next."""
    log_decay: jax.Array


def by_token(steps: Steps, states: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One token for each of the `states`, `[tokens, key heads, group, key size, value size]`. Returns those too."""
    queries, keys, values, write, log_decay = steps
    # One pass over the states answers both keys and queries, so the next may overwrite them.
    asking, decay = jnp.stack([keys, queries], -2), jnp.exp(log_decay)
    recalled, read = jnp.unstack(decay[..., None] * (asking[..., None] * states[..., None, :, :]).sum(-2), axis=-2)
    corrections = write * (values - recalled)
    outputs = read + (queries * keys).sum(-1, keepdims=True) * corrections
    return outputs, decay[..., None] * states + keys[..., None] * corrections[..., None, :]


def by_chunks(steps: Steps, states: jax.Array, chunks: Chunks) -> tuple[jax.Array, jax.Array]:
    """The tokens of one span, from the `states` `[key heads, group, states * key size, value size]`.

    Within a chunk the corrections solve a triangular system, and only states pass on. Returns the last of those too.
    """
    size, count = chunks.sees.shape[-1], chunks.continues.shape[-1]

    def in_chunks(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(-1, size, *x.shape[1:]), 1, -2)

    def for_each_state(x: jax.Array, weights: jax.Array) -> jax.Array:
        """A copy of each token's `x` for each state, so that one product meets them all."""
        return jnp.concatenate([weight * x for weight in jnp.split(weights, count, -1)], -1)

    queries, keys, values, write, log_decay = map(in_chunks, steps)
    sees, continues = (x[:, None, None] for x in chunks)
    # What is left, when a token or an outgoing state is reached, of each token's correction and each incoming state.
    decayed = jnp.where(sees, log_decay.mT, 0).sum(-1, keepdims=True)
    between, lasting = jnp.split(jnp.exp(jnp.where(sees, decayed - decayed[..., :size, :].mT, -jnp.inf)), [size], -2)
    inherited, carried = jnp.split(jnp.where(continues, jnp.exp(decayed), 0), [size], -2)
    solved = _inverse(jnp.tril(write * between * (keys @ keys.mT), -1)) * write.mT

    def next_chunk(states: jax.Array, own: Any) -> tuple[jax.Array, Any]:
        fresh, recalling, writing, carried = own
        corrections, apart = fresh - recalling @ states, jnp.split(states, count, -2)
        kept = [sum(carried[..., new, old, None, None] * x for old, x in enumerate(apart)) for new in range(count)]
        return jnp.concatenate(kept, -2) + writing.mT @ corrections, (states, corrections)

    each = solved @ values, solved @ for_each_state(keys, inherited), for_each_state(keys, lasting.mT), carried
    states, (incoming, corrections) = jax.lax.scan(next_chunk, states, each)
    outputs = for_each_state(queries, inherited) @ incoming + (between * (queries @ keys.mT)) @ corrections
    return jnp.moveaxis(outputs, -2, 1).reshape(steps.values.shape), states


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle whose size is a power of two.

    It goes by halves. The shorter power series would cancel huge terms when a chunk repeats a key.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_exact_product(_exact_product(second, lower[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


_inverse.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)
