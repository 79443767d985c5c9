"""CSV and TSV, read strictly. The first row is the header. A cell stays text, and an empty one is missing."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import tee
from pathlib import Path
from typing import Any

from rlhfjax.data.reading.text_files import MAX_ROW_CHARS, Record, check_row, checked_lines
from rlhfjax.errors import UserError, require

SEPARATORS = ",;\t|"
_MESSAGE = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_QUOTES_ARE_TEXT = "If the quotes in this file are text, pass --csv-quotes text."


def csv_records(path: Path, encoding: str | None, quotes: str | None, usual_separator: str) -> Iterator[Record]:
    """`quotes` is --csv-quotes."""
    require(quotes in (None, "cells", "text"), f"--csv-quotes must be cells or text, not {quotes!r}.")
    rows = _rows(path, encoding, quotes, usual_separator)
    where, typed = next(rows, (path, []))
    require(typed, f"{path} has no rows.")
    header = [name.strip() for name in typed]
    while not header[-1]:
        header.pop()
    for name, count in Counter(filter(None, header)).items():
        require(count == 1, f"{where}: {count} columns are named {name!r}. Rename all but one.")
    width = len(header)
    is_spaced = all(name.startswith(" ") for name in typed[1:width])
    for where, cells in rows:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{where}: {len(cells)} cells under a header of {width}, {header!r:.200}. Quote any cell that holds a "
                "separator or a line break, and remove any title above the header."
            )
        if [cell.strip() for cell in cells[:width]] == header:
            raise UserError(f"{where}: this is a row or a second header. Remove the line, or rename a column.")
        if is_spaced and any(cell.startswith(" ") for cell in cells[1:width]):
            raise UserError(
                f"{where}: a space follows a separator, as in the header, so it may or may not be text. Remove such "
                "spaces from the file, or only from the header if they are text."
            )
        yield where, {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name}


def _rows(path: Path, encoding: str | None, quotes: str | None, usual: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, and where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_CHARS))
    lines, ahead = tee(checked_lines(path, encoding))
    number, header = next(((n, line) for n, line in enumerate(ahead, 1) if line.strip(f"{SEPARATORS} \n")), (1, ""))
    del ahead  # or every line would be kept for it
    found = sorted(set(SEPARATORS) & set(re.sub('"[^"]*"', "", header)))
    if len(found) > 1:
        remedy = "Quote the names that hold one, and remove any title above the header."
        raise UserError(f"{path}, line {number}: the separator could be {' or '.join(map(repr, found))}. {remedy}")
    separator = found[0] if found else usual
    quoting: Any = csv.QUOTE_NONE if quotes == "text" else csv.QUOTE_MINIMAL
    reader, where = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True), f"{path}, line 1"
    try:
        for cells in reader:
            if check_row(where, "".join(cells)).strip():
                row_lines = [line for line in separator.join(cells).split("\n") if line.strip()]
                if not quotes and len(row_lines) > 1 and all(x.count(separator) >= len(cells) - 1 for x in row_lines):
                    raise UserError(
                        f"{where}: a quote runs on to line {reader.line_num}, over lines that could each be a row. "
                        f"If they are one row, pass --csv-quotes cells. {_QUOTES_ARE_TEXT}"
                    )
                yield where, cells
            where = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        remedy = f'Quote the cell, and write each " in it as "". {_QUOTES_ARE_TEXT}'
        raise UserError(f"{where}: broken quoting ({error}). {remedy}") from None


def _value(cell: str) -> Any:
    """A conversation reaches a cell as JSON, or from pandas as Python. All else is text."""
    for parse in (json.loads, ast.literal_eval) if _MESSAGE.match(cell) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell.strip())
            messages = value if isinstance(value, list) else [value]
            if all({"role", "content"} <= set(m) or {"from", "value"} <= set(m) for m in messages):
                return value
    return cell or None
