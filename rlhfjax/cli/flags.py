"""From flags, and from a --config file, to a settings dataclass."""

import argparse
import dataclasses
import json
import tomllib
import typing
from pathlib import Path
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from rlhfjax.errors import UserError, first_line, flag, require
from rlhfjax.models.generation import Sampling, refuse_unreplayable

Settings = TypeVar("Settings")
_registry = ConstructorRegistry()


@_registry.primitive_rule
def _plain_unions(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """What may be a path, a function or a Dataset is text here, and "none" switches off an optional number."""
    options = typing.get_args(info.type)
    kind = next((kind for kind in (str, int, float) if kind in options), None)
    if kind is None or typing.get_origin(info.type) in (tuple, list):
        return None
    optional = type(None) in options and kind is not str
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper() + ("|none" if optional else ""),
        instance_from_str=lambda words: None if optional and words[0].lower() == "none" else kind(words[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda value: ["none" if value is None else str(value)],
    )


def parse(kind: type[Settings], command: str, flags: list[str]) -> Settings:
    """Flags on the command line override those of `--config FILE`."""
    finder = argparse.ArgumentParser(f"rlhfjax {command}", add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, flags = finder.parse_known_args(flags)
    if found.config is not None:
        flags = _file_flags(Path(found.config).expanduser(), kind, flags) + flags
    if issubclass(kind, Sampling):
        refuse_unreplayable(word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--"))
    description = f"{kind.__doc__} --config FILE reads flags from TOML, JSON or a run's config.json."
    # tyro would catch the settings' own errors and print them inside its usage text.
    unchecked = type(kind.__name__, (kind,), {"__post_init__": lambda _: None})
    parsed: Any = tyro.cli(
        unchecked, prog=f"rlhfjax {command}", description=description, args=flags, registry=_registry
    )
    return kind(**vars(parsed))


def _file_flags(path: Path, kind: Any, given: list[str]) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
        values = dict(tomllib.loads(text) if path.suffix == ".toml" else json.loads(text))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read --config {path} as TOML or JSON settings: {first_line(error)}") from error
    defaults = {flag(field.name): field.default for field in dataclasses.fields(kind)}
    overridden = {word.partition("=")[0].replace("_", "-").replace("--no-", "--") for word in given}
    flags = []
    for key, value in (values["settings"] if "rlhfjax_format" in values else values).items():
        name = flag(key)
        refuse_unreplayable([key.replace("-", "_")] if issubclass(kind, Sampling) else [])
        require(name in defaults, f"--config {path}: this command has no setting {key!r}.")
        if name in overridden or value == defaults[name]:
            continue
        if isinstance(value, bool):
            flags.append(name if value else name.replace("--", "--no-"))
        else:
            flags += [name, *map(str, value)] if isinstance(value, list) else [f"{name}={value}"]
    return flags
