"""The user's functions that a model may call, and their descriptions for its chat template."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

from rlhfjax.errors import UserError, first_line, require
from rlhfjax.user_code import import_file, import_function

Tool = Callable[..., Any]
ToolSource = str | Path | Tool


def load_tools(sources: ToolSource | Iterable[ToolSource] | None) -> list[Tool]:
    """A source is a function, file.py:name, or a file: its `__all__`, or else the public functions that it defines."""
    if sources is None or callable(sources):
        return [] if sources is None else [sources]
    if not isinstance(sources, str | Path):
        return [tool for source in sources for tool in load_tools(source)]
    if ".py:" in str(sources):
        return [import_function("--tools", str(sources))]
    module = import_file("--tools", str(sources))
    own = [name for name, x in vars(module).items() if inspect.isfunction(x) and x.__module__ == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    require(names, f"--tools {sources} defines no public function.")
    return [getattr(module, name) for name in names]


def describe(tools: list[Tool]) -> list[dict[str, Any]]:
    """Their JSON schemas, from their type hints and docstrings."""
    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:  # transformers has an exception of its own for each fault
            raise UserError(
                f"The tool {getattr(tool, '__name__', tool)} cannot be described to the model: {first_line(error)} "
                "A tool needs type hints, and a docstring with an Args section. Start a helper's name with _."
            ) from error
    names = [schema["function"]["name"] for schema in schemas]
    require(len(set(names)) == len(names), f"Two tools have one name, among: {', '.join(names)}.")
    return schemas
