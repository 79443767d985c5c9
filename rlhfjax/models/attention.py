"""Attention on `[rows, heads, width, head size]`, and the keys and values that decoding remembers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.models.fused_attention import fused_kernel
from rlhfjax.models.layout import Layout
from rlhfjax.models.sharding import constrain

KeysValues = tuple[jax.Array, jax.Array]


class Sight(struct.PyTreeNode):
    """Which keys each query sees. A row's real tokens are adjacent, so columns are as far apart as positions."""

    mask: jax.Array
    """`[rows, keys]`, true at real tokens."""
    slot: jax.Array | None = None
    """In decoding, the column of the one query. Otherwise queries start at column 0."""
    causal: bool = struct.field(pytree_node=False, default=True)
    window: int | None = struct.field(pytree_node=False, default=None)

    def distances(self, queries: int) -> jax.Array:
        """`[queries, keys]`: how far each key lies before each query."""
        first = 0 if self.slot is None else self.slot
        return first + jnp.arange(queries)[:, None] - jnp.arange(self.mask.shape[1])

    def visible(self, queries: int) -> jax.Array:
        """`[rows, 1, queries or 1, keys]`."""
        visible, distances = self.mask[:, None, None], self.distances(queries)
        if self.causal:
            visible &= distances >= 0
        return visible if self.window is None else visible & (distances < self.window)


class KVCache(NamedTuple):
    layers: Any
    """Keys and values, `[rows, heads, slots, head size]`: in a list of layers, or stacked."""
    mask: jax.Array
    """`[rows, slots]`, true where a real token is stored."""
    slot: jax.Array
    """Where the next token goes. Prompts are left-padded, so it is the same for every row."""

    @classmethod
    def with_room(cls, layers: Any, mask: jax.Array, room: int) -> "KVCache":
        def roomy(x: jax.Array) -> jax.Array:
            return constrain(jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, room), (0, 0)]), "heads", None, None)

        return cls(jax.tree.map(roomy, layers), jnp.pad(mask, ((0, 0), (0, room))), jnp.asarray(mask.shape[1]))

    def sight(self) -> Sight:
        """That of the next token, which sees itself."""
        return Sight(self.mask.at[:, self.slot].set(True), self.slot)

    def advanced(self, layers: Any) -> "KVCache":
        return KVCache(layers, self.sight().mask, self.slot + 1)


def repeat_cache(cache: Any, times: int) -> Any:
    """For a pytree of masks, keys, values and scalars."""
    return jax.tree.map(lambda x: jnp.repeat(x, times, max(x.ndim - 4, 0)) if x.ndim else x, cache)


def remember(past: Any, new: Any, sight: Sight) -> Any:
    """`past` with the `new` keys and values at the query's slot; or `new` alone, if there is no past."""
    if past is None or (slot := sight.slot) is None:
        return new
    return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, slot, -2), past, new)


def split_heads(x: jax.Array, layout: Layout, heads: int) -> jax.Array:
    """`[tokens, ...]` to `[rows, heads, width, head size]`."""
    return constrain(layout.unflatten(x.reshape(len(x), heads, -1)).swapaxes(1, 2), "heads", None, None)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sight: Sight,
    bias: jax.Array | None = None,
    scale: float | None = None,
) -> jax.Array:
    """Returns `[rows, width, heads * head size]`. Adjacent query heads may share one head of keys and values."""
    rows, heads, width, size = queries.shape
    is_plain_self_attention = bias is None and scale is None and sight.slot is None
    if is_plain_self_attention and (kernel := fused_kernel(queries, keys.shape[1], sight.causal, sight.window)):
        return kernel(queries, keys, values, sight.mask).swapaxes(1, 2).reshape(rows, width, -1)
    grouped = queries.reshape(rows, keys.shape[1], -1, size)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys, preferred_element_type=jnp.float32)
    scores = scores.reshape(rows, heads, width, -1) * (scale or size**-0.5)
    # Not -inf: a padding query sees nothing, and must still come out finite.
    scores = jnp.where(sight.visible(width), scores if bias is None else scores + bias, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores).astype(values.dtype).reshape(*grouped.shape[:3], -1)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights, values).reshape(queries.shape)
    return mixed.swapaxes(1, 2).reshape(rows, width, -1)
