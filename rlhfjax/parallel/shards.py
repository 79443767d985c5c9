"""On a mesh, each shard of the rows runs the model as a device of its own would, and asks for weights explicitly.

So packing, caches and loops stay on their device, as under pmap. Only the tensor axis is left to the compiler.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec

from rlhfjax.core.protocols import PackedFunction, Params
from rlhfjax.errors import require
from rlhfjax.parallel.sharding import is_block_matrix, tensor_size, weight_specs

ROW_AXES = ("data", "fsdp", "expert")
"""Only a mesh that asks for the last has it."""
Rows = Any
"""A pytree whose arrays all have one entry per row."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightShard:
    """This device's part of a block's matrix, which is gathered only when its layer is reached."""

    part: jax.Array
    spec: PartitionSpec = field(metadata={"static": True})
    """Of the whole weight. A scan over layers leaves only its last axes."""


def _is_shard(x: Any) -> bool:
    return isinstance(x, WeightShard)


def _row_axes() -> tuple[str, ...]:
    return tuple(axis for axis in ROW_AXES if axis in jax.sharding.get_abstract_mesh().axis_names)


def _only(axes: tuple[str, ...], spec: PartitionSpec) -> PartitionSpec:
    """No array axis lies on two of `axes`."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return PartitionSpec(*(next((name for name in names if name in axes), None) for names in entries))


def _collective(function: Callable[[jax.Array, int | None], jax.Array], x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """`function(x, its axis over fsdp)`. Left to itself, the compiler would first gather `x` over the tensor axis."""
    spec = PartitionSpec(*tuple(spec)[len(spec) - x.ndim :])
    axis = tuple(spec).index("fsdp") if _is_over_fsdp(spec) else None
    if tensor_size() == 1:
        return function(x, axis)
    own = _only(("tensor",), spec)
    return jax.shard_map(
        lambda x: function(x, axis), in_specs=own, out_specs=own, axis_names={"tensor"}, check_vma=False
    )(x)


def _is_over_fsdp(spec: PartitionSpec) -> bool:
    return "fsdp" in spec and jax.sharding.get_abstract_mesh().shape["fsdp"] > 1


def whole(weights: Params) -> Params:
    """All-gathers any `WeightShard` among `weights`."""

    def gather(part: jax.Array, axis: Any) -> jax.Array:
        return jax.lax.all_gather(part, "fsdp", axis=axis, tiled=True)

    return jax.tree.map(
        lambda x: _collective(gather, x.part, x.spec) if _is_shard(x) else x, weights, is_leaf=_is_shard
    )


def shard_count() -> int:
    """How many shards the rows have while `mesh_algorithm` traces a step. Otherwise, and within `by_shard`, 1."""
    mesh = jax.sharding.get_abstract_mesh()
    is_ours = set(ROW_AXES[:2]) <= set(mesh.auto_axes)
    return math.prod(mesh.shape[axis] for axis in _row_axes()) if is_ours else 1


def expert_size() -> int:
    """The size of the expert axis within `by_shard`, and otherwise 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape["expert"] if "expert" in mesh.manual_axes else 1


def largest_of_shards(x: jax.Array) -> jax.Array:
    """Within `by_shard`. Devices that exchange weights or activations must take the same loops and branches."""
    mesh = jax.sharding.get_abstract_mesh()
    is_coupled = set(ROW_AXES[:2]) <= set(mesh.manual_axes) and mesh.shape["fsdp"] * tensor_size() * expert_size() > 1
    return jax.lax.pmax(x, _row_axes()) if is_coupled else x


def largest_if_tensor(x: jax.Array) -> jax.Array:
    """`largest_of_shards`, for a loop that runs no block: without a tensor axis each shard keeps its own pace."""
    return x if tensor_size() == 1 else largest_of_shards(x)


def any_while_decoding(goes_on: jax.Array) -> jax.Array:
    """A token loop gathers no weights, so shards wait for each other only if they exchange activations."""
    return goes_on if tensor_size() * expert_size() == 1 else largest_of_shards(goes_on.astype(int)) > 0


def _shard_map(function: Callable[..., Any], specs: Any, out_specs: Any, rows: Rows) -> Callable[..., Any]:
    count, shards, axes = len(jax.tree.leaves(rows)[0]), shard_count(), _row_axes()
    require(count % shards == 0, f"{count} rows cannot be shared among {' x '.join(axes)} = {shards}. Use a multiple.")
    manual = set(axes if tensor_size() > 1 else jax.sharding.get_abstract_mesh().axis_names)
    in_specs = specs, PartitionSpec(axes)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=False)


def _manual_specs(specs: Any) -> Any:
    return jax.tree.map(partial(_only, ROW_AXES), specs)


def _usable(weights: Params, specs: Any, network: Any) -> Params:
    """All but the blocks' matrices are gathered once, here. So are those, for a `network` that is not ours."""

    def usable(path: Any, x: jax.Array, spec: PartitionSpec) -> Any:
        if not _is_over_fsdp(spec):
            return x
        shard = WeightShard(x, spec)
        return shard if isinstance(network, PackedFunction) and is_block_matrix(path) else whole(shard)

    return jax.tree.map_with_path(usable, weights, specs)


def _gathered_specs(weights: Params) -> Any:
    def without_fsdp(spec: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*(None if entry == "fsdp" else entry for entry in spec))

    return jax.tree.map(without_fsdp, weight_specs(weights))


def gathered(weights: Params) -> Params:
    """All-gathered over fsdp, for many calls of `by_shard`. A weight that is not spread over it stays as it is."""
    if shard_count() == 1:
        return weights

    def one(x: jax.Array, spec: PartitionSpec, whole: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, whole) if _is_over_fsdp(spec) else x

    return jax.tree.map(one, weights, weight_specs(weights), _gathered_specs(weights))


def by_shard(
    function: Callable[[Params, Rows], Rows],
    weights: Params,
    rows: Rows,
    network: Any = None,
    is_gathered: bool = False,
) -> Rows:
    """`function(weights, rows)` on each shard's rows. `network` is the function that will run the blocks."""
    if shard_count() == 1:
        return function(weights, rows)
    specs = _gathered_specs(weights) if is_gathered else weight_specs(weights)

    def on_shard(weights: Params, rows: Rows) -> Rows:
        return function(_usable(weights, specs, network), rows)

    return _shard_map(on_shard, _manual_specs(specs), PartitionSpec(_row_axes()), rows)(weights, rows)


def take_rows(rows: Rows, wanted: jax.Array, axis_name: str | None) -> Rows:
    """The rows of the global batch at the indices `wanted`, shared evenly among the shards or `axis_name`'s devices."""
    if shard_count() > 1:
        exchange, spec = partial(_exchanged, axis_name=_row_axes()), PartitionSpec(_row_axes())
        return jax.shard_map(exchange, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False)(rows, wanted)
    return jax.tree.map(lambda x: x[wanted], rows) if axis_name is None else _exchanged(rows, wanted, axis_name)


def _exchanged(rows: Rows, wanted: jax.Array, axis_name: Any) -> Rows:
    """Each device gets one row at each turn, so none ever holds the whole batch."""
    own, device = len(jax.tree.leaves(rows)[0]), jax.lax.axis_index(axis_name)

    def turn(for_each_device: jax.Array) -> Rows:
        offers = jax.tree.map(lambda x: jax.lax.all_to_all(x[for_each_device % own], axis_name, 0, 0), rows)
        return jax.tree.map(lambda x: x[for_each_device[device] // own], offers)

    return jax.lax.map(turn, wanted.reshape(jax.lax.axis_size(axis_name), -1).T)


def gradient_by_shard(
    function: Callable[[Params, Params, Rows], tuple[Params, Rows]],
    trained: Params,
    frozen: Params,
    rows: Rows,
    network: Any,
) -> tuple[Params, Rows]:
    """As `by_shard`, for a `function(trained, frozen, rows)` that returns a gradient too, which is summed over shards.

    A `WeightShard`'s gradient has been summed over fsdp, as the transpose of its gather. All other sums are made once.
    """
    if shard_count() == 1:
        return function(trained, frozen, rows)
    specs = weight_specs((trained, frozen))

    def summed(spec: PartitionSpec, gradient: Any) -> jax.Array:
        replicas = tuple(axis for axis in _row_axes() if axis != "fsdp" and axis not in _only((axis,), spec))

        def over_all(gradient: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return jax.lax.psum(gradient, tuple(name for name in ROW_AXES if name in (*replicas, "fsdp")))
            return jax.lax.psum(jax.lax.psum_scatter(gradient, "fsdp", scatter_dimension=axis, tiled=True), replicas)

        if _is_shard(gradient):
            return _collective(lambda part, _: jax.lax.psum(part, replicas), gradient.part, spec)
        return _collective(over_all, gradient, spec)

    def on_shard(weights: Params, rows: Rows) -> tuple[Params, Rows]:
        trained, frozen = _usable(weights, specs, network)
        gradient, outputs = function(trained, frozen, rows)
        return jax.tree.map(summed, specs[0], gradient), outputs

    manual = _manual_specs(specs)
    return _shard_map(on_shard, manual, (manual[0], PartitionSpec(_row_axes())), rows)((trained, frozen), rows)
