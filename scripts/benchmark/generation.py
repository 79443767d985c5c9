"""Times sampling 32 tokens after 32 prompts of 16, in float32, in rlhfjax or in transformers.

python scripts/benchmark/generation.py distilbert/distilgpt2 --peer .venv-peers/current/bin/python
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

ROWS, PROMPT, NEW, REPEATS = 32, 16, 32, 3
TOKENS = np.random.default_rng(0).integers(100, 10_000, (ROWS, PROMPT))


def ours(name: str) -> Callable[[], Any]:
    import jax

    from rlhfjax.hub import load_policy
    from rlhfjax.models import Prompts, Sampling, generate

    (model, params), keys = load_policy(name, storage="checkpoint"), jax.random.split(jax.random.key(0), ROWS)
    prompts, sampling = Prompts(TOKENS, TOKENS > 0), Sampling(max_new_tokens=NEW, ignore_eos=True)
    return lambda: np.asarray(generate(model.network, params, keys, prompts, sampling).tokens)


def theirs(name: str) -> Callable[[], Any]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    tokens = torch.tensor(TOKENS)
    options = {"attention_mask": tokens > 0, "do_sample": True, "top_k": 0, "max_new_tokens": NEW}
    return lambda: model.generate(tokens, **options)[:, PROMPT:]


def median_seconds(sample: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        assert tuple(sample().shape) == (ROWS, NEW)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", help="a Python that has torch and transformers")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        sys.exit(print(median_seconds(theirs(arguments.model))))
    result = {"rlhfjax_s": median_seconds(ours(arguments.model))}
    if arguments.peer:
        command = [arguments.peer, __file__, arguments.model, "--as-peer"]
        result["transformers_s"] = float(subprocess.run(command, capture_output=True, check=True).stdout)
        result["ratio"] = result["transformers_s"] / result["rlhfjax_s"]
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
