"""What the networks share. Weights, the residual stream and softmax are float32; `dtype` is for matrix products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from rlhfjax.core.protocols import Router
from rlhfjax.errors import require
from rlhfjax.models.attention.softmax import KEPT_BY_REMAT
from rlhfjax.models.quantization import STORED_FORMS, dequantize
from rlhfjax.parallel.sharding import MODULE_AXES, constrain, platform, tensor_size
from rlhfjax.parallel.shards import WeightShard, whole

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

FEW_ROWS = 64

RematPolicy = Literal["full", "attention", "projections"]
KEPT_NAMES: dict[str, tuple[str, ...]] = {
    "full": (),
    "attention": (KEPT_BY_REMAT, "attention_out", "delta_out"),
    "projections": (KEPT_BY_REMAT, *(name for name, axes in MODULE_AXES.items() if "heads" in axes)),
}
"""What each policy keeps of a block for the backward pass, beside its input. A `Linear` gives its result its name."""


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
    remat: bool | RematPolicy = False
    """True is "full"."""
    large_logits: bool = False
    """The logits lie so far from 0 that the output projection needs float32 inputs, whatever `dtype` is."""
    logit_cap: float | None = None
    router: Router | None = None

    def __post_init__(self) -> None:
        is_known = not isinstance(self.remat, str) or self.remat in KEPT_NAMES
        require(is_known, f"--remat-policy must be one of {', '.join(KEPT_NAMES)}, not {self.remat!r}.")


class Linear(nn.Module):
    """x @ kernel + bias. The kernel may be stored quantised, and an adapter adds x @ lora_down @ lora_up."""

    features: int
    dtype: DTypeLike = jnp.float32
    biased: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, product: jax.Array | None = None) -> jax.Array:
        """`product` is x @ kernel, if the caller has it."""
        if self.is_initializing():
            self.param("kernel", INITIAL_WEIGHTS, (x.shape[-1], self.features), jnp.float32)
            if self.biased:
                self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        inputs, outputs = MODULE_AXES.get(str(self.name), (None, None))
        weights, x = self.variables.get("params", {}), constrain(x.astype(self.dtype), inputs)
        if product is not None:
            y = product
        elif "transposed" in weights:  # see `prepared.for_decoding`
            y = transposed_product(x, weights["transposed"])
        else:
            y = _product(x, {name: array for name, array in weights.items() if name in STORED_FORMS}, inputs, outputs)
        if "lora_down" in weights:
            # On a GPU, XLA would join the two products of x, and copy the kernel for that at every token.
            x = jax.lax.optimization_barrier(x) if platform() == "gpu" and product is None else x
            y += x @ weights["lora_down"].astype(self.dtype) @ weights["lora_up"].astype(self.dtype)
        if outputs != "hidden":
            y = constrain(y, outputs)
        elif tensor_size() > 1:  # or the devices' parts would be summed in float32
            y = jax.lax.optimization_barrier(y)
        y = checkpoint_name(y, str(self.name))
        return y + weights["bias"].astype(self.dtype) if self.biased else y


def transposed_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """x @ matrix.T, on a CPU."""
    if len(x) > FEW_ROWS:
        return x @ matrix.T
    # A CPU repacks a product's right side, so that should be the small one. Barriers keep XLA from swapping back.
    return jax.lax.optimization_barrier(matrix @ jax.lax.optimization_barrier(x.T)).T


def run_network(network: nn.Module, params: Any, *arguments: Any) -> Any:
    return network.apply({"params": params}, *arguments)


def _product(x: jax.Array, stored: Any, *axes: str | None) -> jax.Array:
    """A kernel that is converted or gathered is so again for the backward pass: only one layer's is ever in memory."""
    is_shard = any(isinstance(array, WeightShard) for array in stored.values())
    if not is_shard and "kernel" in stored and stored["kernel"].dtype == x.dtype:
        return x @ stored["kernel"]

    @partial(jax.checkpoint, prevent_cse=not is_shard)
    def converted_product(x: jax.Array, stored: Any) -> jax.Array:
        if "kernel" in stored:  # narrowed first, so that fewer bytes travel
            return x @ constrain(whole(jax.tree.map(lambda array: array.astype(x.dtype), stored))["kernel"], *axes)
        # Without the barrier, the compiler would unpack every layer once, ahead of the decoding loop.
        x, stored = jax.lax.optimization_barrier((x, stored))
        return x @ dequantize(whole(stored)).astype(x.dtype)

    return converted_product(x, stored)


def layer_norm(epsilon: float, name: str, biased: bool = True) -> nn.LayerNorm:
    # The fast variance cancels badly on the outlier features of trained transformers.
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_bias=biased, use_fast_variance=False, name=name)


def rms_norm(epsilon: float, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(epsilon, dtype=jnp.float32, name=name)


def embedding(entries: int, size: int, name: str) -> nn.Embed:
    return nn.Embed(entries, size, embedding_init=INITIAL_WEIGHTS, name=name)


def scanned_remat_policy(config: TransformerConfig) -> Any:
    policies = jax.checkpoint_policies
    if config.remat:
        return policies.save_only_these_names(*KEPT_NAMES[config.remat if isinstance(config.remat, str) else "full"])
    # A scan would stack every norm's and activation's result, which costs more than to compute them again.
    products = policies.save_only_these_names(KEPT_BY_REMAT, *MODULE_AXES)
    return policies.save_from_both_policies(products, policies.dots_saveable)


def rematerialised(block: Any, config: TransformerConfig) -> Any:
    """For a block that is not scanned."""
    return nn.remat(block, policy=scanned_remat_policy(config)) if config.remat else block
