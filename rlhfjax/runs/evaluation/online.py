"""`rlhfjax eval` with rewards or episodes: greedy and sampled responses of each model."""

import dataclasses
from contextlib import chdir, closing
from typing import Any

import jax
import numpy as np

from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.parallel.devices import Devices
from rlhfjax.recipes.defaults import ending_turns, response_tokens
from rlhfjax.reports.console import progress, say
from rlhfjax.runs.as_trained import as_trained
from rlhfjax.runs.evaluation.responses import Figures, PromptPass, joined, length_figures, reward_figures
from rlhfjax.runs.evaluation.results import Evaluated, Figure, as_result, check_paired
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.runs.evaluation.statistics import is_binary, pass_at_k, pass_sizes, prompt_means, reaches
from rlhfjax.runs.origins import prepare_with_origins
from rlhfjax.runs.saved_models import SavedModel
from rlhfjax.sampling import Sampler, Sampling, Weights
from rlhfjax.tasks.attempts import Collected
from rlhfjax.tasks.making import make_task
from rlhfjax.tasks.options import TaskOptions, with_agents_limit


def evaluate_responses(s: EvalSettings, models: list[SavedModel], devices: Devices) -> dict[str, Any]:
    evaluated: list[Evaluated] = []
    sampled = []
    for saved in models:
        with chdir("."):  # a user's function may leave the folder that the next model and the data are named from
            origins, found = _responses(s, saved, models, devices, evaluated)
        means = {kind: {name: Figure(prompt_means(x)) for name, x in own.items()} for kind, own in found.items()}
        evaluated.append(Evaluated(saved.name, origins, means))
        sampled.append(found.get("sampled", {}))

    thresholds, notes = _thresholds(s.pass_thresholds, sampled)
    for model, figures in zip(evaluated, sampled, strict=True):
        for name in filter(figures.__contains__, thresholds):
            passed, part = reaches(figures[name], thresholds[name]), name.removeprefix("reward")
            model.sections["sampled"] |= {
                f"pass@{k}{part}": Figure(pass_at_k(passed, k)) for k in pass_sizes(s.samples)
            }
    return {"samples": s.samples} | as_result(evaluated, notes)


def _thresholds(given: dict[str, float], sampled: list[Figures]) -> tuple[dict[str, float], list[str]]:
    """The least score that passes, for each figure that has a pass@k; and notes on those and on the others."""
    names = dict.fromkeys(name for figures in sampled for name in figures if name.partition("/")[0] == "reward")
    # Only now are the names known that rewards log, and an error would throw the samples away.
    notes = [
        f"--pass-threshold: there is no {x}, only {', '.join(names) or 'no reward'}." for x in given if x not in names
    ]
    thresholds = {}
    for name in names:
        if name in given:
            thresholds[name] = given[name]
            notes.append(f"A response passes {name} at {given[name]:g} or more.")
        elif _is_reward(name) and all(is_binary(figures[name]) for figures in sampled):
            thresholds[name] = 1
        elif _is_reward(name) and not given:
            notes.append(f"{name} has values other than 0 and 1, so it has no pass@k without --pass-threshold.")
    return thresholds, notes


def _is_reward(name: str) -> bool:
    """The sum or one of its terms, and not a figure that a reward logs as reward/NAME/FIGURE."""
    return name.partition("/")[0] == "reward" and name.count("/") < 2


def _responses(
    s: EvalSettings, saved: SavedModel, models: list[SavedModel], devices: Devices, earlier: list[Evaluated]
) -> tuple[np.ndarray, dict[str, Figures]]:
    """The rows that were kept, and the figures as `[prompts, samples]`. The weights are freed on return."""
    model, params = saved.policy(s.dtype, s.quantize, devices.mesh)
    s, trained_tokens = as_trained(s, saved, model, models)
    model = ending_turns(model, s)
    s = with_agents_limit(s, model.network.max_positions)
    task = make_task(section(s, TaskOptions), model, devices)
    table, origins = prepare_with_origins(s.data, task.encoder, section(s, DataOptions))
    tokens = response_tokens(s, model.network.max_positions, int(table.column("length").max()), trained_tokens)
    s = dataclasses.replace(s, max_new_tokens=tokens)
    say(f"{saved.name}\n{table.summary}\n  responses of up to {tokens:,} tokens")
    check_paired(earlier, saved.name, origins)
    task.load_rewards()

    def measure(collected: Collected) -> Figures:
        figures = reward_figures(task, collected) | length_figures(devices, collected)
        return figures | ({"unscored": np.isnan(figures["reward"]).astype(np.float32)} if task.has_rewards else {})

    key = np.asarray(jax.random.key_data(jax.random.key(s.seed)))
    kinds = {"greedy": (section(s, Sampling, temperature=0.0, top_k=0, top_p=1.0), 1)}
    if s.samples:
        kinds["sampled"] = section(s, Sampling), s.samples
    found = {}
    for kind, (sampling, samples) in kinds.items():
        sampler = Sampler(model.network, sampling, devices.sampling_mesh)
        prompts, parts = PromptPass(task, sampler, devices, table, samples, s.batch_size), []
        with progress(kind, 0, len(prompts)) as advance, closing(task):
            for part in prompts.parts(Weights(params), key, measure):
                parts.append(part)
                advance(f"{len(parts)} of {len(prompts)} batches")
        found[kind] = {name: x.reshape(len(table), samples) for name, x in joined(parts).items()}
    return origins, found
