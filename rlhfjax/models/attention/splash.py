"""Splash, the TPU's attention kernel, on a grid of rows or on a packed list."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.attention.softmax import DISTRUSTED, KEPT_BY_REMAT
from rlhfjax.models.layout import Layout
from rlhfjax.parallel.sharding import platform

LANES = 128
WIDEST_PACKED = 10240
"""A packed list brings the blocks of its mask along, and those of wider rows would take too much memory."""


def serves(head_size: int) -> bool:
    return platform() == "tpu" and head_size >= 64 and head_size % 16 == 0 and "splash" not in DISTRUSTED


def block_size(length: int) -> int:
    return next(block for block in (512, 256, LANES) if (length + -length % LANES) % block == 0)


def most_blocks_seen(width: int, block: int) -> int:
    """Before itself, a block of queries sees its first token's prompt and response: two runs, a row's width in all."""
    return width // block + 4


def grid_splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *,
    causal: bool,
    window: int | None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    interpret: bool = False,
) -> jax.Array:
    """On `[rows, heads, width, head size]`, where a row's real tokens are adjacent. `sinks` is `[rows, heads]`."""
    tpu, (_, heads, width, size) = _library(), queries.shape
    shape = (width + -width % LANES,) * 2
    pattern = tpu.CausalMask(shape) if causal else tpu.FullMask(shape)
    if window is not None:
        pattern = tpu.LocalMask(shape, (window - 1, 0 if causal else window - 1), 0)
    kernel = _kernel(tpu.MultiHeadMask([pattern] * heads), block_size(width), cap, interpret)
    # Padding is a segment of its own, so that every query sees something.
    segments = _in_whole_lanes(mask, 1).astype(jnp.int32)
    arrays = (_in_whole_lanes(x, 2) for x in (queries * size**-0.5, keys, values))
    return jax.vmap(partial(_call_splash, kernel))(*arrays, sinks, tpu.SegmentIds(segments, segments))[:, :, :width]


def packed_splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layout: Layout,
    *,
    window: int | None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Causal, on `[tokens, heads, head size]`. The kernel skips the blocks in which no query sees any key.

    `sinks` is `[tokens, heads]`, and the same for every token.
    """
    tpu, (tokens, _, size) = _library(), queries.shape
    block = block_size(tokens)
    mask = BlockMask.of(layout, block, window)
    # JAX would make these tables from the whole square mask, in every layer. So it makes a kernel of one block, and
    # that is given our tables.
    kernel, count = _kernel(tpu.MultiHeadMask([tpu.FullMask((block, block))]), block, cap, interpret), len(mask.ends)
    most = sum(min(earlier + 1, most_blocks_seen(layout.mask.shape[1], block)) for earlier in range(count))
    is_partial = mask.partly_visible() & ~mask.wholly_visible()
    masks = jax.vmap(mask.visible)(*jnp.nonzero(is_partial, size=most))
    kinds = is_partial + 2 * mask.wholly_visible()

    def tables(axis: int, masks: jax.Array) -> Any:
        """For a walk along that axis. A block that needs no data or no mask names the last, which is not read again."""
        data = jax.lax.cummax(jnp.where(kinds > 0, jnp.indices(kinds.shape)[axis], 0), axis)
        own_mask = jax.lax.cummax(jnp.where(is_partial, jnp.cumsum(is_partial).reshape(kinds.shape) - 1, 0), axis)
        found = {"data_next": data, "mask_next": own_mask, "block_mask": kinds}
        found = {name: table[None].astype(jnp.int32) for name, table in found.items()}
        return kernel.fwd_mask_info._replace(**found, partial_mask_blocks=masks, q_sequence=None)

    by_query, by_key = tables(1, masks), tables(0, masks.swapaxes(1, 2))
    kernel = type(kernel)(by_query, by_query, by_key, **kernel.kwargs | {"mask_function": None})
    arrays = (_in_whole_lanes(x, 0).swapaxes(0, 1) for x in (queries * size**-0.5, keys, values))
    with jax.named_scope("packed_splash"):
        return _call_splash(kernel, *arrays, None if sinks is None else sinks[0], None).swapaxes(0, 1)[:tokens]


def _library() -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention  # slow to import

    return splash_attention


def _in_whole_lanes(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % LANES if i == axis else 0) for i, size in enumerate(x.shape)])


def _kernel(mask: Any, block: int, cap: float | None, interpret: bool) -> Any:
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"
    sizes = _library().BlockSizes(**dict.fromkeys(names, block))
    return _library().make_splash_mha_single_device(
        mask, block_sizes=sizes, residual_checkpoint_name=KEPT_BY_REMAT, attn_logits_soft_cap=cap, interpret=interpret
    )


def _precision_for(queries: jax.Array) -> Any:
    """The kernels' compiler refuses bfloat16 inputs under a higher global precision, which they have no use for."""
    return jax.default_matmul_precision("default") if queries.dtype == jnp.bfloat16 else nullcontext()


@jax.custom_vjp
def _call_splash(kernel: Any, queries: jax.Array, keys: Any, values: Any, sinks: Any, segments: Any) -> jax.Array:
    with _precision_for(queries):
        return kernel(queries, keys, values, segments, sinks)


def _splash_forward(kernel: Any, queries: jax.Array, keys: Any, values: Any, sinks: Any, segments: Any) -> Any:
    with _precision_for(queries):
        return jax.vjp(lambda *arrays: kernel(*arrays[:3], segments, arrays[3]), queries, keys, values, sinks)


def _splash_backward(backward: Any, d_mixed: jax.Array) -> Any:
    with _precision_for(d_mixed):
        *gradients, d_sinks = backward(d_mixed)
    # The kernel gives the sinks' gradient the type of the queries.
    return None, *gradients, None if d_sinks is None else d_sinks.astype(jnp.float32), None


_call_splash.defvjp(_splash_forward, _splash_backward)
