"""cuDNN's attention, on NVIDIA GPUs. It takes each row's length and not a mask, and reads nothing past that."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.models.attention.softmax import DISTRUSTED, HIDDEN_SCORE, RunningSoftmax
from rlhfjax.parallel.sharding import device_kind

# While tracing, a mesh tells only its devices' name. Cards before Ampere are Tesla, Quadro or one of these.
AMPERE_OR_LATER = re.compile(r"NVIDIA (?!.*\b(GTX|TITAN|RTX 20[6-8]0|T\d|MX))")
HOPPER = re.compile(r"\bG?H\d")


def serves(head_size: int, dtype: Any) -> bool:
    widest = 256 if HOPPER.search(device_kind()) else 128  # only there does its backward pass take wider heads
    suits = dtype == jnp.bfloat16 and 64 <= head_size <= widest and head_size % 16 == 0
    return suits and bool(AMPERE_OR_LATER.match(device_kind())) and "cuDNN" not in DISTRUSTED


def over_rows(
    queries: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, *, causal: bool, window: int | None
) -> tuple[jax.Array, jax.Array]:
    """A kernel for `rows.by_rows`."""
    options = {"scale": queries.shape[-1] ** -0.5, "sliding_window_length": window}
    return _call(queries, keys, values, lengths, lengths, "PADDING_CAUSAL" if causal else "PADDING", **options)


def over_cache(
    queries: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, *, scale: float
) -> RunningSoftmax:
    """On `[rows, key heads, queries or columns, head size]`. Every query sees its row's first `lengths`."""
    asking = jnp.full(len(queries), queries.shape[2])
    mixed, log_totals = _call(queries, keys, values, asking, lengths, "PADDING", scale=scale, qkv_layout="BNTH")
    top = jnp.where(lengths[:, None, None] > 0, log_totals, HIDDEN_SCORE)[..., None]
    return RunningSoftmax(top, jnp.ones_like(top), mixed.astype(jnp.float32))


def _call(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    asking: jax.Array,
    seen: jax.Array,
    mask: str,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """The result, and each query's logsumexp `[rows, heads, queries]`, which `jax.nn` would round to bfloat16."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    asking, seen = (jnp.maximum(x, 1).astype(jnp.int32) for x in (asking, seen))  # an empty row may give NaN
    options |= {"q_seqlen": asking, "kv_seqlen": seen, "mask_type": MaskType[mask], "return_residual": True}
    mixed, log_totals = dot_product_attention(queries, keys, values, **options)
    return mixed, log_totals
