"""The text that a reward model reads. Training and rollouts both get it here, and the tokenizer records its form."""

import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

from rlhfjax.data.reading.messages import Content, Messages, as_messages
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.templates import PLAIN_TEMPLATE
from rlhfjax.data.tokenizing.tokens import markers, start_token
from rlhfjax.errors import require

RewardText = Literal["chat", "joined", "stripped"]
REWARD_TEXT_KEY = "rlhfjax_reward_text"
"""In tokenizer_config.json, which both a model's export and an adapter's have."""


def check_reward_text(form: str | None) -> None:
    known = get_args(RewardText)
    require(form is None or form in known, f"--reward-text must be one of {', '.join(known)}, not {form!r}.")


class RewardFormat:
    """chat: the messages through the model's own template. joined: the prompt's text and then the response's.

    stripped: the prompt as the policy's template wrote it and then the response, without any special token.
    """

    def __init__(self, tokenizer: Any, form: RewardText) -> None:
        self.form, self._tokenizer, self._renderer = form, tokenizer, Renderer(tokenizer)
        tokenizer.init_kwargs[REWARD_TEXT_KEY] = form
        ends = tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token
        self._ends, self._special = (_any_of(texts) for texts in (ends, markers(tokenizer).values()))

    def text(
        self,
        where: str,
        prompt: Content,
        reply: Content,
        options: dict[str, Any] | None = None,
        notes: set[str] | None = None,
    ) -> str:
        """Of the template's `options`, only the tools belong to the conversation. The rest steer sampling.

        With `notes`, what the template leaves out is noted there or refused.
        """
        if self.form == "chat":
            tools = {name: value for name, value in (options or {}).items() if name == "tools"}
            return self._renderer.conversation(where, _conversation(prompt, reply), tools, notes)
        if self.form == "joined":
            messages = (message for side in (prompt, reply) if isinstance(side, list) for message in side)
            if notes is not None and any(message.keys() & {"tool_calls", "reasoning_content"} for message in messages):
                notes.add("with tool calls or a field of reasoning that --reward-text joined leaves out")
            return self._ends.sub("", _contents(prompt) + _contents(reply))
        if isinstance(prompt, str) and isinstance(reply, str):
            return prompt + reply
        chat = _conversation(prompt, reply)
        last = max(i for i, message in enumerate(chat) if message["role"] == "assistant")
        whole, answer = self._renderer.conversation(where, chat[: last + 1], None, notes), chat[last]["content"].strip()
        end = whole.rfind(answer)
        return self._special.sub("", whole if end < 0 else whole[: end + len(answer)])

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Uncut, and never empty. A model's own template writes the special tokens that it wants."""
        is_complete = self.form == "chat" and self._tokenizer.chat_template != PLAIN_TEMPLATE
        tokenizer, rows = self._tokenizer, []
        adds_special = not is_complete or tokenizer.cls_token is not None
        for ids in tokenizer(list(texts), add_special_tokens=adds_special, verbose=False)["input_ids"]:
            while ids and ids[-1] == tokenizer.pad_token_id:  # transformers would score the token before these
                ids.pop()
            doubled = ids[:2] == [tokenizer.bos_token_id] * 2  # by a chat template and by the tokenizer
            rows.append(ids[doubled:] or [start_token(tokenizer)])
        return rows


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, filter(None, texts))))


def _contents(content: Content) -> str:
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)


def as_chat(prompt: Content) -> Messages:
    return as_messages(prompt, "user") if prompt else []


def _conversation(prompt: Content, reply: Content) -> Messages:
    given, added = as_chat(prompt), as_messages(reply, "assistant")
    if given and given[-1]["role"] == added[0]["role"] == "assistant":  # the reply was prefilled
        return [*given[:-1], added[0] | {"content": given[-1]["content"] + added[0]["content"]}, *added[1:]]
    return given + added
