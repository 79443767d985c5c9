"""A tokenizer's chat template, with the options of one row."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any

from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.dialect import TEMPLATE_ERRORS, Dialect, Span
from rlhfjax.errors import UserError, first_line

Options = dict[str, Any]

# For a model that has no template of its own, as GPT-2.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\n\n') + message.role | capitalize + ': ' + message.content }}"
    "{{ eos_token if message.role == 'assistant' and not message.content.endswith(eos_token) else '' }}"
    "{% endfor %}"
    "{{ '\n\nAssistant:' if add_generation_prompt else '' }}"
)
# Some templates print the date. With the real one, a run would have other tokens tomorrow and could not resume.
TEMPLATE_DAY = date(2024, 7, 26)
DIALECTS_KEPT = 64
_RESERVED = {"messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"return_assistant_tokens_mask"}


@cache
def _undated(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(TEMPLATE_DAY.strftime(found[2])), template)


@dataclass(frozen=True)
class Template:
    where: str
    """The row, for errors."""
    dialect: Dialect
    options: Options

    def render(self, messages: Messages, open_reply: bool = False) -> str:
        return self._render(messages, open_reply, False)[0]

    def marked(self, messages: Messages, open_reply: bool = False) -> tuple[str, list[Span]]:
        """The text, and the stretches between the template's generation markers."""
        return self._render(messages, open_reply, True)

    def refuse(self, cause: str) -> UserError:
        return UserError(f"{self.where}: the chat template {cause}")

    def _render(self, messages: Messages, open_reply: bool, with_spans: bool) -> tuple[str, list[Span]]:
        if not messages:
            return "", []
        try:
            return self.dialect.render(messages, open_reply, self.options, with_spans)
        except TEMPLATE_ERRORS as error:
            raise self.refuse(f"failed on this conversation: {first_line(error)}") from error


class Templates:
    """Leaves the template that it uses on the tokenizer, so that an export chats as it was trained."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = tokenizer.special_tokens_map | {"eos_token": tokenizer.eos_token or ""}
        self._dialects: dict[tuple[str, str, bool], Dialect] = {}

    def for_row(self, where: str, options: Options) -> Template:
        if reserved := _RESERVED.intersection(options):
            raise UserError(f"{where}: {min(reserved)!r} cannot be an option of the chat template. Remove it.")
        if not self._tokenizer.chat_template:
            self._tokenizer.chat_template = PLAIN_TEMPLATE
        tools = options.get("tools") or None
        try:
            source = _undated(self._tokenizer.get_chat_template(tools=tools))
        except ValueError as error:
            raise UserError(f"{where}: cannot choose a chat template: {first_line(error)}") from error
        switches = {name: value for name, value in options.items() if name not in ("tools", "documents")}
        key = source, repr(switches), tools is not None
        if key not in self._dialects:
            if len(self._dialects) == DIALECTS_KEPT:
                self._dialects.clear()
            self._dialects[key] = Dialect(source, self._special_tokens | switches, tools is not None)
        return Template(where, self._dialects[key], options | {"tools": tools})
