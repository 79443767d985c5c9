"""The tokens between two turns of an episode. They are encoded alone, so that no sampled token is ever touched."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.dialect import ANSWER, ANSWERED, ASKED, first_piece, shared_start
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import PromptTokenizer
from rlhfjax.errors import UserError, require

CUT_NOTICE = " [cut]"
MOST_CHARACTERS_PER_TOKEN = 64
_SEAM = "Zqseam7qZ"
"""Text is encoded in pieces that end here. So a special token's text, with a seam inside it, stays text."""


class ObservationEncoder:
    def __init__(self, tokenizer: Any, renderer: Renderer, eos_tokens: Collection[int], limit: int | None) -> None:
        self._tokenizer, self._renderer, self._limit = tokenizer, renderer, limit
        self._ends = {token for token in (*eos_tokens, tokenizer.eos_token_id) if token is not None}
        added = tokenizer.added_tokens_decoder.values()
        tags = {x.content for x in added if len(x.content) > 1 and (x.special or x.content[0] in "<[")}
        self._tag_starts = re.compile(f"(?={'|'.join(map(re.escape, tags)) or '(?!)'})(.)", re.DOTALL)

    def shortened(self, text: str) -> tuple[str, bool]:
        """Within the limit on one observation, and whether it had to be cut."""
        if self._limit is None:
            return text.encode(errors="replace").decode(), False
        kept = text[: self._limit * MOST_CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
        offsets = self._tokenizer(
            kept, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        kept = kept[: offsets[self._limit][0]] if len(offsets) > self._limit else kept
        return (kept + CUT_NOTICE, True) if len(kept) < len(text) else (kept, False)

    def of_text(self, text: str) -> list[int]:
        """For an episode with no chat template."""
        return self._encoded(self._as_text(text))

    def of_prompt(self, messages: Messages, index: int, text: str, options: dict[str, Any]) -> list[int]:
        """A chat prompt, with `text` added to the message at `index`."""
        longer = [m | {"content": m["content"] + self._as_text(text) * (i == index)} for i, m in enumerate(messages)]
        return self._of_rendered(self._renderer.prompt("An episode", longer, options))

    def of_chat(self, messages: Messages, options: dict[str, Any]) -> list[int]:
        """A chat prompt in which only the assistant's messages can hold special tokens."""
        as_text = [m if m["role"] == "assistant" else m | {"content": self._as_text(m["content"])} for m in messages]
        return self._of_rendered(self._renderer.next_turn("The request", as_text, options))

    def of_opening(self, text: str) -> list[int]:
        """The start of a reply, with its special tokens."""
        return self._encoded(text)

    def _of_rendered(self, text: str) -> list[int]:
        start, _, rest = text.partition(_SEAM)
        return PromptTokenizer(self._tokenizer)([start])[0] + self._encoded(rest)

    def of_messages(self, messages: Messages, calls: int, last_token: int, options: dict[str, Any]) -> list[int]:
        """All that the template writes from the end of a turn to the start of the next.

        Args:
            messages: the observation.
            calls: how many tools that turn called.
            last_token: the turn's. If that does not close it, the template's end-of-turn token comes first.
            options: the template's.
        """
        messages = [m | {key: self._as_text(m[key]) for key in ("content", "name") if key in m} for m in messages]
        own_end, text = self._after_turn(messages, calls, options)
        places = map(text.find, self._tokenizer.convert_ids_to_tokens(sorted({*self._ends, *self._closer})))
        start = min((place for place in places if place >= 0), default=len(text) + 1)
        shared = shared_start(own_end, text)
        if start > len(shared):  # the template closes a turn with no token of its own
            return self._encoded(text.removeprefix(shared) if messages[0]["role"] == "tool" else text)
        ids = self._encoded(text[start:])
        is_closed = last_token == ids[0] or (last_token in self._ends and ids[0] in self._closer)
        return ids[1:] if is_closed else ids

    @cached_property
    def _closer(self) -> set[int]:
        """The template's end-of-turn token, if it has one. For a base model it may be no EOS."""
        own_end, text = (x.lstrip() for x in self._after_turn([ASKED], 0, {}))
        token = self._tokenizer.get_added_vocab().get(piece := first_piece(text))
        return {token} if token is not None and (token in self._ends or own_end.startswith(piece)) else set()

    def _after_turn(self, messages: Messages, calls: int, options: dict[str, Any]) -> tuple[str, str]:
        """What follows a stand-in turn's last word: when it ends the chat, and when these messages come next."""
        names = [m.get("name", "tool") for m in messages if m["role"] == "tool"]
        turns: list[Any] = [ANSWERED]
        for count in sorted({1, max(calls, 1)}) if names else ():  # some templates take only one call in a turn
            functions = [{"name": name, "arguments": {"key": "value"}} for name in (names * count)[:count]]
            functions[-1]["arguments"] = {"key": ANSWER}
            called = [{"type": "function", "function": function} for function in functions]
            turns.insert(0, {"role": "assistant", "content": "", "tool_calls": called})
        for turn in turns:
            try:
                alone = self._renderer.conversation("An episode", [ASKED, turn], options)
                whole = self._renderer.prompt("An episode", [ASKED, turn, *messages], options)
            except UserError:
                if turn is ANSWERED:
                    raise
            else:
                if ANSWER in whole:
                    return alone.partition(ANSWER)[2], whole.partition(ANSWER)[2]
        raise UserError("The chat template leaves earlier replies out, so it cannot continue an episode.")

    def check(self, role: str, options: dict[str, Any]) -> None:
        _, text = self._after_turn([{"role": role, "content": _SEAM}], 1, options)
        require(_SEAM in text, f"The chat template leaves out {role} messages. Pass a --chat-template that has them.")

    def _as_text(self, text: str) -> str:
        return self._tag_starts.sub(rf"\1{_SEAM}", text.encode(errors="replace").decode())

    def _encoded(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so each piece is encoded after a newline that is then dropped."""
        pieces = text.split(_SEAM)
        texts = ["\n", *pieces, *(f"\n{piece}" for piece in pieces)]
        lead, *rows = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        pairs = zip(rows, rows[len(pieces) :], strict=False)
        return [token for alone, led in pairs for token in (led[len(lead) :] if led[: len(lead)] == lead else alone)]
