"""Between a host's rows and the global batch. Every device has an equal share, and its host has the text."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.errors import require


def flat_mesh(devices: Sequence[Any] | None = None, axis_name: str = "devices") -> Mesh:
    """In pmap's order: host by host."""
    return Mesh(np.array(sorted(devices or jax.devices(), key=lambda device: device.process_index)), (axis_name,))


def row_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def own_rows(batch_size: int, mesh: Mesh | None = None) -> np.ndarray:
    """Which rows of a global batch this host feeds, under that mesh or else under pmap."""
    devices = (flat_mesh() if mesh is None else mesh).devices.ravel()
    check_shared(batch_size, len(devices))
    is_local = [device.process_index == jax.process_index() for device in devices]
    return np.flatnonzero(np.repeat(is_local, batch_size // len(devices)))


def check_shared(rows: int, devices: int) -> None:
    require(rows % devices == 0, f"{rows} rows cannot be shared among {devices} devices. Use a multiple of {devices}.")


def as_arrays(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A list of scores is one array, and not a pytree of many."""
    return tuple(np.asarray(x) if type(x) in (list, tuple) else x for x in arguments)


def check_one_length(rows: Any) -> None:
    sizes = sorted({np.shape(x)[:1] for x in jax.tree.leaves(rows)})
    require(len(sizes) == 1, f"Every array of a batch, and its scores, must have one length, not {sizes}.")


def wait_on_cpu(results: Any) -> Any:
    """Waits for the results of a program with collectives, if it runs on CPU devices.

    Those share a few threads, and need not start queued programs in one order, so two such programs can deadlock.
    """
    return jax.block_until_ready(results) if jax.default_backend() == "cpu" else results


def to_devices(rows: Any, mesh: Mesh) -> Any:
    """Global arrays from this host's rows. Those that are global already stay as they are."""

    def one(x: Any) -> jax.Array:
        if isinstance(x, jax.core.Tracer):
            return x
        if isinstance(x, jax.Array) and x.sharding.is_equivalent_to(row_sharding(mesh), x.ndim):
            return x
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return wait_on_cpu(jax.device_put(x, row_sharding(mesh)))
        check_shared(len(x), len(mesh.local_devices))
        return jax.make_array_from_process_local_data(row_sharding(mesh), np.asarray(x))

    return jax.tree.map(one, rows)


def to_host(rows: Any) -> Any:
    """This host's rows of a step's result, as numpy arrays."""

    def one(x: Any) -> np.ndarray:
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            return np.asarray(x)
        parts = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}  # replicas count once
        return np.concatenate([parts[start] for start in sorted(parts)])

    return jax.tree.map(one, rows)
