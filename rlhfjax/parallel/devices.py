"""Where a run's steps go: on one device, pmapped over all, or on a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import chex
import jax
import numpy as np
from jax.experimental import checkify
from jax.sharding import Mesh

from rlhfjax.errors import UserError, first_line, require
from rlhfjax.parallel.hosts import all_gather_hosts, gather_on
from rlhfjax.parallel.mesh import make_mesh, mesh_algorithm
from rlhfjax.parallel.pmap import pmap_algorithm
from rlhfjax.parallel.rows import flat_mesh, own_rows, row_sharding, to_devices
from rlhfjax.parallel.split import split_devices

Algorithm = TypeVar("Algorithm", bound=Any)
Dtype = Literal["float32", "bfloat16"]


def default_dtype(device: Any) -> Dtype:
    """For matrix products: bfloat16 on a TPU or an NVIDIA GPU of compute capability 8 or more, and else float32."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's are names, such as gfx942
    return "bfloat16" if device.platform == "tpu" or (major.isdigit() and int(major) >= 8) else "float32"


class Devices:
    """`count` and `mesh` are of those that train."""

    def __init__(self, mesh: str | None, samplers: int | None = None) -> None:
        """That many `samplers` only sample, and the others only train."""
        self.is_sharded, self.count = mesh is not None, jax.device_count() - (samplers or 0)
        self.split = None if samplers is None else split_devices(mesh, jax.devices(), samplers)
        gather_on(self.split and self.split.sampler)
        self.mesh: Mesh | None = None
        if mesh is not None:
            self.mesh = self.split.learner if self.split else make_mesh(mesh)
        elif self.count > 1:
            self.mesh = flat_mesh(self.split and list(self.split.learner.devices.flat))
        self.row_shards = self.count // (self.mesh.shape.get("tensor", 1) if self.mesh else 1)

    def own_rows(self, batch_size: int) -> np.ndarray:
        return np.arange(batch_size) if self.mesh is None else own_rows(batch_size, self.mesh)

    def all_rows(self, own: Any) -> Any:
        """The global batch in its order, from each host's numpy rows."""
        order = np.argsort(all_gather_hosts(self.own_rows(len(jax.tree.leaves(own)[0]) * jax.process_count())))
        return jax.tree.map(lambda x: x[order], all_gather_hosts(own))

    def put(self, own: Any) -> Any:
        """This host's rows, on the devices where the algorithm's functions will want them."""
        if self.mesh is not None and self.is_sharded:
            return to_devices(own, self.mesh)
        return jax.device_put(own, self.mesh and row_sharding(flat_mesh(self.mesh.local_devices)))

    def algorithm(self, make: Callable[[str | None], Algorithm], debug: bool = False) -> Algorithm:
        """`make` is given the axis name."""
        if self.mesh is None:
            algorithm = make(None)
        elif self.is_sharded:
            algorithm = mesh_algorithm(make(None), self.mesh)
        else:
            algorithm = pmap_algorithm(make(self.mesh.axis_names[0]), list(self.mesh.devices))
        if debug:
            require(not self.is_sharded and jax.process_count() == 1, "--debug needs one process and no --mesh.")
            algorithm = dataclasses.replace(algorithm, train_step=_checked(algorithm.train_step))
        return algorithm

    @property
    def sampling_mesh(self) -> Mesh | None:
        """The sampler knows one kind of layout. To it, pmap's is a mesh of data alone."""
        if self.split:
            return self.split.sampler
        if self.mesh is None or self.is_sharded:
            return self.mesh
        return Mesh(self.mesh.devices.reshape(-1, 1, 1), ("data", "fsdp", "tensor"))


def _checked(train_step: Callable[..., Any]) -> Callable[..., Any]:
    chexified = chex.chexify(jax.jit(train_step), async_check=False)

    def step(state: Any, *arguments: Any) -> Any:
        try:
            return chexified(state, *arguments)
        except checkify.JaxRuntimeError as error:
            raise UserError(f"--debug: a check failed at step {state.step}: {first_line(error)}") from error

    return step
