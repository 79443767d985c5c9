"""From rows to the `Batch` that an offline step takes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.algorithms import Batch
from rlhfjax.data.buckets import Buckets
from rlhfjax.data.collate import Collated, collate
from rlhfjax.data.columns import DataOptions
from rlhfjax.data.completions import CompletionEncoder, ScoredPairEncoder
from rlhfjax.data.order import batch_rows, single_pass
from rlhfjax.data.rendering import Renderer
from rlhfjax.data.shapes import Need, Shape
from rlhfjax.data.table import Table
from rlhfjax.errors import require
from rlhfjax.models import Budget, Sequences
from rlhfjax.models.policy import SharedBudget

Command = Literal["sft", "kto", "dpo", "reward"]
OfflineEncoder = CompletionEncoder | ScoredPairEncoder
NEEDS: dict[str, Need] = {"sft": "completions", "kto": "labelled", "dpo": "pairs"}
ROWS_SAMPLED_FOR_BUCKETS = 4096


def make_encoder(command: str, tokenizer: Any, max_length: int, template: str | None, unpair: bool) -> OfflineEncoder:
    require(command in (*NEEDS, "reward"), f"The algorithm must be sft, kto, dpo or reward, not {command!r}.")
    require(max_length >= 2, f"--max-length must be at least 2, not {max_length}.")
    if command == "reward":
        return ScoredPairEncoder(tokenizer, Renderer(tokenizer, template), max_length)
    return CompletionEncoder(NEEDS[command], tokenizer, Renderer(tokenizer, template), max_length, unpair)


def encode_batch(algorithm: Command, tokenizer: Any, rows: Sequence[Mapping[str, Any]], max_length: int) -> Batch:
    """A batch for a loop of your own, from rows in any shape that the data layer recognises, padded to `max_length`."""
    require(len(rows) > (algorithm == "kto"), "A batch needs rows, and for KTO two or more.")
    encoder = make_encoder(algorithm, tokenizer, max_length, None, False)
    records = [(f"row {number}", dict(row)) for number, row in enumerate(rows, 1)]
    shape = Shape.of(records[0], encoder.need, DataOptions())
    counts: Counter[str] = Counter()
    encoded = encoder.encode([shape.read(record) for record in records], shape, counts)
    dropped = ", ".join(f"{count} {what}" for what, count in counts.items() if what.startswith("dropped"))
    require(len(encoded) == len(rows), f"Not every row of the batch can be trained on: {dropped}.")
    columns = {name: [row[name] for row in encoded] for name in encoded[0]}
    collated = collate(columns, 1, encoder.cutter if algorithm == "kto" else None)
    return jax.tree.map(jnp.asarray, _batch(columns, collated, max_length, None))


def _batch(
    columns: dict[str, list[Any]], collated: Collated, width: int, budget: Budget | SharedBudget | None
) -> Batch:
    """Of numpy arrays, so that making it never waits for a busy device."""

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
        self._mismatch = encoder.cutter if mismatch else None
        self._shares_prompts = isinstance(encoder, CompletionEncoder) and encoder.need == "pairs" and not mismatch
        steps = range(min(max(ROWS_SAMPLED_FOR_BUCKETS // size, 16), 256))
        sample = (self._collate(batch_rows(len(table), size, seed, step))[1].extent for step in steps)
        self._buckets = Buckets(sample, encoder.cutter.max_length)

    def at(self, step: int) -> Batch:
        return self._pack(batch_rows(len(self._table), self._size, self._seed, step))[0]

    def single_pass(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each batch, and which of its rows are not there just to fill it."""
        for rows, real in single_pass(len(self._table), self._size):
            batch, order = self._pack(rows)
            yield batch, real[order]

    def _collate(self, rows: np.ndarray) -> tuple[dict[str, list[Any]], Collated]:
        columns = self._table.take(rows)
        return columns, collate(columns, self._groups, self._mismatch, self._shares_prompts)

    def _pack(self, rows: np.ndarray) -> tuple[Batch, np.ndarray]:
        columns, collated = self._collate(rows)
        bucket = self._buckets.fit(collated.extent)
        budget = (SharedBudget if self._shares_prompts else Budget)(bucket.tokens, bucket.trained)
        joint = SharedBudget(bucket.joint, 2 * bucket.trained) if bucket.joint else None
        return _batch(columns, collated, bucket.width, budget).replace(joint_budget=joint), collated.order
