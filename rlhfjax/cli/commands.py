"""What each command does with its settings."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import tyro

from rlhfjax import check, training
from rlhfjax.cli.demo import DemoSettings, run_demo
from rlhfjax.cli.flags import parse
from rlhfjax.cli.plan import run_plan
from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import ChatOptions, DataOptions
from rlhfjax.errors import flag, require
from rlhfjax.recipes import RECIPES
from rlhfjax.reports.comparison import comparison_table
from rlhfjax.reports.console import printable
from rlhfjax.runs.export import ExportOptions, export
from rlhfjax.runs.generate import Generator
from rlhfjax.runs.generate_file import GenerateFileSettings, generate_file
from rlhfjax.runs.loop import run
from rlhfjax.runs.machine import explaining_out_of_memory
from rlhfjax.runs.serve import ServeSettings, serve


@dataclass(frozen=True, kw_only=True)
class GenerateFlags(GenerateFileSettings):
    """Sample from a model or a run."""

    prompt: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """The text to continue. May be given several times."""


@dataclass(frozen=True, kw_only=True)
class EvalFlags(training.EvalSettings):
    """Evaluate models, runs or checkpoints on held-out data, and compare them."""

    json: bool = False
    """Print the result as JSON, in place of the table."""


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ExportOptions):
    """Write any of a run's checkpoints as a model that transformers loads."""

    run: tyro.conf.Positional[str]
    """A run folder, or a gs:// address."""


@dataclass(frozen=True)
class ReportFlags:
    """Write report.html for a run, finished or not; or for several, overlaid."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or gs:// addresses."""
    out: str | None = None
    """The file to write; by default in the run's folder, or for several runs in the current one."""


def _generate(flags: GenerateFlags) -> None:
    require(bool(flags.prompt) != bool(flags.data), "Give the text to continue with --prompt, or a file with --data.")
    if flags.data:
        generate_file(flags)
        return
    for name in sorted(vars(section(flags, DataOptions)).keys() - vars(ChatOptions()).keys()):
        require(getattr(flags, name) is None, f"{flag(name)} needs --data.")
    prompts = [prompt for prompt in flags.prompt for _ in range(flags.samples)]
    generator = Generator(flags)
    pairs = zip(prompts, generator.texts(prompts), strict=True)
    print(printable("\n\n".join(text.strip() if generator.answers else prompt + text for prompt, text in pairs)))


def _evaluate(flags: EvalFlags) -> None:
    with redirect_stdout(sys.stderr):  # what a reward or a tool prints must not break the JSON
        result = training.evaluate(flags)
    print(json.dumps(result, indent=2, allow_nan=False) if flags.json else printable(comparison_table(result)))


_COMMANDS: dict[str, tuple[type, Callable[[Any], object]]] = {
    "demo": (DemoSettings, run_demo),
    **{name: (recipe.settings, partial(run, recipe)) for name, recipe in RECIPES.items()},
    "eval": (EvalFlags, _evaluate),
    "generate": (GenerateFlags, _generate),
    "serve": (ServeSettings, serve),
    "export": (ExportFlags, lambda flags: export(flags.run, flags)),
    "report": (ReportFlags, lambda flags: print(printable(str(training.write_report(*flags.runs, out=flags.out))))),
}


def run_command(name: str, flags: list[str]) -> int:
    if name == "plan":
        return run_plan(flags)
    if name == "check":
        return check.main(flags)
    kind, action = _COMMANDS[name]
    settings: Any = parse(kind, name, flags)
    with explaining_out_of_memory(settings):
        action(settings)
    return 0
