"""A delta layer's cost at two lengths, with transformers' own layer beside it. Needs the `parity` extra.

python scripts/benchmark/delta_net.py [--tokens 256] [--repeats 7]

The layer has the sizes of Qwen3.5-0.8B's, and an MLP of one unit, so that the delta net is all that is timed. Training
is a forward and a backward pass in float32. The contenders take turns, and each time is the least of the repeats.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from rlhfjax.cli.allocator import tune_allocator
from rlhfjax.core.protocols import SharedBudget
from rlhfjax.hub.architectures import ARCHITECTURES

SIZES = {"hidden_size": 1024, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "intermediate_size": 1}
CONFIG = transformers.Qwen3_5TextConfig(**SIZES, vocab_size=256, num_hidden_layers=1, layer_types=["linear_attention"])
DECODED_ROWS, DECODED_TOKENS = 8, 32
Run = Callable[[], Any]


def our_runs(tokens: np.ndarray) -> tuple[dict[str, Run], dict[str, int]]:
    """What to time, and the compiler's count of each training program's working bytes."""
    architecture = ARCHITECTURES["qwen3_5_text"]
    config, length = architecture.config(CONFIG), tokens.shape[1]
    policy, params = architecture.policy(config), architecture.init(jax.random.key(0), config)

    def training(budget: SharedBudget | None) -> Any:
        def loss(params: Any, tokens: jax.Array, mask: jax.Array) -> jax.Array:
            return jnp.square(policy.hidden(params, tokens, mask, jnp.arange(length), 0, budget)).mean()

        # A pack needs a grid with padding to leave out.
        grid = np.pad(tokens, ((0, budget is not None), (0, 0)))
        compiled = jax.jit(jax.grad(loss)).lower(params, grid, grid > 0).compile()
        return lambda: compiled(params, grid, grid > 0), compiled.memory_analysis()

    @jax.jit
    def decode(weights: Any, start: Any) -> Any:
        def step(_: Any, read: Any) -> Any:
            return policy.decode(weights, read[1], read[0][:, :256].argmax(-1))

        return jax.lax.fori_loop(0, DECODED_TOKENS, step, start)

    weights, prompts = policy.for_decoding(params), tokens.repeat(DECODED_ROWS, 0)
    start = jax.jit(policy.prefill, static_argnums=3)(weights, prompts, prompts > 0, DECODED_TOKENS)
    programs = {"training": training(None), "packed_training": training(SharedBudget(length, length))}
    runs = {name: run for name, (run, _) in programs.items()} | {"decoding": lambda: decode(weights, start)}
    return runs, {name: memory.temp_size_in_bytes for name, (_, memory) in programs.items()}


def their_training(tokens: np.ndarray) -> Run:
    model = transformers.AutoModel.from_config(CONFIG)

    def train() -> None:
        model.zero_grad()
        model(torch.tensor(tokens), use_cache=False).last_hidden_state.square().mean().backward()

    return train


def seconds(run: Run) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="the shorter length; the other is ten times it")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    tune_allocator()  # as the commands do
    runs, figures = {}, {}
    for length in (options.tokens, 10 * options.tokens):
        tokens = np.random.default_rng(0).integers(1, 256, (1, length))
        ours, working_bytes = our_runs(tokens)
        runs |= {(length, name): run for name, run in (ours | {"transformers": their_training(tokens)}).items()}
        figures[length] = {f"{name}_mb": round(size / 1e6, 1) for name, size in working_bytes.items()}
    rounds = [[seconds(run) for run in runs.values()] for _ in range(options.repeats + 1)]
    for (length, name), least in zip(runs, np.min(rounds[1:], 0), strict=True):
        figures[length][f"{name}_ms"] = round(1000 * least / (DECODED_TOKENS if name == "decoding" else 1), 2)
    for length, own in figures.items():
        print(json.dumps({"tokens": length} | own))


if __name__ == "__main__":
    main()
