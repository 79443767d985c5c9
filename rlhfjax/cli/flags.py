"""From flags, and from a --config file, to a settings dataclass."""

import argparse
import dataclasses
import typing
from functools import partial
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from rlhfjax.cli.config_files import branch_flags, file_flags
from rlhfjax.cli.help_page import in_groups
from rlhfjax.cli.spelling import opposite
from rlhfjax.errors import flag, require
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.rewards.options import RewardOptions
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.sampling.settings import Sampling, refuse_unreplayable
from rlhfjax.storage.locations import locate

Settings = TypeVar("Settings")
_REPEATABLE = {"reward": RewardOptions, "model": EvalSettings, "pass_threshold": EvalSettings}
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
    """Flags on the command line override those of `--config FILE`, and both override a preset's or a parent run's."""
    finder = argparse.ArgumentParser(f"rlhfjax {command}", add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, flags = finder.parse_known_args(flags)
    if found.config is not None:
        flags = file_flags(locate(found.config), kind, flags, _names(kind, flags)) + flags
    if issubclass(kind, RunSettings):
        flags = branch_flags(kind, flags, _names(kind, flags)) + flags
    if issubclass(kind, Sampling):
        refuse_unreplayable(word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--"))
    # tyro would keep only the last of a repeated flag.
    repeatable = [name for name, owner in _REPEATABLE.items() if issubclass(kind, owner)]
    for name in repeatable:
        finder.add_argument(flag(name), action="extend", nargs="+", default=[])
    found, flags = finder.parse_known_args(flags)
    repeated = {name: tuple(getattr(found, name)) for name in repeatable}
    flags += [f"{flag(name)}={words[0]}" for name, words in repeated.items() if words]
    description = (
        f"{kind.__doc__} --config FILE reads flags from TOML, YAML, JSON, a run's config.json or TRL's options."
    )
    read = partial(tyro.cli, prog=f"rlhfjax {command}", description=description, registry=_registry)
    if {"-h", "--help"} & {*flags} and "model" in typing.get_type_hints(kind):
        finder.add_argument("--preset")
        read(in_groups(kind, finder.parse_known_args(flags)[0].preset), args=["--help"])
    as_tyro_spells = {flag(opposite(name)): flag(f"no_{name}") for name in typing.get_type_hints(kind)}
    parsed: Any = read(_for_tyro(kind), args=[as_tyro_spells.get(word, word) for word in flags])
    # Only what was given is passed on, so that a preset can fill in the rest.
    given = _names(kind, flags) | (set() if issubclass(kind, RunSettings) else vars(parsed).keys() - _switches(kind))
    values = {name: getattr(parsed, name) for name in given}
    require(
        not (values.get("no_reference") and values.get("kl_coef")),
        "--kl-coef needs a reference. Leave out that flag or --no-reference.",
    )
    return kind(**values | {name: words for name, words in repeated.items() if words[1:]})


def _names(kind: Any, flags: list[str]) -> set[str]:
    """The settings that the flags give."""
    fields = {field.name for field in dataclasses.fields(kind)}
    words = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    return {name for name in fields if words & {name, opposite(name), f"no_{name}"}}


def _switches(kind: Any) -> set[str]:
    """The settings that --NAME and --no-NAME decide, and that are otherwise left open."""
    return {name for name, hint in typing.get_type_hints(kind).items() if hint == bool | None}


def _for_tyro(kind: Any) -> Any:
    """Without its checks, whose errors tyro would print inside its usage text."""
    switches = _switches(kind)
    members = {"__post_init__": lambda _: None, "__annotations__": dict.fromkeys(switches, bool)}
    members |= dict.fromkeys(switches, False)
    return dataclasses.dataclass(frozen=True, kw_only=True)(type(kind.__name__, (kind,), members))
