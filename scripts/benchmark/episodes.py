"""What observations and slow tools cost the sampler. The cases of a comparison take turns, since machines drift.

    python scripts/benchmark/episodes.py observation
    python scripts/benchmark/episodes.py tools --slots 8

Turns have set lengths, so that the cases differ in nothing else.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from rlhfjax.cli.allocator import restart_with_tunables, tune_allocator
from rlhfjax.hub import load_policy
from rlhfjax.sampling import Observation, Request, Sampler, Sampling, Weights
from rlhfjax.training import enable_compilation_cache

PROMPT, TURN, LONG_OBSERVATION, SHORT_OBSERVATION, MOST_TURNS, LONGEST_DELAY = 16, 16, 390, 12, 8, 2.0


class Tool:
    """Gives the same observation after each delay, and then ends the episode."""

    def __init__(self, observation: list[int], delays: list[float]) -> None:
        self._observation, self._delays = observation, iter(delays)

    def end_turn(self, response: list[int]) -> Future[Any]:
        answer: Future[Any] = Future()
        delay = next(self._delays, None)
        threading.Timer(delay or 0, answer.set_result, [None if delay is None else len(response)]).start()
        return answer

    def observe(self, length: int | None) -> Observation | None:
        return None if length is None else Observation(self._observation, length + len(self._observation) + TURN)


def best_seconds(cases: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The first round compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for name in [*cases] * (1 + rounds):
        began = time.perf_counter()
        cases[name]()
        seconds[name].append(time.perf_counter() - began)
    return {f"{name}_s": min(found[1:]) for name, found in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=("observation", "tools"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {"rows": 16, "slots": None, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    tune_allocator()
    enable_compilation_cache()
    model, params = load_policy(arguments.model)
    random, rows = np.random.default_rng(0), arguments.rows
    texts = random.integers(1, model.network.vocab_size, (rows, PROMPT + LONG_OBSERVATION)).tolist()
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), rows))

    def case(
        width: int, response: int, first_turn: int, tool: Callable[[int], Tool | None], count: int = rows
    ) -> Callable[[], object]:
        sampler = Sampler(model.network, Sampling(max_new_tokens=response, ignore_eos=True), slots=arguments.slots)
        return lambda: sampler.sample(
            Weights(params), [Request(texts[i][:width], keys[i], first_turn, tool(i)) for i in range(count)], width
        )

    if arguments.comparison == "observation":
        cases = {
            "in_prompt": case(PROMPT + LONG_OBSERVATION, 2 * TURN, 2 * TURN, lambda _: None),
            "as_observation": case(PROMPT, 2 * TURN + LONG_OBSERVATION, TURN, lambda i: Tool(texts[i][PROMPT:], [0])),
        }
        found = best_seconds(cases, arguments.rounds)
        found["ratio"] = found["as_observation_s"] / found["in_prompt_s"]
    else:
        delays = [random.uniform(0, LONGEST_DELAY, i % MOST_TURNS) for i in range(rows)]

        def episodes(waits: list[Any]) -> Callable[[], object]:
            longest = MOST_TURNS * (TURN + SHORT_OBSERVATION)
            return case(PROMPT, longest, TURN, lambda i: Tool(texts[i][:SHORT_OBSERVATION], list(waits[i])), len(waits))

        slowest = max(delays, key=sum)
        cases = {
            "computing": episodes([0 * own for own in delays]),
            "slowest_episode": episodes([slowest]),
            "sampling": episodes(delays),
        }
        found = best_seconds(cases, arguments.rounds) | {"longest_wait_s": sum(slowest)}
        found["ratio"] = found["sampling_s"] / max(found["computing_s"], found["slowest_episode_s"])
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    restart_with_tunables()
    main()
