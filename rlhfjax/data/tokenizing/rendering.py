"""From examples to the text that the model sees, with the trained parts marked."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhfjax.data.reading.columns import ChatOptions
from rlhfjax.data.reading.messages import UNTRAINED, Content, Messages, as_messages
from rlhfjax.data.reading.shapes import AFTER_LAST_REPLY
from rlhfjax.data.tokenizing.conversations import Rendered, in_one_text, render_replies
from rlhfjax.data.tokenizing.omissions import omissions, refuse_skipped, unused_options
from rlhfjax.data.tokenizing.reasoning import split_reasoning
from rlhfjax.data.tokenizing.replies import prefilled_prompt
from rlhfjax.data.tokenizing.templates import Options, Template, Templates
from rlhfjax.data.tokenizing.tokens import unknown_token
from rlhfjax.errors import UserError, first_line

THINKING_SWITCHES = ("enable_thinking", "thinking")
ROLE_TAG = r"<\|\w+\|>"  # which is no token if --chat-template comes from another model


class Renderer:
    """Each method takes the row's place, for errors, and its template options, which override the renderer's own.

    Given a set of `notes`, a method checks its text against the row, and adds a note for each thing that differs.
    """

    def __init__(
        self, tokenizer: Any, template_file: str | None = None, options: Options | None = None, chat: bool = False
    ) -> None:
        self._chat = chat
        self._tokenizer, self._options, self._templates = tokenizer, options or {}, Templates(tokenizer)
        if template_file is not None and re.search(r"\{[{%]", str(template_file)):  # as recipe files give it
            tokenizer.chat_template = template_file
        elif template_file is not None:
            try:
                tokenizer.chat_template = Path(template_file).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(f"Cannot read --chat-template {template_file}: {first_line(error)}") from error

    @classmethod
    def for_data(cls, tokenizer: Any, options: ChatOptions) -> "Renderer":
        return cls(tokenizer, options.chat_template, options.template_options(), bool(options.chat))

    @property
    def end_of_turn(self) -> int | None:
        """The added token with which the template closes a reply, if the tokenizer has a template and it does."""
        if not self._tokenizer.chat_template:
            return None
        try:
            closing = self._template("The model").dialect.ending.turn
        except UserError:
            return None
        added = {number for text, number in self._tokenizer.get_added_vocab().items() if text.strip()}
        added.discard(unknown_token(self._tokenizer))
        # Command R closes the response, and then the turn.
        return next((t for t in self._tokenizer.encode(closing, add_special_tokens=False)[::-1] if t in added), None)

    def wraps(self, prompt: str, notes: set[str], has_tools: bool = False) -> bool:
        """Whether a plain prompt becomes a user's message: with --chat or with tools, and only once."""
        if not (self._chat or has_tools):
            return False
        is_written = self._template("The prompt", {"tools": None}).dialect.has_written(prompt)
        if is_written:
            notes.add("with the template's markers already, and so left as they are")
        return not is_written

    def with_thinking(self, where: str, replies: Messages, options: Options, notes: set[str]) -> Options:
        """The row's options. If a reply has reasoning, thinking is on in them, unless the user turned it off."""
        given = self._options | options
        trained = (reply for reply in replies if reply["role"] == "assistant" and UNTRAINED not in reply)
        is_off = not all(given.get(name, True) for name in THINKING_SWITCHES)
        if is_off or not any(split_reasoning(reply).reasoning for reply in trained):
            return options
        default = self._templates.for_row(where, {})
        for name in THINKING_SWITCHES:
            if self._templates.for_row(where, {name: True}).dialect.opening != default.dialect.opening:
                if name not in given:
                    notes.add("with thinking turned on, as a reply has reasoning")
                return options if name in given else options | {name: True}
        if (
            default.dialect.skips_reasoning
            and (template := self._templates.for_row(where, given)).dialect.skips_reasoning
        ):
            remedy = "Turn it on with --chat-template-kwargs, or pass enable_thinking there as false to leave that out."
            raise template.refuse(f"has thinking off, and this reply has reasoning. {remedy}")
        return options

    def prompt(self, where: str, prompt: Content, options: Options | None = None, notes: set[str] | None = None) -> str:
        """The text that sampling sees. Plain text may become a user's message. A prefilled reply is left open."""
        if isinstance(prompt, str):
            if not self.wraps(prompt, set()):
                return prompt
            prompt = as_messages(prompt, "user")
        template = self._template(where, options, notes)
        is_prefilled = bool(prompt) and prompt[-1]["role"] == "assistant"
        history = prompt[:-1] if is_prefilled else prompt
        text = prefilled_prompt(template, history, prompt[-1]) if is_prefilled else template.render(history, True)
        if notes is not None:
            notes |= omissions(template, history, text, True) | ({"with a prefilled reply"} if is_prefilled else set())
        return text

    def next_turn(self, where: str, messages: Messages, options: Options) -> str:
        """As `prompt`, but a last message of the assistant is a whole turn, and a new one begins."""
        return self._template(where, options).render(messages, True)

    def check_shown(self, where: str, messages: Messages, options: Options, start: int = 0) -> None:
        """Refuses if `next_turn` would leave out a message or a call, from `start` on."""
        refuse_skipped(self._template(where, options), messages, start)

    def conversation(
        self, where: str, messages: Messages, options: Options | None = None, notes: set[str] | None = None
    ) -> str:
        """The whole conversation as the template writes it, with no generation prompt."""
        template = self._template(where, options, notes)
        text = template.render(messages)
        if notes is not None:
            notes |= omissions(template, messages, text, False)
        return text

    def sequences(
        self, where: str, prompt: Content, completion: Content, options: Options | None, notes: set[str]
    ) -> list[Rendered]:
        """Each reply after the context that sampling would give it, in as few texts as the template allows."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return [Rendered(prompt + completion, [(len(prompt), len(prompt) + len(completion))])]
        assert isinstance(prompt, list) and isinstance(completion, list)
        turns = [(i, message) for i, message in enumerate(completion, len(prompt)) if message["role"] == "assistant"]
        if not turns:
            raise UserError(f"{where}: the completion has no assistant message to train on. Remove the row.")
        replies = [index for index, message in turns if UNTRAINED not in message]
        if not replies:
            return []
        if replies[-1] < len(prompt) + len(completion) - 1:
            notes.add(AFTER_LAST_REPLY)
        if len(replies) < len(turns):
            notes.add("with a reply flagged as not to be trained")
        messages = (prompt + completion)[: replies[-1] + 1]
        return render_replies(self._template(where, options, notes), messages, replies, self._added_tokens, notes)

    def joined(
        self,
        where: str,
        prompt: Content,
        completion: Content,
        options: Options | None = None,
        notes: set[str] | None = None,
    ) -> Rendered:
        """As `sequences`, but always one text. It has nothing trained if every reply is flagged as untrained."""
        notes = set() if notes is None else notes
        texts = self.sequences(where, prompt, completion, options, notes)
        if len(texts) == 1:
            return texts[0]
        assert isinstance(prompt, list) and isinstance(completion, list)
        if not texts:
            return Rendered(self.conversation(where, prompt + completion, options), [])
        notes.add("with earlier replies kept as they were sampled, though the template rewrites history")
        return in_one_text(self._template(where, options), prompt + completion, texts)

    def _template(self, where: str, options: Options | None = None, notes: set[str] | None = None) -> Template:
        template = self._templates.for_row(where, self._options | (options or {}))
        if notes is not None:
            notes |= unused_options(template)
        return template

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join([*map(re.escape, tokens), ROLE_TAG])})")
