"""From text to token ids: one BOS, one EOS, and cuts that spare what matters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhfjax.errors import require

IDS_ONLY = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


def start_token(tokenizer: Any) -> int:
    """What stands before a text that has no prompt, so that its first token can be predicted."""
    token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    require(token is not None, "The tokenizer has no BOS or EOS token to stand for an empty prompt.")
    return token


def leading_tokens(tokenizer: Any) -> list[int]:
    """The BOS, if this tokenizer starts every text with one."""
    return [tokenizer.bos_token_id] if tokenizer.encode("a")[0] == tokenizer.bos_token_id else []


def feeds_encoder(tokenizer: Any) -> bool:
    """An encoder-decoder's tokenizer has no BOS, and closes every text with EOS. A prompt then needs that EOS too."""
    return tokenizer.bos_token_id is None and tokenizer.encode("a")[-1] == tokenizer.eos_token_id


def markers(tokenizer: Any) -> dict[int, str]:
    """The special tokens, which a reward never sees. That for unknown text stands for something, and stays."""
    special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return {number: text for number, text in special.items() if number != unknown_token(tokenizer)}


def unknown_token(tokenizer: Any) -> int | None:
    return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id


class PromptTokenizer:
    """A prompt's ids as sampling takes them, which are never empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lead, self._closing = leading_tokens(tokenizer), [tokenizer.eos_token_id] * feeds_encoder(tokenizer)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        lead, closing, prompts = self._lead, self._closing, []
        for ids in self._tokenizer(list(texts), **IDS_ONLY)["input_ids"]:
            ids = ids if ids[: len(lead)] == lead else lead + ids
            prompts.append((ids if ids[-1:] == closing else ids + closing) or [start_token(self._tokenizer)])
        return prompts

    def cut(self, ids: list[int], limit: int, keep_start: bool) -> list[int]:
        if keep_start and len(ids) > limit:
            return ids[: limit - len(self._closing)] + self._closing
        return keep_end(ids, limit, len(self._lead))


def special_counts(tokenizer: Any) -> tuple[int, int]:
    """How many special tokens the tokenizer puts before a text, and after it."""
    special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return special.index(0), special[::-1].index(0)


def keep_end(ids: list[Any], limit: int, lead: int) -> list[Any]:
    """At most `limit` entries: the first `lead`, which are special tokens, and then the last ones."""
    lead = min(lead, limit - 1)
    return ids if len(ids) <= limit else ids[:lead] + ids[len(ids) - (limit - lead) :]


def pad(rows: Sequence[Sequence[Any]], width: int, dtype: type = np.int32) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one right-padded array, and its mask, which comes from their lengths."""
    mask = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    padded: np.ndarray = np.zeros(mask.shape, dtype)
    padded[mask] = np.concatenate(rows)
    return padded, mask
