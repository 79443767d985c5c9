"""A command's --help: the flags that most runs need, and then a group for each section of its settings."""

import dataclasses
import inspect
import re
import typing
from typing import Annotated, Any

import tyro
from docstring_parser import parse_from_object

from rlhfjax.cli.spelling import opposite
from rlhfjax.errors import flag
from rlhfjax.recipes.settings import RunSettings

MOST_NEEDED = ("model", "topology", "prompt", "data", "reward", "out", "steps", "learning_rate", "samples", "json")
"""The first five of these that a command has come first."""
MERGED = {
    "locations": "run",
    "generate_file": "generate",
    "online": "training",
    "offline": "training",
    "update": "training",
    "reference": "training",
}
"""Any other section gives its group its own name, as OptimizerOptions does to "optimizer options"."""


def in_groups(kind: Any, preset: str | None) -> Any:
    """A dataclass of dataclasses, each of which tyro shows in a box. It has the settings' real defaults."""
    hints = kind.automatic_defaults() | kind.defaults_given({"preset": preset}) if issubclass(kind, RunSettings) else {}
    hints |= {"chat": "for a chat model, or as its run had it"}
    types = typing.get_type_hints(kind, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    texts = {x.arg_name: x.description for owner in _sections(kind)[::-1] for x in parse_from_object(owner).params}

    def entries(name: str) -> list[Any]:
        shown, default = (bool, False) if types[name] == bool | None else (types[name], fields[name].default)
        hint = f"(default: {hints[name]})" if name in hints else None
        about = tyro.conf.arg(help=" ".join((texts.get(name) or "").split()), help_behavior_hint=hint)
        if not name.startswith("no_"):
            return [(name, Annotated[shown, about], dataclasses.field(default=default))]
        undo = tyro.conf.arg(help=f"Undo a {flag(name)} that a preset, a file or a parent run gives.")
        alone = tyro.conf.FlagCreatePairsOff
        return [(name, Annotated[bool, about, alone], False), (opposite(name), Annotated[bool, undo, alone], False)]

    groups = [
        (title, dataclasses.make_dataclass(title, [x for name in names for x in entries(name)], kw_only=True))
        for title, names in _grouped(kind, [*fields]).items()
    ]
    for _, group in groups:
        group.__doc__ = " "  # or tyro would show its signature
    return tyro.conf.OmitArgPrefixes[dataclasses.make_dataclass(kind.__name__, groups)]  # type: ignore[misc]


def _sections(kind: Any) -> list[Any]:
    return [owner for owner in kind.__mro__ if dataclasses.is_dataclass(owner)]


def _grouped(kind: Any, names: list[str]) -> dict[str, list[str]]:
    """A setting belongs to the section that first declares it, whichever changes its default."""
    main = [name for name in MOST_NEEDED if name in names][:5]
    owners = {name: owner for owner in _sections(kind) for name in inspect.get_annotations(owner)}
    groups: dict[str, list[str]] = {"main": main} | {_title(owner): [] for owner in _sections(kind)}
    for name in names:
        groups[_title(owners[name])] += [] if name in main else [name]
    return {title: own for title, own in groups.items() if own}


def _title(section: Any) -> str:
    subject = re.sub("(Options|Settings|Config|Flags)$", "", section.__name__).strip("_")
    title = re.sub("(?<=[a-z])(?=[A-Z])", "_", subject).lower()
    return MERGED.get(title, title)
