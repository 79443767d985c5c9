"""Harmony, the format of gpt-oss. A turn is several messages, each with a header that names its channel or a tool."""

import re
from typing import Any, NamedTuple

from rlhfjax.data.tokenizing.reasoning import THINK

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
_WITH_END = re.compile(r"(.*?)(<\|end\|>|<\|call\|>|<\|return\|>|<\|endoftext\|>|\Z)", re.DOTALL)
_HEADER_START = re.compile(r"\s*(?:<\|start\|>|<\|channel\|>|to=)")
# The template names a tool before the channel, and the model often does after it.
_RECIPIENT = re.compile(r"(?:^|\s)to=(?:functions\.)?([^\s<]*)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class Part(NamedTuple):
    """One message of a turn."""

    header: str
    body: str
    has_ended: bool

    @property
    def tool(self) -> str | None:
        found = _RECIPIENT.search(self.header)
        return found[1] if found else None

    @property
    def text(self) -> str:
        """As other models would write it, so that rewards and environments need not know of channels."""
        if self.tool is not None:
            return f"to={self.tool} {self.body}"
        if _ANALYSIS.search(self.header):
            return THINK.block(self.body) if self.has_ended else f"{THINK.open}\n{self.body}"
        return self.body


def parts_of(tokenizer: Any, tokens: list[int]) -> list[Part]:
    """The messages of a turn. There are none unless it has a channel's token, which other formats lack."""
    if tokenizer.backend_tokenizer.token_to_id(CHANNEL) not in tokens:
        return []
    parts = []
    for text, end in _WITH_END.findall(tokenizer.decode(tokens)):
        # A limit may cut a header short, and a prefilled reply has its first one in the prompt.
        header, _, body = text.partition(MESSAGE) if MESSAGE in text or _HEADER_START.match(text) else ("", "", text)
        parts += [Part(header, body, bool(end))] if text else []
    return parts


def as_text(parts: list[Part]) -> str:
    texts = [part.text for part in parts if part.text]
    return "".join(x if x.endswith("\n") else f"{x}\n\n" for x in texts[:-1]) + "".join(texts[-1:])
