"""Statistics over the real entries of a padded array."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import masked_inputs


def global_sum(x: jax.Array, axis_name: str | None) -> jax.Array:
    total = jnp.sum(x)
    return total if axis_name is None else jax.lax.psum(total, axis_name)


@partial(jax.jit, static_argnames="axis_name")
def masked_mean(x: ArrayLike, mask: ArrayLike, *, axis_name: str | None = None) -> jax.Array:
    """The mean of the real entries, and 0 if there are none.

        mean = sum(mask * x) / sum(mask)

    Args:
        x: `[...]`.
        mask: `[...]`, true at real entries.
        axis_name: a mapped axis; both sums then run over all its devices.

    Returns:
        A scalar.

    >>> float(masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([1, 1, 0])))
    2.0
    """
    mask, x = masked_inputs(mask, x=x)
    return global_sum(x, axis_name) / jnp.maximum(global_sum(mask, axis_name), 1)


@partial(jax.jit, static_argnames="axis_name")
def masked_whiten(x: ArrayLike, mask: ArrayLike, *, axis_name: str | None = None) -> jax.Array:
    """Shifts and scales the real entries to mean 0 and variance 1.

        (x - mean) / sqrt(sum((x - mean)^2) / (n - 1) + 1e-8)

    Args:
        x: `[...]`.
        mask: `[...]`, true at the n real entries.
        axis_name: a mapped axis; mean and variance are then those of all its devices.

    Returns:
        `[...]`, with 0 under the mask. A single real entry becomes 0.

    >>> masked_whiten(jnp.array([1.0, 2.0, 3.0, 9.0]), jnp.array([1, 1, 1, 0])).round(3).tolist()
    [-1.0, 0.0, 1.0, 0.0]
    """
    mask, x = masked_inputs(mask, x=x)
    centred = jnp.where(mask, x - masked_mean(x, mask, axis_name=axis_name), 0)
    # The first mean's rounding error would be scaled up 10,000 times where all entries are equal.
    centred = jnp.where(mask, centred - masked_mean(centred, mask, axis_name=axis_name), 0)
    variance = global_sum(centred**2, axis_name) / jnp.maximum(global_sum(mask, axis_name) - 1, 1)
    return centred * jax.lax.rsqrt(variance + 1e-8)


def least_of_largest(x: jax.Array, mask: jax.Array, share: float, axis_name: str | None) -> jax.Array:
    """Of entries from 0 up, on all devices: the least that reaches the quantile 1 - `share`. Nothing is gathered."""
    count = global_sum(mask, axis_name)
    wanted = count - jnp.ceil((count - 1) * (1 - share) - 1e-4)

    def with_bit(index: jax.Array, bits: jax.Array) -> jax.Array:  # such floats are in the order of their bits
        higher = bits | 1 << 30 - index
        is_reached = mask & (x >= jax.lax.bitcast_convert_type(higher, jnp.float32))
        return jnp.where(global_sum(is_reached, axis_name) >= wanted, higher, bits)

    return jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, 31, with_bit, jnp.int32(0), unroll=True), jnp.float32)
