"""An SFT, reward-model, DPO or KTO run: batches from a table, one update each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.algorithms import Batch, TrainState
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.learning.state import Metrics
from rlhfjax.parallel import to_host
from rlhfjax.recipes.offline import OfflineRecipe, OfflineSettings, ReferenceSettings
from rlhfjax.reports.console import progress
from rlhfjax.runs.batches import Batches, make_encoder
from rlhfjax.runs.job import Job, Record, StepResult, Stopwatch


class OfflineJob(Job):
    settings: OfflineSettings

    def __init__(self, recipe: OfflineRecipe, s: OfflineSettings) -> None:
        super().__init__(recipe, s)
        s = self.settings
        tokenizer, max_length = self.model.tokenizer, s.longest_sequence(self.model.network.max_positions)
        encoder = make_encoder(recipe, s, tokenizer, Renderer.for_data(tokenizer, s), max_length)
        self.read_data(encoder)
        self.fit_to_memory()
        groups = self.devices.row_shards * s.batch_size // (self.settings.microbatch_size or s.batch_size)
        self._batches = {
            name: Batches(table, encoder, s.batch_size, groups, s.seed, recipe.has_mismatched)
            for name, table in self.tables.items()
        }
        self._ahead: dict[tuple[str, int], np.ndarray] = {}
        self.make_algorithm(recipe.fit_to_data(self.settings, self.tables["train"]))

    def _own(self, rows: Any) -> Any:
        """Every host packs the whole batch, so that all choose the same shape, and then keeps its part."""
        own = self.devices.own_rows(self.settings.batch_size)
        return jax.tree.map(lambda x: np.asarray(x)[own], rows)

    def start(self, state: TrainState, in_flight: bytes | None) -> None:
        s = self.settings
        if self.frozen.reference is None or not (isinstance(s, ReferenceSettings) and s.precompute_reference):
            return

        def score(split: str, index: int, batch: Batch) -> None:
            self._ahead[split, index] = to_host(self.algorithm.reference_logprobs(state, self.frozen, self._own(batch)))

        # By batch and not by row, since a row meets another mismatched completion in each epoch.
        with progress("reference", int(state.step), self.steps) as advance:
            for step in range(int(state.step), self.steps):
                score("train", step, self._batches["train"].at(step))
                advance("")
        for index, (batch, _) in enumerate(self._batches["eval"].held_out() if "eval" in self._batches else ()):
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
        self, state: TrainState, batch: tuple[Batch, Record], meanwhile: Callable[[], None], watch: Stopwatch
    ) -> tuple[TrainState, StepResult]:
        own, packing = batch
        state, metrics = self.algorithm.train_step(state, self.frozen, own)
        meanwhile()
        return state, StepResult(packing | metrics, {"batch": own})

    def tokens(self, line: Record) -> float:
        return float(line["tokens"])

    def evaluate(self, state: TrainState) -> Metrics:
        def predict(index: int, batch: Batch) -> Any:
            batch = self._own(batch).replace(reference=self._ahead.get(("eval", index)))
            return self.devices.all_rows(to_host(self.algorithm.predict(state, self.frozen, batch)))

        predictions, _ = self._batches["eval"].predictions(predict)
        metrics = self.algorithm.evaluate(jax.tree.map(jnp.asarray, predictions))
        if "accuracy" in metrics:
            metrics["longer_accuracy"] = self.tables["eval"].column("longer_wins").mean()
        return metrics
