"""Puts an algorithm's steps on devices, of one host or many."""

from rlhfjax.parallel.mesh import make_mesh, mesh_algorithm
from rlhfjax.parallel.pmap import pmap_algorithm
from rlhfjax.parallel.rows import own_rows, to_host

__all__ = ["make_mesh", "mesh_algorithm", "own_rows", "pmap_algorithm", "to_host"]
