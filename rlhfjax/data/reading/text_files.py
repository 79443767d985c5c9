"""Opening text however it was saved: compressed or not, in any Unicode encoding and with any line ending."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from rlhfjax.errors import UserError

MAX_ROW_CHARS = 1_000_000
Record = tuple[str, dict[str, Any]]
"""Where a row is, as "file, line 3", and its values by column."""

_UNDECODED = re.compile("[\ud800-\udfff]")
_RESAVE = "Save the file as UTF-8 (a spreadsheet as CSV), or pass --encoding, as cp1252 or utf-16-le."
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
}
"""By a file's first bytes, and not its name: browsers unpack a download and leave its ".gz"."""


def _unpacked(file: io.BufferedReader) -> Any:
    start = file.peek(8)
    return next((unpack(file) for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), file)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Bytes that do not decode come through as surrogates, so that `check_row` can name their row."""
    with path.open("rb") as file, _unpacked(file) as unpacked:
        # This goes by the first character. Statistical detectors take some short UTF-8 and cp1252 files for UTF-16.
        found = json.detect_encoding(unpacked.peek(4))
        has_byte_order_mark = found in ("utf-8-sig", "utf-16", "utf-32")
        try:
            text = io.TextIOWrapper(unpacked, found if has_byte_order_mark else encoding or found, "surrogateescape")
        except LookupError:
            raise UserError(f"--encoding {encoding!r} is not an encoding. Try utf-8, utf-16 or cp1252.") from None
        yield text


def too_large(where: str) -> UserError:
    return UserError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split or remove it.")


def check_row(where: str, text: str) -> str:
    if len(text) > MAX_ROW_CHARS:
        raise too_large(where)
    if not text.isascii() and _UNDECODED.search(text):
        raise UserError(f"{where}: this is not valid Unicode. {_RESAVE}")
    return text


def checked_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if "\0" in line and not encoding and re.search("\0.\0|^\0|\0$", line):
                raise UserError(f"{path}, line {number}: this is not UTF-8 text. {_RESAVE}")
            # Files joined end to end have byte-order marks between their rows.
            yield check_row(f"{path}, line {number}", line).removeprefix("\ufeff")


def plain_records(path: Path, encoding: str | None) -> Iterator[Record]:
    for number, line in enumerate(checked_lines(path, encoding), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.removesuffix("\n")}
