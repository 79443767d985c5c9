"""One pass over held-out prompts: their responses, and the figures of each. A run and `rlhfjax eval` share it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.batching.buckets import prompt_widths
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.learning.state import sampling_keys
from rlhfjax.parallel.devices import Devices
from rlhfjax.sampling import Sampler, Weights, check_fits
from rlhfjax.tasks.attempts import Collected
from rlhfjax.tasks.task import Task

Figures = dict[str, np.ndarray]
"""By name, with one value for each response, and NaN where it has none."""


class Part(NamedTuple):
    """One global batch of a pass."""

    figures: Figures
    is_real: np.ndarray
    """False at the rows that only fill the last batch."""


def joined(parts: Iterable[Part]) -> Figures:
    """A reward may log a figure in some batches only."""
    parts = list(parts)
    names = dict.fromkeys(name for part in parts for name in part.figures)
    return {
        name: np.concatenate([own.get(name, np.full(len(real), np.nan, np.float32))[real] for own, real in parts])
        for name in names
    }


def reward_figures(task: Task, collected: Collected) -> Figures:
    """The weighted sum, each reward by name, and the counts of episodes."""
    scores = task.scores(collected)
    return ({"reward": scores.values} if task.has_rewards else {}) | scores.figures


def length_figures(devices: Devices, collected: Collected) -> Figures:
    """An episode's length is that of the model's own turns."""
    own = np.array(
        [(sum(x.response.mask.sum() for x in own), all(x.ended for x in own)) for own in collected.sequences],
        np.float32,
    )
    lengths, ended = devices.all_rows(own).T
    return {"response_length": lengths, "ended": ended}


class PromptPass:
    """Draws `samples` responses to each prompt of a table, in order.

    A response's random numbers depend on its prompt's index and its sample number, and not on the batch or layout.
    """

    def __init__(
        self, task: Task, sampler: Sampler, devices: Devices, table: Table, samples: int, batch_size: int
    ) -> None:
        self._task, self._table, self._samples, self._total = task, table, samples, len(table) * samples
        self._size = min(batch_size, self._total + -self._total % devices.count)
        self._sampler, self._own = sampler, devices.own_rows(self._size)
        self._group, self._lengths = math.gcd(self._size, samples), table.column("length")
        self._widths = prompt_widths(self._lengths, self._size // self._group, sampler.sampling.max_new_tokens)
        check_fits(sampler.policy, sampler.sampling, self._widths[-1])

    def __len__(self) -> int:
        """The number of batches."""
        return math.ceil(self._total / self._size)

    def parts(
        self, weights: Weights, key: Any, measure: Callable[[Collected], Figures], step: int = 0, total_steps: int = 0
    ) -> Iterator[Part]:
        """`step` and `total_steps` are for rewards that read them."""
        for start in range(0, self._total, self._size):
            places = start + np.arange(self._size)
            rows, samples = np.divmod(np.minimum(places, self._total - 1), self._samples)
            width = next(width for width in self._widths if width >= self._lengths[rows].max())
            batch = self._task.batch(self._table, rows, width, self._group)._replace(step=step, total_steps=total_steps)
            keys = np.asarray(sampling_keys(key, 0, rows[self._own], samples[self._own]))
            yield Part(measure(self._task.collect(self._sampler, weights, batch, keys)), places < self._total)
