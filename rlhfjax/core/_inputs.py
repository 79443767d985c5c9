"""How every core function takes its arrays: widened, checked, and zeroed under the mask."""

import threading
import zlib
from unittest import mock

import chex
import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.typing import ArrayLike

_NUMBERING = threading.Lock()


def debug_check(condition: jax.Array, message: str) -> None:
    """`checkify.debug_check`, numbered by its message.

    JAX numbers checks from a counter, and leaves each number in the program as dead code. A program would then be found
    in the compilation cache only if all that came before it had been traced in the same order.
    """
    number = zlib.crc32(message.encode()) // 2
    with _NUMBERING, mock.patch("jax._src.checkify.next_code", lambda: number, create=True):
        checkify.debug_check(condition, message)


def as_float(x: ArrayLike) -> jax.Array:
    """`x` in float32, or wider if it already is."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def as_mask(mask: ArrayLike | None, shape: tuple[int, ...], name: str = "mask") -> jax.Array:
    """A boolean array of exactly `shape`, so that nothing broadcasts by accident. None is all true."""
    if mask is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(mask)
    chex.assert_shape(mask, shape, custom_message=name)
    if mask.dtype != bool:
        debug_check(jnp.all((mask == 0) | (mask == 1)), f"{name} must hold only 0 and 1")
    return mask.astype(bool)


def masked_inputs(mask: ArrayLike | None, **arrays: ArrayLike) -> tuple[jax.Array, ...]:
    """The mask, then each array with 0 under it: whatever padding held reaches no value and no gradient."""
    floats = [as_float(x) for x in arrays.values()]
    chex.assert_equal_shape(floats, custom_message=", ".join(arrays))
    mask = as_mask(mask, floats[0].shape)
    floats = [jnp.where(mask, x, 0) for x in floats]
    for name, x in zip(arrays, floats, strict=True):
        debug_check(jnp.all(jnp.isfinite(x)), f"{name} must be finite where the mask is true")
    return mask, *floats


def assert_scalars(**coefficients: ArrayLike) -> None:
    for name, value in coefficients.items():
        chex.assert_shape(jnp.asarray(value), (), custom_message=name)
