"""What is read from a row's other columns for the loss and for the report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.messages import LABELS
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.table import ROWS_PER_CHUNK, Table, excerpt
from rlhfjax.errors import require
from rlhfjax.rewards.built_in import FINAL_COLUMNS, WORKED_COLUMNS
from rlhfjax.user_code.credentials import quoted, redacted


def numbers(row: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    """NaN for a cell that is none. A CSV holds numbers and truth values as text."""
    cells = {plain_name(name): cell for name, cell in row.items()}
    return {name: _number(cells.get(plain_name(name))) for name in names}


def _number(cell: Any) -> float:
    try:
        return float(LABELS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def check_numbers(table: Table, encoder: PromptEncoder, names: Sequence[str]) -> None:
    known = encoder.other_columns
    for name in names:
        others = ", ".join(known.values()) or "none"
        require(
            plain_name(name) in known, f"--loss-columns: the data has no {name!r}. The other columns are: {others}."
        )
    for start in range(0, len(table) if names else 0, ROWS_PER_CHUNK):
        columns = encoder.unpack(table.take(np.arange(start, min(start + ROWS_PER_CHUNK, len(table))))["other_columns"])
        for name in names:
            for row, cell in enumerate(columns[known[plain_name(name)]], start + 1):
                problem = f"--loss-columns: {name!r} is {quoted(cell)} in prompt {row}, and must be a finite number."
                require(abs(_number(cell)) < 3e38, problem)


def reference_answer(row: Mapping[str, Any], read: Sequence[str]) -> str | None:
    """From the first column that a built-in reward has `read`, or else from one whose name says that it is one."""
    cells = {plain_name(name): cell for name, cell in row.items() if cell is not None}
    name = next((x for x in (*map(plain_name, read), *FINAL_COLUMNS, *WORKED_COLUMNS) if x in cells), None)
    return name and excerpt(redacted(str(cells[name])))
