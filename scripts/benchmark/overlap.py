"""What --max-staleness 2 gains in speed with a slow reward, and what it costs in learning.

python scripts/benchmark/overlap.py speed --data sst2_train.jsonl
python scripts/benchmark/overlap.py learning --data sst2_train.jsonl
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from run import Settings, prepared

from rlhfjax.cli.allocator import tune_allocator
from rlhfjax.training import GRPOSettings, train_grpo

STALENESS, SEEDS, SLOWER = 2, 3, 3


def train(settings: Settings, **changes: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        given = {name: value for name, value in (settings | changes).items() if name != "command"}
        return train_grpo(GRPOSettings(**given, out=out))


def speed(settings: Settings) -> dict[str, float]:
    """Over six steps, which are whole cycles of the overlap. The first compile, and the last have less to do."""

    def step_seconds(delay: float, staleness: int) -> float:
        def judge(prompts: list[str], responses: list[str]) -> list[int]:
            time.sleep(delay)
            return list(map(len, responses))

        first = staleness + 1
        lines = train(settings, reward=judge, reward_label=None, max_staleness=staleness, steps=first + 6 + staleness)
        return fmean(line["step_seconds"] for line in lines[first : first + 6])

    rest = step_seconds(0, 0)
    plain, overlapped = (step_seconds(SLOWER * rest, staleness) for staleness in (0, STALENESS))
    return {"without_reward": rest, "plain": plain, "overlapped": overlapped, "times_as_fast": plain / overlapped}


def learning(settings: Settings) -> dict[str, Any]:
    """A gain is the reward over the last ten steps, less that of the seed's first step."""

    def gain(staleness: int, seed: int) -> float:
        rewards = [line["reward"] for line in train(settings, max_staleness=staleness, seed=seed)]
        return fmean(rewards[-10:]) - rewards[0]

    plain, overlapped = ([gain(staleness, seed) for seed in range(SEEDS)] for staleness in (0, STALENESS))
    return {"plain": plain, "overlapped": overlapped, "share": sum(overlapped) / sum(plain)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=("speed", "learning"))
    parser.add_argument("--data", required=True)
    arguments = parser.parse_args()
    tune_allocator()
    with tempfile.TemporaryDirectory() as scratch:
        workload = prepared("grpo-learning", arguments.data, Path(scratch))
        print(json.dumps({"speed": speed, "learning": learning}[arguments.comparison](workload)))
