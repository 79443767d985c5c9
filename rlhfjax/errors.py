"""The one exception for mistakes that the caller can mend."""

import errno
import math
import sysconfig
import tempfile
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

PACKAGE_FOLDER = __file__.removesuffix("errors.py")


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(config: object, *names: str) -> None:
    """Checks the named fields of `config`. A field that is None is switched off, and passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"{flag(name)} must be above 0, not {value}.")


def require_between(config: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        bounds = f"at least {low} and finite" if high == float("inf") else f"from {low} to {high}"
        require(
            value is None or (low <= value <= high and math.isfinite(value)),
            f"{flag(name)} must be {bounds}, not {value}.",
        )


def require_not_negative(config: object, *names: str) -> None:
    require_between(config, 0, float("inf"), *names)


def require_choice_or_function(config: object, name: str, choices: Collection[str]) -> None:
    value = getattr(config, name)
    require(
        callable(value) or value in choices or names_function(value),
        f"{flag(name)} must be a function, as file.py:name, or one of {', '.join(choices)}; not {value!r}.",
    )


def names_function(value: object) -> bool:
    return ".py:" in str(value) or str(value).endswith(".py")


def flag(field: str) -> str:
    """The command-line spelling of a config field."""
    return "--" + field.replace("_", "-")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns the failure to read a file into one message."""
    try:
        with needing_temporary_space():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # tokenizers, Arrow, gcsfs and each decompressor raise errors with no common base
        raise UserError(f"Cannot read {what}: {first_line(error)}") from error


@contextmanager
def needing_temporary_space() -> Iterator[None]:
    """For code that writes to the temporary folder and nowhere else."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"The temporary folder {tempfile.gettempdir()} is full. Set TMPDIR to a larger one.") from error


def error_and_place(error: BaseException) -> str:
    """An error in a user's function, with the line of theirs that led to it, in place of a traceback."""
    return f"{type(error).__name__}{users_line(traceback.extract_tb(error.__traceback__))}: {first_line(error)}"


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """As in " at reward.py, line 3": the innermost line in the first file that is neither ours nor Python's."""
    theirs = [
        frame
        for frame in frames
        if not frame.filename.startswith((PACKAGE_FOLDER, "<frozen"))
        and ("-packages" in frame.filename or not frame.filename.startswith(sysconfig.get_path("stdlib")))
    ]
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    return f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
