"""`generate --data --out`: each row of a file of prompts, with its responses, as lines of JSON."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions, plain_name
from rlhfjax.data.reading.sources import EVAL_SPLITS, TRAIN_SPLITS, records
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import UserError, first_line, require, require_positive
from rlhfjax.reports.console import progress, say
from rlhfjax.runs.generate import GenerateSettings, Generator
from rlhfjax.runs.origins import prepare_with_origins
from rlhfjax.sampling import check_fits
from rlhfjax.storage.locations import is_address

SPLITS = EVAL_SPLITS + TRAIN_SPLITS


@dataclass(frozen=True, kw_only=True)
class GenerateFileSettings(DataOptions, GenerateSettings):
    data: str | None = None
    """A file or a hub data set of prompts, in any form that training reads. No prompt is cut."""
    out: str | None = None
    """With --data: a new JSONL file, which gets each row with its response, in order."""
    out_column: str = "completion"
    """The responses' column in --out. NAME_ended is false where --max-new-tokens cut one."""
    samples: int = 1
    """Responses per prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "samples")
        require((self.data is None) == (self.out is None), "--data and --out go together. Give both.")
        require(self.out_column.strip(), "--out-column needs a name.")

    @property
    def added_columns(self) -> list[str]:
        return [self.out_column + end for end in ("", "_ended", "_sample")[: 3 if self.samples > 1 else 2]]


def generate_file(s: GenerateFileSettings) -> None:
    """Each batch is on disk before the next is drawn."""
    assert s.data is not None and s.out is not None
    path = Path(s.out).expanduser()
    require(
        not is_address(s.out), f"--out {s.out} grows batch by batch, so it must be on a disk. Upload it afterwards."
    )
    require(path.suffix.lower() in (".jsonl", ".ndjson"), f"--out {s.out} gets lines of JSON. End its name in .jsonl.")
    require(not (path.exists() and path.stat().st_size), f"--out {s.out} exists. Remove it, or choose another name.")
    generator = Generator(s)
    model, options = generator.model, section(generator.settings, DataOptions)
    encoder = PromptEncoder(model.tokenizer, generator.renderer, sys.maxsize)
    table, origins = prepare_with_origins(s.data, encoder, options, SPLITS)
    generator.fit_responses_to(longest := int(table.column("length").max()))
    _check_rows(generator.settings, records(s.data, options, SPLITS), table, origins, model.network.max_positions)
    check_fits(model.network, generator.settings, longest)
    say(table.summary.replace("; for the reward: ", "; also kept: ", 1))

    total, written = len(table) * s.samples, 0
    rows = ((row, sample) for _, row in records(s.data, options, SPLITS) for sample in range(s.samples))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file, progress("generate", 0, math.ceil(total / s.batch_size)) as advance:
            for responses in generator.batches(table.column("length"), lambda at: table.take(at)["tokens"], s.samples):
                lines = [
                    row | dict(zip(s.added_columns, (*response, sample), strict=False))
                    for response, (row, sample) in zip(responses, islice(rows, len(responses)), strict=True)
                ]
                file.write(b"".join(map(_json_line, lines)))
                file.flush()
                written += len(lines)
                advance(f"{written:,} of {total:,} responses")
    except OSError as error:
        raise UserError(f"Cannot write to --out {s.out}: {first_line(error)}.") from error
    finally:
        if written:
            say(f"{s.out} holds {written:,} of the {total:,} responses.")


def _check_rows(
    s: GenerateFileSettings, rows: Iterator[tuple[str, Any]], table: Table, origins: np.ndarray, positions: int
) -> None:
    lengths, added = table.column("length"), set(map(plain_name, s.added_columns))
    for index, (where, row) in enumerate(rows):
        require(
            index < len(origins) and origins[index] == index, f"{where}: the prompt gives no tokens. Remove the row."
        )
        require(
            lengths[index] + (s.max_new_tokens or 0) <= positions,
            f"{where}: a prompt of {lengths[index]} tokens and a response of {s.max_new_tokens} pass the model's "
            f"{positions} positions. Lower --max-new-tokens, or shorten the prompt.",
        )
        taken = next((name for name in row if plain_name(name) in added), None)
        require(not taken, f"{where}: the response would replace the column {taken!r}. Choose an --out-column.")


def _json_line(row: dict[str, Any]) -> bytes:
    """Strict JSON: NaN becomes null, and a date or bytes become text. Half a surrogate pair is escaped."""
    strict = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)
    return (json.dumps(strict, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
