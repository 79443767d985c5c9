"""The devices that a run is on: setting them up, naming and profiling them, and running out of their memory."""

import os
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from rlhfjax.errors import UserError, first_line, flag, require
from rlhfjax.parallel.devices import Devices

DETERMINISTIC_OPS = "--xla_gpu_deterministic_ops=true"
SYSTEM_ROOT = Path("/")
GOOGLE_PCI_VENDOR, TPU_PCI_DEVICES = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


def make_deterministic() -> None:
    """XLA reads its flags once, when JAX first uses a device."""
    from jax._src.xla_bridge import backends_are_initialized

    if DETERMINISTIC_OPS in (flags := os.environ.get("XLA_FLAGS", "")):
        return
    require(
        not (backends_are_initialized() and jax.default_backend() == "gpu"),
        f"--deterministic comes too late: JAX is in use already. Start Python with XLA_FLAGS={DETERMINISTIC_OPS}.",
    )
    os.environ["XLA_FLAGS"] = f"{flags} {DETERMINISTIC_OPS}".strip()


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless JAX has been given a cache already.

    A run on several hosts gets none. Only the first would write to it, and find there what the others, whose disks are
    their own, must still compile: they would wait for its share of the autotuning.
    """
    if jax.config.values["jax_compilation_cache_dir"] or (jax.distributed.is_initialized() and jax.process_count() > 1):
        return
    # Private, since whoever can write to it can run code. With no writable home, runs just compile each time.
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlhfjax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        compilation_cache.set_cache_dir(str(folder / "xla"))
        compilation_cache.reset_cache()


def describe(devices: Devices) -> str:
    kinds = ", ".join(f"{count} x {kind}" for kind, count in Counter(x.device_kind for x in jax.devices()).items())
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    layout = ", pmapped" if devices.count > 1 else ""
    if devices.is_sharded and devices.mesh is not None:
        layout = ", as the mesh " + ",".join(f"{axis}={size}" for axis, size in devices.mesh.shape.items())
    if devices.split:
        layout = f": {jax.device_count() - devices.count} to sample, and {devices.count} to train{layout}"
    return f"Devices: {kinds}{hosts}{layout}.{_unused_accelerator()}"


def _unused_accelerator() -> str:
    if jax.default_backend() != "cpu":
        return ""
    pci = [x.parent for x in SYSTEM_ROOT.glob("sys/bus/pci/devices/*/vendor") if GOOGLE_PCI_VENDOR in x.read_text()]
    if any((x / "device").read_text().strip() in TPU_PCI_DEVICES for x in pci):
        kind, remedy = "a TPU", 'Install rlhfjax with its "tpu" extra'
    elif any(SYSTEM_ROOT.glob("dev/nvidia[0-9]*")):
        kind, remedy = "an NVIDIA GPU", 'Install rlhfjax with its "cuda" extra, which needs driver 580 or later'
    else:
        return ""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        remedy = "Unset JAX_PLATFORMS"
    return f"\nWarning: this machine has {kind}, but the run is on the CPU. {remedy}."


@contextmanager
def profiled(folder: Path) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # tracing each Python call would slow the very step that is measured
    with jax.profiler.trace(folder, profiler_options=options):
        yield


def peak_device_bytes() -> int | None:
    """The most that any of this host's devices has held so far. A CPU keeps no count."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use") for device in jax.local_devices()]
    return max(filter(None, peaks), default=None)


@contextmanager
def explaining_out_of_memory(settings: Any) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:  # JAX raises either of the first two
        is_full = "RESOURCE_EXHAUSTED" in first_line(error) or "Out of memory" in first_line(error)
        if isinstance(error, UserError) or not (is_full or isinstance(error, MemoryError)):
            raise
        raise UserError(
            f"Out of memory ({first_line(error)[:200].rstrip('.')}). {memory_remedies(settings)}"
        ) from error


def memory_remedies(settings: Any, at_their_least: Container[str] = ()) -> str:
    given = vars(settings)
    sizes = [
        flag(name) for name in ("microbatch_size", "rollout_slots") if name in given and name not in at_their_least
    ]
    if at_their_least or not sizes:
        lengths = ("max_length", "max_new_tokens") if at_their_least else ()
        sizes += ["--batch-size", *(flag(name) for name in lengths if name in given)]
    additions = {
        "--remat": "remat" in given and not (given["remat"] or given["remat_policy"]),
        "--dtype bfloat16": given.get("dtype") == "float32" and "batch_size" in given,
        "--lora-rank 16": given.get("lora_rank") == 0,
        f"--mesh fsdp={jax.device_count()}": given.get("mesh", "") is None and jax.device_count() > 1,
    }
    remedies = [f"a smaller {' or '.join(sizes)}"] if "batch_size" in given else []
    remedies += [text for text, applies in additions.items() if applies]
    return f"Try {', or '.join(remedies) or 'a machine with more of it'}."
