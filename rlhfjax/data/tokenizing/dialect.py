"""What one chat template reads and writes, learnt by rendering a few made-up conversations."""

import os
import re
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from rlhfjax.data.reading.messages import Message, Messages
from rlhfjax.data.reading.tools import as_json
from rlhfjax.data.tokenizing.reasoning import KNOWN_TAGS, THINK, Tags, split_reasoning, with_content

Span = tuple[int, int]
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# Texts that no template writes or treats specially.
QUESTION, ANSWER, REASONING, TOOL, RESULT = (f"Zq{name}qZ" for name in ("ask", "say", "why", "tool", "got"))
ASKED, ANSWERED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
CALL = {"type": "function", "function": {"name": TOOL, "arguments": {"key": "value"}}}
_REASONED = dict.fromkeys(REASONING_FIELDS, REASONING)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|.", re.DOTALL)


def first_piece(text: str) -> str:
    """The tag that the text starts with, or else its first character."""
    return found[0] if (found := _PIECE.match(text)) else ""


def shared_start(one: str, other: str) -> str:
    """Never ends inside a tag: <|end|> and <|eot|> share nothing."""
    pieces: Any = [_PIECE.findall(one), _PIECE.findall(other)]
    return "".join(os.path.commonprefix(pieces))


class Ending(NamedTuple):
    """What a template writes after the text of the last reply."""

    turn: str
    """The end-of-turn token, with the space around it."""
    conversation: str = ""
    """What follows that only at the end of a conversation, such as an EOS."""
    next_header: str = ""
    """A generation prompt that the template adds without being asked."""


class CallForm(NamedTuple):
    has_json_text: bool = False
    """Whether the arguments go to the template as JSON text rather than as a dictionary."""
    omits_empty_content: bool = False


class Dialect:
    def __init__(self, source: str, variables: dict[str, Any], has_tools: bool) -> None:
        self.source = source
        self._variables = variables | {"tools": _TOOLS if has_tools else None}
        self.tags: Tags = next((tags for tags in KNOWN_TAGS if tags.close in source or tags.open in source), THINK)
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None

    def render(
        self, messages: Messages, open_reply: bool, options: dict[str, Any], with_spans: bool
    ) -> tuple[str, list[Span]]:
        """The text with a row's `options` and, if asked for, what stands between the template's generation markers."""
        if options.get("tools") and self._needs_descriptions:
            options = options | {"tools": list(map(_with_description, options["tools"]))}
        return self._run(self._translated(messages), open_reply, options, with_spans)

    def probe(self, messages: Messages, open_reply: bool = False) -> str:
        """Rendered with none of a row's own tools or documents. It is empty if the template fails."""
        return self._try(self._translated(messages), open_reply)

    def has_written(self, text: str) -> bool:
        """Whether the text opens with one of the template's tags, or has the step from a question to its reply."""
        opening, _, step = (part.strip() for part in self.before_reply[0].partition(QUESTION))
        has_step = step in text if _TAG.search(step) else bool(step) and text.rstrip().endswith(step)
        return has_step or text.lstrip().startswith(tuple(_TAG.findall(opening)))

    def _run(
        self, messages: Messages, open_reply: bool, options: dict[str, Any], with_spans: bool
    ) -> tuple[str, list[Span]]:
        texts, spans = render_jinja_template(
            [messages],
            chat_template=self.source,
            add_generation_prompt=open_reply,
            return_assistant_tokens_mask=with_spans,
            **self._variables | options,
        )
        return texts[0], spans[0] if with_spans else []

    def _try(self, messages: Messages, open_reply: bool = False, **options: Any) -> str:
        try:
            return self._run(messages, open_reply, options, with_spans=False)[0]
        except TEMPLATE_ERRORS:
            return ""

    def _try_reply(self, **fields: Any) -> str:
        return self._try(self._typed([ASKED, ANSWERED | fields]))

    def _translated(self, messages: Messages) -> Messages:
        """The messages in the form that this template reads."""
        translated: Messages = []
        unanswered: list[dict[str, Any]] = []
        for number, message in enumerate(messages):
            role = message["role"]
            if role == "assistant" and (len(message) > 2 or THINK.close in message["content"]):
                message = self._reply(message, number)
                unanswered = list(message.get("tool_calls", ()))
            elif role == "tool":
                message = _linked(message, unanswered)
            elif role == "developer" and not self._knows_developer:
                follows_system = translated and translated[-1]["role"] == "system"
                before = translated.pop()["content"] + "\n\n" if follows_system else ""
                message = {"role": "system", "content": before + message["content"]}
            translated.append(message)
        return self._typed(translated)

    def _typed(self, messages: Messages) -> Messages:
        return _as_parts(messages) if self._needs_parts else messages

    def _reply(self, message: Message, number: int) -> Message:
        parts = split_reasoning(message)
        if parts.reasoning and parts.answer and "tool_calls" in message and self._takes_one_text_before_calls:
            message = message | {"content": "", "reasoning_content": f"{parts.reasoning}\n\n{parts.answer}"}
            parts = split_reasoning(message)
        reply = {"role": "assistant", "content": message["content"]}
        if "reasoning_content" in message or (parts.inline and not self._reads_inline_reasoning):
            if self.reads_reasoning_field or ("tool_calls" in message and self._reads_reasoning_before_calls):
                fields = dict.fromkeys(REASONING_FIELDS, parts.reasoning) if parts.reasoning else {}
                reply = with_content(reply, parts.answer) | fields
            else:
                reply["content"] = ("" if self.skips_reasoning else parts.block(self.tags)) + parts.answer
        return _with_calls(reply, message["tool_calls"], self._call_form, number) if "tool_calls" in message else reply

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of vision models read only lists of typed parts."""
        return QUESTION not in self._try([ASKED], True) and QUESTION in self._try(_as_parts([ASKED]), True)

    @cached_property
    def _with_reasoning_field(self) -> str:
        return self._try_reply(**_REASONED)

    @property
    def reads_reasoning_field(self) -> bool:
        return REASONING in self._with_reasoning_field

    @cached_property
    def _reads_reasoning_before_calls(self) -> bool:
        call = _with_calls(ANSWERED | {"content": ""}, [CALL], self._call_form, 1)
        return REASONING in self._try(self._typed([ASKED, call | {"reasoning_content": REASONING}]))

    @cached_property
    def _takes_one_text_before_calls(self) -> bool:
        """gpt-oss's writes either reasoning or content there, both as analysis, though its model may write both."""
        call = _with_calls(ANSWERED, [CALL], self._call_form, 1)
        return bool(self._try_reply(**call)) and not self._try_reply(**call, **_REASONED)

    @cached_property
    def _needs_descriptions(self) -> bool:
        bare = {"type": "function", "function": {"name": TOOL, "parameters": _PARAMETERS}}
        return not self._try(self._typed([ASKED]), True, tools=[bare])

    @cached_property
    def _reads_inline_reasoning(self) -> bool:
        """Whether <think> tags in the content are best left there."""
        if not self.reads_reasoning_field:
            return self.tags == THINK and not self.skips_reasoning
        text = self._try_reply(content=THINK.block(REASONING) + ANSWER)
        return REASONING in text and text.count(THINK.close) == self._with_reasoning_field.count(THINK.close)

    @cached_property
    def opening(self) -> str:
        """The prompt for ASKED."""
        return self.probe([ASKED], True)

    @property
    def skips_reasoning(self) -> bool:
        return self.opening.rstrip().endswith(self.tags.close)

    @cached_property
    def _call_form(self) -> CallForm:
        for form in (CallForm(has_text, omits) for omits in (False, True) for has_text in (False, True)):
            call = _with_calls(ANSWERED | {"content": ""}, [CALL], form, 1)
            written = self._try(self._typed([ASKED, call])).partition(QUESTION)[2]
            is_python_repr = "{'key': 'value'}" in written
            if TOOL in written and "value" in written and not is_python_repr:
                return form
        return CallForm()

    @cached_property
    def shows_tools(self) -> bool:
        return TOOL in self.opening

    @cached_property
    def has_markers(self) -> bool:
        """Whether it has {% generation %} markers, and keeps tool results outside them."""
        if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source):
            return False
        called: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        turns: Messages = [ASKED, called, {"role": "tool", "content": RESULT}, ANSWERED]
        try:
            text, spans = self.render(turns, False, {}, with_spans=True)
        except TEMPLATE_ERRORS:
            return True
        return not any(RESULT in text[start:end] for start, end in spans)

    @cached_property
    def ending(self) -> Ending:
        last = self.probe([ASKED, ANSWERED]).partition(ANSWER)[2]
        shared = shared_start(last, self.probe([ASKED, ANSWERED, ASKED], True).partition(ANSWER)[2])
        if shared == last or not shared.strip():
            return Ending(last)
        rest = last.lstrip().removeprefix(first_piece(last.lstrip())).lstrip()
        if rest and self.opening.endswith(rest):
            return Ending(last.removesuffix(rest), next_header=rest)
        return Ending(shared, conversation=last.removeprefix(shared))

    @cached_property
    def before_reply(self) -> tuple[str, bool]:
        """The prompt's share of a rendering of ASKED and a reply; and whether it ends as the generation prompt does.

        A reasoning tag at the end of the generation prompt is left to the reply.
        """
        opened, closed = map(re.escape, self.tags)
        prompt = re.sub(rf"({opened}\s*)?({closed}\s*)?\Z", "", self.opening)
        head = self.probe([ASKED, ANSWERED]).partition(ANSWER)[0]
        if head.startswith(prompt):
            return prompt, True
        # The template writes the last question differently, so look for the header that follows it.
        header, after_question = prompt.rpartition(QUESTION)[2], max(head.rfind(QUESTION), 0)
        for ending in (header[start:] for start in range(len(header.rstrip()) - 3)):
            if (found := head.find(ending, after_question)) >= 0:
                return head[: found + len(ending)], True
        return shared_start(prompt, head), False


def _as_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message.get("content", "")}]} for message in messages]


def _with_description(tool: Any) -> Any:
    is_function = isinstance(tool, dict) and isinstance(tool.get("function"), dict)
    return tool | {"function": {"description": ""} | tool["function"]} if is_function else tool


def _with_calls(reply: Message, calls: list[dict[str, Any]], form: CallForm, number: int) -> Message:
    written = []
    for index, call in enumerate(calls):
        function = call["function"]
        if form.has_json_text and not isinstance(function["arguments"], str):
            function = function | {"arguments": as_json(function["arguments"])}
        # Mistral's templates want an id of nine letters or digits.
        written.append({"id": f"c{number:04}{index:04}"} | call | {"function": function})
    is_omitted = form.omits_empty_content and not reply["content"]
    return {key: value for key, value in reply.items() if key != "content" or not is_omitted} | {"tool_calls": written}


def _linked(result: Message, unanswered: list[dict[str, Any]]) -> Message:
    """The result with the id and the name of its call, which is the first that it can be the answer to."""
    for index, call in enumerate(unanswered):
        link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
        if all(result.get(key, value) == value for key, value in link.items()):
            del unanswered[index]
            return result | link
    return result
