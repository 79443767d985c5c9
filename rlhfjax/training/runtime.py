"""Putting an algorithm on this machine: its devices, the compilation cache and the debug checks."""

import ctypes
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import chex
import jax
from jax.experimental import checkify
from jax.experimental.compilation_cache import compilation_cache

from rlhfjax.errors import UserError, first_line
from rlhfjax.parallel import pmap_algorithm

Algorithm = TypeVar("Algorithm", bound=Any)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless JAX has been given a cache already."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    # Private, since whoever can write to it can run code. With no writable home, runs just compile each time.
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlhfjax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        compilation_cache.set_cache_dir(str(folder / "xla"))
        compilation_cache.reset_cache()


@contextmanager
def releasing_compiler_memory() -> Iterator[None]:
    """glibc keeps the hundreds of megabytes that a compilation frees, unless it is asked to return them."""

    def release(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > 0.2:
            with suppress(OSError, AttributeError):
                ctypes.CDLL("libc.so.6").malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(release)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(release)


def on_devices(make: Callable[..., Algorithm], *arguments: Any, debug: bool = False) -> Algorithm:
    """`make(*arguments)`, pmapped if there are several devices."""
    algorithm = pmap_algorithm(make(*arguments, axis_name="devices")) if jax.device_count() > 1 else make(*arguments)
    if debug:
        algorithm = dataclasses.replace(algorithm, train_step=_checked(algorithm.train_step))
    return algorithm


def _checked(train_step: Callable[..., Any]) -> Callable[..., Any]:
    chexified = chex.chexify(jax.jit(train_step), async_check=False)

    def step(state: Any, *arguments: Any) -> Any:
        try:
            return chexified(state, *arguments)
        except checkify.JaxRuntimeError as error:
            raise UserError(f"--debug: a check failed at step {state.step}: {first_line(error)}") from error

    return step
