"""Shortening a chat prompt so that it stays a well-formed chat with its system message."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

from rlhfjax.data.reading.messages import SYSTEM_ROLES, Messages
from rlhfjax.data.tokenizing.tokens import IDS_ONLY

SHORTENED = "with the prompt shortened, and its system message kept"
TOO_LONG = "dropped with a prompt that no shortening would fit"


def shortened(
    tokenizer: Any, messages: Messages, length: int, limit: int, measure: Callable[[Messages], int], keep_start: bool
) -> Messages | None:
    """Drops the oldest exchanges, and then text from the longest user or tool message. None if that is not enough.

    Args:
        tokenizer: the model's.
        messages: the prompt.
        length: its number of tokens.
        limit: the most that it may have.
        measure: counts the tokens of a prompt.
        keep_start: whether a message keeps its start rather than its end.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"][1:]
    if starts and length > limit:
        whole = messages

        @cache
        def from_turn(start: int) -> Messages:
            return [m for index, m in enumerate(whole) if index >= start or m["role"] in SYSTEM_ROLES]

        first_to_fit = bisect_left(starts[:-1], True, key=lambda start: measure(from_turn(start)) <= limit)
        messages = from_turn(starts[first_to_fit])
        length = measure(messages)
    while length > limit:
        requests = [index for index, message in enumerate(messages) if message["role"] in ("user", "tool")]
        if not requests:
            return None
        longest = max(requests, key=lambda index: len(messages[index]["content"]))
        content = messages[longest]["content"]
        text = _without_tokens(tokenizer, content, length - limit, keep_start, shares=len(requests) > 1)
        if not 0 < len(text) < len(content):
            return None
        messages = [m | {"content": text} if index == longest else m for index, m in enumerate(messages)]
        length = measure(messages)
    return messages


def _without_tokens(tokenizer: Any, text: str, excess: int, keep_start: bool, shares: bool) -> str:
    """A message that `shares` the cut with others gives up at most half of itself at a time."""
    offsets = tokenizer(text, return_offsets_mapping=True, **IDS_ONLY)["offset_mapping"]
    kept = max(len(offsets) - excess, len(offsets) // 2 if shares else 0)
    if kept <= 0:
        return ""
    # A character can be several tokens, and then goes whole.
    return text[: offsets[kept][0]].rstrip() if keep_start else text[offsets[-kept - 1][1] :].lstrip()
