"""Tool definitions and tool calls, from their many spellings to the one that chat templates expect."""

import json
from typing import Any


class MalformedError(Exception):
    """What is wrong with a cell, as the rest of a sentence that starts with its column's name."""


def short_repr(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def from_json(value: Any) -> Any:
    """What a text stands for as JSON. Anything else comes back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, which would keep the last value of a repeated key without a word."""
    if len(row := dict(pairs)) < len(pairs):
        repeated = max(row, key=[key for key, _ in pairs].count)
        raise ValueError(f"the key {repeated!r} is given twice in {short_repr(row)}")
    return row


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_definitions(value: Any) -> list[dict[str, Any]]:
    tools = from_json(value)
    return [_definition(from_json(tool)) for tool in (tools if isinstance(tools, list) else [tools])]


def _definition(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MalformedError(f"holds {short_repr(tool)}, not the JSON schema of a tool with a name.")
    function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
    if "parameters" in function:
        function["parameters"] = from_json(function["parameters"])
    if "function" in tool:
        return tool | {"function": function}
    return {"type": "function", "function": {key: item for key, item in function.items() if key != "type"}}


def read_calls(value: Any) -> list[dict[str, Any]]:
    """One call or several, as objects or as JSON text. The arguments become a dictionary."""
    calls = from_json(value)
    return [_call(from_json(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise MalformedError(f"has the tool call {short_repr(call)}, which is not a JSON object with a name.")
    given: Any = next((function[key] for key in ("arguments", "parameters", "input", "args") if function.get(key)), {})
    arguments = from_json(given)
    if not isinstance(arguments, dict):
        raise MalformedError(f"has a call of {name!r} whose arguments, {short_repr(given)}, are not a JSON object.")
    identifier = call.get("call_id") or call.get("id")
    named = {"id": str(identifier)} if identifier else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
