"""A GRPO step's sampling and update, timed against what the device can do."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhfjax.algorithms import GRPOConfig, make_grpo
from rlhfjax.check.models import qwen, requests
from rlhfjax.learning.rollouts import to_rollout
from rlhfjax.models.networks.llama import init_llama, llama_policy
from rlhfjax.models.networks.llama_block import LlamaConfig
from rlhfjax.parallel import make_mesh
from rlhfjax.plan.chips import chip_of
from rlhfjax.plan.needs import ModelCounts, Rows
from rlhfjax.sampling.sampler import Sampler
from rlhfjax.sampling.slots import Weights

LAYERS, BYTES_FOR_A_LAYER, BYTES_FOR_THE_REST = 28, 1.4e9, 12e9
"""Of Qwen2.5-1.5B. A device with less memory gets fewer layers."""


def speeds(device: Any, dtype: Any) -> dict[str, Any]:
    config, rows = _workload(device, dtype)
    policy, settings = llama_policy(config), GRPOConfig(max_new_tokens=rows.response, no_reference=True)
    grpo, key = make_grpo(policy, optax.adam(1e-6), settings), jax.random.key(0)
    state, frozen = grpo.init(key, jax.jit(partial(init_llama, config=config))(key))
    counts, sampler = ModelCounts(config, state.params["model"]), Sampler(policy, settings)

    def sample(limit: int) -> Any:
        asked = requests([rows.prompt] * (rows.size // rows.group), [limit] * rows.size, config.vocab_size)
        return sampler.sample(Weights(state.params["model"]), asked, rows.prompt, rows.group)

    def update() -> Any:
        nonlocal state
        state, metrics = grpo.train_step(state, frozen, rollout, np.arange(rows.size) % 2)
        return metrics

    first_token = _seconds(partial(sample, 1))
    began, trajectories = time.perf_counter(), sample(rows.response)
    sampling = time.perf_counter() - began
    rollout = to_rollout(trajectories, rows.prompt, rows.response, config.vocab_size)
    updating, needs = _seconds(update), counts.decode(rows, make_mesh("fsdp=1", [device]))
    token = max(sampling - first_token, 1e-9) / (rows.response - 1)
    peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
    flops, bandwidth, source = _peaks(device, dtype)
    return {
        "workload": f"{counts.parameters / 1e6:,.0f}M weights in {config.layers} layers, {rows.size} rows in groups "
        f"of {rows.group}, {rows.prompt} + {rows.response} tokens",
        "sampled_tokens_per_second": rows.size * rows.response / sampling,
        "decode_step_seconds": token,
        "bandwidth_share": (needs.weight_bytes + needs.live_cache_bytes) / token / bandwidth,
        "update_seconds": updating,
        "update_mfu": counts.update(rows, passes=3).shared_flops / updating / flops,
        "peak_device_bytes": peak_bytes,
        "bandwidth": bandwidth,
        "peak_flops": flops,
        "peaks": source,
    }


def _workload(device: Any, dtype: Any) -> tuple[LlamaConfig, Rows]:
    if device.platform == "cpu":
        return qwen(2, 4, 1024, 8192, dtype=dtype), Rows(16, 64, 32, 8)
    layers = int(np.clip((device.memory_stats()["bytes_limit"] - BYTES_FOR_THE_REST) / BYTES_FOR_A_LAYER, 1, LAYERS))
    rows = Rows(256, 512, 1024, 8) if layers == LAYERS and dtype != jnp.float32 else Rows(64, 256, 256, 8)
    return qwen(layers, 12, 8960, 151_936, dtype=dtype, remat=True), rows


def _peaks(device: Any, dtype: Any) -> tuple[float, float, str]:
    """FLOPs and bytes a second. Where the maker's figures are unknown, a large product and a large copy are timed."""
    if chip := chip_of(device):
        return chip.flops, chip.hbm_bandwidth, "the maker's figure"
    side, size = (1024, 2**25) if device.platform == "cpu" else (8192, 2**28)
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)  # a card multiplies zeros faster
    negate, array = jax.jit(jnp.negative, donate_argnums=0), jnp.ones(size)

    def negated_in_place() -> jax.Array:
        nonlocal array
        return (array := negate(array))

    product, copy = _seconds(lambda: square @ square, 3), _seconds(negated_in_place, 3)
    return 2 * side**3 / product, 2 * 4 * size / copy, "as measured here"


def _seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    """The least, after one call that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - began)
    return min(times[1:])
