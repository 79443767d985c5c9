"""One reply as sampling would meet it: the prompt that the model is given, and the text that it would have to write."""

import os
from typing import NamedTuple

from rlhfjax.data.reading.messages import PREFILL, Message, Messages
from rlhfjax.data.tokenizing.dialect import ANSWER, ANSWERED, ASKED
from rlhfjax.data.tokenizing.omissions import BESIDE_CALL, INLINED, NO_CALLS, THINKING_OFF, holds, holds_calls
from rlhfjax.data.tokenizing.reasoning import THINK, ReplyParts, Tags, split_reasoning, with_content
from rlhfjax.data.tokenizing.templates import Template

REWRITTEN = "with a reply written as it would be sampled, not as the template rewrites it"
NO_REPLY = "leaves out the assistant's reply. Check --chat-template."


class Reply(NamedTuple):
    context: str
    text: str
    """Through the end of its turn."""


def sampled_reply(template: Template, history: Messages, message: Message, notes: set[str]) -> Reply:
    context = template.render(history, open_reply=True) if history else _first_header(template)
    tags, parts = template.dialect.tags, split_reasoning(message)
    if parts.answer.lstrip().startswith(THINK.open):
        notes.add("with reasoning that is never closed, and so is trained as the answer")
    if (parts.reasoning or parts.inline) and context.rstrip().endswith(tags.close):
        if parts.reasoning:
            notes.add(THINKING_OFF)
        message, parts = with_content(message, parts.answer), ReplyParts("", "", parts.answer)
    elif "reasoning_content" in message and not template.dialect.reads_reasoning_field:
        notes.add(INLINED)

    whole = template.render([*history, message])
    text = whole[len(context) :]
    if not (whole.startswith(context) and is_complete(text, message, parts) and _can_follow(context, text, tags)):
        text = _after(context, _written_alone(template, message, parts, notes), tags, notes)
        notes.add(REWRITTEN)
    if "tool_calls" in message and not holds(text, parts.answer):
        raise template.refuse(BESIDE_CALL)
    whole = context + text.removesuffix(template.dialect.ending.next_header)
    if PREFILL in message:
        context = os.path.commonprefix([whole, prefilled_prompt(template, history, message[PREFILL])])
    return Reply(context, whole[len(context) :])


def prefilled_prompt(template: Template, history: Messages, start: Message) -> str:
    """The prompt with the start of a reply, whose turn is left open."""
    if "tool_calls" in start:
        raise template.refuse("cannot continue a prompt that ends with a tool call. Add the tool's result.")
    content, tags = start["content"], template.dialect.tags
    if content.lstrip().startswith(THINK.open) and THINK.close not in content:
        context = template.render(history, open_reply=True)
        return context + (_without_opening(context, content, THINK) if _is_open(context, tags) else content)
    context, text = sampled_reply(template, history, start | {"content": content + ANSWER}, set())
    return context + text.rpartition(ANSWER)[0]


def is_complete(text: str, message: Message, parts: ReplyParts) -> bool:
    if "tool_calls" in message:
        return holds(text, parts.reasoning) and holds_calls(text, message)
    return holds(text, parts.reasoning, parts.answer)


def _is_open(context: str, tags: Tags) -> bool:
    return context.rstrip().endswith(tags.open)


def _can_follow(context: str, text: str, tags: Tags) -> bool:
    """A reasoning block that the prompt opens must be closed, and not opened again."""
    return not _is_open(context, tags) or (tags.close in text and not text.lstrip().startswith(tags.open))


def _first_header(template: Template) -> str:
    """The context of a reply that opens a conversation. Templates have no generation prompt for that."""
    dialect = template.dialect
    own_start = dialect.probe([ASKED, ANSWERED]).partition(ANSWER)[0].removeprefix(dialect.before_reply[0])
    return template.render([ANSWERED]).partition(ANSWER)[0].removesuffix(own_start)


def _written_alone(template: Template, message: Message, parts: ReplyParts, notes: set[str]) -> str:
    """The reply as the template writes it after a stand-in question, with whatever it strips put back."""
    dialect = template.dialect
    prompt, ends_as_sampled = dialect.before_reply
    if not ends_as_sampled:
        notes.add("with a generation prompt that the template does not write before a finished reply")

    def written(reply: Message) -> str:
        text = dialect.probe([ASKED, reply])
        return text[len(prompt) :] if text.startswith(prompt) else ""

    if dialect.reads_reasoning_field or not (parts.reasoning or parts.inline):
        text = written(message)
        if text and is_complete(text, message, parts):
            return text
    text = written(with_content(message, parts.answer and ANSWER))
    if not holds_calls(text, message):
        raise template.refuse(NO_CALLS)
    if "tool_calls" not in message and parts.answer and ANSWER not in text:
        raise template.refuse(NO_REPLY)
    if block := parts.block(dialect.tags):
        text = block + _without_empty_block(text, dialect.tags).lstrip().removeprefix(dialect.tags.open)
    return text.replace(ANSWER, parts.answer)


def _after(context: str, text: str, tags: Tags, notes: set[str]) -> str:
    """The rest of a reply, where the generation prompt has already written reasoning tags."""
    if context.rstrip().endswith(tags.close):
        text = _without_empty_block(text, tags)
        return text.removeprefix(context[len(context.rstrip()) :])
    if not _is_open(context, tags):
        return text
    if tags.close in text:
        return _without_opening(context, text, tags)
    notes.add("with no reasoning, so that the block that the template opens is trained empty")
    newline = "\n" if context.endswith("\n") else ""
    return newline + tags.close + 2 * newline + _without_opening(context, text, tags)


def _without_opening(context: str, text: str, tags: Tags) -> str:
    if not text.lstrip().startswith(tags.open):
        return text
    return text.lstrip().removeprefix(tags.open).removeprefix(context[len(context.rstrip()) :])


def _without_empty_block(text: str, tags: Tags) -> str:
    before, closed, after = text.partition(tags.close)
    return after if closed and before.strip() in ("", tags.open) else text
