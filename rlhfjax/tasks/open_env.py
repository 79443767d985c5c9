"""An OpenEnv environment as one of ours: replies become its actions, and its observations become text."""

import importlib
import inspect
import json
import os
import sys
import typing
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rlhfjax.data.reading.tools import as_json
from rlhfjax.errors import UserError, error_and_place, require
from rlhfjax.rewards.built_in import tagged_answer
from rlhfjax.user_code import import_function
from rlhfjax.user_code.credentials import redacted, safe_cause

PREFIX = "openenv:"
NOT_SHOWN = {"done", "reward", "metadata"}


def open_env_factory(source: str) -> Callable[[], "OpenEnv"]:
    """From openenv:MODULE:CLASS, where MODULE may be a file."""
    module, _, name = source.removeprefix(PREFIX).rpartition(":")
    require(module and name, f"--environment {source}: write {PREFIX}MODULE:CLASS.")
    kind: Any = (
        import_function("--environment", f"{module}:{name}") if module.endswith(".py") else _imported(module, name)
    )
    require(
        "openenv.core" in sys.modules and isinstance(kind, type) and issubclass(kind, _openenv().Environment),
        f"--environment: {name} is no subclass of OpenEnv's Environment. Name the class that its server runs, and not "
        "its client.",
    )
    require(
        kind.SUPPORTS_CONCURRENT_SESSIONS,
        f"--environment: a batch plays many instances of {name} at once. If they share no state, set "
        "SUPPORTS_CONCURRENT_SESSIONS = True in it, or in a subclass.",
    )
    return partial(OpenEnv, kind, _action_class(kind))


def _openenv() -> Any:
    return importlib.import_module("openenv.core.env_server")


def _imported(module: str, name: str) -> Any:
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        problem = redacted(error_and_place(error))
        raise UserError(f"--environment: importing {name} from {module} raised {problem}") from safe_cause(error)


def _action_class(kind: Any) -> Any:
    """As the class declares it: in the hint of its `step`, or as in Environment[MyAction, ...]."""
    openenv, hints = _openenv(), []
    if openenv.MCPEnvironment and issubclass(kind, openenv.MCPEnvironment):
        return openenv.CallToolAction
    with suppress(NameError):
        hints = [*typing.get_type_hints(kind.step).values()]
    hints += [
        x for owner in kind.__mro__ for base in vars(owner).get("__orig_bases__", ()) for x in typing.get_args(base)
    ]
    actions = [x for x in hints if isinstance(x, type) and issubclass(x, openenv.Action) and x is not openenv.Action]
    require(actions, f"--environment: {kind.__name__} does not say what its actions are. Annotate step's `action`.")
    return actions[0]


class OpenEnv:
    def __init__(self, kind: Any, action: Any) -> None:
        self.environment, self._action = kind(), action
        self._has_tools = action is _openenv().CallToolAction
        fields = [name for name in action.model_fields if name != "metadata"]
        self._only_field = fields[0] if len(fields) == 1 else None
        """An action with one field is written as that field's value, and any other as a JSON object."""

    def reset(self, prompt: Any, **columns: Any) -> str:
        """A row's episodes all start alike: from its `seed` column, or else from a seed that its contents give."""
        given = {name: cell for name, cell in columns.items() if cell is not None}
        given.setdefault("seed", zlib.crc32(as_json([prompt, given]).encode(errors="replace")))
        parameters = inspect.signature(self.environment.reset).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        observation = self.environment.reset(
            **{name: x for name, x in given.items() if takes_all or name in parameters}
        )
        return "".join(f"\n\n{text}" for text in (_as_text(observation), self._how_to_act()) if text)

    def step(self, reply: str) -> tuple[str | None, float | None]:
        """A reply that is no action is the model's mistake: it reads what was wrong, and earns nothing."""
        try:
            action = self._parsed(tagged_answer(reply))
        except ValueError as error:
            return f"Error: that is no valid action. {_fault(error)}", None
        observation = self.environment.step(action)
        return None if observation.done else _as_text(observation) or "OK.", observation.reward

    def close(self) -> Any:
        return self.environment.close()

    def _how_to_act(self) -> str:
        if self._has_tools:
            tools = [tool.model_dump() for tool in self.environment.step(_openenv().ListToolsAction()).tools]
            return (
                f'Reply with one JSON object, {{"tool_name": ..., "arguments": {{...}}}}. The tools: {as_json(tools)}'
            )
        if self._only_field:
            return ""
        schema = self._action.model_json_schema()
        del schema["properties"]["metadata"]
        return f"Reply with one JSON object of this schema: {as_json(schema)}"

    def _parsed(self, text: str) -> Any:
        if not self._only_field:
            return self._action.model_validate(json.JSONDecoder().raw_decode(text, max(text.find("{"), 0))[0])
        try:
            return self._action.model_validate({self._only_field: text})
        except ValueError as error:
            try:
                return self._action.model_validate({self._only_field: json.loads(text)})  # a list, say
            except ValueError:
                raise error from None


def _fault(error: Any) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "It holds no JSON object."
    return " ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}." for x in error.errors())


def _as_text(observation: Any) -> str:
    """Its own fields: the text of a single one, and otherwise JSON."""
    if isinstance(observation, _openenv().CallToolObservation):
        if observation.error:
            return f"Error: {observation.error.message}"
        if parts := getattr(observation.result, "content", None):
            return "\n".join(part.text for part in parts)
    fields = observation.model_dump(mode="json", exclude=NOT_SHOWN, exclude_none=True)
    [only] = fields.values() if len(fields) == 1 else [None]
    return only if isinstance(only, str) else as_json(fields) if fields else ""
