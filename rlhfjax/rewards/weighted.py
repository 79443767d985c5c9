"""A run's rewards together: each by name, and their weighted sum."""

import time
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from jax.sharding import Mesh

from rlhfjax.errors import require
from rlhfjax.hub.source import Source
from rlhfjax.rewards.built_in import BuiltInReward, built_in_reward, is_built_in
from rlhfjax.rewards.classifier import ClassifierReward
from rlhfjax.rewards.functions import FunctionReward, RewardCall
from rlhfjax.rewards.options import RewardOptions, RewardSource, is_function
from rlhfjax.rewards.responses import Sampled, Scores
from rlhfjax.rewards.watchdog import watched, watched_in_background
from rlhfjax.user_code import CODE_SUFFIX, import_function

Reward = ClassifierReward | FunctionReward | BuiltInReward


class Rewards:
    def __init__(
        self,
        options: RewardOptions,
        columns: Iterable[str],
        mesh: Mesh | None = None,
        separator: str = "",
        tell: Callable[[str], None] = print,
    ) -> None:
        """A classifier gets `separator` between a plain prompt and its response."""
        self._options, self._columns, self._mesh = options, list(columns), mesh
        self._separator, self._tell = separator, tell
        sources = options.reward_sources
        require(
            options.reward_label is None or not all(map(is_function, sources)),
            "--reward-label is for classifiers, and this reward is a function.",
        )
        self._rewards: dict[str, Reward] = {}
        for source in sources:
            name = _short_name(source)
            names = (name, *(f"{name}_{number}" for number in range(2, len(sources) + 1)))
            self._rewards[next(x for x in names if x not in self._rewards)] = self._load(source)
        self._weights = np.array(options.reward_weights or [1.0] * len(sources))
        # A reward with a weight of 0 is only watched, so it neither gives a row a score nor takes it away.
        self._counted = [name for name, x in zip(self._rewards, self._weights, strict=True) if x] or [*self._rewards]

    def _load(self, source: RewardSource) -> Reward:
        o = self._options
        if isinstance(source, ClassifierReward):
            return source
        if is_built_in(source):
            return built_in_reward(str(source), self._columns)
        if callable(source):
            return FunctionReward(source, _short_name(source), self._columns, o.keep_special_tokens)
        if is_function(source):
            function = import_function("--reward", str(source))
            return FunctionReward(function, str(source), self._columns, o.keep_special_tokens)
        # Among several classifiers, the label is for those that have a choice.
        has_others = sum(not is_function(x) for x in o.reward_sources) > 1
        label = None if has_others and Source(source).config.num_labels == 1 else o.reward_label
        return ClassifierReward(source, label, mesh=self._mesh, text=o.reward_text)

    @property
    def summary(self) -> list[str]:
        read = (x for x in self._rewards.values() if isinstance(x, BuiltInReward) and x.column)
        return [f"--reward {x.name} reads its answers from the column {x.column!r}." for x in read]

    @property
    def can_fail(self) -> bool:
        """For single rows. A function that raises stops the run."""
        return any(isinstance(x, BuiltInReward) and x.can_fail for x in self._rewards.values())

    @property
    def truncated(self) -> int:
        return sum(x.truncated for x in self._rewards.values() if isinstance(x, ClassifierReward))

    @property
    def digests(self) -> dict[str, str]:
        """Other weights make a different run. Other code earns only a note, since a reward may need mending."""
        kinds = {"reward": ClassifierReward, f"reward{CODE_SUFFIX}": FunctionReward}
        found = {
            name: " ".join(getattr(x, "digest", "") for x in self._rewards.values() if isinstance(x, kind)).strip()
            for name, kind in kinds.items()
        }
        return {name: digest for name, digest in found.items() if digest}

    @property
    def answer_columns(self) -> list[str]:
        return [x.column for x in self._rewards.values() if isinstance(x, BuiltInReward) and x.column]

    @property
    def has_classifier(self) -> bool:
        return any(isinstance(x, ClassifierReward) for x in self._rewards.values())

    @property
    def reads_environments(self) -> bool:
        return any(isinstance(x, FunctionReward) and x.convention.reads_environments for x in self._rewards.values())

    def start(self, batch: Sampled, failed: Container[int]) -> "Future[dict[str, Scores]]":
        """Runs the user's functions in the background. Ours stay on the main thread, where they can set alarms."""
        calls = self._calls(batch, failed, FunctionReward)
        return watched_in_background(calls.run, calls.current, self._options.reward_timeout, self._tell)

    def __call__(self, batch: Sampled, failed: Container[int] = (), started: dict[str, Scores] | None = None) -> Scores:
        """A reward that does not apply to a row adds nothing to it. If none applies, or one fails, the score is NaN.

        No function sees the `failed` rows, whose environments may be broken or still busy. `started` is the result of
        `start`, if that was called.
        """
        rows = [row for row in range(len(batch)) if row not in failed]
        calls = self._calls(batch, failed, FunctionReward | BuiltInReward if started is None else BuiltInReward)
        with watched(calls.current, self._options.reward_timeout, self._tell) if calls.by_name else nullcontext():
            found = calls.run() | (started or {})
        for name, reward in self._rewards.items():
            if isinstance(reward, ClassifierReward):  # on a mesh, every host must take part
                found[name] = Scores(reward.of_sampled(batch, self._separator)[rows])
        parts = {name: found.get(name, Scores(np.empty(0))).spread(rows, len(batch)) for name in self._rewards}
        values = np.stack([part.values for part in parts.values()])
        applies = ~np.isnan([parts[name].values for name in self._counted]).all(0)
        scores = Scores(np.where(applies, np.nansum(self._weights[:, None] * values, 0), np.nan).astype(np.float32))
        scores.failures = {row: why for name in self._counted for row, why in parts[name].failures.items()}
        scores.values[list(scores.failures)] = np.nan
        for name, part in parts.items():
            scores.figures[f"reward/{name}"] = part.values
            scores.figures |= {f"reward/{name}/{key}": x for key, x in part.figures.items()}
            scores.notes |= part.notes
        scores.seconds = sum(x.seconds for name, x in found.items() if isinstance(self._rewards[name], FunctionReward))
        return scores

    @property
    def terms(self) -> list[str]:
        """The names of the figures that make up the score."""
        return [f"reward/{name}" for name in self._counted]

    def _calls(self, batch: Sampled, failed: Container[int], kind: Any) -> "_Calls":
        rows = [row for row in range(len(batch)) if row not in failed]
        return _Calls({name: x for name, x in self._rewards.items() if rows and isinstance(x, kind)}, batch.only(rows))


class _Calls:
    """Of several functions on one batch, one after another. The async ones run in the background all the while."""

    def __init__(self, rewards: dict[str, Any], batch: Sampled) -> None:
        self.by_name = dict(sorted(rewards.items(), key=lambda item: getattr(item[1], "is_async", False)))
        self._calls = {name: RewardCall(x, batch) for name, x in rewards.items() if isinstance(x, FunctionReward)}
        self._batch, self._under_way = batch, next(iter(self.by_name), "")

    def current(self) -> tuple[str, FrameType | None]:
        call = self._calls.get(self._under_way)
        return self.by_name[self._under_way].name, call.waiting_frame if call else None

    def run(self) -> dict[str, Scores]:
        parts = {}
        try:
            for name, call in self._calls.items():
                if self.by_name[name].is_async:
                    call.start()
            for name, reward in self.by_name.items():
                self._under_way, began = name, time.perf_counter()
                parts[name] = self._calls[name].result() if name in self._calls else reward(self._batch)
                parts[name].seconds = time.perf_counter() - began
        finally:
            for call in self._calls.values():
                call.cancel()
        return parts


def _short_name(source: RewardSource) -> str:
    if callable(source):
        function = getattr(source, "func", source)  # of a partial
        return getattr(function, "__name__", type(function).__name__).strip("<>")
    if is_built_in(source):
        return str(source).partition(":")[0]
    return str(source).rpartition(":")[2] if is_function(source) else Path(source).name or "classifier"
