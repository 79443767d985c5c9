"""Self-attention that never builds the matrix of scores: splash on TPU, and cuDNN on GPU.

Arrays are `[rows, heads, width, head size]`, and a row's real tokens are adjacent.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from rlhfjax.models.sharding import axis_size, current_mesh, platform

LANES = 128


def splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *,
    causal: bool,
    window: int | None,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # slow to import

    _, heads, width, size = queries.shape
    padded = -(-width // LANES) * LANES
    shape, block = (padded, padded), next(block for block in (512, 256, LANES) if padded % block == 0)
    pattern: Any = tpu.CausalMask(shape) if causal else tpu.FullMask(shape)
    if window is not None and window < width:
        pattern = tpu.LocalMask(shape, (window - 1, 0), 0)
    blocks: Any = dict.fromkeys(
        ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), block
    )
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([pattern] * heads), block_sizes=tpu.BlockSizes(**blocks), interpret=interpret
    )
    # Padding is a segment of its own, so that every query sees something.
    segments = jnp.pad(mask, ((0, 0), (0, padded - width))).astype(jnp.int32)
    arrays = (jnp.pad(x, ((0, 0), (0, 0), (0, padded - width), (0, 0))) for x in (queries * size**-0.5, keys, values))
    return jax.vmap(kernel)(*arrays, tpu.SegmentIds(segments, segments))[:, :, :width]


def cudnn(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *,
    causal: bool,
    window: int | None,
    implementation: Any = "cudnn",
) -> jax.Array:
    # cuDNN takes lengths and not a mask, so each row is turned until its real tokens come first.
    turn = jax.vmap(lambda x, columns: jnp.roll(x, columns, 0))
    first, lengths = mask.argmax(-1), jnp.maximum(mask.sum(-1, dtype=jnp.int32), 1)
    queries, keys, values = (turn(x.swapaxes(1, 2), -first) for x in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        is_causal=causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        local_window_size=(window - 1, 0) if window is not None and window < mask.shape[1] else None,
        implementation=implementation,
    )
    return jnp.where(mask[:, None, :, None], turn(mixed, first).swapaxes(1, 2), 0)


def fused_kernel(queries: jax.Array, key_heads: int, causal: bool, window: int | None) -> Callable[..., Any] | None:
    """A function of (queries, keys, values, mask), if this platform has one for these shapes."""
    width, size = queries.shape[2:]
    if width < LANES - 1 or size % 64:  # a row of 128 tokens loses its last before it gets here
        return None
    if platform() == "tpu":
        kernel = partial(splash, causal=causal, window=window)
    elif platform() == "gpu" and queries.dtype == jnp.bfloat16 and size <= 128 and _has_cudnn_attention():
        kernel = partial(cudnn, causal=causal, window=window)
    else:
        return None
    return on_own_heads(kernel, key_heads)


def on_own_heads(kernel: Callable[..., Any], key_heads: int) -> Callable[..., Any]:
    """The compiler cannot partition a kernel, so on a mesh each device calls it on its own heads."""
    if current_mesh() is None:
        return kernel
    heads = PartitionSpec(None, "tensor" if key_heads % axis_size("tensor") == 0 else None)
    return jax.shard_map(kernel, in_specs=(heads, heads, heads, PartitionSpec()), out_specs=heads, check_vma=False)


def _has_cudnn_attention() -> bool:
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
