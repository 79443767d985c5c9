"""What makes a run the same run: its config.json, and how two of them may differ."""

import dataclasses
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhfjax.errors import flag
from rlhfjax.parallel.hosts import HostOptions
from rlhfjax.recipes.best import Best
from rlhfjax.recipes.online import EvalSampling
from rlhfjax.recipes.settings import MonitoringOptions, RunSettings
from rlhfjax.reports.logs import FORMAT, METRICS, each_line
from rlhfjax.runs.checkpoints import find_run
from rlhfjax.runs.migration import Config, open_run
from rlhfjax.storage.locations import is_same_place, locate, names_in
from rlhfjax.user_code import CODE_SUFFIX

MOVABLE_SETTINGS = {"model", "reference", "critic", "data", "eval_data", "chat_template", "out", "branch_from"}
"""Names of files, which may differ between hosts and starts. Their digests are compared instead."""
FREE_SETTINGS = {"steps", "epochs", "microbatch_size", "rollout_slots", "mesh", "remat", "remat_policy", "encoding"}
FREE_SETTINGS |= {"precompute_reference", "token_kl", "preset", "reward_timeout", "tool_timeout", "tools_column"}
FREE_SETTINGS |= {"deterministic", "csv_quotes", "history_column", "sampler_devices"}
FREE_SETTINGS |= {x.name for kind in (HostOptions, MonitoringOptions, EvalSampling) for x in dataclasses.fields(kind)}
CODE_SETTINGS = ("reward", "loss", "advantages", "tools", "environment", "agent")
OPEN_SETTINGS = {"chat", "max_new_tokens", "max_prompt_tokens", "max_observation_tokens", "max_length", "reward_text"}
OPEN_SETTINGS |= {"decay_all_weights", "scale_by_weights", "dtype"}
"""Where they are not given, a run that resumes has them as they were recorded."""
READ_ANEW = (
    ". If that file is unchanged, the release that started this run read some of its rows wrongly, as CHANGELOG.md "
    "lists, and the run cannot resume on other tokens. It still exports, and --branch-from goes on with the right ones"
)


def _describe(value: Any) -> str:
    """A setting that JSON cannot hold: a path, a function or rows in memory."""
    if isinstance(value, Path):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=_describe))


def new_config(settings: RunSettings) -> Config:
    rows = {name: _describe(x) for name in ("data", "eval_data") if isinstance(x := getattr(settings, name), list)}
    optimizer = {"optimizer": "<optax>"} if settings.has_own_rate else {}
    return {
        "rlhfjax_format": FORMAT,
        "id": uuid.uuid4().hex[:12],
        "command": settings.command,
        "settings": _as_json(vars(settings) | rows | optimizer),
        "digests": {},
    }


def holds_python_objects(config: Config) -> bool:
    """Whether a setting was a function or rows in memory, which no command line can name."""
    settings = (config["settings"].get(name) for name in ("data", "eval_data", "optimizer", *CODE_SETTINGS))
    values = (x for value in settings for x in (value if isinstance(value, list) else [value]))
    return any(str(x).startswith("<") and str(x).endswith(">") for x in values)


def with_added_settings(stored: Config, kind: type[RunSettings]) -> Config:
    """A setting that a run did not record stood at its default."""
    defaults = _as_json({field.name: field.default for field in dataclasses.fields(kind)})
    return stored | {"settings": defaults | stored["settings"]}


def earlier_settings(out: str | Path | None, branch_from: str | Path | None) -> dict[str, Any] | None:
    """Those of the run that goes on in `out`: its own if it has made a step, or else its parent's."""
    folder = locate(out) if out else None
    config = folder and open_run(folder)
    if folder and config and (any(each_line(folder / METRICS)) or names_in(folder / "checkpoints")):
        return config["settings"]
    return find_run(str(branch_from), "--branch-from ")[1]["settings"] if branch_from else None


def kept_settings(stored: Config, config: Config) -> dict[str, Any]:
    """Those that `config` leaves open, as the run recorded them."""
    given, recorded = config["settings"], stored["settings"]
    if stored["command"] != config["command"]:
        return {}
    kept = {name: recorded[name] for name in OPEN_SETTINGS & given.keys() & recorded.keys() if given[name] is None}
    is_same_best = recorded.get("keep_best") and Best.of(recorded["keep_best"]).metric == given["keep_best"]
    return kept | ({"keep_best": recorded["keep_best"]} if is_same_best else {})


def shared_by_hosts(config: Config) -> str:
    own = MOVABLE_SETTINGS | {"process_id", "coordinator", *CODE_SETTINGS}
    return json.dumps({name: value for name, value in config["settings"].items() if name not in own}, sort_keys=True)


def differences(stored: Config, config: Config) -> Iterator[str]:
    """Those that make `config` another run than the `stored` one."""
    if stored["command"] != config["command"]:
        yield f"it is a {stored['command']} run"
        return
    before = stored["settings"]
    for name, value in config["settings"].items():
        is_added_or_dropped = name in ("reference", "critic") and bool(before[name]) != bool(value)
        is_other_parent = name == "branch_from" and not is_same_place(before[name], value)
        if (
            is_added_or_dropped
            or is_other_parent
            or (name not in FREE_SETTINGS | MOVABLE_SETTINGS and before[name] != value)
        ):
            yield f"its {flag(name)} is {before[name]}, not {value}"
    for name, digest in config["digests"].items():
        if not name.endswith(CODE_SUFFIX) and stored["digests"].get(name, digest) != digest:
            is_read_anew = name == "data" and "migrated_from" in stored
            yield f"its {flag(name)}, {before[name]}, had other contents{READ_ANEW if is_read_anew else ''}"


def changes_to_note(stored: Config, config: Config, step: int, steps: int) -> Iterator[str]:
    """Those with which a run may resume at `step`, though it then differs from an unbroken one."""
    for name, digest in sorted(stored["digests"].items()):
        if name.endswith(CODE_SUFFIX) and digest != config["digests"].get(name):
            owner = name.removesuffix(CODE_SUFFIX).replace("advantages", "advantage function")
            yield f"The {owner}'s code has changed: steps before {step} used the old code."
    before, now = stored["settings"], config["settings"]
    has_other_length = any(before[name] != now[name] for name in ("steps", "epochs"))
    if has_other_length and now["schedule"] in ("linear", "cosine"):
        yield f"The {now['schedule']} schedule now falls over {steps} steps, so the rate jumps."
    elif has_other_length and (now["warmup_ratio"] or 0) * steps > step:
        yield f"The warm-up is now a share of {steps} steps, so the rate jumps."
