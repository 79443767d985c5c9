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
TUNABLES = "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"


def _glibc(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def _release_after_compiling(event: str, duration_secs: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration") and duration_secs > 0.2:
        _glibc("malloc_trim", 0)


def _computes_on_cpu() -> bool:
    """Asking for the backend would start it."""
    return jax.config.values["jax_platforms"] == "cpu" or not (find_spec("libtpu") or find_spec("jax_plugins"))


def restart_with_tunables() -> None:
    """XLA's threads would map a program's largest buffers anew at each call. With one arena for all, they keep them.

    glibc reads its tunables only as a process starts, so the same command replaces this one. A user's own stand.
    """
    if "GLIBC_TUNABLES" not in os.environ and platform.libc_ver()[0] == "glibc" and _computes_on_cpu():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": TUNABLES})


@cache
def tune_allocator() -> None:
    """Keeps the memory that a step frees, and returns the memory that a compilation frees. glibc does the opposite.

    A step on a CPU would otherwise spend its time in page faults, on memory that it had a moment before.
    """
    jax.monitoring.register_event_duration_secs_listener(_release_after_compiling)
    if _computes_on_cpu():
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            _glibc("mallopt", option, value)
