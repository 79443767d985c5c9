"""The weights in the type and layout that they are multiplied in, made once for many passes."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhfjax.core.protocols import Params
from rlhfjax.models.lora import Path, in_blocks
from rlhfjax.models.networks.layers import TransformerConfig
from rlhfjax.models.quantization import dequantize
from rlhfjax.parallel.sharding import EXPERT_MODULES, platform, tensor_size

MATRICES = ("kernel", "lora_down", "lora_up")
SAME_INPUT = ("query", "key", "value"), ("gate", "up"), ("qkv", "delta_gate", "write", "decay"), ("qkv", "write_decay")


def projection_dtype(config: TransformerConfig) -> Any:
    # Near -100, where GPT-2's logits lie, inputs rounded to bfloat16 move a log-probability by 0.04.
    return jnp.float32 if config.large_logits or platform() == "cpu" else config.dtype


def narrowed(config: TransformerConfig, params: Params) -> Params:
    """See `PackedFunction.narrowed`. A CPU computes in float32 anyway, so there it would only cost memory."""
    return params if platform() == "cpu" else unflatten_dict(_narrowed(config, flatten_dict(params)))


def for_decoding(config: TransformerConfig, params: Params) -> Params:
    """The token loop reads each matrix once, in place. So a stack becomes a list of its layers, already narrowed.

    Quantised matrices stay as they are, since a copy would undo what they save. A CPU wants float32 ones transposed.
    """
    flat, weights = _narrowed(config, flatten_dict(params)), {}
    if platform() != "cpu":
        for *module, name in [path for path, x in flat.items() if path[-1] == "codes" and x.dtype == jnp.uint16]:
            flat[*module, "kernel"] = dequantize({name: flat.pop((*module, name))}).astype(config.dtype)
    if platform() == "gpu" and tensor_size() == 1:
        _join(flat)
    transposes = platform() == "cpu" and config.dtype == jnp.float32 and not jax.sharding.get_abstract_mesh().auto_axes
    for path, x in flat.items():
        parts = list(x) if "blocks" in path[0] and path[-1] not in ("codes", "scales") else x
        is_linear = in_blocks(path) and path[-1] == "kernel" and path[-2] not in EXPERT_MODULES
        if transposes and is_linear and x.dtype == jnp.float32:
            path, parts = (*path[:-1], "transposed"), jax.tree.map(jnp.transpose, parts)
        weights[path] = parts
    return unflatten_dict(weights)


def joined_name(modules: Iterable[str]) -> str:
    return "+".join(modules) + " joined"


def _join(flat: dict[Path, Any]) -> None:
    """XLA joins the products of one input on a GPU. If their kernels lay apart, it would copy them for each token."""
    for stack, modules in itertools.product(sorted({path[0] for path in flat}), SAME_INPUT):
        paths = [(stack, module, "kernel") for module in modules]
        if stack.startswith("blocks") and all(path in flat for path in paths):  # the Llama decoder's
            flat[stack, joined_name(modules), "kernel"] = jnp.concatenate([flat.pop(path) for path in paths], -1)


def _narrowed(config: TransformerConfig, flat: dict[Path, Any]) -> dict[Path, Any]:
    def rounded(weight: Any, dtype: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, weight)

    flat = {
        path: rounded(x, config.dtype) if in_blocks(path) and path[-1] in MATRICES else x for path, x in flat.items()
    }
    # Tokens are looked up in float32, so a tied table gets a copy to project with.
    table = "tokens" if config.tied else "output", "embedding"
    if table in flat and projection_dtype(config) != jnp.float32:
        flat["output", "embedding"] = rounded(flat[table], config.dtype)
    return flat
