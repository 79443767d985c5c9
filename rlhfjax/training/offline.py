"""An SFT, reward-model, DPO or KTO run: batches from a table, one update each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.algorithms import Batch, TrainState, make_dpo, make_kto, make_reward, make_sft
from rlhfjax.algorithms.state import Metrics
from rlhfjax.errors import require
from rlhfjax.parallel import to_host
from rlhfjax.training import class_weights
from rlhfjax.training.batches import Batches, make_encoder
from rlhfjax.training.console import progress, say
from rlhfjax.training.hosts import from_all
from rlhfjax.training.job import Job, Record, StepResult
from rlhfjax.training.loading import load_model
from rlhfjax.training.loop import run
from rlhfjax.training.offline_settings import (
    DPOSettings,
    KTOSettings,
    OfflineSettings,
    ReferenceSettings,
    RewardSettings,
    SFTSettings,
)
from rlhfjax.training.runtime import Devices
from rlhfjax.training.self_check import check_reference

LONGEST_BY_DEFAULT = 1024


def train_sft(settings: SFTSettings) -> list[Record]:
    """Runs or resumes SFT in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OfflineJob(s, make_sft, ("loss",)))


def train_reward(settings: RewardSettings) -> list[Record]:
    """Trains or resumes a reward model in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OfflineJob(s, make_reward, ("loss", "accuracy")))


def train_dpo(settings: DPOSettings) -> list[Record]:
    """Runs or resumes DPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OfflineJob(s, make_dpo, ("loss", "accuracy", "margin")))


def train_kto(settings: KTOSettings) -> list[Record]:
    """Runs or resumes KTO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OfflineJob(s, make_kto, ("loss", "margin", "z0")))


def longest_sequence(settings: OfflineSettings, positions: int) -> int:
    max_length = min(positions, LONGEST_BY_DEFAULT) if settings.max_length is None else settings.max_length
    require(max_length <= positions, f"--max-length {max_length} passes the model's {positions} positions.")
    return max_length


class _OfflineJob(Job):
    def __init__(self, settings: OfflineSettings, make: Callable[..., Any], headline: tuple[str, ...]) -> None:
        s, self.headline = settings, headline
        self.devices = Devices(s.mesh)
        self.devices.check(s.batch_size, microbatch=s.microbatch_size)
        model, params = load_model(s, self.devices.mesh)
        max_length = longest_sequence(s, model.network.max_positions)
        is_kto = isinstance(s, KTOSettings)
        encoder = make_encoder(s.command, model.tokenizer, max_length, s.chat_template, getattr(s, "unpair", False))
        super().__init__(s, model, params, encoder)

        groups = self.devices.row_shards * s.batch_size // (s.microbatch_size or s.batch_size)
        self._batches = {
            name: Batches(table, encoder, s.batch_size, groups, s.seed, is_kto) for name, table in self.tables.items()
        }
        self._ahead: dict[tuple[str, int], np.ndarray] = {}
        self.build(make, self._weighted(s) if isinstance(s, KTOSettings) else s)

    def _weighted(self, s: KTOSettings) -> KTOSettings:
        labels = self.tables["train"].column("label")
        counts, weights = (int(labels.sum()), int((~labels).sum())), (s.desirable_weight, s.undesirable_weight)
        if s.balance_classes:
            weights = class_weights.balanced(*counts, *weights)
        say(class_weights.advice(*counts, *weights))
        return dataclasses.replace(s, desirable_weight=weights[0], undesirable_weight=weights[1])

    def _own(self, rows: Any) -> Any:
        """Every host packs the whole batch, so that all choose the same shape, and then keeps its part."""
        own = self.devices.own_rows(self.settings.batch_size)
        return jax.tree.map(lambda x: np.asarray(x)[own], rows)

    def start(self, state: TrainState) -> None:
        if not (isinstance(self.settings, ReferenceSettings) and self.settings.precompute_reference):
            return

        def score(split: str, index: int, batch: Batch) -> None:
            self._ahead[split, index] = to_host(self.algorithm.reference_logprobs(state, self.frozen, self._own(batch)))

        # By batch and not by row, since a row meets another mismatched completion in each epoch.
        with progress("reference", int(state.step), self.steps) as advance:
            for step in range(int(state.step), self.steps):
                score("train", step, self._batches["train"].at(step))
                advance("")
        for index, (batch, _) in enumerate(self._batches["eval"].single_pass() if "eval" in self._batches else ()):
            score("eval", index, batch)
        self.frozen = self.frozen.replace(reference=None)

    def prepare(self, step: int) -> tuple[Batch, Record]:
        batch = self._batches["train"].at(step)
        sequences = batch.sequences
        assert sequences.budget is not None
        packing = {"tokens": sequences.mask.sum(), "bucket": np.int32(sequences.budget.tokens)}
        packing["trained_tokens"] = sequences.trained.sum()
        return self._own(batch).replace(reference=self._ahead.get(("train", step))), packing

    def step(
        self, state: TrainState, batch: tuple[Batch, Record], meanwhile: Callable[[], None]
    ) -> tuple[TrainState, StepResult]:
        own, packing = batch
        state, metrics = self.algorithm.train_step(state, self.frozen, own)
        meanwhile()
        return state, StepResult(packing | metrics, {"batch": own})

    def self_check(self, line: Record) -> str | None:
        s = self.settings
        is_due = line["step"] == 0
        return check_reference(line, s.beta, s.dtype) if is_due and isinstance(s, KTOSettings | DPOSettings) else None

    def evaluate(self, state: TrainState) -> Metrics:
        predictions, real = [], []
        for index, (batch, is_real) in enumerate(self._batches["eval"].single_pass()):
            batch = self._own(batch).replace(reference=self._ahead.get(("eval", index)))
            predictions.append(from_all(to_host(self.algorithm.predict(state, self.frozen, batch))))
            real.append(from_all(self._own(is_real)))
        kept = np.concatenate(real)
        metrics = self.algorithm.evaluate(jax.tree.map(lambda *x: jnp.asarray(np.concatenate(x)[kept]), *predictions))
        if "accuracy" in metrics:
            metrics["longer_accuracy"] = self.tables["eval"].column("longer_wins").mean()
        return metrics
