"""Sharded models: the same steps under `jit`, with weights spread over a mesh."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.errors import UserError, require
from rlhfjax.parallel.prepared import Prepared
from rlhfjax.parallel.rows import as_arrays, check_one_length, row_sharding, to_devices, wait_on_cpu
from rlhfjax.parallel.sharding import warn_of_unknown_weights

Algorithm = TypeVar("Algorithm", bound=Any)
AXES = ("data", "fsdp", "expert", "tensor")
# Lets a layer's products hide the gathers of its weights, which the compiler does not do for v6e by default.
TPU_OPTIONS: dict[str, Any] = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
# The default schedule runs independent loops side by side, whose collectives can block all of the devices' threads.
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def mesh_sizes(text: str, devices: int) -> dict[str, int]:
    """From "fsdp=4,tensor=2". Left out, data takes the devices that remain, expert is absent, and others are 1."""
    try:
        pairs = [(name.strip(), int(size)) for name, size in (part.split("=") for part in text.split(","))]
    except ValueError:
        raise UserError(f"--mesh {text!r} is not of the form data=2,fsdp=2,tensor=2.") from None
    sizes = dict(pairs)
    require(
        len(sizes) == len(pairs) and set(sizes) <= set(AXES) and min(sizes.values()) > 0,
        f"--mesh {text!r} must give positive sizes to some of {', '.join(AXES)}, each once.",
    )
    given = math.prod(sizes.values())
    sizes.setdefault("data", devices // given)
    require(math.prod(sizes.values()) == devices, f"--mesh {text} needs {given} devices, but there are {devices}.")
    return {axis: sizes.get(axis, 1) for axis in AXES if axis != "expert" or sizes.get(axis, 1) > 1}


def make_mesh(sizes: str, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh with the axes data, fsdp and tensor. The tensor axis, which talks the most, gets the nearest neighbours.

    Args:
        sizes: as `--mesh` takes them, such as "fsdp=4,tensor=2". The data axis gets the devices that remain.
            A mixture of experts may have an expert axis too.
        devices: by default, all those of all hosts.
    """
    devices = devices or jax.devices()
    axes = mesh_sizes(sizes, len(devices))
    return Mesh(device_grid(axes, devices), tuple(axes))


def device_grid(axes: dict[str, int], devices: Sequence[Any]) -> Any:
    """TPU slices talk over a slower network. The data axis spans them; and what it cannot, the fsdp axis."""
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    if slices == 1:
        return mesh_utils.create_device_mesh(tuple(axes.values()), devices, allow_split_physical_axes=True)
    across = dict.fromkeys(axes, 1) | {"data": math.gcd(axes["data"], slices)}
    across["fsdp"] = slices // across["data"]
    require(
        axes["fsdp"] % across["fsdp"] == 0,
        f"The mesh's expert and tensor axes must fit in one of the {slices} slices, of {len(devices) // slices} chips. "
        f"In --mesh, make data times fsdp a multiple of {slices}.",
    )
    within = [size // across[axis] for axis, size in axes.items()]
    return mesh_utils.create_hybrid_device_mesh(within, [*across.values()], devices, allow_split_physical_axes=True)


def state_shardings(state: Any, mesh: Mesh, params: Any, base: Any = None, *, critic: Any = None, **_: Any) -> Any:
    """What mirrors a trained weight, as Adam's moments do, lies as that weight does. All else is replicated."""
    known = {
        (path, x.shape): x.sharding
        for trained in (params, {"critic": critic})
        for path, x in jax.tree.leaves_with_path(trained)
        if isinstance(getattr(x, "sharding", None), NamedSharding)
    }

    def one(path: Any, x: Any) -> NamedSharding:
        found = (known.get((path[start:], x.shape)) for start in range(len(path)))
        return next((sharding for sharding in found if sharding), NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map_with_path(one, state)


def jit_on(function: Callable[..., Any], mesh: Mesh, is_outermost: bool = True, **options: Any) -> Any:
    """Only the outermost jit can give the compiler options."""

    @wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments, **keywords)

    for_platform = {"tpu": TPU_OPTIONS, "cpu": CPU_OPTIONS}.get(mesh.devices.flat[0].platform)
    return jax.jit(traced, compiler_options=for_platform if is_outermost else None, **options)


def on_mesh(function: Callable[..., Any], mesh: Mesh, state_places: Any = None) -> Any:
    """`function`, jitted. It returns rows; or with `state_places`, a state that replaces its first argument."""
    if state_places is None:
        return jit_on(function, mesh, out_shardings=row_sharding(mesh))
    return jit_on(function, mesh, out_shardings=(state_places, NamedSharding(mesh, PartitionSpec())), donate_argnums=0)


def init_on(mesh: Mesh, algorithm: Any, key: jax.Array, *weights: Any, **other_weights: Any) -> tuple[Any, Any]:
    """`algorithm.init`, with the state made where it will lie, and no copy of the weights that it only passes on."""
    arguments = key, weights, other_weights

    def init(key: jax.Array, weights: tuple[Any, ...], other_weights: dict[str, Any]) -> tuple[Any, Any]:
        return algorithm.init(key, *weights, **other_weights)

    # A jit would copy an argument that it returns. The trace shows which of the results those are.
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(*arguments)
    inputs = map(id, (*traced.jaxpr.constvars, *traced.jaxpr.invars))
    given = dict(zip(inputs, (*traced.consts, *jax.tree.leaves(arguments)), strict=True))
    results = jax.tree.unflatten(jax.tree.structure(shapes), list(map(id, traced.jaxpr.outvars)))

    def made_here(*arguments: Any) -> tuple[Any, Any]:
        state, frozen = init(*arguments)
        return state, jax.tree.map(lambda result, x: None if result in given else x, results[1], frozen)

    shardings = state_shardings(shapes[0], mesh, *weights, **other_weights), None
    state, frozen = wait_on_cpu(jax.jit(made_here, out_shardings=shardings)(*arguments))
    return state, jax.tree.map(given.get, results[1], frozen)


def with_functions(algorithm: Algorithm, wrap: Callable[..., Any], **special: Any) -> Algorithm:
    """The bundle with its `special` functions replaced, and every other one wrapped."""
    wrapped = {
        name: Prepared(f.prepare, wrap(f.step)) if isinstance(f, Prepared) else wrap(f)
        for name, f in vars(algorithm).items()
        if callable(f) and name not in special
    }
    return dataclasses.replace(algorithm, **wrapped, **special)


def mesh_algorithm(algorithm: Algorithm, mesh: Mesh) -> Algorithm:
    """Puts an algorithm on a mesh, over which the model is sharded.

    Args:
        algorithm: from `make_ppo` or its like, made without an `axis_name`.
        mesh: from `make_mesh`. The state lies as the weights given to `init` do, so load them with the same mesh.

    Returns:
        The same bundle of functions. They take this host's rows, and return global arrays.
    """
    require(algorithm.axis_name is None, "To put an algorithm on a mesh, make it without an axis_name.")

    def rows_of(arguments: tuple[Any, ...]) -> Any:
        rows = to_devices(as_arrays(arguments), mesh)
        check_one_length(rows)
        return rows

    def row_wise(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = on_mesh(function, mesh)
        return lambda state, frozen, *rows: wait_on_cpu(jitted(state, frozen, *rows_of(rows)))

    @cache
    def step_for(structure: Any, *shardings: NamedSharding) -> Any:
        return on_mesh(algorithm.train_step, mesh, jax.tree.unflatten(structure, shardings))

    def train_step(state: Any, frozen: Any, *rows: Any) -> Any:
        arrays, structure = jax.tree.flatten(state)
        return wait_on_cpu(step_for(structure, *(x.sharding for x in arrays))(state, frozen, *rows_of(rows)))

    def init(key: jax.Array, params: Any, base: Any = None, **other_weights: Any) -> Any:
        warn_of_unknown_weights((params, base, other_weights), mesh)
        return init_on(mesh, algorithm, key, params, base, **other_weights)

    special: dict[str, Any] = {"init": init, "train_step": train_step}
    if getattr(algorithm, "logprobs", None):  # it is called within the user's own `grad` and `jit`
        nested = jit_on(algorithm.logprobs, mesh, is_outermost=False, out_shardings=row_sharding(mesh))
        special["logprobs"] = lambda params, frozen, rollout: nested(params, frozen, to_devices(rollout, mesh))
    return with_functions(algorithm, row_wise, **special)
