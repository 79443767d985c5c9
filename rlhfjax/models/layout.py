"""Two views of a batch: the padded grid that attention needs, and the flat list of tokens that all else runs on."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Layout:
    """Moves arrays between `[rows, width, ...]` and `[tokens, ...]`.

    With a `budget` the flat list holds only the true cells of `mask`, so that dense layers spend nothing on padding.
    If they outnumber the budget, the cells left out read back as NaN rather than as plausible numbers.
    """

    mask: jax.Array
    budget: int | None = None

    @property
    def packed(self) -> bool:
        return self.budget is not None and self.budget < self.mask.size

    def flatten(self, grid: jax.Array) -> jax.Array:
        flat = grid.reshape(self.mask.size, *grid.shape[self.mask.ndim :])
        return flat[jnp.flatnonzero(self.mask, size=self.budget)] if self.packed else flat

    def ids(self, tokens: jax.Array) -> jax.Array:
        """The flat tokens, with 0 for padding, which may hold any number."""
        return self.flatten(jnp.where(self.mask, tokens, 0))

    def select(self, flat: jax.Array, cells: jax.Array) -> jax.Array:
        """The entries at `cells`, which number the grid row by row. A padding cell reads as some other entry."""
        if not self.packed:
            return flat[cells]
        slots = jnp.maximum(jnp.cumsum(self.mask.ravel()) - 1, 0)
        return flat.at[slots[cells]].get(mode="fill", fill_value=jnp.nan)

    def unflatten(self, flat: jax.Array) -> jax.Array:
        if self.packed:
            flat = self.select(flat, jnp.arange(self.mask.size))
        return flat.reshape(*self.mask.shape, *flat.shape[1:])


jax.tree_util.register_dataclass(Layout, data_fields=["mask"], meta_fields=["budget"])


def positions(mask: jax.Array) -> jax.Array:
    """Each token's place among the real tokens of its row, whatever padding surrounds it."""
    return jnp.maximum(jnp.cumsum(mask, -1) - 1, 0)


def last_cells(mask: jax.Array) -> jax.Array:
    """The cell of each row's last real token."""
    rows, width = mask.shape
    return jnp.arange(rows) * width + jnp.where(mask, jnp.arange(width), 0).max(-1)
