"""How a GRPO step's time follows the lengths of its responses. The cases take turns, since machines drift.

    python scripts/benchmark/lengths.py full half-short top-p --response 128

Every response runs to a limit of its own, so that the cases differ in nothing else.
"""

import argparse
import json
import time
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from rlhfjax.algorithms import GRPOConfig, make_grpo
from rlhfjax.cli.allocator import tune_allocator
from rlhfjax.hub import load_policy
from rlhfjax.models import Prompts
from rlhfjax.runs.machine import enable_compilation_cache

GROUP = 8


class Case(NamedTuple):
    batch: int = 1
    response: int = 1
    top_p: float = 1.0
    every_other_row: float = 1.0
    """The share of the limit at which it ends."""


CASES = {
    "full": Case(),
    "half-short": Case(every_other_row=0.1),
    "top-p": Case(top_p=0.95),
    "batch-x10": Case(batch=10),
    "response-x10": Case(response=10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"batch": 16, "prompt": 96, "response": 256, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    tune_allocator()
    enable_compilation_cache()
    model, params = load_policy(arguments.model)
    state, frozen = make_grpo(model.network, optax.adam(1e-6), GRPOConfig()).init(jax.random.key(0), params)

    def batch_of(case: Case) -> tuple[Prompts, np.ndarray]:
        rows, random = case.batch * arguments.batch, np.random.default_rng(0)
        tokens = random.integers(100, min(5000, model.network.vocab_size), (rows // GROUP, arguments.prompt), np.int32)
        limits = np.round(case.response * arguments.response * np.tile([1, case.every_other_row], rows // 2))
        prompts = Prompts(tokens, tokens > 0).repeated(GROUP).replace(limits=limits.astype(np.int32))
        return prompts, random.random(rows, np.float32)

    @cache
    def compiled(case: Case) -> tuple[Any, Any]:
        options: Any = {"microbatch_size": 4, "kl_as": "loss", "kl_penalty": "k3", "ignore_eos": True}
        config = GRPOConfig(max_new_tokens=case.response * arguments.response, top_p=case.top_p, **options)
        grpo, (prompts, scores) = make_grpo(model.network, optax.adam(1e-6), config), batch_of(case)
        rollout = jax.eval_shape(grpo.rollout, state, frozen, prompts)
        step = jax.jit(grpo.train_step, donate_argnums=0).lower(state, frozen, rollout, scores)
        return grpo.rollout.lower(state, frozen, prompts).compile(), step.compile()

    programs = {name: compiled(CASES[name]._replace(every_other_row=1.0)) for name in arguments.cases}
    times = defaultdict(list)
    for name in arguments.cases * arguments.rounds:
        (sample, step), (prompts, scores), began = programs[name], batch_of(CASES[name]), time.perf_counter()
        rollout = jax.block_until_ready(sample(state, frozen, prompts))
        sampled = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, frozen, rollout, scores))
        times[name].append((time.perf_counter() - began, sampled - began))
    for name, found in times.items():
        working = max(program.memory_analysis().temp_size_in_bytes for program in programs[name])
        figures = dict(zip(("step_s", "rollout_s"), min(found), strict=True)) | {"working_gb": working / 1e9}
        print(json.dumps({"case": name} | {key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
