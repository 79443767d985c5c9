"""CSV and TSV as spreadsheets save them. Every cell stays the text that it is; an empty one is missing."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rlhfjax.data.cells import LABELS
from rlhfjax.data.columns import plain_name
from rlhfjax.data.text_files import MAX_ROW_CHARS, Record, check_row, checked_lines, too_large
from rlhfjax.errors import UserError, require

LINES_SEARCHED_FOR_HEADER = 50


def _find_header(lines: list[str], delimiters: str, known: set[str]) -> tuple[int, str]:
    """The line and delimiter that show the most known column names; failing any, the first line of the usual width."""
    candidates = []
    for delimiter in delimiters:
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        for index, row in enumerate(rows):
            names = {plain_name(cell) for cell in row} - {""}
            matches = len(names & known)
            # A title is narrower than the header. A row of data is never wider, so among equals the first wins.
            rank = (matches, len(names)) if matches else (0, widths[len(row)] if len(names) > 1 else len(names))
            candidates.append((rank, index, delimiter))
    _, index, delimiter = max(candidates, key=lambda candidate: candidate[0])
    return index, delimiter


def _spaced(lines: list[str], delimiter: str) -> bool:
    """Whether the file was typed as "a, b, true". A spaced label tells: text alone may well start with a space."""
    rows = [row[1:] for row in csv.reader(lines, delimiter=delimiter) if row[1:]]
    labelled = any(cell.strip().lower() in LABELS for row in rows[1:] for cell in row)
    return labelled and all(cell.startswith(" ") for row in rows for cell in row)


def csv_records(path: Path, encoding: str | None, known: set[str], tabs_first: bool) -> Iterator[Record]:
    """`known` are the column names that mark the header, below any title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    start = list(islice(checked_lines(path, encoding), LINES_SEARCHED_FOR_HEADER))
    if not start:
        return
    skipped, delimiter = _find_header(start, "\t,;|" if tabs_first else ",;\t|", known)
    header = [name.strip() for name in next(csv.reader([start[skipped]], delimiter=delimiter, skipinitialspace=True))]
    for name, count in Counter(filter(None, header)).items():
        require(count == 1, f"{path}, line {skipped + 1}: {count} columns are named {name!r}. Rename all but one.")

    spaced = _spaced(start[skipped:], delimiter)
    reader = csv.reader(islice(checked_lines(path, encoding), skipped + 1, None), delimiter=delimiter, strict=True)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise UserError(
                f'{where}: broken quoting ({error}). Quote the cell, and write each " in it as "".'
            ) from None
        if cells is None:
            return
        if not check_row(where, "".join(cells)).strip() or [cell.strip() for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{where}: {len(cells)} cells under a header of {len(header)}. Quote text that holds {delimiter!r}."
            )
        if spaced:
            quoted = any(cell.startswith(' "') for cell in cells[1:])
            require(not quoted, f"{where}: a space stands before an opening quote. Remove it.")
            cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
        cells += [""] * (len(header) - len(cells))
        yield where, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
