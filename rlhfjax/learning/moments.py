"""The running mean and standard deviation of all scores seen so far."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.core import masked_mean
from rlhfjax.core.masks import global_sum


class Moments(struct.PyTreeNode):
    count: jax.Array
    mean: jax.Array
    squares: jax.Array
    """The sum of squared distances from the mean."""

    @classmethod
    def empty(cls) -> Self:
        return cls(*(jnp.zeros((), jnp.float32) for _ in range(3)))

    def including(self, x: jax.Array, mask: jax.Array, axis_name: str | None) -> Self:
        """Merges in `x` (Chan et al. 1979). What is not finite would spoil later steps, and is left out."""
        finite = mask & jnp.isfinite(x)
        added, mean = global_sum(finite, axis_name), masked_mean(x, finite, axis_name=axis_name)
        squares = added * masked_mean((x - mean) ** 2, finite, axis_name=axis_name)
        share, shift = added / jnp.maximum(self.count + added, 1), mean - self.mean
        merged = self.replace(
            count=self.count + added,
            mean=self.mean + share * shift,
            squares=self.squares + squares + self.count * share * shift**2,
        )
        return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(merged.squares), new, old), merged, self)

    @property
    def std(self) -> jax.Array:
        """The n - 1 standard deviation, and 1 while the scores differ only by rounding: there is no scale yet."""
        std = jnp.sqrt(self.squares / jnp.maximum(self.count - 1, 1))
        return jnp.where(std > 1e-6 * jnp.abs(self.mean), std, 1)
