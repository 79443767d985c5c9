"""The one exception for mistakes that the caller can mend."""

import math


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(config: object, *names: str) -> None:
    """Checks the named fields of `config`. A field that is None is switched off, and passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"{flag(name)} must be above 0, not {value}.")


def require_between(config: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        bounds = f"at least {low} and finite" if high == float("inf") else f"from {low} to {high}"
        require(
            value is None or (low <= value <= high and math.isfinite(value)),
            f"{flag(name)} must be {bounds}, not {value}.",
        )


def require_not_negative(config: object, *names: str) -> None:
    require_between(config, 0, float("inf"), *names)


def flag(field: str) -> str:
    """The command-line spelling of a config field."""
    return "--" + field.replace("_", "-")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
