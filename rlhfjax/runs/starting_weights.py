"""A run that starts from another's checkpoint keeps a copy of those weights, since that run may rotate them away."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax.traverse_util import flatten_dict

from rlhfjax.hub import export_adapter, export_model
from rlhfjax.hub.files import is_export
from rlhfjax.recipes.loading import Models
from rlhfjax.runs.checkpoints import names_checkpoint
from rlhfjax.runs.migration import open_run
from rlhfjax.storage.locations import Location, is_same_place, locate

ROLES = ("model", "reference")
PREFIX = "starting_"


def kept_copy(run: Location, role: str, name: object) -> str | None:
    """That run's copy of the checkpoint `name`, if it has one."""
    copy = run / f"{PREFIX}{role}"
    if not (name and names_checkpoint(locate(str(name))) and is_export(copy)):
        return None
    config = open_run(run)
    return str(copy) if config and is_same_place(config["settings"].get(role), str(name)) else None


def kept_copies(settings: Any) -> dict[str, str]:
    """By role: the run's own, or else its parent's."""
    parents = [locate(settings.branch_from)] if settings.branch_from else []
    runs = [*(x.parent.parent if names_checkpoint(x) else x for x in parents), locate(settings.out)]
    return {role: copy for run in runs for role in ROLES if (copy := kept_copy(run, role, vars(settings).get(role)))}


def missing_copies(settings: Any, models: Models) -> dict[str, Callable[[str], None]]:
    """What writes each folder that the run should have and does not."""
    writers: dict[str, Callable[[str], None]] = {}
    for role, (model, weights) in models.items():
        name = getattr(settings, role)
        if names_checkpoint(locate(name)) and not kept_copy(locate(settings.out), role, name):
            export = export_adapter if any("lora_up" in path for path in flatten_dict(weights)) else export_model
            writers[f"{PREFIX}{role}"] = partial(export, model=model, params=weights)
    return writers
