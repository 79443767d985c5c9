"""Texts that end a turn, even if they span tokens. The token that completes one is the turn's last, and is trained."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from rlhfjax.errors import require
from rlhfjax.hub import Pretrained

PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True, kw_only=True)
class StopOptions:
    """Where a response ends, apart from its model's own end and its limit."""

    stop: tuple[str, ...] | None = None
    """Texts that end a response or a turn, such as '</answer>'. They stay in it."""

    def __post_init__(self) -> None:
        if self.stop is not None:
            object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
            require(all(self.stop), "--stop: an empty text would end every response at once.")


class StopTexts:
    """The sampler's `Stop`."""

    def __init__(self, vocabulary: "Vocabulary", texts: tuple[str, ...]) -> None:
        self._vocabulary, self._texts = vocabulary, texts
        self._longest = max(len(text.encode()) for text in texts)

    @cached_property
    def last_tokens(self) -> np.ndarray:
        """Those that hold a text, or begin with the end of one."""
        ends = tuple(text[start:] for text in self._texts for start in range(len(text)))
        whole = self._texts if all(map(str.isascii, self._texts)) else (*self._texts, PART_OF_A_CHARACTER)
        return np.array([x.startswith(ends) or any(text in x for text in whole) for x in self._vocabulary.texts])

    def is_met(self, turn: list[int]) -> bool:
        tail = turn[-self._longest - 1 :]  # a token has at least one byte
        before, now = self._vocabulary.decode([tail[:-1], tail])
        return any(now.rfind(text) > before.rfind(text) for text in self._texts)


class Vocabulary:
    def __init__(self, model: Pretrained[Any]) -> None:
        self._model = model
        self.stop = lru_cache(64)(self._stop)

    def _stop(self, texts: tuple[str, ...] | None) -> StopTexts | None:
        return StopTexts(self, texts) if texts else None

    @cached_property
    def texts(self) -> list[str]:
        return self.decode([[token] for token in range(self._model.network.vocab_size)])

    def decode(self, rows: list[list[int]]) -> list[str]:
        """SentencePiece drops a text's leading space, so each row is read after a letter."""
        tokenizer = self._model.tokenizer.backend_tokenizer
        lead = tokenizer.encode("a", add_special_tokens=False).ids
        alone, *texts = tokenizer.decode_batch([lead + row for row in ([], *rows)], skip_special_tokens=False)
        return [text[len(alone) :] for text in texts]
