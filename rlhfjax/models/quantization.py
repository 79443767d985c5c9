"""Frozen matrices in 4 or 8 bits (Dettmers et al. 2023), each block of a column with a scale of its own."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import require

Quantization = Literal["nf4", "int8"]
BLOCK = 64
STORED_FORMS = ("kernel", "codes", "scales")
"""The arrays of a module that `dequantize` reads."""


def _normal_float_levels() -> np.ndarray:
    """Evenly spaced quantiles of a normal distribution: seven below an exact 0, and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    quantiles = [*np.linspace(1 - outermost, 0.5, 8), *np.linspace(0.5, outermost, 9)[1:]]
    levels = np.array([NormalDist().inv_cdf(quantile) for quantile in quantiles])
    return (levels / levels[-1]).astype(np.float32)


NF4_LEVELS = _normal_float_levels()


def quantize(kernel: np.ndarray, kind: Quantization) -> dict[str, np.ndarray]:
    """`[..., in, out]` as `codes` and `scales`. On the host, so that every machine gets the same bits."""
    *experts, inputs, outputs = kernel.shape
    blocks = np.asarray(kernel, np.float32).reshape(*experts, -1, math.gcd(inputs, BLOCK), outputs)
    largest = np.abs(blocks).max(-2)
    unit = (blocks / np.where(largest == 0, 1, largest)[..., None, :]).reshape(kernel.shape)
    if kind == "int8":
        return {"codes": np.rint(unit * 127).astype(np.int8), "scales": largest / 127}
    require(inputs % 2 == 0, f"nf4 packs rows in pairs, and a matrix has {inputs}. Use --quantize int8.")
    codes = np.zeros(kernel.shape, np.uint8)
    for boundary in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:
        codes += unit > boundary
    # Two to a byte by hand: XLA's uint4, which qwix uses, takes a whole byte on CPU.
    return {"codes": codes[..., ::2, :] | codes[..., 1::2, :] << 4, "scales": largest}


def quantized_shapes(shape: tuple[int, ...], kind: Quantization) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shapes and types of what `quantize` returns."""
    *layers, inputs, outputs = shape
    codes = ((*layers, inputs // 2, outputs), np.uint8) if kind == "nf4" else (shape, np.int8)
    return {"codes": codes, "scales": ((*layers, inputs // math.gcd(inputs, BLOCK), outputs), np.float32)}


def dequantize(module: Mapping[str, Any]) -> jax.Array:
    """The kernel `[..., in, out]` of a module, however it is stored.

    Codes with no scales are the bits of bfloat16. Given that type itself, XLA's CPU backend widens every layer at once.
    """
    if "kernel" in module:
        return module["kernel"]
    if "scales" not in module:
        return jax.lax.bitcast_convert_type(module["codes"], jnp.bfloat16)
    codes, scales = jnp.asarray(module["codes"]), module["scales"]
    if codes.dtype == jnp.uint8:
        codes = _level(codes[..., None, :] >> jnp.array([[0], [4]], jnp.uint8))
    *layers, blocks, outputs = scales.shape
    return (codes.reshape(*layers, blocks, -1, outputs) * scales[..., None, :]).reshape(*layers, -1, outputs)


def _level(codes: jax.Array) -> jax.Array:
    """NF4_LEVELS[codes & 15] as a tree of selects, which vectorises where a gather does not."""
    levels = list(NF4_LEVELS)
    for bit in (1, 2, 4, 8):
        levels = [jnp.where(codes & bit, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
    return levels[0]
