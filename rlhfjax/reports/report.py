"""report.html: diagnoses, curves, samples and settings, on one page that needs no network."""

import fnmatch
import json
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from rlhfjax.errors import UserError, first_line, reading, require
from rlhfjax.reports import charts
from rlhfjax.reports.console import duration, printable
from rlhfjax.reports.diagnoses import diagnose
from rlhfjax.reports.held_out import before_and_after, from_baseline
from rlhfjax.reports.logs import METRICS, SAMPLES, Line, Lines, each_line, lines_from_end, read_config, read_log
from rlhfjax.reports.noise import remove_noise, rounding_noise
from rlhfjax.storage.locations import Location, check_replaceable, locate, names_in, write_file

MARK = b"""content="default-src 'none'; style-src 'unsafe-inline'">\n<title>"""
"""What every report starts with."""


def _read_run(run: str | Path) -> dict[str, Any]:
    folder = locate(run)
    config = read_config(folder)
    if config is None:
        raise UserError(f"{run} is not a run folder. Name one that a training command had as --out.")
    with reading(run):
        lines, names = read_log(folder / METRICS), names_in(folder)
        first = _first_step(each_line(folder / SAMPLES))
        last = _first_step(line for _, _, line in lines_from_end(folder / SAMPLES))[::-1]
    return config | {
        "name": str(run),
        "lines": lines,
        "time_left": _time_left(lines, config.get("total_steps", 0)),
        "diagnoses": diagnose(lines, config["settings"]),
        "noise": rounding_noise(lines, config["settings"]),
        "held_out": before_and_after(lines),
        "batches": sorted(fnmatch.filter(names, "batch-*.npz")),
        "samples": {samples[0]["step"]: _groups(samples) for samples in (first, last) if samples},
    }


def _time_left(lines: Lines, total_steps: int) -> str | None:
    """At the pace of the latest steps. The first compiles, so it alone tells nothing."""
    seconds = [line["step_seconds"] for line in lines[1:][-10:] if "step_seconds" in line]
    return duration((total_steps - len(lines)) * median(seconds)) if seconds and total_steps > len(lines) else None


def _first_step(samples: Iterator[Line]) -> Lines:
    return next((list(of_step) for _, of_step in groupby(samples, lambda sample: sample["step"])), [])


def _groups(samples: Lines) -> list[Lines]:
    return [list(rows) for _, rows in groupby(samples, lambda sample: sample["prompt"])]


def _figure(value: float | None, sign: str = "") -> str:
    return "none" if value is None else f"{value:{sign}.4g}" if value else "0"


def _named_rewards(sample: dict[str, Any]) -> list[tuple[str, float | None]]:
    return [(name.removeprefix("reward/"), value) for name, value in sample.items() if name.startswith("reward/")]


def _visible(value: Any) -> Any:
    """A browser hides control characters, and `cat` obeys them. Markup, a subclass of str, is the page's own."""
    return printable(value) if type(value) is str else value


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("rlhfjax.reports", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_visible)
    as_json = partial(json.dumps, ensure_ascii=False)
    environment.filters |= {"figure": _figure, "named_rewards": _named_rewards, "as_json": as_json}
    return environment.get_template("report.html.jinja")


def write_report(*runs: str | Path, out: str | Path | None = None) -> Location:
    """Writes the report of runs, finished or not, and returns its path. Several runs are overlaid.

    Runs and `out` may be gs:// addresses. By default it goes into the run's folder, or for several runs into
    the current one.
    """
    require(runs, "Name one run folder or more.")
    read = [_read_run(run) for run in runs]
    names = sorted({name for run in read for name in run["settings"]})
    settings = {name: [run["settings"].get(name) for run in read] for name in names}
    for run in read:
        remove_noise(run["lines"], run["noise"])
    page = _template().render(
        runs=read,
        charts=charts.charts([from_baseline(run["lines"]) for run in read]),
        colours=charts.COLOURS,
        differing={name: values for name, values in settings.items() if any(x != values[0] for x in values)},
        shared={name: values[0] for name, values in settings.items() if all(x == values[0] for x in values)},
    )
    path = locate(out) if out else locate(runs[0] if len(runs) == 1 else "") / "report.html"
    try:
        check_replaceable(path, MARK, "a report of rlhfjax")
        write_file(path, page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write the report to {path}: {first_line(error)}") from error
    return path
