"""One of the two processes of test_hosts.py: `python -m tests.runs.two_hosts ID PORT MODEL JUDGE FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import datasets
import jax

from rlhfjax import training
from rlhfjax.errors import UserError
from rlhfjax.parallel import hosts
from tests.agents.users_agents import forking
from tests.runs import overlapping
from tests.runs.overlapping import RAGGED, Counting, late
from tests.tasks.chat import TEMPLATE

ROWS = [{"prompt": "The film" + " is" * (i % 4), "completion": " a" * (i % 3), "label": i % 2 == 0} for i in range(11)]
LAYOUTS = {"pmap": None, "mesh": "fsdp=2,tensor=2"}


class Echo:
    """Its episodes differ in length, and the second host's answers come late."""

    def step(self, reply):
        time.sleep(0.1 * jax.process_index())
        return None if len(reply) % 3 == 0 else " is", len(reply)


class Parity(Echo):
    """Many groups have equal scores."""

    def step(self, reply):
        observation, length = super().step(reply)
        return observation, float(length % 2)


def train(algorithm, model, judge, out, steps, **settings):
    data = datasets.Dataset.from_list(ROWS)
    settings |= {"model": model, "data": data, "out": out, "steps": steps, "batch_size": 8, "microbatch_size": 4}
    settings |= {"optimizer": "sgd", "learning_rate": 0.1, "eval_data": data if steps == 3 else None}
    if algorithm == "kto":
        return training.train_kto(training.KTOSettings(**settings))
    if algorithm == "overlap":  # a step takes groups from any host, for a classifier and a function to score
        options = RAGGED | {"environment": Counting, "max_turn_tokens": 6, "reward": [judge, late], "top_k": 50}
        rows = {"data": overlapping.ROWS, "eval_data": None}
        return training.train_grpo(training.GRPOSettings(**options | settings | rows))
    if algorithm == "agent":
        options = {"agent": forking, "group_size": 2, "max_staleness": 1, "max_prompt_tokens": 48, "max_new_tokens": 16}
        rows = {"data": [{"question": x["prompt"]} for x in ROWS], "eval_data": None, "chat_template": TEMPLATE}
        return training.train_grpo(training.GRPOSettings(**options | settings | rows))
    options = {"reward": judge, "max_new_tokens": 5, "ppo_epochs": 2, "shortest_limit": 2, "top_k": 50}
    if algorithm in ("episodes", "dapo"):
        options = {"environment": Echo, "max_new_tokens": 12, "max_turn_tokens": 2, "ppo_epochs": 1}
    if algorithm == "dapo":  # its penalty on lengths reads the limits, which move between hosts with their rows
        options |= {"group_size": 2, "dynamic_sampling": True, "shortest_limit": 1, "overlong_share": 0.5, "top_p": 0.9}
        return training.train_grpo(training.GRPOSettings(**options | settings | {"environment": Parity}))
    return training.train_ppo(training.PPOSettings(**options | settings))


def main(number, port, model, judge, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    hosts.PATIENCE_SECONDS = 20
    joining = {"coordinator": f"127.0.0.1:{port}", "num_processes": 2, "process_id": int(number)}
    for algorithm in ("ppo", "kto"):
        for layout, mesh in LAYOUTS.items():
            for steps in (1, 3):
                train(algorithm, model, judge, Path(folder) / f"{algorithm}-{layout}", steps, mesh=mesh, **joining)
    train("episodes", model, judge, Path(folder) / "episodes-mesh", 3, mesh=LAYOUTS["mesh"], rollout_slots=2, **joining)
    for steps in (2, 4):
        train(
            "overlap", model, judge, Path(folder) / "overlap-mesh", steps, mesh="fsdp=2", sampler_devices=2, **joining
        )
    train("agent", model, judge, Path(folder) / "agent-mesh", 3, **joining)
    # Here one shard of the rows spans both hosts.
    train("dapo", model, judge, Path(folder) / "dapo-mesh", 2, mesh="tensor=4", rollout_slots=4, **joining)

    def reward(prompts, responses):
        """On the second host it is sent SIGTERM at its first call, raises at its third, and is killed at its fourth."""
        calls.append(len(prompts))
        if number == "1" and len(calls) in (1, 4):
            os.kill(os.getpid(), signal.SIGTERM if len(calls) == 1 else signal.SIGKILL)
        return [0.0] * len(prompts) if number == "0" or len(calls) != 3 else 1 / 0

    calls = []
    for _ in range(3):
        try:
            train("ppo", model, judge, Path(folder) / "troubled", 9, reward=reward)
        except (KeyboardInterrupt, UserError) as error:
            print(f"stopped after calls of {calls} rows: {error!r}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
