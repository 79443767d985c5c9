"""Where weights and activations lie on a mesh, by logical axis names. Without a mesh, nothing here has any effect."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from rlhfjax.errors import require
from rlhfjax.models.policy import Params

Axes = tuple[str | None, ...]
Rules = dict[str, str]

ROW_AXES, SHARDS = ("data", "fsdp"), "row_shards"
IN_USE: Rules = {"heads": "tensor", "inner": "tensor", "vocab": "tensor"}
AT_REST: Rules = IN_USE | {"hidden": "fsdp"}
MODULE_AXES: dict[str, Axes] = {
    **dict.fromkeys(("qkv", "query", "key", "value", "cross_query", "cross_key", "cross_value"), ("hidden", "heads")),
    **dict.fromkeys(("attention_out", "cross_out"), ("heads", "hidden")),
    **dict.fromkeys(("up", "gate", "widen"), ("hidden", "inner")),
    "down": ("inner", "hidden"),
    **dict.fromkeys(("tokens", "output"), ("vocab", "hidden")),
    "positions": (None, "hidden"),
}


def _weight_axes(module: str, weight: str) -> Axes:
    """The names of a weight's last axes."""
    inputs, outputs = MODULE_AXES.get(module, (None, None))
    special: dict[str, Axes] = {"lora_down": (inputs, None), "lora_up": (None, outputs), "bias": (), "scale": ()}
    return special.get(weight, (inputs, outputs) if module in MODULE_AXES else ())


def _spec(axes: Axes, shape: tuple[int, ...], mesh: Mesh | AbstractMesh, rules: Rules) -> PartitionSpec:
    """An axis that its devices do not divide stays whole."""
    wanted = [None] * (len(shape) - len(axes)) + [rules.get(str(axis)) for axis in axes]
    fits = [name in mesh.shape and size % mesh.shape[name] == 0 for name, size in zip(wanted, shape, strict=True)]
    return PartitionSpec(*(name if fit else None for name, fit in zip(wanted, fits, strict=True)))


def weight_sharding(path: tuple[str, ...], shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, _spec(_weight_axes(*("", *path)[-2:]), shape, mesh, AT_REST))


def _names(path: Any) -> tuple[str, ...]:
    return ("", "", *(str(getattr(key, "key", "")) for key in path))


def weight_shardings(params: Params, mesh: Mesh) -> Params:
    """Small weights, and those of modules that are unknown here, are replicated."""
    return jax.tree.map_with_path(lambda path, x: weight_sharding(_names(path), x.shape, mesh), params)


def place_weights(params: Params, mesh: Mesh) -> Params:
    """Shards weights that every host has whole. `device_put` would first gather all hosts' copies to compare them."""

    def one(x: jax.Array, sharding: NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return x
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(one, params, weight_shardings(params, mesh))


def current_mesh() -> AbstractMesh | None:
    """That of `parallel.mesh_algorithm`, while it traces a step."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if set(ROW_AXES) <= set(mesh.auto_axes) else None


def axis_size(*names: str) -> int:
    mesh = current_mesh()
    return 1 if mesh is None else math.prod(mesh.shape[name] for name in names)


def platform() -> str:
    """What the step is compiled for, which need not be what this machine has."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return "tpu" if device is not None and device.device_kind.startswith("TPU") else jax.default_backend()


def constrain(x: jax.Array, *last_axes: str | None, rules: Rules = IN_USE) -> jax.Array:
    """Within `by_shard`, which adds the rows' own axes."""
    mesh = current_mesh()
    return x if mesh is None else jax.lax.with_sharding_constraint(x, _spec(last_axes, x.shape, mesh, rules))


def constrain_weights(params: Params, rules: Rules = AT_REST) -> Params:
    def one(path: Any, x: jax.Array) -> jax.Array:
        axes = _weight_axes(*_names(path)[-2:])
        return constrain(x, *axes, rules=rules) if axes else x

    return jax.tree.map_with_path(one, params)


def for_decoding(params: Params, dtype: DTypeLike) -> Params:
    """Narrowed and gathered once, so that the token loop moves activations and never weights."""

    def narrowed(path: Any, x: jax.Array) -> jax.Array:
        return x.astype(dtype) if _names(path)[-1] == "kernel" and x.dtype == jnp.float32 else x

    return constrain_weights(constrain_weights(jax.tree.map_with_path(narrowed, params)), IN_USE)


def by_shard(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function(rows)`, applied to each device's rows apart.

    So packing, gathers and chunks stay on their device, as under pmap, while the compiler partitions the weights.
    """
    shards = axis_size(*ROW_AXES)
    if shards == 1:
        return function(rows)
    count = len(jax.tree.leaves(rows)[0])
    require(count % shards == 0, f"{count} rows cannot be shared among data x fsdp = {shards}. Use a multiple.")

    def placed(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, PartitionSpec(ROW_AXES))

    split = jax.tree.map(lambda x: placed(x.reshape(shards, -1, *x.shape[1:])), rows)
    results = jax.vmap(function, axis_name=SHARDS, spmd_axis_name=ROW_AXES)(split)
    return jax.tree.map(lambda x: placed(x).reshape(-1, *x.shape[2:]), results)


def any_shard(flag: jax.Array) -> jax.Array:
    """Within `by_shard`. A loop must end on all shards at once, or its whole state would be selected at each turn."""
    return flag if axis_size(*ROW_AXES) == 1 else jax.lax.psum(flag.astype(int), SHARDS) > 0
