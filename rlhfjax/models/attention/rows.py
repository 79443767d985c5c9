"""Attention on a flat list by a kernel that wants rows: a few rows at a time, and only as many as hold tokens.

One gather lays them out as the kernel wants them, with their real tokens first. The backward pass keeps no grid.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rlhfjax.models.attention.softmax import KEPT_BY_REMAT
from rlhfjax.models.layout import Layout

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
"""(queries, keys, values `[rows, width, heads, head size]`, lengths) -> the result, and any `[rows, heads, width]`."""


def rows_at_once(layout: Layout) -> int:
    """About as many as the list holds when they are full."""
    rows, width = layout.mask.shape
    return rows if layout.packing is None else min(1 << ((len(layout.packing.ends) - 1) // width).bit_length(), rows)


class _Grid(NamedTuple):
    """Some adjacent rows. An index past the end stands for nothing."""

    lengths: jax.Array
    entries: jax.Array
    """`[rows, width]`, the entry of the list that each cell reads."""
    cells: jax.Array
    """`[tokens]`, the cell that each entry comes from. A prompt that rows share comes from the first."""

    @classmethod
    def of(cls, layout: Layout, turn: Any) -> "_Grid":
        count, width = rows_at_once(layout), layout.mask.shape[1]
        rows, columns = turn * count + jnp.arange(count), jnp.arange(width + width % 2)  # cuDNN wants an even width
        mask = jnp.asarray(layout.mask).at[rows].get(mode="fill", fill_value=False)
        firsts, lengths = mask.argmax(-1), mask.sum(-1)
        sources = layout.flatten(jnp.arange(layout.mask.size).reshape(-1, width))
        entries = layout.select(jnp.arange(len(sources)), (rows * width + firsts)[:, None] + columns, len(sources))
        entries = jnp.where(columns < lengths[:, None], entries, len(sources))
        row = sources // width - turn * count
        cells = row * len(columns) + sources % width - firsts[row.clip(0, count - 1)]
        is_here = entries.ravel()[cells.clip(0, entries.size - 1)] == jnp.arange(len(sources))
        return cls(lengths, entries, jnp.where(is_here & (row >= 0) & (row < count), cells, entries.size))

    def read(self, flat: jax.Array) -> jax.Array:
        return flat.at[self.entries].get(mode="fill", fill_value=0)

    def read_once(self, flat: jax.Array) -> jax.Array:
        """With 0 in the cells that only repeat an entry."""
        is_source = self.cells.at[self.entries].get(mode="clip") == jnp.arange(self.entries.size).reshape(
            len(self.lengths), -1
        )
        return self._replace(entries=jnp.where(is_source, self.entries, len(flat))).read(flat)

    def written(self, flat: jax.Array, grid: jax.Array) -> jax.Array:
        own = grid.reshape(-1, *grid.shape[2:]).at[self.cells].get(mode="clip")
        return jnp.where((self.cells < self.entries.size).reshape(-1, *[1] * (flat.ndim - 1)), own, flat)


def _over_grids(layout: Layout, visit: Callable[[_Grid, Any], Any], start: Any) -> Any:
    """The first turn stands outside the loop, where XLA can fuse it with what comes before and needs no zeros."""
    count, first = rows_at_once(layout), visit(_Grid.of(layout, 0), start)
    if count == len(layout.mask):
        return first
    used = jnp.where(layout.mask.any(-1), jnp.arange(len(layout.mask)) + 1, 0).max()
    with jax.named_scope("attention_rows"):
        return jax.lax.fori_loop(1, -(-used // count), lambda turn, carry: visit(_Grid.of(layout, turn), carry), first)


def _forward(kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, layout: Layout) -> Any:
    def visit(grid: _Grid, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mixed, log_totals = kernel(grid.read(queries), grid.read(keys), grid.read(values), grid.lengths)
        return grid.written(so_far[0], mixed), (
            so_far[1] if log_totals is None else grid.written(so_far[1], log_totals.swapaxes(1, 2))
        )

    results = _over_grids(layout, visit, (jnp.zeros_like(queries), jnp.zeros(queries.shape[:2], jnp.float32)))
    mixed, log_totals = (checkpoint_name(x, KEPT_BY_REMAT) for x in results)
    return mixed, ((queries, keys, values), layout, mixed, log_totals)


def _backward(kernel: Kernel, saved: Any, d_mixed: jax.Array) -> tuple[Any, ...]:
    inputs, layout, mixed, log_totals = saved

    def visit(grid: _Grid, so_far: list[jax.Array]) -> list[jax.Array]:
        def call(*arrays: jax.Array) -> Any:
            return kernel(arrays[0], arrays[1], arrays[2], grid.lengths)

        # Where the kernel's backward pass reads its results, it gets the saved ones, so this forward pass is dead code.
        results, backward = jax.vjp(call, *map(grid.read, inputs))
        known = {id(results[0]): grid.read(mixed), id(results[1]): grid.read(log_totals).swapaxes(1, 2)}
        backward = jax.tree.map(lambda x: known.get(id(x), x), backward)
        d_queries, *others = backward((grid.read_once(d_mixed), jax.tree.map(jnp.zeros_like, results[1])))
        sums = (x.at[grid.entries].add(more, mode="drop") for x, more in zip(so_far[1:], others, strict=True))
        return [grid.written(so_far[0], d_queries), *sums]

    start = [jnp.zeros_like(inputs[0]), *(jnp.zeros(x.shape, jnp.float32) for x in inputs[1:])]
    return *(x.astype(d_mixed.dtype) for x in _over_grids(layout, visit, start)), None


# JAX cannot differentiate a loop whose length is known only when it runs, so the backward loop is written out.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def by_rows(kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, layout: Layout) -> jax.Array:
    """`[tokens, heads, head size]` in and out. A row's real tokens must be adjacent, and padding comes out as 0."""
    return _forward(kernel, queries, keys, values, layout)[0]


by_rows.defvjp(_forward, _backward)
