"""Checks and times this machine's first device: parity in bfloat16, tokens a second, and the share of peak FLOPs.

    python scripts/pods/accelerator_check.py

The status is 1 if a check fails. Sizes are small on a CPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhfjax.algorithms import Batch, SFTConfig, make_sft
from rlhfjax.hub import load_policy
from rlhfjax.models import Prompts, Sampling, Sequences, generate
from rlhfjax.models.attention import fused, off_grid, on_grid, self_attention
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.layout import Layout
from rlhfjax.models.lora import block_matrices
from rlhfjax.models.sequences import sequence_logprobs

MOST_LOGPROB_ERROR, MOST_ATTENTION_ERROR = 0.05, 0.03


def seconds(function: Callable[[], Any]) -> float:
    """The best of three calls, after one that compiles."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def attention_error() -> float | None:
    """Of the fused kernel's values and gradients, relative to the largest; None if this device has no such kernel.

    On a grid of rows, and on a packed list in which two rows share a prompt.
    """
    if fused.grid_kernel(255, 128, jnp.bfloat16, causal=True, window=None, cap=None) is None:
        return None
    mask = (jnp.arange(255) >= jnp.array([[0], [70], [70]])) & (jnp.arange(255) < jnp.array([[200], [255], [199]]))
    packed = Layout.packed(mask, 512, jnp.array([0, 0, 72]))

    def plain(queries: jax.Array, keys: jax.Array, values: jax.Array, layout: Layout) -> jax.Array:
        return off_grid(
            plain_attention(*(on_grid(x, layout) for x in (queries, keys, values)), AttentionMask(mask)), layout
        )

    def results(attention: Callable[..., jax.Array], layout: Layout, real: jax.Array) -> list[np.ndarray]:
        shapes = [(len(real), heads, 128) for heads in (4, 2, 2)]
        arrays = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)]
        output, backward = jax.vjp(lambda *x: attention(*x, layout) * real[:, None], *arrays)
        return [np.asarray(x, np.float32) for x in (output, *backward(jnp.cos(output)))]

    cases = (Layout(mask), mask.ravel()), (packed, jnp.ones(512, bool))
    pairs = (pair for case in cases for pair in zip(results(self_attention, *case), results(plain, *case), strict=True))
    return max(float(abs(a - b).max() / abs(b).max()) for a, b in pairs)


def main() -> None:
    rows, length, side = (4, 32, 1024) if jax.default_backend() == "cpu" else (32, 512, 8192)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a decoder-only model")
    parser.add_argument("--peak-tflops", type=float, help="the maker's figure; by default, a large product is timed")
    arguments = parser.parse_args()
    (model, params), exact = (
        load_policy(arguments.model, dtype="bfloat16"),
        load_policy(arguments.model, dtype="float32")[0],
    )
    policy, keys = model.network, jax.random.split(jax.random.key(0), rows)

    prompts = Prompts(jnp.array([model.tokenizer.encode("The film was")[-1:]] * rows), jnp.ones((rows, 1), bool))
    sample = partial(generate, policy, params, keys, prompts, Sampling(max_new_tokens=length, ignore_eos=True))
    generated = rows * length / seconds(sample)
    sequences = Sequences(sample().tokens, *[jnp.ones((rows, length), bool)] * 2)
    score = jax.jit(sequence_logprobs, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        expected = score(exact.network, params, sequences)
    logprob_error = float(abs(score(policy, params, sequences) - expected).max()) / length

    sft = make_sft(policy, optax.adam(1e-6), SFTConfig())
    state, frozen = sft.init(keys[0], params)

    def step() -> Any:
        nonlocal state
        state, metrics = sft.train_step(state, frozen, Batch(sequences))
        return metrics

    trained, square = rows * length / seconds(step), jnp.ones((side, side), jnp.bfloat16)
    peak = 1e12 * (arguments.peak_tflops or 0) or 2 * side**3 / seconds(lambda: square @ square)
    weights = sum(x["kernel"].size for x in block_matrices(params).values()) + policy.vocab_size * policy.hidden_size
    report = {
        "device": jax.devices()[0].device_kind,
        "bfloat16_logprob_error_a_token": logprob_error,
        "fused_attention_error": (fused_error := attention_error()),
        "generated_tokens_a_second": generated,
        "trained_tokens_a_second": trained,
        "peak_tflops": peak / 1e12,
        "share_of_peak": 6 * weights * trained / peak,
    }
    print(json.dumps(report, indent=2))
    sys.exit(not (logprob_error <= MOST_LOGPROB_ERROR and (fused_error or 0) <= MOST_ATTENTION_ERROR))


if __name__ == "__main__":
    main()
