"""Finding the tool calls in a turn that a model has written. They are only ever read as data."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rlhfjax.data.reading.messages import Message
from rlhfjax.data.reading.tools import MalformedError, from_json, read_calls, unique_keys
from rlhfjax.data.tokenizing import harmony
from rlhfjax.data.tokenizing.dialect import ANSWER, ASKED
from rlhfjax.data.tokenizing.reasoning import THINK
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.errors import UserError, require

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_USUAL_CALL = re.compile(r'<tool_call>\s*(?:<function=|\{\s*"name")')
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_XML_OPENING = re.compile("<function=|<parameter=")
_CALL_KEYS = {"name", "arguments", "parameters", "input", "args", "function", "type", "id", "call_id", "index"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_BARE_CALL = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?(?:"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"'
    r'|"(?:arguments|parameters)"\s*:\s*\{.*?\}\s*,\s*"name")',
    re.DOTALL,
)
_MARKERS = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|```\w*|[\[\s]")
_CALL_OR_THOUGHT = re.compile(rf"{_TAGGED.pattern}|{THINK.open}.*?(?:{THINK.close}|\Z)|{THINK.close}", re.DOTALL)
_JSON = json.JSONDecoder(object_pairs_hook=unique_keys)
UNREADABLE = "the tool call could not be read."


@dataclass
class Turn:
    text: str
    """All of it."""
    content: str
    """Without its calls."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    fault: str = ""
    """Why what was meant as a call is none."""

    @property
    def message(self) -> Message:
        return {"role": "assistant", "content": self.content} | ({"tool_calls": self.calls} if self.calls else {})


class CallParser:
    """Harmony's, or by the tokenizer's `response_template`. Else JSON, bare or in <tool_call> tags, or Qwen's XML."""

    def __init__(self, tokenizer: Any, renderer: Renderer, schemas: list[dict[str, Any]]) -> None:
        self._tokenizer, self._schemas = tokenizer, schemas
        self._writes_tags = False
        self._check_round_trip(renderer)

    def turn(self, text: str, context: list[int], ids: list[int]) -> Turn:
        """`text` is how the turn `ids` is shown, and `context` is all that came before it."""
        try:
            raw = self._after_reasoning(context, ids)
            if parts := harmony.parts_of(self._tokenizer, ids):
                content = harmony.as_text([x for x in parts if x.tool is None]).strip()
                found = [{"name": x.tool, "arguments": _JSON.decode(x.body)} for x in parts if x.tool is not None]
            elif not getattr(self._tokenizer, "response_template", None):
                content, found = self._scan(text, raw)
            elif _USUAL_CALL.search(raw):  # its parser is lenient, and would run two functions in one tag as one
                content, found = self._scan(text.rpartition(THINK.close)[2], raw)
            else:
                parsed = self._tokenizer.parse_response(ids, prefix=context, tools=self._schemas)
                content, found = parsed.get("content") or "", parsed.get("tool_calls") or []
                if len(found) < len(_TAGGED.findall(raw)):
                    raise MalformedError("has a call that was passed over.")
            calls = read_calls(found)
        except (MalformedError, ValueError, LookupError, TypeError, RecursionError):
            return Turn(text, text, fault=UNREADABLE)
        return Turn(text, content if calls else text, calls)

    def _after_reasoning(self, context: list[int], ids: list[int]) -> str:
        """A call inside the reasoning is only a thought."""
        is_thinking = self._tokenizer.decode(context[-8:]).rstrip().endswith(THINK.open)
        raw = THINK.open * is_thinking + self._tokenizer.decode(ids)
        return raw[max((x.end() for x in _CALL_OR_THOUGHT.finditer(raw) if x[1] is None), default=0) :]

    def _scan(self, text: str, raw: str) -> tuple[str, list[Any]]:
        if tagged := _TAGGED.findall(raw):
            return text.partition("<tool_call>")[0].strip(), [call for body in tagged for call in self._read(body)]
        if self._writes_tags and _MARKERS.sub("", _BARE_CALL.split(raw)[0]):  # prose that only quotes a call
            return text, []
        calls, end = [], 0
        while found := _BARE_CALL.search(raw, end):
            values, end = _json_calls(raw, found.start())
            calls += values
        return _BARE_CALL.split(text)[0].strip(), calls

    def _read(self, body: str) -> list[Any]:
        """All the calls in one pair of tags. None is run if a part of one would be left over."""
        calls: list[Any] = []
        while (body := body.lstrip(" ,;\n\r\t")).startswith(("{", "[", "<function=")):
            found, end = self._xml_call(body) if body[0] == "<" else _json_calls(body, 0)
            calls, body = calls + found, body[end:]
        if not calls or re.search('[{"]', body) or _XML_OPENING.search(body):
            raise MalformedError("has text that is no call.")
        return calls

    def _xml_call(self, body: str) -> tuple[list[Any], int]:
        if not (function := _FUNCTION.match(body)):
            raise MalformedError("has a function with no name.")
        schema: Any = next((x["function"] for x in self._schemas if x["function"]["name"] == function[1]), {})
        kinds, pairs, end = schema.get("parameters", {}).get("properties", {}), [], function.end()
        while (parameter := _PARAMETER.match(body, end)) and not _XML_OPENING.search(parameter[2]):
            pairs.append((parameter[1], _xml_value(parameter[2], kinds.get(parameter[1], {}))))
            end = parameter.end()
        if not (closing := _FUNCTION_END.match(body, end)):
            raise MalformedError("has a function or a parameter that is not closed.")
        return [{"name": function[1], "arguments": unique_keys(pairs)}], closing.end()

    def _check_round_trip(self, renderer: Renderer) -> None:
        """A call that the template writes must be one that we can read, or the tools would never run."""
        options, name = {"tools": self._schemas}, self._schemas[0]["function"]["name"]
        prompt = renderer.prompt("--tools", [ASKED], options=options)
        require(
            name in prompt,
            "--tools: the chat template does not describe tools to the model. Pass a --chat-template that does.",
        )
        call = {"type": "function", "function": {"name": name, "arguments": {"key": ANSWER}}}
        try:
            [written] = renderer.sequences("--tools", [ASKED], [Turn("", "", [call]).message], options, set())
        except UserError:
            return  # it writes no calls, so only the model can show their form
        start, end = written.trained[0][0], written.trained[-1][1]
        self._writes_tags = "<tool_call>" in written.text[start:end]
        context, ids = self._tokenizer(
            [written.text[:start], written.text[start:end]], add_special_tokens=False
        ).input_ids
        require(
            [x["function"] for x in self.turn("", context, ids).calls] == [call["function"]],
            f"--tools: the chat template writes a call as {written.text[start:end].replace(ANSWER, 'value')!r}, which "
            "cannot be read. Put a response_template in tokenizer_config.json, or pass another --chat-template.",
        )


def _json_calls(text: str, start: int) -> tuple[list[Any], int]:
    """One call or a list of them, and where it ends. An argument that stands beside the name would be lost."""
    value, end = _JSON.raw_decode(text, start)
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and call.keys() <= _CALL_KEYS for call in calls):
        raise MalformedError("has a call with unknown parts.")
    return calls, end


def _xml_value(text: str, schema: Any) -> Any:
    """XML has no types. Where the parameter may be text, as 007 or 1.50 is, it stays text unless it fits another."""
    schema = schema if isinstance(schema, dict) else {}  # true allows anything
    types = [x.get("type") for x in schema.get("anyOf", [schema]) if isinstance(x, dict)]
    kinds = {kind for x in types for kind in (x if isinstance(x, list) else [x])}
    may_be_text = "string" in kinds and text in schema.get("enum", [text])
    if text.strip() in ("null", "None") and (schema.get("nullable") or not may_be_text):
        return None
    value = from_json(text)
    kinds |= {"integer"} if "number" in kinds else set()
    return text if "string" in kinds and _JSON_TYPES.get(type(value)) not in kinds else value
