"""The calculator example as an ordinary agent, against the same with `tools`. Give it the example's SFT run.

python scripts/benchmark/calculator_agent.py sampling --model runs/calculator/sft
python scripts/benchmark/calculator_agent.py learning --model runs/calculator/sft
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import openai
from transformers.utils import get_json_schema

from rlhfjax import training
from rlhfjax.cli.allocator import tune_allocator

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from calculator import TASK
from word_problems import calc, problems

TOOLS: Any = [get_json_schema(calc)]
CLIENT = openai.OpenAI(base_url="http://127.0.0.1", api_key="none")  # made once, since that loads certificates


def solve(base_url: str, api_key: str, prompt: str) -> None:
    """It returns no reward, so the run's rewards read its last reply."""
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = str(calc(**json.loads(call.function.arguments)))
            except (TypeError, ValueError, ZeroDivisionError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


WAYS = {"tools": TASK, "agent": TASK | {"tools": None, "agent": solve, "max_prompt_tokens": 128}}


def train(model: str, way: str, out: Path, **options: Any) -> list[dict[str, Any]]:
    options |= {"batch_size": 32, "group_size": 4, "no_reference": True} | WAYS[way]
    return training.train_grpo(
        training.GRPOSettings(model=model, data=problems(1000, "train"), out=out / way, **options)
    )


def sampling(model: str, out: Path) -> dict[str, float]:
    """The median seconds of a step's sampling, with weights that stay as they are, after a step that compiles."""
    runs = {way: train(model, way, out, steps=6, learning_rate=0.0) for way in WAYS}
    return {way: median(line["sampling_seconds"] for line in lines[1:]) for way, lines in runs.items()}


def learning(model: str, out: Path) -> dict[str, float]:
    """The share of held-out problems that the agent solves greedily, with each model."""
    for way in WAYS:
        train(model, way, out, steps=12, learning_rate=1e-5)
    models = [model, *(out / way for way in WAYS)]
    result = training.evaluate(
        training.EvalSettings(model=models, data=problems(128, "held out"), samples=0, **WAYS["agent"])
    )
    return dict(zip(("before", *WAYS), (x["greedy"]["reward/correct"]["mean"] for x in result["models"]), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=("sampling", "learning"))
    parser.add_argument("--model", required=True)
    arguments = parser.parse_args()
    tune_allocator()
    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps(
                {"sampling": sampling, "learning": learning}[arguments.comparison](arguments.model, Path(folder))
            )
        )
