"""Low-rank adapters (Hu et al. 2021): a second tree of weights, laid over a base that never changes."""

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhfjax.models.policy import Params

HEAD_MODULES = ("pooler", "score")


def init_lora(key: jax.Array, base: Params, rank: int) -> Params:
    """The weights to train: a classifier's head, and for each matrix in a block a pair whose product starts at 0."""
    trained = {}
    for index, (path, weight) in enumerate(sorted(flatten_dict(base).items())):
        if path[0] in HEAD_MODULES:
            trained[path] = weight
        elif path[-1] == "kernel":
            inputs, outputs = weight.shape
            down = jax.random.uniform(jax.random.fold_in(key, index), (inputs, rank), jnp.float32, -1, 1)
            trained[*path[:-1], "lora_down"] = down * inputs**-0.5
            trained[*path[:-1], "lora_up"] = jnp.zeros((rank, outputs), jnp.float32)
    return unflatten_dict(trained)


def overlay(base: Params, trained: Params) -> Params:
    """The weights that the network runs with. With no base, all are trained."""
    return trained if base is None else unflatten_dict(flatten_dict(base) | flatten_dict(trained))


def merge_lora(params: Params) -> Params:
    """Plain weights that compute the same, for export."""
    flat = flatten_dict(params)
    for module in [path[:-1] for path in flat if path[-1] == "lora_down"]:
        change = jnp.matmul(flat.pop((*module, "lora_down")), flat.pop((*module, "lora_up")), precision="highest")
        flat[*module, "kernel"] = flat[*module, "kernel"] + change
    return unflatten_dict(flat)
