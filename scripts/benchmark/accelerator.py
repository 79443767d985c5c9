"""Times GRPO's rollout and update on this machine's first device, with random weights of a published model's shape.

    python scripts/benchmark/accelerator.py scripts/pods/shapes/qwen-2.5-1.5b

Every response runs to its limit. A time is that of the second call, since the first compiles.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhfjax.algorithms import GRPOConfig, make_grpo
from rlhfjax.hub.source import Source
from rlhfjax.models import Prompts


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, round(time.perf_counter() - began, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help="a folder with a config.json")
    for name, default in (("rows", 256), ("microbatch", 32), ("prompt", 512), ("response", 1024)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    source, random = Source(given.shape), np.random.default_rng(0)
    network = source.architecture.config(source.config, dtype=jnp.dtype("bfloat16"), remat=True)
    policy = source.architecture.policy(network, ())
    config = GRPOConfig(max_new_tokens=given.response, microbatch_size=given.microbatch)
    grpo, key = make_grpo(policy, optax.adam(1e-6), config), jax.random.key(0)
    state, frozen = grpo.init(key, jax.jit(source.architecture.init, static_argnums=1)(key, network))
    tokens = random.integers(policy.vocab_size, size=(given.rows // config.group_size, given.prompt), dtype=np.int32)
    prompts = Prompts(jnp.asarray(tokens), jnp.ones(tokens.shape, bool)).repeated(config.group_size)

    for step in range(2):
        rollout, sampling = timed(grpo.rollout, state, frozen, prompts)
        (state, metrics), update = timed(grpo.train_step, state, frozen, rollout, random.random(given.rows))
        device = jax.devices()[0]
        report = {"device": device.device_kind, "step": step, "sampling_seconds": sampling, "update_seconds": update}
        report |= {name: float(metrics[name]) for name in ("start_ratio_error", "kl_exact", "grad_norm")}
        print(json.dumps(report | {"peak_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use")}), flush=True)


if __name__ == "__main__":
    main()
