"""Puts an algorithm's steps on devices."""

from rlhfjax.parallel.pmap import pmap_algorithm

__all__ = ["pmap_algorithm"]
