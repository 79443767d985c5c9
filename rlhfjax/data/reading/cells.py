"""Reading one row's values as text, messages, labels and numbers. What is ambiguous is refused."""

import re
from contextlib import suppress
from typing import Any

from rlhfjax.data.reading.columns import REQUEST_COLUMN, TEMPLATE_PARTS, plain_name
from rlhfjax.data.reading.messages import LABELS, Content, Messages, read_messages
from rlhfjax.data.reading.text_files import Record, check_row
from rlhfjax.data.reading.tools import MalformedError, as_json, from_json, read_definitions, short_repr, without_nulls
from rlhfjax.errors import UserError

MAX_MESSAGES = 1_000  # rendering the context of each reply takes quadratic time


class Cells:
    """A row's values by the part that they play."""

    def __init__(self, record: Record, columns: dict[str, str]) -> None:
        self.where, self._row = record
        self._columns = columns
        self._values = {plain_name(name): value for name, value in self._row.items()}
        self.notes: set[str] = set()
        """What was read and not used, for the summary."""
        self._enclosed_tools: Any = None

    def has(self, part: str) -> bool:
        return self._values.get(self._columns.get(part, "")) is not None

    def without(self, *parts: str) -> dict[str, Any]:
        used = {self._columns.get(part) for part in parts}
        return {name: value for name, value in self._row.items() if plain_name(name) not in used}

    def refuse(self, part: str, cause: str) -> UserError:
        return UserError(f"{self.where}: {self._columns[part]!r} {cause}")

    def value(self, part: str) -> Any:
        if not self.has(part):
            raise self.refuse(part, "is missing or empty. Fill it in, or remove the row.")
        return self._values[self._columns[part]]

    def text(self, part: str) -> str:
        return self._text(part, self.value(part))

    def optional_text(self, part: str) -> str:
        return self.text(part) if self.has(part) else ""

    def content(self, part: str) -> Content:
        is_structured = isinstance(self.value(part), list | dict) or self._columns[part] == REQUEST_COLUMN
        return self.messages(part) if is_structured else self.text(part)

    def messages(self, part: str) -> Messages:
        value = self._list(part)
        if len(value) == 1 and isinstance(value[0], dict) and isinstance(value[0].get("messages"), list):
            value = self._request_messages(value[0])
        elif len(value) == 1 and isinstance(value[0], dict) and self._columns[part] == REQUEST_COLUMN:
            value = self._request_messages(_as_chat_request(value[0]))
        if not value:
            raise self.refuse(part, "holds no messages. Remove the row.")
        if len(value) > MAX_MESSAGES:
            raise self.refuse(part, f"holds more than the limit of {MAX_MESSAGES:,} messages. Split the row.")
        try:
            messages = read_messages(value, self.notes)
        except MalformedError as error:
            raise self.refuse(part, str(error)) from None
        for message in messages:
            for item in message.values():
                check_row(self.where, item if isinstance(item, str) else as_json(item))
        return messages

    def template_options(self) -> dict[str, Any]:
        """The row's variables for the chat template, its tools among them. Call it after reading the messages."""
        if not self._enclosed_tools and self._columns.keys().isdisjoint(TEMPLATE_PARTS):
            return {}
        options = self._structured("chat_template_kwargs") or {}
        if not isinstance(options, dict):
            raise self.refuse("chat_template_kwargs", f"is {short_repr(options)}, not a JSON object.")
        if self._structured("enable_thinking") is not None:
            options = options | {"enable_thinking": self._truth("enable_thinking", "It")}
        if (column := self._structured("tools")) and "{" not in str(column):  # names or prose, as for a reward
            self.notes.add(f"with no JSON schema in {self._columns['tools']!r}, so that it does not reach the template")
            column = None
        if tools := column or self._enclosed_tools or options.get("tools"):
            try:
                options = options | {"tools": read_definitions(tools)}
            except MalformedError as error:
                remedy = ' To leave the column out, pass --tools-column "".' if self.has("tools") else ""
                raise UserError(f"{self.where}: {self._columns.get('tools', 'tools')!r} {error}{remedy}") from None
        if options:
            check_row(self.where, as_json(options))
        return options

    def exchanges(self, part: str) -> Messages:
        """A history: a list of [question, answer], or of messages."""
        pairs = self._list(part) if self.has(part) else []
        if pairs and all(isinstance(pair, dict) for pair in pairs):
            return self.messages(part)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            remedy = f'To leave the column out, pass --{part}-column "".'
            raise self.refuse(part, f"must be a list of [question, answer] pairs. {remedy}")
        turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": self._text(part, text)} for role, text in turns]

    def has_list(self, part: str) -> bool:
        """Whether the cell holds a list, or text that is meant as one."""
        value = self.value(part) if self.has(part) else None
        return isinstance(value, list) or (isinstance(value, str) and re.match(r"\s*\[\s*[][{]", value) is not None)

    def has_ended(self, part: str) -> bool:
        """`rlhfjax generate` writes false in NAME_ended where it cut the response in NAME."""
        return LABELS.get(str(self._values.get(f"{self._columns[part]}_ended")).strip().lower(), True)

    def label(self) -> bool:
        return self._truth("label", "A label")

    def number(self, part: str) -> float:
        value = self.value(part)
        with suppress(TypeError, ValueError, OverflowError):
            if abs(float(value)) < 1e30:
                return float(value)
        raise self.refuse(part, f"is {short_repr(value)}, not a number such as 0.5.")

    def _text(self, part: str, value: Any) -> str:
        if not isinstance(value, str):
            raise self.refuse(
                part, f"holds {short_repr(value)}, which is not text. Put it in quotes, or remove the row."
            )
        return check_row(self.where, value)

    def _truth(self, part: str, subject: str) -> bool:
        value = self.value(part)
        truth = LABELS.get(str(value).strip().lower())
        if truth is None:
            raise self.refuse(part, f"is {short_repr(value)}. {subject} must be true, false, 1, 0, yes or no.")
        return truth

    def _structured(self, part: str) -> Any:
        """None for an empty cell. A spreadsheet can hold a list or an object only as JSON."""
        value = self._values.get(self._columns.get(part, ""))
        if isinstance(value, str):
            return from_json(value) if value.strip() else None
        is_from_arrow = ", row " in self.where  # text files have lines or items
        return without_nulls(value) if is_from_arrow else value

    def _list(self, part: str) -> list[Any]:
        given, value = self.value(part), self._structured(part)
        if not isinstance(value, list | dict):
            raise self.refuse(part, f"is {short_repr(given)}, not a list of messages.")
        return value if isinstance(value, list) else [value]

    def _request_messages(self, request: dict[str, Any]) -> list[Any]:
        """OpenAI's preference rows hold a whole request: the messages, with the tools beside them."""
        self._enclosed_tools = request.get("tools")
        unused = (key for key, value in request.items() if key not in ("messages", "tools") and value is not None)
        self.notes.update(f"with the unused request key {short_repr(key)}" for key in unused)
        return request["messages"]


def _as_chat_request(request: dict[str, Any]) -> dict[str, Any]:
    """In the Responses API, the input may be one text, and the system message may stand apart."""
    others = dict(request)
    given, instructions = others.pop("input", None) or [], others.pop("instructions", None)
    messages = given if isinstance(given, list) else [{"role": "user", "content": given}]
    system = [{"role": "system", "content": instructions}] if instructions and messages else []
    return others | {"messages": system + messages}
