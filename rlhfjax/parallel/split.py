"""Some devices sample while the others train. Each host has some of both, so no row or weight has to leave it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.errors import require
from rlhfjax.parallel.mesh import mesh_sizes

MODEL_AXES = ("expert", "tensor")
"""Those over which the weights stay split while they sample."""


class Split(NamedTuple):
    learner: Mesh
    sampler: Mesh


def split_devices(layout: str | None, devices: Sequence[Any], samplers: int) -> Split:
    """The learner's have that `layout`. The sampler's are the last of each host."""
    by_host = [list(own) for _, own in groupby(sorted(devices, key=_host), _host)]
    side = "learner" if samplers > 0 else "sampler"
    require(0 < samplers < len(devices), f"--sampler-devices {samplers} of {len(devices)} leaves the {side} no device.")
    require(samplers % len(by_host) == 0, f"--sampler-devices must be a multiple of the {len(by_host)} hosts.")
    each, sizes = samplers // len(by_host), mesh_sizes(layout or "fsdp=1", len(devices) - samplers)
    model = sizes.get("expert", 1) * sizes["tensor"]
    require(
        each % model == 0 and (len(by_host[0]) - each) % model == 0,
        f"With --mesh {layout}, a model lies on {model} devices. So each host needs a multiple of {model} to sample, "
        f"and to train; --sampler-devices {samplers} gives it {each} and {len(by_host[0]) - each}.",
    )
    learner = np.reshape([own[:-each] for own in by_host], [*sizes.values()])
    sampler = np.reshape([own[-each:] for own in by_host], [*(sizes | {"data": samplers // model, "fsdp": 1}).values()])
    return Split(Mesh(learner, tuple(sizes)), Mesh(sampler, tuple(sizes)))


def _host(device: Any) -> int:
    return int(device.process_index)


def sharding_on(mesh: Mesh, weight: Any) -> NamedSharding:
    """Of a weight that has been gathered on the learner's devices."""
    entries = getattr(weight.sharding, "spec", ())
    return NamedSharding(mesh, PartitionSpec(*(x if x in (*MODEL_AXES, MODEL_AXES) else None for x in entries)))


def copied_to(weights: Any, mesh: Mesh) -> Any:
    """From device to device: each one of `mesh` gets its part from one on its own host."""

    def copied(weight: jax.Array) -> jax.Array:
        sharding, parts = sharding_on(mesh, weight), []
        for number, (device, index) in enumerate(sharding.addressable_devices_indices_map(weight.shape).items()):
            holders = [shard.data for shard in weight.addressable_shards if shard.index == index]
            parts.append(jax.device_put(holders[number % len(holders)], device))
        return jax.make_array_from_single_device_arrays(weight.shape, sharding, parts)

    return jax.tree.map(copied, weights)
