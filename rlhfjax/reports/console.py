"""What a run shows on the terminal."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from rlhfjax.parallel.hosts import is_leader

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # surrogates cannot be encoded
LONG_SECONDS = 10


class _Stderr:
    """A terminal that has hung up, or a closed pipe, must not cost a run its checkpoint."""

    @property
    def _stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a progress bar sends sys.stderr back here

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_console = Console(file=cast(IO[str], _Stderr()), markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Data and samples may hold escape codes; a terminal must show them, not obey them."""
    return _CONTROL.sub(lambda match: f"\\x{code:02x}" if (code := ord(match[0])) < 256 else f"\\u{code:04x}", text)


def say(text: str) -> None:
    """For a run's news, which only the first host tells."""
    if is_leader():
        complain(text)


def complain(text: str) -> None:
    _console.print(printable(text))


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Advance:
    """Is called after each step, with its figures. A step has the number that metrics.jsonl gives it, from 0."""

    def __init__(self, bar: Progress, title: str, done: int, total: int) -> None:
        self._bar, self._title, self._first, self._began = bar, title, done, time.monotonic()
        self._task = bar.add_task("compiling", total=total, completed=done, title=printable(title))

    def __call__(self, figures: str) -> None:
        state = self._bar.tasks[self._task]
        description = f"step {state.completed:.0f}  {figures}"
        self._bar.update(self._task, advance=1, description=printable(description))
        if figures and not _console.is_terminal:
            left = f", {duration(state.time_remaining)} left" if state.time_remaining else ""
            say(f"{self._title} {description}  ({state.percentage:.0f}%{left})")

    def phase(self, name: str) -> None:
        """The first step has no figures to show yet, and compiles, so it shows its phases."""
        if self._bar.tasks[self._task].completed == self._first:
            elapsed = time.monotonic() - self._began
            self._bar.update(self._task, description=f"step {self._first}: compiling and {name}")
            if elapsed > LONG_SECONDS and not _console.is_terminal:
                say(f"{self._title} step {self._first}: {name}, after {duration(elapsed)}")


@contextmanager
def progress(title: str, done: int, total: int) -> Iterator[Advance]:
    """A bar on a terminal. Into a log it writes a line for each step."""
    columns = (
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    shown = _console.is_terminal and is_leader()
    # rich estimates from the last 30 seconds, which can be less than one step.
    with Progress(*columns, console=_console, disable=not shown, speed_estimate_period=3600) as bar:
        yield Advance(bar, title, done, total)
