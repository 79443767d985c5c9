"""The causal mask of a packed list, a square block at a time."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.models.layout import Layout


class BlockMask(struct.PyTreeNode):
    ends: jax.Array
    """`Packing.ends`, as `[blocks, block]`."""
    positions: jax.Array
    window: int | None = struct.field(pytree_node=False)

    @classmethod
    def of(cls, layout: Layout, block: int, window: int | None) -> Self:
        """For a packed `layout`. The tokens that fill the last block see only themselves."""
        assert layout.packing is not None
        ends, positions = (jnp.pad(x, (0, -len(x) % block)) for x in (layout.packing.ends, layout.positions()))
        ends = jnp.maximum(ends, jnp.arange(1, len(ends) + 1))
        return cls(ends.reshape(-1, block), positions.reshape(-1, block), window)

    def visible(self, query_block: jax.Array, key_block: jax.Array) -> jax.Array:
        """`[queries, keys]` of that pair of blocks."""
        block = self.ends.shape[1]
        queries, keys = query_block * block + jnp.arange(block)[:, None], key_block * block + jnp.arange(block)
        visible = (keys <= queries) & (queries < self.ends[key_block])
        if self.window is None:
            return visible
        return visible & (self.positions[query_block][:, None] - self.positions[key_block] < self.window)

    def partly_visible(self) -> jax.Array:
        """`[query blocks, key blocks]`, false only where no query sees any key."""
        (count, block), lowest, highest = self.ends.shape, self.positions.min(-1), self.positions.max(-1)
        seen = jnp.tri(count, dtype=bool) & (self.ends.max(-1) > block * jnp.arange(count)[:, None])
        return seen if self.window is None else seen & (lowest[:, None] - highest < self.window)

    def wholly_visible(self) -> jax.Array:
        """`[query blocks, key blocks]`, true only where every query sees every key."""
        (count, block), lowest, highest = self.ends.shape, self.positions.min(-1), self.positions.max(-1)
        seen = jnp.tri(count, k=-1, dtype=bool) & (self.ends.min(-1) >= block * jnp.arange(1, count + 1)[:, None])
        return seen if self.window is None else seen & (highest[:, None] - lowest < self.window)
