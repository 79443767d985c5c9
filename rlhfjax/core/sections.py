"""A command's flat settings are the union of small dataclasses. Each part of the library is given only its own."""

import dataclasses
from typing import Any, TypeVar

Section = TypeVar("Section", bound=Any)


def section(settings: Any, kind: type[Section], **changes: Any) -> Section:
    """A plain `kind`, from those fields of `settings` that it has, and from `changes`."""
    return kind(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(kind)} | changes)
