"""From a --config file, or the run that is branched from, to the flags that it stands for."""

import argparse
import dataclasses
import json
import tomllib
import typing
from typing import Any

import yaml

from rlhfjax.cli.spelling import as_flags
from rlhfjax.cli.trl_files import translate
from rlhfjax.errors import UserError, require
from rlhfjax.parallel.hosts import HostOptions
from rlhfjax.recipes.presets import PRESET_SETTINGS
from rlhfjax.reports.logs import CONFIG
from rlhfjax.runs.branches import check_command
from rlhfjax.runs.checkpoints import find_run
from rlhfjax.runs.identity import earlier_settings
from rlhfjax.runs.machine import make_deterministic
from rlhfjax.runs.migration import migrated, open_run
from rlhfjax.storage.locations import Location, is_same_place, locate


def _read(path: Location, overridden: set[str]) -> dict[str, Any]:
    readers: dict[str, Any] = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}
    try:
        values = readers.get(path.suffix.lower(), json.loads)(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config {path} as TOML, YAML or JSON: {' '.join(str(error).split())}") from error
    require(isinstance(values, dict), f"--config {path} must hold the names of settings, each with its value.")
    if "rlhfjax_format" in values:
        require("preset" not in overridden, f"--config {path} gives every setting, so --preset would change nothing.")
        chosen = values.get("chosen_for_memory", ())
        values = {name: value for name, value in migrated(values)["settings"].items() if name not in chosen}
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def _ahead_of_parsing(flags: list[str]) -> argparse.Namespace:
    """The few flags that decide how a file is read."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--branch-from", "--out", "--lora-rank"):
        finder.add_argument(name, nargs="?")
    return finder.parse_known_args(flags)[0]


def branch_flags(kind: Any, flags: list[str], given: set[str]) -> list[str]:
    """A branch has its parent's settings, but for those that are given, and for its folder and its hosts."""
    found = _ahead_of_parsing(flags)
    if found.branch_from is None:
        return []
    # A branch that has begun has them in its own folder. Its parent may have changed since, or be gone.
    started = open_run(locate(found.out)) if found.out else None
    if started and is_same_place(started["settings"].get("branch_from"), found.branch_from):
        folder, config = locate(found.out), started
    else:
        folder, config, _ = find_run(found.branch_from, "--branch-from ")
    check_command(folder, config, kind.command)
    own = {"out", "branch_from", "branch_step", *(field.name for field in dataclasses.fields(HostOptions))}
    own |= {"steps"} if "epochs" in given else set()
    same_preset = {"preset"} if "preset" in given and config["settings"].get("preset") in flags else set()
    own |= {"reward_text"} if "reward" in given else set()
    return file_flags(folder / CONFIG, kind, flags, (given | own) - same_preset)


def file_flags(path: Location, kind: Any, typed: list[str], overridden: set[str]) -> list[str]:
    """For the settings class `kind`, but for the settings that the command line gives."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    values, found = _read(path, overridden), _ahead_of_parsing(typed)
    overridden = overridden | ({"lora_alpha", "lora_targets"} if found.lora_rank == "0" else set())
    overridden |= {"warmup_ratio"} if "warmup_steps" in overridden else set()
    if values.keys() - defaults.keys():
        if "--deterministic" in typed or values.get("deterministic") or values.get("full_determinism"):
            make_deterministic()  # before the devices are counted
        out = found.out or values.get("out") or values.get("output_dir")
        earlier = earlier_settings(out and str(out), found.branch_from or values.get("branch_from"))
        values = translate(path, values, getattr(kind, "command", ""), defaults, overridden, earlier)
    types, flags = typing.get_type_hints(kind), []
    for name, value in values.items():
        # A value that is the default matters only where a preset would change it.
        is_default = value == defaults[name] or (value == [] and defaults[name] == ())
        may_be_preset = name in PRESET_SETTINGS and (values.get("preset") or "preset" in overridden)
        is_left_open = value is None and type(None) not in typing.get_args(types[name])
        if name in overridden or is_left_open or (is_default and not may_be_preset):
            continue
        value = json.dumps(value) if name == "chat_template_kwargs" and isinstance(value, dict) else value
        require(not isinstance(value, dict), f"--config {path}: {name} cannot be a table.")
        flags += as_flags(name, value)
    return flags
