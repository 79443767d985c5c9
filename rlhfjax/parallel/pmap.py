"""Data parallelism: every device holds the whole state and takes its share of the rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from rlhfjax.errors import require

Algorithm = TypeVar("Algorithm", bound=Any)


def pmap_algorithm(algorithm: Algorithm, devices: Sequence[Any] | None = None) -> Algorithm:
    """The same bundle of functions, pmapped over `devices` (all, by default), taking and returning global batches.

    `algorithm` must have been made with an `axis_name`.
    """
    axis_name = algorithm.axis_name
    require(axis_name is not None, "To pmap an algorithm, make it with an axis_name.")
    require(jax.process_count() == 1, "Training spans the devices of one process. Start it without jax.distributed.")
    devices = list(devices or jax.devices())
    replicated = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (axis_name,)), jax.P())

    def split(x: Any) -> Any:
        require(
            len(x) % len(devices) == 0,
            f"{len(x)} rows cannot be shared among {len(devices)} devices. Use a multiple of {len(devices)}.",
        )
        return x.reshape(len(devices), len(x) // len(devices), *x.shape[1:])

    def mapped(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def on_device(state: Any, frozen: Any, rows: tuple[Any, ...]) -> Any:
            return function(state, frozen, *rows)

        pmapped = jax.pmap(on_device, axis_name, in_axes=(None, None, 0), devices=devices, **options)

        def call(state: Any, frozen: Any, *rows: Any) -> Any:
            arrays = tuple(np.asarray(x) if isinstance(x, list | tuple) else x for x in rows)
            sizes = sorted({np.shape(x)[:1] for x in jax.tree.leaves(arrays)})
            require(len(sizes) == 1, f"Every array of a batch, and its scores, must have one length, not {sizes}.")
            return pmapped(state, frozen, jax.tree.map(split, arrays))

        return call

    def row_wise(function: Callable[..., Any]) -> Callable[..., Any]:
        call = mapped(function)
        return lambda *args: jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), call(*args))

    def init(*args: Any, **kwargs: Any) -> Any:
        return jax.device_put(algorithm.init(*args, **kwargs), replicated)

    special = {"init": init, "train_step": mapped(algorithm.train_step, out_axes=None, donate_argnums=0)}
    functions = {name: special.get(name) or row_wise(f) for name, f in vars(algorithm).items() if callable(f)}
    return dataclasses.replace(algorithm, **functions)
