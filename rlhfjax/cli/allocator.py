"""Process-wide tuning of glibc's allocator. The command line owns its process, so no library call does this."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _glibc(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def _release_after_compiling(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration") and duration_secs > 0.2:
        _glibc("malloc_trim", 0)


@cache
def tune_allocator() -> None:
    """Keeps the memory that a step frees, and returns the memory that a compilation frees. glibc does the opposite.

    A step on a CPU would otherwise spend its time in page faults, on memory that it had a moment before. JAX's own
    threads still return their largest blocks: one arena for all threads would keep those too, and take far more memory.
    """
    jax.monitoring.register_event_duration_secs_listener(_release_after_compiling)
    # Asking for the backend would start it.
    if jax.config.values["jax_platforms"] == "cpu" or not (find_spec("libtpu") or find_spec("jax_plugins")):
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            _glibc("mallopt", option, value)
