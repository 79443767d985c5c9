"""Checks that what a row gave is in its rendering. A row that loses a message's text is refused."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rlhfjax.data.reading.messages import Message, Messages
from rlhfjax.data.reading.tools import short_repr
from rlhfjax.data.tokenizing.dialect import Dialect
from rlhfjax.data.tokenizing.reasoning import split_reasoning
from rlhfjax.data.tokenizing.templates import Template
from rlhfjax.errors import UserError

Outline = tuple[tuple[str, bool, int], ...]
"""Each message's role, whether it has text, and how many calls."""

NO_CALLS = "leaves out a tool call. Pass a --chat-template that writes each call, or remove the row."
BESIDE_CALL = "leaves out the text beside a tool call. Pass a --chat-template that writes it, or remove that text."
MOVED = "with text beside a tool call that the template moves after the result"
DROPPED_REASONING = "with reasoning that the template drops from the history"
THINKING_OFF = "with reasoning not trained, as thinking was turned off"
INLINED = "with reasoning moved inline, as the template reads no field for it"


def holds(text: str, *pieces: str) -> bool:
    """Whether the text has these pieces in this order. A template may trim them, respace them or escape them."""
    position = 0
    for piece in map(str.strip, pieces):
        if (found := text.find(piece, position)) >= 0:
            position = found + len(piece)
            continue
        for word in re.findall(r"\w+", piece) or [json.dumps(piece, ensure_ascii=False)[1:-1]]:
            if (found := text.find(word, position)) < 0:
                return False
            position = found + len(word)
    return True


def holds_calls(text: str, reply: Message) -> bool:
    functions = [call["function"] for call in reply.get("tool_calls", ())]
    has_names = holds(text, *(function["name"] for function in functions))
    return has_names and all(holds(text, value) for function in functions for value in _texts(function["arguments"]))


def _texts(value: Any) -> Iterator[str]:
    """Templates spell numbers and truth values in their own ways, so only texts are looked for."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def unused_options(template: Template) -> set[str]:
    notes = set()
    for name, value in template.options.items():
        if name == "tools":
            if value and not template.dialect.shows_tools:
                notes.add("with tools that the template does not show")
        elif name not in template.dialect.source:
            notes.add(f"with the option {name[:40]!r}, which the template does not read")
    return notes


def omissions(template: Template, messages: Messages, text: str, open_reply: bool) -> set[str]:
    """Refuses if `text` lacks a message's text or call. Templates drop earlier reasoning by design, which is noted."""
    skipped_texts, skipped_calls = _skipped(template.dialect, _outline(messages), open_reply)
    notes = set()
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "assistant":
            reasoning, _, content = split_reasoning(message)
            in_own_tags, _, content = content.rpartition(template.dialect.tags.close)
            if not (holds(text, reasoning) and holds(text, in_own_tags)):
                notes.add(DROPPED_REASONING)
            elif "reasoning_content" in message and not template.dialect.reads_reasoning_field:
                notes.add(INLINED)
            if "tool_calls" in message:
                if index in skipped_calls or not holds_calls(text, message):
                    raise template.refuse(NO_CALLS)
                following = [later["content"] for later in messages[index + 1 : index + 2]]
                if holds(text, *following, content) and not holds(text, content, *following):
                    notes.add(MOVED)
        if content.strip() and (index in skipped_texts or not holds(text, _without_switches(template, content))):
            raise lost_text(template, message)
    return notes


def refuse_skipped(template: Template, messages: Messages, start: int) -> None:
    """For a prompt's messages from `start` on. Text beside a call may go, as reasoning does."""
    skipped_texts, skipped_calls = _skipped(template.dialect, _outline(messages), True)
    for index, message in enumerate(messages[start:], start):
        if index in skipped_calls:
            raise template.refuse(NO_CALLS)
        if index in skipped_texts and message["content"].strip() and "tool_calls" not in message:
            raise lost_text(template, message)


def lost_text(template: Template, message: Message) -> UserError:
    if "tool_calls" in message:
        return template.refuse(BESIDE_CALL)
    what = "a tool's result" if message["role"] == "tool" else f"the {message['role']} message"
    remedy = "Pass a --chat-template that writes it, or remove the row."
    return template.refuse(f"leaves out {what} {short_repr(message['content'])}. {remedy}")


def _without_switches(template: Template, content: str) -> str:
    """A template may act on a word such as /no_think, and then remove it."""
    return re.sub(r"/\w+", lambda found: " " if found[0] in template.dialect.source else found[0], content)


def _outline(messages: Messages) -> Outline:
    return tuple((m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in messages)


@lru_cache(maxsize=1024)
def _skipped(dialect: Dialect, outline: Outline, open_reply: bool) -> tuple[set[int], set[int]]:
    """The messages whose text, and those whose calls, the template skips in any conversation with this outline.

    A search of the real text could not tell: a short message may happen to occur elsewhere in it.
    """
    messages: Messages = []
    for index, (role, has_text, calls) in enumerate(outline):
        functions = ({"name": f"Zq{index}n{call}qZ", "arguments": {"key": "value"}} for call in range(calls))
        called = {"tool_calls": [{"type": "function", "function": function} for function in functions]} if calls else {}
        messages.append({"role": role, "content": f"Zq{index}qZ" if has_text else ""} | called)
    text = dialect.probe(messages, open_reply)
    if not text:
        return set(), set()
    # Some templates write a tool's name beside its result too, so a call is known by its arguments as well.
    has_arguments = text.count("value") >= sum(calls for *_, calls in outline)
    return (
        {index for index, message in enumerate(messages) if message["content"] not in text},
        {i for i, m in enumerate(messages) if "tool_calls" in m and not (has_arguments and holds_calls(text, m))},
    )
