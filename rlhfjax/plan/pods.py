"""TPU pods and H100s that are not there. libtpu, or XLA's CUDA plugin, compiles for a description of them."""

import importlib.util
import os
import re
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

from rlhfjax.errors import UserError, first_line, require
from rlhfjax.plan.chips import CHIPS, GPUS_PER_HOST, H100_NAME

GIB = 2**30
# What a program may use of each chip's memory: the compiler keeps the rest.
CAPACITY = {"v4": 30.75 * GIB, "v5e": 15.75 * GIB, "v5p": 95.74 * GIB, "v6e": 31.25 * GIB}
H100_MEMORY = 84_942_979_072
JAX_MEMORY_FRACTION = 0.75
"""What JAX takes of a GPU, unless the environment says otherwise."""
CUDA_VERSION, CUDNN_VERSION, H100_CAPABILITY = (13, 0, 0), (9, 12, 0), (9, 0)
"""The oldest libraries that JAX's plugin for CUDA 13 accepts."""


def pod(topology: str) -> tuple[list[Any], int]:
    """Its devices, and the bytes that each can hold."""
    if cards := re.fullmatch(r"h100:([1-9]\d*)", topology):
        return _h100s(int(cards[1])), int(H100_MEMORY * _memory_fraction())
    found = re.fullmatch(r"(\w+):\d+x\d+(x\d+)?", topology)
    if not found or found[1] not in CAPACITY:
        raise UserError(
            f"--topology {topology!r} is not of the form h100:8, nor of the form v5e:8x8 for one of "
            f"{', '.join(CAPACITY)}."
        )
    require(importlib.util.find_spec("libtpu"), 'The TPU compiler is missing. Install rlhfjax with its "tpu" extra.')
    # Before libtpu loads, or it would ask a cloud's metadata server what this machine is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # its lock is for chips, and compiling takes none
    jax.config.update("jax_platforms", "cpu")
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices), int(CAPACITY[found[1]])
    except RuntimeError as error:
        raise UserError(f"The TPU compiler cannot describe --topology {topology}: {first_line(error)}") from error


def _memory_fraction() -> float:
    name = next(filter(os.getenv, ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")), "")
    given = os.environ[name] if name else str(JAX_MEMORY_FRACTION)
    require(re.fullmatch(r"\d*\.?\d+", given) and 0 < float(given) <= 1, f"{name}={given} is no share from 0 to 1.")
    return float(given)


def _h100s(count: int) -> list[Any]:
    hosts, per_host = max(count // GPUS_PER_HOST, 1), min(count, GPUS_PER_HOST)
    require(
        hosts * per_host == count,
        f"--topology h100:{count} is no whole number of hosts. Above {GPUS_PER_HOST} cards, give a multiple of that.",
    )
    require(
        any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
        'The GPU compiler is missing. Install rlhfjax with its "cuda-compiler" extra.',
    )
    jax.config.update("jax_platforms", "cpu")
    _stand_in_for_cudnn()
    jax.devices()  # this registers the plugin, which then looks for no driver
    try:
        described = topologies.get_topology_desc(
            "h100", "cuda", target_config=_text_proto(_h100_target()), topology=f"1x{hosts}x{per_host}"
        )
    except RuntimeError as error:
        raise UserError(
            f"The GPU compiler cannot describe an H100: {first_line(error)} Its version must be jax's: install "
            'rlhfjax with its "cuda-compiler" extra.'
        ) from error
    return list(described.devices)


def _h100_target() -> dict[str, Any]:
    """XLA's `GpuTargetConfigProto` for the SXM card."""
    cuda, cudnn = (f'"{".".join(map(str, version))}"' for version in (CUDA_VERSION, CUDNN_VERSION))
    major, minor = H100_CAPABILITY
    card = {
        "cuda_compute_capability": {"major": major, "minor": minor, "feature_extension": "ACCELERATED_FEATURES"},
        "device_interconnect_info": {"active_links": 18},
        "device_memory_size": H100_MEMORY,
        "memory_bandwidth": int(CHIPS["h100"].hbm_bandwidth),
        "l2_cache_size": 50 * 2**20,
        "clock_rate_ghz": 1.98,
        "core_count": 132,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 2**10,
        "threads_per_core_limit": 2**11,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": 227 * 2**10,
        "shared_memory_per_core": 228 * 2**10,
        "dnn_version": cudnn,
    }
    card |= {f"registers_per_{unit}_limit": 2**16 for unit in ("block", "core")}
    card |= {f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)}
    card |= {f"{part}_version": cuda for part in ("driver", "runtime", "compile_time_toolkit")}
    return {
        "gpu_device_info": card,
        "dnn_version_info": dict(zip(("major", "minor", "patch"), CUDNN_VERSION, strict=True)),
        "device_description_str": f'"{H100_NAME}"',
        "platform_name": '"CUDA"',
    }


def _text_proto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_text_proto(x)} }}" if isinstance(x, dict) else f"{name}: {x}" for name, x in fields.items()
    )


@cache
def _stand_in_for_cudnn() -> None:
    """JAX checks a call of cuDNN's attention against this machine's library and card, whatever it compiles for."""
    from jax._src.cudnn import fused_attention_stablehlo as wrapper

    def parsed(capability: str) -> tuple[int, ...]:
        return tuple(map(int, capability.split(".")))

    major, minor, patch = CUDNN_VERSION
    answers: dict[str, Any] = {
        "check_cudnn_version": lambda: 10_000 * major + 100 * minor + patch,
        "check_compute_capability": lambda capability: parsed(capability) <= H100_CAPABILITY,
        "is_cuda_compute_capability_equal": lambda capability: parsed(capability) == H100_CAPABILITY,
    }
    if jax.__version_info__ >= (0, 12):  # its compiler hands each call to cuDNN, which needs a driver
        name_of = wrapper.get_custom_call_name
        answers["get_custom_call_name"] = lambda *given, **named: f"{name_of(*given, **named)}$standIn"
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_gpu_mock_custom_calls"
    for question, answer in answers.items():
        setattr(wrapper, question, answer)
