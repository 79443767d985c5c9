"""Self-attention on flat tokens, `[tokens, heads, head size]`, by the method that suits the device and the lengths.

Adjacent query heads may share one head of keys and values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rlhfjax.models.attention import cudnn, splash
from rlhfjax.models.attention.blockwise import blockwise_attention
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.attention.rows import Kernel, by_rows, rows_at_once
from rlhfjax.models.attention.sinks import with_sinks
from rlhfjax.models.attention.softmax import KEPT_BY_REMAT
from rlhfjax.models.layout import Layout, fitted_layout
from rlhfjax.parallel.sharding import constrain, on_own_heads, platform

NARROWEST_BLOCKWISE = 192
"""On a CPU, the whole matrix of scores is faster for narrower rows."""
NARROWEST_FUSED = 127
"""As on an accelerator. A row of 128 tokens loses its last before it gets here."""


def _is_blockwise(width: int) -> bool:
    return platform() == "cpu" and width >= NARROWEST_BLOCKWISE


def ignores_empty_rows(width: int) -> bool:
    """Whether causal attention on a packed list spends nothing on the rows that only fill its grid."""
    return platform() != "cpu" or _is_blockwise(width)


def causal_layout(mask: jax.Array, budget: int | None = None, shared: jax.Array | None = None) -> Layout:
    """The layout on which a causal network attends the fastest. Arguments are those of `Layout.packed`."""
    if budget is not None and _is_blockwise(mask.shape[1]):  # even if the budget saves no token
        return Layout.packed(mask, min(budget, mask.size), shared)
    return fitted_layout(mask, budget, shared)


def on_grid(x: jax.Array, layout: Layout) -> jax.Array:
    """`[tokens, heads, head size]` to `[rows, heads, width, head size]`."""
    return constrain(layout.unflatten(x).swapaxes(1, 2), "heads", None, None)


def off_grid(x: jax.Array, layout: Layout) -> jax.Array:
    """`[rows, heads, width, head size]` to `[tokens, heads * head size]`."""
    flat = layout.flatten(x.swapaxes(1, 2))
    return flat.reshape(len(flat), -1)


def self_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layout: Layout,
    *,
    causal: bool = True,
    window: int | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Returns `[tokens, heads * head size]`. A token sees those less than `window` away. `cap` bounds the scores.

    `sinks` is `[heads]`: see `sinks.py`.
    """
    (tokens, _, size), (rows, width) = keys.shape, layout.mask.shape
    window = window if window is not None and window < width else None
    is_packed, is_wide = causal and layout.packing is not None, width >= NARROWEST_FUSED
    has_splash = is_wide and splash.serves(size)

    def sinks_for(count: int) -> jax.Array | None:
        return None if sinks is None else jnp.broadcast_to(sinks, (count, len(sinks)))

    def of_grid(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, sinks: Any) -> jax.Array:
        if has_splash:
            return splash.grid_splash(queries, keys, values, mask, causal=causal, window=window, cap=cap, sinks=sinks)
        return plain_attention(queries, keys, values, AttentionMask(mask, causal, window), cap=cap, sinks=sinks)

    method: Callable[..., jax.Array]
    if is_packed and _is_blockwise(width):
        return blockwise_attention(queries, keys, values, layout, window, cap, sinks_for(tokens)).reshape(tokens, -1)
    if is_packed and has_splash and width <= splash.WIDEST_PACKED:
        method = partial(splash.packed_splash, window=window, cap=cap)
    # JAX offers cuDNN no soft cap, and no window to the right.
    elif is_wide and cap is None and (causal or window is None) and cudnn.serves(size, queries.dtype):
        method = partial(_by_cudnn, partial(cudnn.over_rows, causal=causal, window=window))
    elif is_packed and platform() != "cpu" and rows > 2 * rows_at_once(layout):
        method = partial(_by_small_grids, of_grid)
    else:
        grids = on_grid(queries, layout), on_grid(keys, layout), on_grid(values, layout)
        if has_splash:
            return off_grid(_on_own_heads(of_grid, *grids, layout.mask, sinks_for(rows)), layout)
        return checkpoint_name(off_grid(of_grid(*grids, layout.mask, sinks_for(rows)), layout), KEPT_BY_REMAT)
    return _on_own_heads(method, queries, keys, values, layout, sinks_for(tokens)).reshape(tokens, -1)


def _on_own_heads(method: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, where: Any, sinks: Any) -> Any:
    def with_queries(asking: Any, *others: Any) -> Any:
        return method(asking[0], *others, sinks=asking[1])

    return on_own_heads(with_queries, keys.shape[1])((queries, sinks), keys, values, where)


def _by_cudnn(kernel: Kernel, *arguments: Any, sinks: jax.Array | None) -> jax.Array:
    return with_sinks(by_rows, kernel, sinks, *arguments)


def _by_small_grids(of_grid: Any, queries: Any, keys: Any, values: Any, layout: Layout, sinks: Any) -> jax.Array:
    """`by_rows` differentiates only its three arrays, so any sinks ride along as further features of the values."""
    size = values.shape[-1]

    def of_rows(queries: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array) -> tuple[jax.Array, None]:
        own = values[:, 0, :, size:].reshape(len(values), -1) if values.shape[-1] > size else None
        grids = (x.swapaxes(1, 2) for x in (queries, keys, values[..., :size]))
        return of_grid(*grids, jnp.arange(queries.shape[1]) < lengths[:, None], own).swapaxes(1, 2), None

    if sinks is not None:
        values = jnp.concatenate([values, sinks.reshape(*values.shape[:2], -1).astype(values.dtype)], -1)
    return by_rows(of_rows, queries, keys, values, layout)
