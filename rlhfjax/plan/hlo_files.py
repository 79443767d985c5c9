"""The files of `--save-hlo PREFIX`: PREFIX.PHASE.hlo for each compiled program."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhfjax.errors import UserError, first_line
from rlhfjax.storage.locations import check_replaceable


def hlo_path(prefix: str | Path, phase: str) -> Path:
    return Path(f"{prefix}.{phase}.hlo").expanduser()


def check_writable(prefix: str | Path, phases: Iterable[str]) -> None:
    """Changes no file. Compiling can take many minutes, so this comes first."""
    for path in (hlo_path(prefix, phase) for phase in phases):
        with _writing(path), path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            check_replaceable(path, b"HloModule", "a program's HLO")


def write_hlo(prefix: str | Path, phase: str, text: str | None) -> None:
    """With no `text`, an earlier plan's file is removed, since it could be mistaken for this one's."""
    path = hlo_path(prefix, phase)
    with _writing(path):
        if text is None:
            path.unlink(missing_ok=True)
        else:
            path.write_text(text, "utf-8")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"--save-hlo cannot write {path}: {error.strerror or first_line(error)}. "
            "Give a prefix in a folder that exists and is writable."
        ) from error
