"""From a text with trained stretches to tokens with a mask."""

from functools import cached_property, reduce
from itertools import chain, pairwise
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.tokenizing.conversations import Rendered
from rlhfjax.data.tokenizing.tokens import IDS_ONLY, feeds_encoder, leading_tokens, start_token

# Stands before a piece from the middle of a text, to take the space that SentencePiece puts before every text.
ANCHOR = "\0"


class Sequence(NamedTuple):
    tokens: list[int]
    trained: list[bool]

    @property
    def prompt_length(self) -> int:
        return self.trained.index(True) if True in self.trained else len(self.tokens)

    @property
    def completion_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class SequenceTokenizer:
    """Prompt and completion are tokenised together, unless an encoder reads the prompt."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.lead, self.apart = leading_tokens(tokenizer), feeds_encoder(tokenizer)
        self._bos, self._eos, self._eos_text = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.eos_token

    def __call__(self, texts: list[Rendered]) -> list[Sequence]:
        if not texts:
            return []
        if self.apart:
            return list(map(self._source_and_target, texts))
        encoded = self._tokenizer(list(map(self._closed, texts)), return_offsets_mapping=True, **IDS_ONLY)
        return list(map(self._sequence, texts, encoded["input_ids"], encoded["offset_mapping"]))

    @cached_property
    def _start(self) -> int:
        return start_token(self._tokenizer)

    def _source_and_target(self, rendered: Rendered) -> Sequence:
        """Each closed by one EOS. A decoder writes one reply, so earlier ones are part of the prompt."""
        split = rendered.trained[-1][0]
        halves = [text.rstrip().removesuffix(self._eos_text) for text in (rendered.text[:split], rendered.text[split:])]
        source, target = self._tokenizer(halves, verbose=False)["input_ids"]
        target = target if rendered.has_ended else target[:-1]
        return Sequence(source + target, [False] * len(source) + [True] * len(target))

    def _closed(self, rendered: Rendered) -> str:
        """Without the space that a template may put after its last EOS, which would earn it a second."""
        stripped = rendered.text.rstrip()
        return stripped if self._eos_text and stripped.endswith(self._eos_text) else rendered.text

    def _sequence(self, rendered: Rendered, tokens: list[int], offsets: list[tuple[int, int]]) -> Sequence:
        starts, ends = _columns(offsets)
        prompt_ends = [start for start, _ in rendered.trained if rendered.is_as_sampled]
        if breaks := [end for end in prompt_ends if _may_merge(rendered.text, end, starts, ends)]:
            tokens, offsets = self._in_pieces(self._closed(rendered), breaks)
            starts, ends = _columns(offsets)
        # In plain text, a token that straddles the boundary is trained: the completion could not be written without it.
        trained = reduce(or_, ((ends > start) & (starts < end) for start, end in rendered.trained)).tolist()
        if rendered.has_ended and self._eos is not None and not (tokens[-1:] == [self._eos] and trained[-1]):
            tokens, trained = [*tokens, self._eos], [*trained, True]
        if tokens[:1] == [self._bos] and len(tokens) > 1:
            trained[0] = False
        elif self.lead or trained[:1] == [True]:
            tokens, trained = [self._start, *tokens], [False, *trained]
        return Sequence(tokens, trained)

    def _in_pieces(self, text: str, breaks: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """So that a chat prompt ends in the tokens that sampling would give it."""
        bounds = list(pairwise([0, *breaks, len(text)]))
        pieces = [ANCHOR + text[start:end] if start else text[:end] for start, end in bounds]
        encoded = self._tokenizer(pieces, return_offsets_mapping=True, **IDS_ONLY)
        tokens, offsets = [], []
        for (start, _), ids, spans in zip(bounds, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            skipped = len(ANCHOR) if start else 0
            for token, (first, last) in zip(ids, spans, strict=True):
                if last > skipped or not start:
                    tokens.append(token)
                    offsets.append((start + first - skipped, start + last - skipped))
        return tokens, offsets


def _columns(offsets: list[tuple[int, int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(offsets), int).reshape(-1, 2).T


def _may_merge(text: str, end: int, starts: np.ndarray, ends: np.ndarray) -> bool:
    """Whether the text before `end` may have other tokens alone. How spaces are split depends on what follows them."""
    last = text[max(end - 2, 0) : end]
    return last.endswith(" ") or last.isspace() or bool(((starts < end) & (ends > end)).any())
