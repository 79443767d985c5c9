"""Arrays that are not there: their shapes, and where they would lie."""

import math
from typing import Any

import jax
from jax.sharding import Mesh

from rlhfjax.parallel.rows import row_sharding


def bytes_per_chip(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def placed(shapes: Any, shardings: Any) -> Any:
    if isinstance(shardings, jax.NamedSharding):
        shardings = jax.tree.map(lambda _: shardings, shapes)
    return jax.tree.map(lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), shapes, shardings)


def by_row(mesh: Mesh, dtype: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=row_sharding(mesh))
