"""Attention with the whole matrix of scores, on `[rows, heads, width, head size]`."""

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.models.attention.softmax import HIDDEN_SCORE, soft_capped


class AttentionMask(struct.PyTreeNode):
    """Which keys each query sees. A row's real tokens are adjacent, so columns are as far apart as positions."""

    keys: jax.Array
    """`[rows, keys]`, true at real tokens."""
    causal: bool = struct.field(pytree_node=False, default=True)
    window: int | None = struct.field(pytree_node=False, default=None)

    def distances(self, queries: int) -> jax.Array:
        """`[queries, keys]`: how far each key lies before each query."""
        return jnp.arange(queries)[:, None] - jnp.arange(self.keys.shape[1])

    def visible(self, queries: int) -> jax.Array:
        """`[rows, 1, queries or 1, keys]`."""
        visible, distances = self.keys[:, None, None], self.distances(queries)
        if self.causal:
            visible &= distances >= 0
        return visible if self.window is None else visible & (abs(distances) < self.window)


def plain_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    bias: jax.Array | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """`sinks` is `[rows, heads]`."""
    rows, heads, width, size = queries.shape
    grouped = queries.reshape(rows, keys.shape[1], -1, size)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys, preferred_element_type=jnp.float32)
    scores = soft_capped(scores.reshape(rows, heads, width, -1) * (scale or size**-0.5), cap)
    scores = jnp.where(mask.visible(width), scores if bias is None else scores + bias, HIDDEN_SCORE)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sinks[..., None])[..., None]
    weights = weights.astype(values.dtype).reshape(*grouped.shape[:3], -1)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, values).reshape(queries.shape)
