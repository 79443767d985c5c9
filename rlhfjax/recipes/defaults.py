"""The settings that follow from the model and the data: whether it chats, and how long a response may be."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from rlhfjax.core.protocols import Policy
from rlhfjax.data.reading.columns import ChatOptions
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained

RESPONSE_TOKENS, EPISODE_TOKENS = 512, 2048
LEAST_SHARE_OF_CONTEXT = 1 / 16
"""One long prompt shortens every response, and may not take them below this."""


def uses_chat(options: ChatOptions, tokenizer: Any, eos_tokens: Collection[int]) -> bool:
    """Unless a flag says: whether this is a chat model, whose EOS ids hold its template's end of turn."""
    if options.chat is not None:
        return options.chat
    return Renderer.for_data(tokenizer, options).end_of_turn in eos_tokens


def ending_turns(model: Pretrained[Any], options: ChatOptions, others: Iterable[int] = ()) -> Pretrained[Any]:
    """The model, with its template's end of turn and `others` among the tokens that end a response."""
    return with_eos(model, (Renderer.for_data(model.tokenizer, options).end_of_turn, *others))


def with_eos(model: Pretrained[Any], more: Iterable[int | None]) -> Pretrained[Any]:
    if not isinstance(model.network, Policy):
        return model
    ids = (x for x in (*model.network.eos_tokens, *more) if x is not None and x < model.network.vocab_size)
    return dataclasses.replace(model, network=dataclasses.replace(model.network, eos_tokens=tuple(dict.fromkeys(ids))))


def response_tokens(settings: Any, positions: int, longest_prompt: int, wanted: int | None = None) -> int:
    """--max-new-tokens; or `wanted`, or else the usual length, within what the context has left."""
    if settings.max_new_tokens is not None:
        return int(settings.max_new_tokens)
    wanted = wanted or (EPISODE_TOKENS if getattr(settings, "has_episodes", False) else RESPONSE_TOKENS)
    wanted, left = max(wanted, settings.min_new_tokens), positions - longest_prompt
    require(
        left >= max(min(wanted, positions * LEAST_SHARE_OF_CONTEXT), settings.min_new_tokens),
        f"The longest prompt has {longest_prompt:,} tokens, which leaves a response too few of the model's "
        f"{positions:,} positions. Remove or shorten such prompts (in training and `eval`, --max-prompt-tokens cuts "
        "them), or give --max-new-tokens.",
    )
    # An environment may add to the prompt.
    return min(wanted, -(-left // 2) if getattr(settings, "environment", None) else left)
