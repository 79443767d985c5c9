"""Opening a run folder. A config.json of an older format is brought to today's here, and nowhere else."""

from typing import Any

from rlhfjax.recipes.best import Best
from rlhfjax.reports.logs import FORMAT, read_config
from rlhfjax.storage.locations import Location
from rlhfjax.user_code import CODE_SUFFIX

Config = dict[str, Any]


def open_run(folder: Location) -> Config | None:
    """The run's config, or None if this is not a run's folder. Nothing is written."""
    config = read_config(folder)
    return config and migrated(config)


def migrated(config: Config) -> Config:
    return _from_format_1(config) if config["rlhfjax_format"] == 1 else config


def _from_format_1(config: Config) -> Config:
    """Writes out, as settings, what that format did without one."""
    settings = {"chat": False} | config.get("settings", {})
    if config.get("command") in ("ppo", "grpo", "reward"):
        settings.setdefault("reward_text", "stripped")
    if "max_length" in settings:
        settings["max_length"] = settings["max_length"] or 1024
    if settings.get("weight_decay"):
        settings["decay_all_weights"] = True
    if settings.get("optimizer") == "adafactor":
        settings["scale_by_weights"] = True
    if (best := settings.get("keep_best")) and not Best.of(best, settings.get("reward_weights", ())).sign:
        settings["keep_best"] += ":min" if "loss" in best or "kl" in best else ":max"

    def without_code(digests: dict[str, Any]) -> dict[str, Any]:  # which was digested in another way
        return {name: digest for name, digest in digests.items() if not name.endswith(CODE_SUFFIX)}

    return config | {
        "rlhfjax_format": FORMAT,
        "migrated_from": 1,
        "has_conversations": False if "max_new_tokens" in settings else None,  # offline, it had no --chat to tell
        "settings": settings,
        "digests": without_code(config.get("digests", {})),
        "evaluation": config.get("evaluation") and without_code(config["evaluation"]),
    }
