"""A batch whose rows are shared among the devices of a mapped axis. With no `axis_name`, one device has them all."""

from itertools import pairwise

import jax

from rlhfjax.errors import require
from rlhfjax.parallel.shards import Rows


def device_count(axis_name: str | None) -> int:
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def row_count(rows: Rows) -> int:
    return len(jax.tree.leaves(rows)[0])


def all_gather_rows(rows: Rows, axis_name: str | None) -> Rows:
    """All-gathers rows across devices."""
    return rows if axis_name is None else jax.lax.all_gather(rows, axis_name, tiled=True)


def own_part(x: jax.Array, axis_name: str | None) -> jax.Array:
    """This device's share of the last axis."""
    if axis_name is None:
        return x
    size = x.shape[-1] // device_count(axis_name)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axis_name) * size, size, -1)


def row_numbers(rows: Rows, axis_name: str | None) -> jax.Array:
    """The places of this device's rows in the global batch."""
    return own_part(jax.numpy.arange(row_count(rows) * device_count(axis_name)), axis_name)


def check_split(devices: int, **sizes: int | None) -> None:
    """Checks that each of the nested sizes, largest first, is a multiple of the next and of the devices."""
    given = [(f"--{name}-size {size}", size) for name, size in sizes.items() if size is not None]
    for (outer, whole), (inner, part) in pairwise(given):
        require(whole % part == 0, f"{inner} does not divide {outer}. Choose a size that does.")
    for name, size in given:
        require(size % devices == 0, f"{name} cannot be shared among {devices} devices. Use a multiple of {devices}.")
