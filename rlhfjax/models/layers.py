"""What the networks share. Weights, the residual stream and softmax are float32; `dtype` is for matrix products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from rlhfjax.models.layout import Layout
from rlhfjax.models.quantization import dequantize
from rlhfjax.models.sharding import MODULE_AXES, constrain

_tanh_gelu = partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}
INITIAL_WEIGHTS = nn.initializers.normal(0.02)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    vocab_size: int
    max_positions: int
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    activation: str = "gelu"
    epsilon: float = 1e-5
    tied: bool = True
    """The output projection is the token embedding."""
    dtype: DTypeLike = jnp.float32
    remat: bool = False


class Linear(nn.Module):
    """x @ kernel + bias. The kernel may be stored quantised, and an adapter adds x @ lora_down @ lora_up."""

    features: int
    dtype: DTypeLike = jnp.float32
    biased: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_initializing():
            self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features), jnp.float32)
            if self.biased:
                self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        inputs, outputs = MODULE_AXES.get(str(self.name), (None, None))
        weights, x = self.variables["params"], constrain(x.astype(self.dtype), inputs)
        as_stored = "kernel" in weights and weights["kernel"].dtype == x.dtype
        y = x @ weights["kernel"] if as_stored else _converted_product(x, weights)
        if "lora_down" in weights:
            y += x @ weights["lora_down"].astype(self.dtype) @ weights["lora_up"].astype(self.dtype)
        y = constrain(y, outputs)
        return y + weights["bias"].astype(self.dtype) if self.biased else y


@jax.checkpoint
def _converted_product(x: jax.Array, weights: Any) -> jax.Array:
    """Converts the kernel again for the backward pass, so that only one layer's is ever in memory."""
    if "codes" in weights:  # or the compiler would unpack every layer once, ahead of the decoding loop
        x, weights = jax.lax.optimization_barrier((x, weights))
    return x @ dequantize(weights).astype(x.dtype)


def layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    # The fast variance cancels badly on the outlier features of trained transformers.
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_fast_variance=False, name=name)


def rms_norm(epsilon: float, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(epsilon, dtype=jnp.float32, name=name)


def embedding(entries: int, size: int, name: str) -> nn.Embed:
    return nn.Embed(entries, size, embedding_init=INITIAL_WEIGHTS, name=name)


def scanned(block: Any, config: TransformerConfig, layers: int, name: str) -> Any:
    """`layers` blocks with stacked weights, compiled once. Called as (x, each layer's input, their shared input)."""
    return nn.scan(
        nn.remat(block, prevent_cse=False) if config.remat else block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=(0, nn.broadcast),
        length=layers,
        check_constancy_invariants=False,
    )(config, name=name)


def wanted_tokens(
    x: jax.Array, attended: jax.Array, layout: Layout, cells: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The residual stream and attention's output as flat lists, of `cells` alone if given.

    Nothing attends to the last block's output, so there the rest of the block runs only where it will be read.
    """
    if cells is None:
        return x, layout.flatten(attended)
    return layout.select(x, cells), attended.reshape(-1, attended.shape[-1])[cells]
