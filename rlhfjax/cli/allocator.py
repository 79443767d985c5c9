"""Process-wide tuning of glibc's allocator. The command line owns its process, so no library call does this."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
HUGE_PAGES = "glibc.malloc.hugetlb"


def _glibc(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def _release_after_compiling(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration") and duration_secs > 0.2:
        _glibc("malloc_trim", 0)


def _computes_on_cpu() -> bool:
    """Asking for the backend would start it."""
    return jax.config.values["jax_platforms"] == "cpu" or not (find_spec("libtpu") or find_spec("jax_plugins"))


def restart_with_huge_pages() -> None:
    """XLA maps a program's largest buffers anew at each call, and small pages make that an eighth of a CPU's step.

    glibc reads the setting only as a process starts, so the same command replaces this one.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if HUGE_PAGES not in tunables and platform.libc_ver()[0] == "glibc" and _computes_on_cpu():
        tunables = ":".join(filter(None, (tunables, f"{HUGE_PAGES}=1")))
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


@cache
def tune_allocator() -> None:
    """Keeps the memory that a step frees, and returns the memory that a compilation frees. glibc does the opposite.

    A step on a CPU would otherwise spend its time in page faults, on memory that it had a moment before. JAX's own
    threads still return their largest blocks: one arena for all threads would keep those too, and take far more memory.
    """
    jax.monitoring.register_event_duration_secs_listener(_release_after_compiling)
    if _computes_on_cpu():
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            _glibc("mallopt", option, value)
