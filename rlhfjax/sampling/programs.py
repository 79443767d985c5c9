"""The slot functions as compiled programs, on one device or many. The state stays on the devices between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.parallel.mesh import jit_on
from rlhfjax.parallel.rows import to_host, wait_on_cpu
from rlhfjax.parallel.sharding import platform
from rlhfjax.parallel.shards import ROW_AXES, by_shard, gathered
from rlhfjax.sampling.slots import Capacity, Cursors, SlotFunctions, Slots, Weights
from rlhfjax.sampling.trajectories import Prompts, TokenRecord


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sizes:
    """A program's static arguments."""

    items: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, **sizes: Any) -> Self:
        return cls(tuple(sorted(sizes.items())))


@dataclass(frozen=True)
class _Program:
    jitted: Any
    """Of `(sizes, weights, slots, rows, *other slots)`. A plan lowers it on shapes."""
    by_lane: NamedSharding | None

    def __call__(self, weights: Weights | None, slots: Slots | None, rows: Any, *others: Slots, **sizes: Any) -> Any:
        if self.by_lane is not None:
            rows = jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_lane), rows)
        slots, results = wait_on_cpu(self.jitted(Sizes.of(**sizes), weights, slots, rows, *others))
        return slots, to_host(results)


def with_changes(weights: Weights, changed: Any) -> Weights:
    """`changed` is the result of `SlotPrograms.changed_weights`."""
    given = dict(jax.tree.leaves_with_path(weights))
    return jax.tree.map_with_path(
        lambda path, x: given.get(path) if x is None else x, changed, is_leaf=lambda x: x is None
    )


class SlotPrograms:
    """A lane is the slots that one host fills on one shard of the rows. Each program runs on all lanes at once.

    Arguments that are not weights or `Slots` are numpy arrays of this host's lanes, joined on their first axis.
    """

    def __init__(self, functions: SlotFunctions, mesh: Mesh | None) -> None:
        self._functions, self._mesh = functions, mesh
        self.lanes_per_shard, self.own_lanes, self.lanes = 1, [0], 1
        self.by_lane: NamedSharding | None = None
        self.platform = platform() if mesh is None else mesh.devices.flat[0].platform
        if mesh is not None:
            hosts = np.vectorize(lambda device: device.process_index)(mesh.devices).reshape(-1, mesh.shape["tensor"])
            spans_hosts = (hosts != hosts[:, :1]).any()  # then each device of the tensor axis is a lane
            hosts = hosts if spans_hosts else hosts[:, :1]
            self.lanes_per_shard, self.lanes = hosts.shape[1], hosts.size
            self.own_lanes = np.flatnonzero(hosts == jax.process_index()).tolist()
            axes = tuple(axis for axis in mesh.axis_names if spans_hosts or axis in ROW_AXES)
            self.by_lane = NamedSharding(mesh, PartitionSpec(axes))
        self.changed_weights = self._jit(self._for_decoding)
        self.empty = self._program(self._empty)
        self.prefill = self._program(self._prefill)
        self.admit = self._program(self._admit, donates=True)
        self.extend = self._program(self._extend, donates=True)
        self.decode = self._program(self._decode, donates=True)
        self.take = self._program(self._take)

    def for_decoding(self, weights: Weights) -> Weights:
        """Narrowed and gathered once, so that decoding moves activations and never weights."""
        return with_changes(weights, wait_on_cpu(self.changed_weights(weights)))

    def _for_decoding(self, weights: Weights) -> Any:
        """None stands for a weight that stays as it is, which a program could only return as a copy."""
        given = dict(jax.tree.leaves_with_path(weights))
        ready = gathered(weights._replace(model=self._functions.policy.for_decoding(weights.model)))
        return jax.tree.map_with_path(lambda path, x: None if x is given.get(path) else x, ready)

    def _empty(self, weights: Weights, _: None, rows: Any, *, capacity: Capacity, width: int) -> tuple[Slots, Any]:
        lanes = self.lanes_per_shard
        capacity = capacity._replace(slots=lanes * capacity.slots, prompts=lanes * capacity.prompts)
        return self._functions.empty(weights, capacity, width), -rows  # XLA fails on a shard_map that reads nothing

    def _prefill(self, weights: Weights, slots: None, prompts: Prompts) -> tuple[Slots, Any]:
        return self._functions.prefill(weights, prompts)

    def _admit(self, _: None, slots: Slots, places: tuple[jax.Array, jax.Array], other: Slots) -> tuple[Slots, None]:
        return slots.put(other, *places), None

    def _take(self, _: None, slots: Slots, chosen: jax.Array, *, shares_prompts: bool) -> tuple[Slots, None]:
        return slots.take(chosen, shares_prompts=shares_prompts), None

    def _extend(self, weights: Weights, slots: Slots, given: tuple[jax.Array, ...]) -> tuple[Slots, Any]:
        """Only the slots that have something to read are computed."""
        chosen, tokens, counts = given
        longer, routing = self._functions.extend(weights, slots.take(chosen), tokens, counts)
        return slots.put(longer, chosen[:, None], None), routing

    def _decode(self, weights: Weights, slots: Slots, start: Cursors, *, steps: int) -> tuple[Slots, TokenRecord]:
        def goes_on(cursors: Cursors) -> jax.Array:
            return cursors.is_active.any()

        f, count = self._functions, len(start.ends)
        cursors = start._replace(ends=jnp.minimum(start.ends, start.lengths + steps))
        now = slots, cursors, f.blank_record(weights, slots, cursors, count, steps)
        slots, _, record = f.decode(weights, now, jnp.arange(count), start.lengths, goes_on)
        return slots, record

    def _jit(self, function: Callable[..., Any], **options: Any) -> Any:
        return jax.jit(function, **options) if self._mesh is None else jit_on(function, self._mesh, **options)

    def _program(self, function: Callable[..., Any], donates: bool = False) -> _Program:
        """`function(weights, slots, rows, *other slots)` gives slots and rows. `Slots` get a first axis of shards."""

        def on_all_shards(sizes: Sizes, weights: Weights, slots: Slots, rows: Any, *others: Slots) -> Any:
            def on_shard(weights: Weights, own: Any) -> Any:
                slots, *others = jax.tree.map(lambda x: x[0], own[1:])
                slots, results = function(weights, slots, own[0], *others, **dict(sizes.items))
                return jax.tree.map(lambda x: x[None], slots), results

            return by_shard(on_shard, weights, (rows, slots, *others), is_gathered=True)

        on_all_shards.__name__ = function.__name__.strip("_")
        placed = {} if self._mesh is None else {"out_shardings": (None, self.by_lane)}
        return _Program(self._jit(on_all_shards, donate_argnums=(2,) * donates, **placed), self.by_lane)
