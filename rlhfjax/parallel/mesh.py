"""Sharded models: the same steps under `jit`, with weights spread over a mesh."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.errors import UserError, require
from rlhfjax.parallel.rows import as_arrays, check_one_length, in_turn, row_sharding, to_devices

Algorithm = TypeVar("Algorithm", bound=Any)
AXES = ("data", "fsdp", "tensor")
# Lets a layer's products hide the gathers of its weights, which the compiler does not do for v6e by default.
TPU_OPTIONS = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}


def mesh_sizes(text: str, devices: int) -> tuple[int, ...]:
    """From "fsdp=4,tensor=2". An axis left out has size 1, except that data takes the devices that remain."""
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
    return tuple(sizes.get(axis, 1) for axis in AXES)


def make_mesh(sizes: str, devices: Sequence[Any] | None = None) -> Mesh:
    """`sizes` is written as `--mesh` is. The tensor axis, which talks the most, gets the nearest neighbours."""
    devices = devices or jax.devices()
    grid = mesh_utils.create_device_mesh(mesh_sizes(sizes, len(devices)), devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES)


def shardings_after(tree: Any, weights: Any, mesh: Mesh) -> Any:
    """What mirrors one of `weights`, as Adam's moments do, lies as that weight does. All else is replicated."""
    known = {
        (path, x.shape): x.sharding
        for path, x in jax.tree.leaves_with_path(weights)
        if isinstance(getattr(x, "sharding", None), NamedSharding)
    }

    def one(path: Any, x: Any) -> NamedSharding:
        found = (known.get((path[start:], x.shape)) for start in range(len(path)))
        return next((sharding for sharding in found if sharding), NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map_with_path(one, tree)


def on_mesh(function: Callable[..., Any], mesh: Mesh, state_shardings: Any = None) -> Any:
    """`function`, jitted. It returns rows; or with `state_shardings`, a state that replaces its first argument."""

    def traced(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    jit = partial(jax.jit, compiler_options=TPU_OPTIONS if mesh.devices.flat[0].platform == "tpu" else None)
    if state_shardings is None:
        return jit(traced, out_shardings=row_sharding(mesh))
    return jit(traced, out_shardings=(state_shardings, NamedSharding(mesh, PartitionSpec())), donate_argnums=0)


def init_on(mesh: Mesh, algorithm: Any, key: jax.Array, params: Any, base: Any = None) -> tuple[Any, Any]:
    """`algorithm.init`, with the state made where it will lie."""

    def state_alone(key: jax.Array, params: Any) -> Any:
        return algorithm.init(key, params)[0]

    # `frozen` only wraps the caller's weights. Taken from a trace, it is not copied as a jit's result would be.
    frozen = []
    shapes = jax.eval_shape(state_alone, key, params)
    jax.eval_shape(lambda: frozen.append(algorithm.init(key, params, base)[1]))
    return in_turn(jax.jit(state_alone, out_shardings=shardings_after(shapes, params, mesh))(key, params)), frozen[0]


def mesh_algorithm(algorithm: Algorithm, mesh: Mesh) -> Algorithm:
    """The same bundle of functions on a mesh from `make_mesh`. They take this host's rows, and return global arrays.

    The state lies as the weights given to `init` do: load them with the same mesh.
    """
    require(algorithm.axis_name is None, "To put an algorithm on a mesh, make it without an axis_name.")

    def rows_of(arguments: tuple[Any, ...]) -> Any:
        rows = to_devices(as_arrays(arguments), mesh)
        check_one_length(rows)
        return rows

    def row_wise(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = on_mesh(function, mesh)
        return lambda state, frozen, *rows: in_turn(jitted(state, frozen, *rows_of(rows)))

    @cache
    def step_for(structure: Any, *shardings: NamedSharding) -> Any:
        return on_mesh(algorithm.train_step, mesh, jax.tree.unflatten(structure, shardings))

    def train_step(state: Any, frozen: Any, *rows: Any) -> Any:
        arrays, structure = jax.tree.flatten(state)
        return in_turn(step_for(structure, *(x.sharding for x in arrays))(state, frozen, *rows_of(rows)))

    special = {"init": partial(init_on, mesh, algorithm), "train_step": train_step}
    functions = {name: special.get(name) or row_wise(f) for name, f in vars(algorithm).items() if callable(f)}
    return dataclasses.replace(algorithm, **functions)
