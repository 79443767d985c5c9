"""Checks a call's arguments against its tool's signature, and converts them to the types that it names."""

import inspect
import typing
from typing import Any

from rlhfjax.errors import UserError, first_line
from rlhfjax.tasks.tools import Tool

FAULTS_SHOWN = 5


class ArgumentError(Exception):
    """For the model to read."""


class Parameters:
    def __init__(self, tool: Tool) -> None:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter  # a run without tools does without it

        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        self._signature = inspect.signature(tool)
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        hints = typing.get_type_hints(tool, include_extras=True)
        for name, parameter in self._signature.parameters.items():
            hint: Any = hints.get(name, Any)
            hint = dict[str, hint] if parameter.kind is parameter.VAR_KEYWORD else hint
            try:
                # In a tuple, since a model or a dataclass takes no configuration from outside.
                self._adapters[name] = TypeAdapter(tuple[hint], config=config)
            except PydanticUserError as error:
                raise UserError(f"The tool {tool.__name__} cannot have {name} checked: {first_line(error)}") from error

    def validated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The model can reach only the tool's own parameters."""
        from pydantic import ValidationError

        try:
            given = self._signature.bind(**arguments).arguments
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        converted: dict[str, Any] = {}
        faults: list[str] = []
        for name, value in given.items():
            parameter = self._signature.parameters[name]
            if value is None and parameter.default is None:  # as in `limit: int = None`
                continue
            try:
                [value] = self._adapters[name].validate_python((value,))
            except ValidationError as error:
                faults += [f"{'.'.join(map(str, (name, *x['loc'][1:])))}: {x['msg']}" for x in error.errors()]
            except Exception as error:  # a validator of the user's own is part of the tool
                faults.append(f"{name}: {first_line(error)}")
            converted |= value if parameter.kind is parameter.VAR_KEYWORD else {name: value}
        if faults:
            raise ArgumentError("; ".join(faults[:FAULTS_SHOWN]))
        return converted
