"""Rows that are sorted by expert, each times its expert's matrix. `sizes` counts each expert's rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.parallel.sharding import platform

TILE_BOUNDS = {"cpu": (4, 256), "tpu": (32, 256), "gpu": (32, 2048)}
"""A GPU waits for the host before each tile, and could have multiplied hundreds of rows in that time."""


def tile_size(rows_per_expert: float) -> int:
    """The rows of one product. An expert's last tile is partly wasted, and each of its tiles reads its matrix."""
    smallest, largest = TILE_BOUNDS[platform()]
    return min(max(1 << int(rows_per_expert).bit_length(), smallest), largest)


def grouped_product(x: jax.Array, matrices: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """`[rows, in]` and `[experts, in, out]` to `[rows, out]`, with 0 in the rows after the last expert's."""
    if platform() != "tpu":  # where `ragged_dot` multiplies every row with every matrix
        return _differentiable(x, matrices, sizes, tile)
    is_real = (jnp.arange(len(x)) < sizes.sum())[:, None]  # the kernel leaves the other rows unwritten
    return jnp.where(is_real, jax.lax.ragged_dot(jnp.where(is_real, x, 0), matrices, sizes), 0)


def tiled_product(x: jax.Array, matrix_of: Callable[[Any], jax.Array], sizes: jax.Array, tile: int) -> jax.Array:
    """`grouped_product` without a gradient. It reads a matrix where it lies, and none whose expert has no rows."""

    def visit(expert: jax.Array, first: jax.Array, rows_of: Callable[..., jax.Array], out: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(out, rows_of(padded) @ matrix_of(expert), first, 0)

    padded, outputs = _padded(x, tile), jax.eval_shape(matrix_of, 0).shape[-1]
    return _over_tiles(visit, zeros_after(sizes, (len(padded), outputs), x.dtype), sizes, tile)[: len(x)]


def zeros_after(counts: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Zeros that depend on nothing would be made for all layers in one GPU kernel, and held from the start."""
    return jnp.full(shape, jnp.minimum(counts[0], 0), dtype)


def _padded(x: jax.Array, tile: int) -> jax.Array:
    return jnp.pad(x, ((0, tile), (0, 0)))


def _over_tiles(visit: Callable[..., jax.Array], start: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """Folds `visit(expert, first row, a function that cuts the tile out of an array, carry)`, in the rows' order."""
    tiles = -(-sizes // tile)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)

    def turn(index: jax.Array, carry: jax.Array) -> jax.Array:
        expert = (tile_ends <= index).sum()
        first = row_ends[expert] - sizes[expert] + tile * (index - tile_ends[expert] + tiles[expert])
        is_own = (first + jnp.arange(tile) < row_ends[expert])[:, None]
        return visit(expert, first, lambda x: jnp.where(is_own, jax.lax.dynamic_slice_in_dim(x, first, tile), 0), carry)

    with jax.named_scope("expert_tiles"):
        return jax.lax.fori_loop(0, tile_ends[-1], turn, start)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _differentiable(x: jax.Array, matrices: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    return tiled_product(x, lambda expert: matrices[expert], sizes, tile)


def _forward(x: jax.Array, matrices: jax.Array, sizes: jax.Array, tile: int) -> Any:
    return _differentiable(x, matrices, sizes, tile), (x, matrices, sizes)


def _backward(tile: int, saved: Any, d_out: jax.Array) -> Any:
    x, matrices, sizes = saved
    inputs, pulls = _padded(x, tile), _padded(d_out, tile)

    def visit(expert: jax.Array, _: jax.Array, rows_of: Callable[..., jax.Array], total: jax.Array) -> jax.Array:
        more = jnp.matmul(rows_of(inputs).T, rows_of(pulls), preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(total, total[expert] + more, expert, 0)

    d_matrices = _over_tiles(visit, jnp.zeros(matrices.shape, jnp.float32), sizes, tile).astype(matrices.dtype)
    return tiled_product(d_out, lambda expert: matrices[expert].T, sizes, tile), d_matrices, None


_differentiable.defvjp(_forward, _backward)
