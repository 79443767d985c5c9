"""How long a step would take if the machine did nothing but the matrix products that the step needs."""

import time
from statistics import mean
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.hub.source import Source
from rlhfjax.models.lora import block_matrices


def product_rate(side: int = 2048) -> float:
    """FLOPs a second, at the best of twenty float32 products."""
    square, times = jnp.ones((side, side)), []
    for _ in range(20):
        began = time.perf_counter()
        (square @ square).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def _weights(name: str) -> tuple[int, int]:
    """Those of the blocks' matrices, and of the output projection."""
    source = Source(name)
    config = source.architecture.config(source.config)
    labels = () if source.architecture.policy else (1,)
    shapes = jax.eval_shape(lambda: source.architecture.init(jax.random.key(0), config, *labels))
    return sum(x["kernel"].size for x in block_matrices(shapes).values()), config.vocab_size * config.hidden_size


def needed_flops(settings: dict[str, Any], lines: list[dict[str, float]]) -> float:
    """For a decoder, trained in full: real tokens only, with logits where they are trained. A backward pass is two.

    A prompt counts once for its group.
    """
    blocks, output = _weights(settings["model"])
    if settings["command"] == "kto":  # the policy and the reference on both sets of rows, and one backward pass
        return 6 * 2 * mean(blocks * line["tokens"] + output * line["trained_tokens"] for line in lines)
    prompt = settings["max_prompt_tokens"]
    response = mean(line["response_length"] for line in lines)
    tokens = prompt / settings.get("group_size", 1) + response
    policy = (2 + 3 * settings["ppo_epochs"]) * (blocks * tokens + output * response)
    classifier = _weights(settings["reward"])[0] if "reward_label" in settings else 0
    return 2 * settings["batch_size"] * (policy + classifier * (prompt + response))
