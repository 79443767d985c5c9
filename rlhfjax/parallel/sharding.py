"""Where weights and activations lie on a mesh, by logical axis names. Without a mesh, nothing here has any effect."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from rlhfjax.core.protocols import Params
from rlhfjax.errors import require

Axes = tuple[str | None, ...]
Rules = Mapping[str, str]

IN_USE: Rules = {"heads": "tensor", "inner": "tensor", "vocab": "tensor", "tokens": "tensor"}
AT_REST: Rules = {**IN_USE, "hidden": "fsdp"}
EXPERT_AXES = ("expert", "tensor")
EXPERT_MODULES = ("experts_gate_up", "experts_down")
MODULE_AXES: dict[str, Axes] = {
    **dict.fromkeys(("qkv", "query", "key", "value", "cross_query", "cross_key", "cross_value"), ("hidden", "heads")),
    "delta_gate": ("hidden", "heads"),
    **dict.fromkeys(("attention_out", "cross_out", "delta_out"), ("heads", "hidden")),
    **dict.fromkeys(("up", "gate", "gate_up", "widen"), ("hidden", "inner")),
    "down": ("inner", "hidden"),
    **dict.fromkeys(("tokens", "output", "layer_tokens"), ("vocab", "hidden")),
    **dict.fromkeys(("positions", "router", "layer_out", "experts_down"), (None, "hidden")),
    **dict.fromkeys(("layer_gate", "experts_gate_up"), ("hidden", None)),
}
REPLICATED_MODULES = (
    "score",
    "pooler",
    "segments",
    "encoder_distances",
    "decoder_distances",
    "distances",
    "layer_projection",
    "write",
    "decay",
    "write_decay",
)
"""Ours that are too small to shard."""


def _weight_axes(module: str, weight: str) -> Axes:
    """The names of a weight's last axes. Matrices that were joined for decoding lie as the first of them did."""
    module = module.partition("+")[0]
    inputs, outputs = MODULE_AXES.get(module, (None, None))
    special: dict[str, Axes] = {"lora_down": (inputs, None), "lora_up": (None, outputs), "bias": (), "scale": ()}
    return special.get(weight, (inputs, outputs) if module in MODULE_AXES else ())


def _spec(axes: Axes, shape: tuple[int, ...], mesh: Mesh | AbstractMesh, rules: Rules) -> PartitionSpec:
    """An axis that its devices do not divide stays whole."""
    if len(axes) > len(shape):  # another model's weight, whose module happens to have one of our names
        return PartitionSpec(*[None] * len(shape))
    wanted = [None] * (len(shape) - len(axes)) + [rules.get(str(axis)) for axis in axes]
    fits = [name in mesh.shape and size % mesh.shape[name] == 0 for name, size in zip(wanted, shape, strict=True)]
    return PartitionSpec(*(name if fit else None for name, fit in zip(wanted, fits, strict=True)))


def _weight_spec(module: str, weight: str, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    spec = _spec(_weight_axes(module, weight), shape, mesh, AT_REST)
    if module not in EXPERT_MODULES:
        return spec
    axes = tuple(axis for axis in EXPERT_AXES if axis in mesh.shape)
    devices = math.prod(mesh.shape[axis] for axis in axes)
    require(
        shape[-3] % devices == 0,
        f"The model's {shape[-3]} experts cannot be shared among expert x tensor = {devices} devices. Change --mesh.",
    )
    return PartitionSpec(*spec[:-3], axes or None, *spec[-2:])


def weight_sharding(path: tuple[str, ...], shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    module, weight = ("", *path)[-2:]
    return NamedSharding(mesh, _weight_spec(module, weight, shape, mesh))


def _names(path: Any) -> tuple[str, str]:
    """The module and the weight."""
    *_, module, weight = "", "", *(str(key.key) for key in path if hasattr(key, "key"))
    return module, weight


def weight_shardings(params: Params, mesh: Mesh) -> Params:
    """Small weights, and those of modules that are unknown here, are replicated."""
    return jax.tree.map_with_path(lambda path, x: weight_sharding(_names(path), x.shape, mesh), params)


def warn_of_unknown_weights(params: Params, mesh: Mesh) -> None:
    unknown = {
        jax.tree_util.keystr(path, simple=True, separator="."): x.size * x.dtype.itemsize
        for path, x in jax.tree.leaves_with_path(params)
        if x.ndim > 1
        and _names(path)[-1] not in ("bias", "scale")
        and _names(path)[-2] not in (*MODULE_AXES, *REPLICATED_MODULES)
    }
    if unknown and mesh.shape.get("fsdp", 1) * mesh.shape.get("tensor", 1) > 1:
        warnings.warn(
            f"The mesh cannot shard {len(unknown)} matrices ({sum(unknown.values()) / 1e6:,.1f} MB), such as "
            f"{max(unknown, key=unknown.__getitem__)}, so every device computes with all of each. It shards the "
            f"weights of modules with these names: {', '.join(MODULE_AXES)}.",
            stacklevel=3,
        )


def place_weights(params: Params, mesh: Mesh) -> Params:
    """Shards weights that every host has whole over a mesh from `parallel.make_mesh`.

    The matrices of modules whose names are not ours are replicated, with a warning.
    """
    warn_of_unknown_weights(params, mesh)

    # `device_put` would first gather all hosts' copies to compare them.
    def one(x: jax.Array, sharding: NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return x
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(one, params, weight_shardings(params, mesh))


def weight_specs(params: Params) -> Params:
    """How the weights lie on the mesh that is being traced for."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.tree.map_with_path(lambda path, x: _weight_spec(*_names(path), x.shape, mesh), params)


def is_block_matrix(path: Any) -> bool:
    """Whether the array at that path of a tree of weights is a `Linear`'s kernel, or stands for one."""
    module, weight = _names(path)
    return module in MODULE_AXES and weight in ("kernel", "codes", "scales")


def tensor_size() -> int:
    """The size of the tensor axis while `mesh_algorithm` traces a step, and otherwise 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape["tensor"] if "tensor" in mesh.auto_axes else 1


def target_device() -> Any:
    """What the step is compiled for, which need not be what this machine has. With no mesh, it is JAX's default."""
    return jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]


def platform() -> str:
    return str(target_device().platform)


def device_kind() -> str:
    return str(target_device().device_kind)


def on_own_heads(kernel: Callable[..., Any], key_heads: int) -> Callable[..., Any]:
    """The compiler cannot partition a kernel, so over the tensor axis each device calls it on its own heads.

    Those are the second axis of its first three arguments, and of its results.
    """
    if tensor_size() == 1:
        return kernel
    heads = PartitionSpec(None, "tensor" if key_heads % tensor_size() == 0 else None)
    axes = set(jax.sharding.get_abstract_mesh().auto_axes)  # a kernel lowers only if none is left to the compiler

    def sharded(*arrays: Any) -> Any:
        specs = (heads,) * 3 + (PartitionSpec(),) * (len(arrays) - 3)
        return jax.shard_map(kernel, in_specs=specs, out_specs=heads, axis_names=axes, check_vma=False)(*arrays)

    return sharded


def constrain(x: jax.Array, *last_axes: str | None) -> jax.Array:
    """Shards the named axes over the tensor axis, and no others. For use within `shards.by_shard`."""
    if tensor_size() == 1:
        return x
    return jax.lax.with_sharding_constraint(x, _spec(last_axes, x.shape, jax.sharding.get_abstract_mesh(), IN_USE))
