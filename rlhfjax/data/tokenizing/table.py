"""One pass over the data, into an Arrow table on disk."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.messages import characters, picture_column
from rlhfjax.data.reading.shapes import AnyShape, Example, Need, Shape
from rlhfjax.data.reading.sources import TRAIN_SPLITS, Source, records, source_name
from rlhfjax.data.reading.text_files import MAX_ROW_CHARS, Record, too_large
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.errors import UserError, needing_temporary_space, require

ROWS_PER_CHUNK = 256
Row = dict[str, Any]


class Encoder(Protocol):
    """Turns examples into the rows that an algorithm trains on."""

    need: Need
    schema: pa.Schema

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        """Whether this plain prompt is to become a user's message."""

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        """Notes in `counts` what it cuts or drops."""

    def show(self, row: Row) -> str:
        """The row as text again, with what is trained on between TRAINED_MARKS."""


TRAINED_MARKS = "⟦", "⟧"


class Rows:
    """An Arrow file, mapped into memory."""

    def __init__(self, path: str) -> None:
        self._chunks = list(pa.ipc.open_stream(pa.memory_map(path)))
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        self.data = pa.Table.from_batches(self._chunks)
        self.column_names = self.data.column_names

    def take(self, indices: np.ndarray) -> pa.Table:
        """Arrow's own `take` would first join all the chunks in memory."""
        chunks = np.searchsorted(self._starts, indices, "right") - 1
        rows = (self._chunks[n].slice(row, 1) for n, row in zip(chunks, indices - self._starts[chunks], strict=True))
        return pa.Table.from_batches(rows, self.data.schema)


@dataclass(frozen=True)
class Table:
    rows: Rows
    digest: str
    """The same for any two sources that give the same rows."""
    summary: str
    """What was understood, for the user to check."""
    has_conversations: bool = False
    """Whether any row went through the chat template."""

    def __len__(self) -> int:
        return len(self.rows.data)

    def take(self, indices: np.ndarray) -> dict[str, list[Any]]:
        return self.rows.take(indices).to_pydict()

    def column(self, name: str) -> np.ndarray:
        return self.rows.data.column(name).to_numpy()


def prepare(source: Source, encoder: Encoder, options: DataOptions, splits: tuple[str, ...] = TRAIN_SPLITS) -> Table:
    """Reads, checks and tokenises every row, so that a bad one is found before training starts."""
    name = source_name(source)
    stream = records(source, options, splits)
    first = next(stream, None)
    if first is None:
        raise UserError(f"{name} has no rows.")
    shape: Any = AnyShape() if encoder.need == "columns" else Shape.of(first, encoder.need, options, encoder.wraps)
    counts = Counts()
    digest, read, written = hashlib.sha256(), 0, 0

    # The mapping outlives the file's name, so that even a killed run leaves nothing behind.
    with (
        needing_temporary_space(),
        tempfile.TemporaryDirectory(prefix="rlhfjax-", ignore_cleanup_errors=True) as folder,
    ):
        path = str(Path(folder) / "rows.arrow")
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, encoder.schema) as writer:
            for examples in _chunks(chain([first], stream), shape):
                rows = encoder.encode(examples, shape, counts)
                writer.write_batch(pa.RecordBatch.from_pylist(rows, encoder.schema))
                for row in rows:
                    digest.update(repr({name: value for name, value in row.items() if name != "source"}).encode())
                for example in examples:
                    counts.add_notes(example.notes)
                    counts.has_conversations |= isinstance(example.prompt, list)
                read, written = read + len(examples), written + len(rows)
        notes, warning = counts.notes(), counts.warning(read)
        require(written, f"{name} has no rows to train on: {read:,} read{notes}. {warning}".rstrip())
        table = Rows(path)

    [example_row] = table.data.slice(0, 1).to_pylist()
    summary = (
        f"From {first[0]}: {shape.describe(first)}\n"
        f"  {read:,} rows read, {written:,} used{notes or '; none cut or dropped'}\n{encoder.show(example_row)}"
    )
    return Table(
        table, digest.hexdigest()[:16], f"{summary}\n{warning}" if warning else summary, counts.has_conversations
    )


def _chunks(stream: Iterator[Record], shape: Shape) -> Iterator[list[Example]]:
    """Bounded in characters as well as in rows, since tokenising takes many bytes a character."""
    chunk, size = [], 0
    for record in stream:
        example = shape.read(record)
        if name := picture_column(record[1]):
            raise UserError(
                f"{example.where}: {name!r} holds an image or a video, and only text can be trained on. Remove the "
                "row. If the model need not see it, remove or rename the column."
            )
        length = sum(map(characters, (example.prompt, *example.completions)))
        if length > MAX_ROW_CHARS:
            raise too_large(example.where)
        chunk.append(example)
        size += length
        if len(chunk) == ROWS_PER_CHUNK or size > MAX_ROW_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def excerpt(text: str, length: int = 400) -> str:
    """One line, shortened in the middle."""
    text = text.replace("\n", "\\n")
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"
