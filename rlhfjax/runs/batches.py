"""From rows to the `Batch` that an offline step takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.algorithms import Batch
from rlhfjax.core.protocols import SharedBudget
from rlhfjax.data.batching.buckets import Buckets
from rlhfjax.data.batching.collate import Collated, collate
from rlhfjax.data.batching.order import batch_rows, single_pass
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.shapes import Shape
from rlhfjax.data.tokenizing.completions import CompletionEncoder
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.scored_pairs import ScoredPairEncoder
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import UserError, require
from rlhfjax.models import Budget, Sequences
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.offline import OfflineRecipe

Command = Literal["sft", "kto", "dpo", "reward"]
OfflineEncoder = CompletionEncoder | ScoredPairEncoder
ROWS_SAMPLED_FOR_BUCKETS = 4096


def make_encoder(
    recipe: OfflineRecipe, settings: Any, tokenizer: Any, renderer: Renderer, max_length: int
) -> OfflineEncoder:
    require(max_length >= 2, f"--max-length must be at least 2, not {max_length}.")
    return recipe.encoder(settings, tokenizer, renderer, max_length)


def encode_batch(algorithm: Command, tokenizer: Any, rows: Sequence[Mapping[str, Any]], max_length: int) -> Batch:
    """A batch for an offline algorithm in a loop of your own.

    Args:
        algorithm: the command whose batch it is.
        tokenizer: the model's.
        rows: dictionaries, in any shape that `--data` may have.
        max_length: sequences are truncated and padded to this many tokens.
    """
    recipe = RECIPES.get(algorithm)
    if not isinstance(recipe, OfflineRecipe):
        raise UserError(f"The algorithm must be sft, kto, dpo or reward, not {algorithm!r}.")
    require(len(rows) > recipe.has_mismatched, "A batch needs rows, and for KTO two or more.")
    encoder = make_encoder(recipe, None, tokenizer, Renderer(tokenizer), max_length)
    if isinstance(encoder, CompletionEncoder):
        encoder.splits_conversations = False  # the caller's step expects one sequence per row
    records = [(f"row {number}", dict(row)) for number, row in enumerate(rows, 1)]
    shape = Shape.of(records[0], encoder.need, DataOptions())
    counts = Counts()
    examples = [shape.read(record) for record in records]
    encoded = encoder.encode(examples, shape, counts)
    dropped = ", ".join(f"{count} {what}" for what, count in counts.items() if count and what.startswith("dropped"))
    require(len(encoded) == len(rows), f"Not every row of the batch can be trained on: {dropped}.")
    columns = {name: [row[name] for row in encoded] for name in encoded[0]}
    cutter = replace(encoder.cutter, spares_prompts=any(isinstance(example.prompt, list) for example in examples))
    collated = collate(columns, 1, cutter if recipe.has_mismatched else None)
    return jax.tree.map(jnp.asarray, _batch(columns, collated, max_length, None))


def _batch(
    columns: dict[str, list[Any]], collated: Collated, width: int, budget: Budget | SharedBudget | None
) -> Batch:
    """It holds numpy arrays, so that making it never waits for a busy device."""

    def sequences(side: int) -> Sequences:
        fields: Any = *collated.arrays(side, width), budget
        return Sequences(*fields)

    def column(name: str) -> Any:
        return np.array(columns[name])[collated.order]

    if len(collated.sides) == 2:
        return Batch(sequences(0), labels=column("label"), mismatched=sequences(1))
    return Batch(sequences(0), margins=column("margin") if len(columns["tokens"][0]) == 2 else None)


class Batches:
    """A table's batches, packed. Packing reorders the rows within a batch, and never moves one to another."""

    def __init__(
        self, table: Table, encoder: OfflineEncoder, size: int, groups: int, seed: int, mismatch: bool
    ) -> None:
        self._table, self._size, self._groups, self._seed = table, size, groups, seed
        self._mismatch = replace(encoder.cutter, spares_prompts=table.has_conversations) if mismatch else None
        self._shares_prompts = isinstance(encoder, CompletionEncoder) and encoder.need == "pairs" and not mismatch
        steps = range(min(max(ROWS_SAMPLED_FOR_BUCKETS // size, 16), 256))
        sample = (self._collate(batch_rows(len(table), size, seed, step))[1].extent for step in steps)
        self._buckets = Buckets(sample, encoder.cutter.max_length)

    def at(self, step: int) -> Batch:
        return self._pack(batch_rows(len(self._table), self._size, self._seed, step))[0]

    def held_out(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """One pass: each batch, and its rows' places in the table, with -1 where a row only fills the batch."""
        for rows, is_real in single_pass(len(self._table), self._size):
            batch, order = self._pack(rows)
            # KTO's reference then rounds as the policy does. Otherwise a first AUC would rank their rounding.
            yield batch.replace(joint_budget=None), np.where(is_real, rows, -1)[order]

    def predictions(self, predict: Callable[[int, Batch], Any]) -> tuple[Any, np.ndarray]:
        """What `predict` makes of each held-out batch and its number, for the real rows; and those rows' places."""
        found = [(predict(number, batch), places) for number, (batch, places) in enumerate(self.held_out())]
        predictions, places = jax.tree.map(lambda *parts: np.concatenate(parts), *found)
        return jax.tree.map(lambda x: x[places >= 0], predictions), places[places >= 0]

    def _collate(self, rows: np.ndarray) -> tuple[dict[str, list[Any]], Collated]:
        columns = self._table.take(rows)
        return columns, collate(columns, self._groups, self._mismatch, self._shares_prompts)

    def _pack(self, rows: np.ndarray) -> tuple[Batch, np.ndarray]:
        columns, collated = self._collate(rows)
        bucket = self._buckets.fit(collated.extent)
        budget = (SharedBudget if self._shares_prompts else Budget)(bucket.tokens, bucket.trained)
        joint = SharedBudget(bucket.joint, 2 * bucket.trained) if bucket.joint else None
        return _batch(columns, collated, bucket.width, budget).replace(joint_budget=joint), collated.order
