"""The size of XLA's thread pool on a CPU. The command line owns its process, so no library call sets it."""

import os

import jax

THREADS_PER_DEVICE = 4


def add_threads_for_cpu_devices() -> None:
    """Several CPU devices share one pool, which by default may have just one thread for each.

    A collective holds a thread while it waits, and a device may wait in several at once. If that leaves no thread for
    the device that they wait for, XLA aborts the process. It reads the size when JAX first uses a device.
    """
    devices = jax.config.values["jax_num_cpu_devices"]
    if devices > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(THREADS_PER_DEVICE * devices, os.cpu_count() or 1)))
