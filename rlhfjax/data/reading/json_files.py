"""JSON Lines, a line at a time, and JSON that is laid out over several lines, all at once."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhfjax.data.reading.text_files import Record, check_row, open_text
from rlhfjax.data.reading.tools import as_json, unique_keys
from rlhfjax.errors import UserError

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined end to end have byte-order marks between rows


def json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        is_first = True
        for number, text in enumerate(file, 1):
            if is_first and _NOT_SPACE.search(text):
                text += file.read() if _is_left_open(text) else ""
                is_first = False
            for where, value, source in _values(path, number, text):
                if not isinstance(value, list):
                    yield _record(where, value, source)
                    continue
                for count, item in enumerate(value, 1):
                    yield _record(f"{path}, item {count}", item, as_json(item))


def _is_left_open(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.pos >= len(line.rstrip())
    return False


def _values(path: Path, line: int, text: str) -> Iterator[tuple[str, Any, str]]:
    """Where each value starts in a text that starts on `line`, the value, and its own text."""
    start = end = 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            fault = (
                f"{error.msg.removesuffix(' at')} near {text[max(error.pos - 20, start) : error.pos + 20].strip()!r}"
            )
            raise UserError(f"{path}, line {line}: broken JSON ({fault}). Mend or remove the row.") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: broken JSON ({error}). Mend or remove the row.") from None
        yield f"{path}, line {line}", value, text[start:end]


def _record(where: str, value: Any, source: str) -> Record:
    if not isinstance(value, str | dict):
        raise UserError(f"{where}: a row must be a JSON object or string, not {source[:40]}.")
    if isinstance(value, dict) and _is_table(value):
        raise UserError(f"{where}: this object holds a whole table. Save it as an array of rows.")
    check_row(where, source)
    return where, {"text": value} if isinstance(value, str) else value


def _is_table(row: dict[str, Any]) -> bool:
    """As pandas writes one by default, or {"data": [...]}."""
    by_index = all(isinstance(column, dict) and "0" in column for column in row.values())
    return bool(row) and (by_index or (set(row) <= {"data", "rows", "schema"} and list in map(type, row.values())))
