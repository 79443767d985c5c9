"""An accelerator's paths on the CPU. cuDNN's two calls get a stand-in, below JAX's own checks and gradient rule."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.interpreters import mlir

from rlhfjax.models.attention import trial
from rlhfjax.models.attention.softmax import DISTRUSTED
from rlhfjax.parallel import sharding

H100 = "NVIDIA H100 80GB HBM3"


def pretend(monkeypatch, platform, kind=H100):
    """Whatever is traced from now on. The caller must share no traced function with other tests."""
    monkeypatch.setattr(sharding, "target_device", lambda: SimpleNamespace(platform=platform, device_kind=kind))
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda least: float(least) <= 9)
    monkeypatch.setattr(jax_cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    DISTRUSTED.clear()
    trial._fault.cache_clear()


class _Call:
    """In float32, on `[rows, heads, width, head size]`. All that cuDNN may leave unwritten comes out as NaN."""

    def __init__(self, arrays, scale, mask_type, layout, sliding_window_length, **_):
        self.dtype, self.scale = arrays[0].dtype, scale
        self.turn = (lambda x: x) if layout == jax_cudnn.AttentionLayout.BNTH.value else (lambda x: x.swapaxes(1, 2))
        self.queries, keys, values = map(self.given, arrays[:3])
        self.key_heads = keys.shape[1]
        rows, columns = jnp.arange(self.queries.shape[2])[:, None], jnp.arange(keys.shape[2])
        self.asks, is_key = rows < arrays[4][:, None, None, None], columns < arrays[5][:, None, None, None]
        self.is_key, visible = is_key.swapaxes(2, 3), self.asks & is_key
        self.keys, self.values = (x.repeat(self.queries.shape[1] // self.key_heads, 1) for x in (keys, values))
        if mask_type == jax_cudnn.MaskType.PADDING_CAUSAL:
            visible &= (columns <= rows) & (rows - columns < (sliding_window_length or len(columns)))
        self.scores = jnp.where(visible, scale * self.queries @ self.keys.mT, -jnp.inf)

    def given(self, x):
        return self.turn(x).astype(jnp.float32)

    def result(self, x, is_written):
        return self.turn(jnp.where(is_written, x, jnp.nan)).astype(self.dtype)


def _forward(*arrays, **options):
    call = _Call(arrays, **options)
    log_totals = jnp.where(call.asks[..., 0], jax.nn.logsumexp(call.scores, -1), jnp.nan)
    return call.result(jax.nn.softmax(call.scores) @ call.values, call.asks), log_totals


def _backward(*arrays, **options):
    """From the statistics and the result that it is given, as FlashAttention's is."""
    call = _Call(arrays, **options)
    log_totals, mixed, d_mixed = arrays[10][..., None], *map(call.given, arrays[11:13])
    weights = jnp.exp(call.scores - log_totals)
    d_scores = call.scale * weights * (d_mixed @ call.values.mT - (d_mixed * mixed).sum(-1, keepdims=True))
    by_key_head = (
        x.reshape(len(x), call.key_heads, -1, *x.shape[2:]).sum(2)
        for x in (d_scores.mT @ call.queries, weights.mT @ d_mixed)
    )
    return call.result(d_scores @ call.keys, call.asks), *(call.result(x, call.is_key) for x in by_key_head)


mlir.register_lowering(jax_cudnn._dot_product_attention_fwd_p_wrapper, mlir.lower_fun(_forward), platform="cpu")
mlir.register_lowering(jax_cudnn._dot_product_attention_bwd_p_wrapper, mlir.lower_fun(_backward), platform="cpu")
