"""Files and folders, on a disk or in a bucket."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from rlhfjax.errors import UserError, first_line, require

if TYPE_CHECKING:
    from upath import UPath

Location: TypeAlias = "Path | UPath"


def is_address(name: object) -> bool:
    return "://" in str(name)


def locate(name: "str | Location") -> Location:
    """A gs:// address gives a `UPath`, and all else a `Path`."""
    text = str(name)
    if not is_address(text) or text.startswith("file://"):
        return Path(text.removeprefix("file://")).expanduser()
    require(text.startswith("gs://"), f"{name}: an address must start with gs:// or file://.")
    from upath import UPath  # only a bucket needs it

    try:
        location = UPath(text.rstrip("/"), use_listings_cache=False)  # other processes write there too
        location.fs  # noqa: B018
    except ImportError as error:
        raise UserError(f'{name} needs rlhfjax\'s "gcs" extra installed: {first_line(error)}') from error
    return location


def is_same_place(one: str | None, other: str | None) -> bool:
    """Whether two names differ at most as run, run/ and ./run do."""
    return one == other or (one is not None and other is not None and Path(one).absolute() == Path(other).absolute())


@contextmanager
def as_os_error() -> Iterator[None]:
    """gcsfs raises plain exceptions for refused credentials and outages."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        raise OSError(first_line(error)) from error


@as_os_error()
def names_in(folder: Location) -> set[str]:
    """Empty if there is no such folder."""
    if isinstance(folder, Path):
        return {path.name for path in folder.glob("*")}
    with suppress(FileNotFoundError):
        entries = {entry.rstrip("/") for entry in folder.fs.ls(folder.path, detail=False)}
        return {entry.rpartition("/")[2] for entry in entries - {folder.path.rstrip("/")}}
    return set()


@as_os_error()
def write_file(file: Location, content: bytes) -> None:
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    else:  # a bucket has no folders, and making one would need permissions on the bucket itself
        file.fs.pipe_file(file.path, content)


@as_os_error()
def check_replaceable(file: Location, mark: bytes, what: str) -> None:
    """Refuses a file that holds anything, unless `mark` near its start shows that it is `what` we write."""
    if file.is_file():
        with file.open("rb") as opened:
            start = opened.read(1024)
        require(not start or mark in start, f"{file} exists, and is not {what}. Remove it, or choose another name.")


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rlhfjax-")


@as_os_error()
def local_copy(folder: "UPath", names: set[str]) -> Path:
    """A temporary folder with those of its files, which lasts as long as this process."""
    copy = Path(tempfile.mkdtemp(dir=_downloads().name))
    for name in names:
        folder.fs.get((folder / name).path, str(copy / name), recursive=True)
    return copy
