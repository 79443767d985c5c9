"""Problems that Reasoning Gym generates, from reasoning-gym:NAME[,OPTION=VALUE...][:SPLIT]."""

import ast
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from rlhfjax.errors import UserError, first_line, require

PREFIX = "reasoning-gym:"
TASK_COLUMN = "reasoning_gym_task"
SPLITS = {"train": {"seed": 0, "size": 2_000}, "test": {"seed": 1_000_000_000, "size": 200}}
"""A problem's own seed is the set's plus its index, so the two lie far apart."""


def gym_rows(source: str, splits: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    task, _, split = source.removeprefix(PREFIX).rpartition(":")
    if not task or split not in SPLITS:
        task, split = source.removeprefix(PREFIX), next(split for split in splits if split in SPLITS)
    problems = gym_task(task, split)
    return (problems[index] | {TASK_COLUMN: task} for index in range(len(problems)))


def require_gym(what: str) -> None:
    require(find_spec("reasoning_gym"), f'{what} needs Reasoning Gym. Install rlhfjax with its "reasoning-gym" extra.')


@cache
def gym_task(task: str, split: str = "train") -> Any:
    """The generator, which also scores answers. `task` is NAME[,OPTION=VALUE...]."""
    require_gym(PREFIX + task)
    from reasoning_gym.factory import DATASETS, create_dataset

    name, *words = re.split(r",(?=\s*\w+=)", task)
    near = " or ".join(difflib.get_close_matches(name, DATASETS))
    remedy = f"Did you mean {near}?" if near else f"It has: {', '.join(sorted(DATASETS))}."
    require(name in DATASETS, f"Reasoning Gym has no task {name!r}. {remedy}")
    options = {option.strip(): _value(text) for option, _, text in (word.partition("=") for word in words)}
    known = DATASETS[name][1].__dataclass_fields__
    for option in options:
        require(option in known, f"{PREFIX}{name} has no option {option!r}, only {', '.join(known)}.")
    try:
        options["seed"] = SPLITS[split]["seed"] + options.get("seed", 0)
        return create_dataset(name, **SPLITS[split] | options)
    except Exception as error:  # each task checks its options in a way of its own
        raise UserError(f"{PREFIX}{task} cannot be made: {first_line(error)}") from error


def _value(text: str) -> Any:
    with suppress(SyntaxError, ValueError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text
