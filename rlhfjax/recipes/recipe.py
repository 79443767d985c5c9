"""What a training command is made of."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import optax

from rlhfjax.errors import flag, names_function
from rlhfjax.recipes.loading import Loader, Models
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.user_code import CODE_SUFFIX, code_digest, import_function

Settings = TypeVar("Settings", bound=RunSettings)
FUNCTION_SETTINGS = ("loss", "advantages")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each function takes the command's settings first."""

    settings: type[RunSettings]
    load: Callable[[Any, Loader], Models]
    algorithm: Callable[[Any, Models, optax.GradientTransformation, str | None], Any]
    """(settings, models, optimiser, axis name) -> the algorithm's bundle of functions."""
    headline: tuple[str, ...]
    """The metrics beside the progress bar."""
    self_check: Callable[[Any, dict[str, Any]], str | None] = lambda settings, line: None
    """What a step's metrics show of the set-up, or None if they cannot tell. It raises if they show a fault."""


def with_functions(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """The settings with each file.py:name imported, and the digests of the user's functions."""
    given = {name: getattr(settings, name, None) for name in FUNCTION_SETTINGS}
    functions: dict[str, Any] = {
        name: value if callable(value) else import_function(flag(name), str(value))
        for name, value in given.items()
        if callable(value) or names_function(value)
    }
    digests = {name + CODE_SUFFIX: code_digest(function) for name, function in functions.items()}
    return dataclasses.replace(settings, **functions), digests
