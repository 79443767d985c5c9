"""Which row of the file each row of a table came from."""

import numpy as np

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.shapes import Example, Shape
from rlhfjax.data.reading.sources import EVAL_SPLITS, Source
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.table import Encoder, Row, Table, prepare


class _Tracing:
    """An encoder may drop an example or make several rows of it, so this one gives it a single example at a time."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.need, self.schema = encoder, encoder.need, encoder.schema
        self.rows_per_example: list[int] = []

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._encoder.wraps(prompt, notes)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        encoded = [self._encoder.encode([example], shape, counts) for example in examples]
        self.rows_per_example += map(len, encoded)
        return [row for rows in encoded for row in rows]

    def show(self, row: Row) -> str:
        return self._encoder.show(row)


def prepare_with_origins(
    source: Source, encoder: Encoder, options: DataOptions, splits: tuple[str, ...] = EVAL_SPLITS
) -> tuple[Table, np.ndarray]:
    """A table, and for each of its rows the index of its row in the source."""
    tracing = _Tracing(encoder)
    table = prepare(source, tracing, options, splits)
    return table, np.repeat(np.arange(len(tracing.rows_per_example)), tracing.rows_per_example)
