"""A setting and its value, as words of a command line."""

from typing import Any

from rlhfjax.errors import flag


def opposite(switch: str) -> str:
    """What undoes it: no_remat for remat, and with_reference for no_reference."""
    return f"with_{switch.removeprefix('no_')}" if switch.startswith("no_") else f"no_{switch}"


def as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else opposite(name))]
    return [flag(name), *map(str, value)] if isinstance(value, list | tuple) else [f"{flag(name)}={value}"]
