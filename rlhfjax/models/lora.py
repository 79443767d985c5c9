"""Low-rank adapters (Hu et al. 2021): a second tree of weights, laid over a base that never changes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from rlhfjax.core.protocols import Params
from rlhfjax.errors import require
from rlhfjax.models.quantization import dequantize

HEAD_MODULES = ("pooler", "pooler_norm", "score")
Path = tuple[str, ...]
SCALE = ("lora_scale",)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scale:
    """LoRA's alpha / rank. It lies among the trained weights and is no array, so no optimiser or checkpoint sees it."""

    factor: float


def in_blocks(path: Path) -> bool:
    return "block" in str(path[0])


def block_matrices(params: Params) -> dict[Path, Params]:
    """The blocks' linear modules: what can be adapted, and quantised."""
    return {
        (stack, name): module
        for stack in sorted(params)
        if in_blocks((stack,)) and isinstance(params[stack], Mapping)
        for name, module in sorted(params[stack].items())
        if isinstance(module, Mapping) and ("kernel" in module or "codes" in module)
    }


def adapter_of(params: Params) -> Params:
    """What LoRA trains among `params`: the low-rank pairs, and a classifier's head."""
    flat = flatten_dict(params)
    return unflatten_dict({p: x for p, x in flat.items() if str(p[-1]).startswith("lora_") or p[0] in HEAD_MODULES})


def init_lora(
    key: jax.Array, base: Params, rank: int, *, alpha: float | None = None, modules: Collection[str] = ()
) -> Params:
    """The weights to train: a classifier's head, and for each matrix in a block a pair whose product starts at 0.

    Args:
        key: draws the first matrix of each pair.
        base: the model's weights. If they hold an adapter already, that one trains on.
        rank: the inner size of each pair.
        alpha: as in PEFT, each product is scaled by alpha / rank. By default it is the rank.
        modules: adapt only the matrices of these names in `base`, such as ("query", "value"). By default, all.

    Returns:
        The `params` for an algorithm's `init(key, params, base)`.
    """
    require(
        isinstance(base, Mapping) and block_matrices(base),
        "init_lora found no matrix to adapt. It looks for params[block][module]['kernel'], where the block's name "
        "holds 'block'. For a model of your own, give `init` the weights to train as `params` and the rest as `base`.",
    )
    trained, scale = flatten_dict(adapter_of(base)), (alpha or rank) / rank
    matrices = block_matrices(base)
    present = {name for _, name in matrices}
    wanted = present & {*modules} if modules else present
    require(wanted, f"The model has none of the matrices {sorted(modules)} to adapt, only {sorted(present)}.")
    if ranks := {x.shape[-1] for path, x in trained.items() if path[-1] == "lora_down"}:
        require(ranks == {rank}, f"The model holds an adapter of rank {max(ranks)}, which cannot train on at {rank}.")
        require(
            not modules or wanted == {path[1] for path in trained if path[-1] == "lora_down"},
            "The model holds an adapter on other matrices, and trains on with those. Leave out --lora-targets.",
        )
        trained = _scaled(trained, 1 / scale)
    for index, (path, module) in enumerate(matrices.items()):
        if not ranks and path[1] in wanted:
            *layers, inputs, outputs = jax.eval_shape(dequantize, module).shape
            down = jax.random.uniform(jax.random.fold_in(key, index), (*layers, inputs, rank), jnp.float32, -1, 1)
            trained[*path, "lora_down"] = down * inputs**-0.5
            trained[*path, "lora_up"] = jnp.zeros((*layers, rank, outputs), jnp.float32)
    return unflatten_dict(trained | ({} if scale == 1 else {SCALE: Scale(scale)}))


def overlay(base: Params, trained: Params) -> Params:
    """The weights that the network runs with, which have the scale in each `lora_up`. With no base, all are trained."""
    if base is None:
        return trained
    weights = flatten_dict(trained)
    scale = weights.pop(SCALE, Scale(1))
    return unflatten_dict(flatten_dict(base) | _scaled(weights, scale.factor))


def _scaled(weights: dict[Path, Any], factor: float) -> dict[Path, Any]:
    def times(x: Any) -> Any:
        return x if factor == 1 or isinstance(x, jax.ShapeDtypeStruct) else x * factor

    return {path: jax.tree.map(times, x) if path[-1] == "lora_up" else x for path, x in weights.items()}


def check_adapter_is_read(network: Callable[[Params], Any], base: Params, trained: Params) -> None:
    """A model of one's own may ignore an adapter, and would then train nothing without a word."""
    weights = flatten_dict(trained)
    pairs = {path: x for path, x in weights.items() if path[-1] in ("lora_down", "lora_up")}
    if pairs:
        traced = jax.make_jaxpr(lambda pairs: network(overlay(base, unflatten_dict(weights | pairs))))(pairs).jaxpr
        require(
            any(dce_jaxpr(traced, [True] * len(traced.outvars))[1]),
            "The model never reads its adapter, so nothing would be learnt. Beside each x @ kernel, it must add "
            "x @ lora_down @ lora_up.",
        )


@jax.jit
def merged_kernel(module: Params) -> jax.Array:
    """The plain float32 kernel that computes what a module's base and adapter do. A quantised base stays rounded."""
    kernel = dequantize(module).astype(jnp.float32)
    if "lora_down" in module:
        kernel += jnp.matmul(module["lora_down"], module["lora_up"], precision="highest")
    return kernel
