"""Several hosts in one run: joining them, and keeping them in step. With one host, all of this costs nothing."""

import ipaddress
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding

from rlhfjax.errors import UserError, first_line, require

PATIENCE_SECONDS = 60
"""How long a host may be silent before the others give it up and exit."""
MESSAGE_BYTES = 1024
_gathering_devices: tuple[Any, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    distributed: bool = False
    """Join the other hosts of a Cloud TPU slice, a GKE JobSet or a Slurm job."""
    coordinator: str | None = None
    """HOST:PORT of process 0, to join hosts by hand."""
    num_processes: int | None = None
    """With --coordinator: how many processes join."""
    process_id: int | None = None
    """With --coordinator: this one's number, from 0."""


def join(options: HostOptions) -> None:
    """Must come before any other use of JAX. A process that has joined already stays as it is."""
    address, count, number = by_hand = options.coordinator, options.num_processes, options.process_id
    manual: dict[str, Any] = {}
    if by_hand != (None, None, None):
        if address is None or count is None or number is None:
            raise UserError("--coordinator, --num-processes and --process-id go together. Give all three.")
        host, _, port = address.rpartition(":")
        require(host and port.isdigit(), f"--coordinator must be HOST:PORT, not {address!r}.")
        require(0 <= number < count, f"--process-id must be from 0 to {count - 1}, not {number}.")
        manual = {"coordinator_address": address, "num_processes": count, "process_id": number}
        # JAX would otherwise still ask a cloud's metadata server, and listen on every interface.
        manual |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": _if_loopback(address)}
    if not (manual or options.distributed) or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # the run's own loop handles SIGTERM
    try:
        jax.distributed.initialize(
            **manual, heartbeat_timeout_seconds=PATIENCE_SECONDS, shutdown_timeout_seconds=PATIENCE_SECONDS
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the other hosts: {first_line(error)} Outside Cloud TPU and Slurm, give --coordinator, "
            "--num-processes and --process-id."
        ) from error


def _if_loopback(address: str) -> str | None:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return address if host == "localhost" or ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def is_leader() -> bool:
    """The one host that prints, and writes logs and exports."""
    return jax.process_index() == 0


def gather_on(mesh: Mesh | None) -> None:
    """From now on the hosts talk through those devices alone, so that they need not wait for the others' work."""
    global _gathering_devices
    _gathering_devices = None if mesh is None else tuple({x.process_index: x for x in mesh.devices.flat}.values())


def all_gather_hosts(rows: Any) -> Any:
    """All-gathers numpy rows across hosts."""
    if jax.process_count() == 1:
        return rows
    if _gathering_devices is None:
        return process_allgather(rows, tiled=True)
    by_host, gather = _gathering(_gathering_devices)
    return jax.tree.map(lambda x: np.asarray(gather(jax.make_array_from_process_local_data(by_host, x))), rows)


@cache
def _gathering(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(devices), ("hosts",))
    return NamedSharding(mesh, jax.P("hosts")), jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, jax.P()))


def all_gather_bytes(data: bytes) -> list[bytes]:
    if jax.process_count() == 1:
        return [data]
    lengths = all_gather_hosts(np.array([len(data)])).tolist()
    if not any(lengths):
        return [b""] * len(lengths)
    size = max(1 << (max(lengths) - 1).bit_length(), MESSAGE_BYTES)  # few shapes compile
    rows = all_gather_hosts(np.frombuffer(data.ljust(size), np.uint8)[None])
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def all_gather_placed(places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A float32 table, of which each host has any number of `rows`, with their `places` in it."""
    own = np.column_stack([places, rows]).astype(np.float32)
    table = np.frombuffer(b"".join(all_gather_bytes(own.tobytes())), np.float32).reshape(-1, own.shape[1])
    return table[np.argsort(table[:, 0]), 1:]


def all_gather_texts(text: str) -> list[str]:
    return [data.decode(errors="surrogatepass") for data in all_gather_bytes(text.encode(errors="surrogatepass"))]


def from_leader(value: Any) -> Any:
    """The first host's `value`, which JSON must be able to hold."""
    return json.loads(all_gather_texts(json.dumps(value))[0])


@contextmanager
def fail_together() -> Iterator[None]:
    """If the block fails on any host it fails on all, so that none waits for the others in the next step."""
    try:
        yield
    except (UserError, OSError) as error:
        all_gather_texts(str(error))
        raise
    for host, message in enumerate(all_gather_texts("")):
        require(not message, f"On host {host}: {message}")
