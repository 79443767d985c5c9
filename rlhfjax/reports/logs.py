"""The files in which a run tells of itself. Logs grow to gigabytes, so each is read only as far as is needed."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhfjax.errors import UserError, first_line, reading, require
from rlhfjax.storage.locations import Location

Line = dict[str, Any]
Lines = list[Line]
FORMAT = 2
CONFIG, METRICS, SAMPLES = "config.json", "metrics.jsonl", "samples.jsonl"
BLOCK_BYTES = 2**20


def json_line(record: Line) -> str:
    """Strict JSON: a number that is not finite becomes null, at any depth."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)) + "\n"


def _parsed(path: Location, text: bytes) -> Line:
    try:
        return {sys.intern(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} has a line that is not JSON: {first_line(error)}. Mend or remove the line.") from error


def each_line(path: Location) -> Iterator[Line]:
    """The whole lines of a log. A killed run may have left half of a last one."""
    if path.exists():
        with path.open("rb") as file:
            yield from (_parsed(path, text) for text in file if text.endswith(b"\n") and text.strip())


def read_log(path: Location) -> Lines:
    return list(each_line(path))


def lines_from_end(path: Location) -> Iterator[tuple[int, int, Line]]:
    """The whole lines, last first, each with the offsets of its start and its end."""
    if not path.exists():
        return
    with path.open("rb") as file:
        position, rest = file.seek(0, os.SEEK_END), b""
        while position:
            size = min(position, BLOCK_BYTES)
            position = file.seek(position - size)
            block = file.read(size) + rest
            texts, end = block.splitlines(keepends=True), position + len(block)
            rest = texts.pop(0) if position else b""
            for text in reversed(texts):
                if text.endswith(b"\n") and text.strip():
                    yield end - len(text), end, _parsed(path, text)
                end -= len(text)


def bytes_before(path: Location, step: int) -> int:
    """How much of the log comes before that step's lines."""
    return next((end for _, end, line in lines_from_end(path) if line["step"] < step), 0)


def add_to_last_line(path: Path, more: Line) -> None:
    for start, end, line in lines_from_end(path):
        text = json_line(line | more).encode()[:-1].ljust(end - start - 1) + b"\n"
        with path.open("r+b") as file:
            # The file is first extended with spaces that readers ignore, so that a full disk cannot cut the line.
            file.seek(end)
            file.write(b" " * (start + len(text) - end))
            file.seek(start)
            file.write(text)
        return


def read_config(folder: Location) -> dict[str, Any] | None:
    """The run's config, or None if this is not a run's folder."""
    with reading(folder):
        try:
            config = json.loads((folder / CONFIG).read_bytes())
        except (OSError, ValueError) as error:
            if isinstance(folder, Path) or isinstance(error, FileNotFoundError | json.JSONDecodeError):
                return None
            raise  # a bucket that refuses us may well hold a run
    if not isinstance(config, dict) or "rlhfjax_format" not in config:
        return None
    require(config["rlhfjax_format"] <= FORMAT, f"{folder} was written by a newer rlhfjax. Upgrade to open it.")
    return config
