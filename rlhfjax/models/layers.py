"""What the networks share. Weights, the residual stream and softmax are float32; `dtype` is for matrix products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from rlhfjax.models.layout import Layout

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
    dtype: DTypeLike = jnp.float32
    remat: bool = False


class Linear(nn.Module):
    """x @ kernel + bias, plus x @ lora_down @ lora_up if the weights hold an adapter."""

    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        x = x.astype(self.dtype)
        y = x @ kernel.astype(self.dtype)
        if self.has_variable("params", "lora_down"):
            adapter = self.variables["params"]
            y += x @ adapter["lora_down"].astype(self.dtype) @ adapter["lora_up"].astype(self.dtype)
        return y + bias.astype(self.dtype)


def layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    # The fast variance cancels badly on the outlier features of trained transformers.
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_fast_variance=False, name=name)


def split_heads(x: jax.Array, layout: Layout, heads: int) -> jax.Array:
    """`[tokens, D]` to `[rows, heads, width, D / heads]`."""
    return layout.unflatten(x.reshape(len(x), heads, -1)).swapaxes(1, 2)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    """Attention on `[rows, heads, width, D / heads]`, where `visible` is `[rows, queries or 1, keys]`.

    Returns `[rows, width, D]`.
    """
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys, preferred_element_type=jnp.float32)
    # Not -inf: a padding query sees nothing, and must still come out finite.
    scores = jnp.where(visible[:, None], scores * queries.shape[-1] ** -0.5, jnp.finfo(jnp.float32).min)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores).astype(values.dtype), values).swapaxes(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


def wanted_tokens(
    x: jax.Array, attended: jax.Array, layout: Layout, cells: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The residual stream and attention's output as flat lists, of `cells` alone if given.

    Nothing attends to the last block's output, so there the rest of the block runs only where it will be read.
    """
    if cells is None:
        return x, layout.flatten(attended)
    return layout.select(x, cells), attended.reshape(-1, attended.shape[-1])[cells]
