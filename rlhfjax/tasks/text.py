"""Between text and the arrays of a rollout."""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from itertools import starmap
from typing import Any

import jax.numpy as jnp
from tokenizers.decoders import DecodeStream

from rlhfjax.data.reading.messages import Messages, read_messages
from rlhfjax.data.reading.tools import MalformedError
from rlhfjax.data.tokenizing import harmony
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import PromptTokenizer, feeds_encoder, markers, pad
from rlhfjax.errors import UserError, require
from rlhfjax.hub import Pretrained
from rlhfjax.models import Policy, Prompts, Responses
from rlhfjax.parallel import to_host
from rlhfjax.rewards.responses import Sampled, Texts
from rlhfjax.sampling import Trajectory

TokenIds = tuple[list[int], list[int]]
"""Of a prompt and its response."""


def encode_prompts(tokenizer: Any, texts: Sequence[str | Messages], width: int, *, keep_start: bool = False) -> Prompts:
    """Prompts `[len(texts), width]`. One `width` means one compilation.

    A text stays as it is, and a longer one keeps its end, or its start. A list of messages goes through the tokenizer's
    chat template, and is refused if it is longer.
    """
    require(len(texts) and not isinstance(texts, str), "Prompts must be a list of one or more texts or chats.")
    tokenize, renderer = PromptTokenizer(tokenizer), Renderer(tokenizer)

    def encoded(index: int, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return tokenize.cut(tokenize([prompt])[0], width, keep_start)
        require(isinstance(prompt, list), f"Prompt {index} must be a text, or a list of messages.")
        try:
            [ids] = tokenize([renderer.prompt(f"Prompt {index}", read_messages(prompt, set()))])
        except MalformedError as error:
            raise UserError(f"Prompt {index} {error}") from None
        require(len(ids) <= width, f"Prompt {index} is a chat of {len(ids)} tokens. Give a width of that or more.")
        return ids

    return Prompts(*map(jnp.asarray, pad(list(starmap(encoded, enumerate(texts))), width)))


def decode_rollout(tokenizer: Any, rollout: Responses) -> tuple[list[str], list[str]]:
    """This host's prompts as the model saw them, and the responses without special tokens."""
    arrays = to_host((rollout.prompts.tokens, rollout.prompts.mask, rollout.tokens, rollout.lengths))
    rows = [(prompt[real].tolist(), x[:length].tolist()) for prompt, real, x, length in zip(*arrays, strict=True)]
    return decode_rows(tokenizer, rows)


def token_ids(trajectories: Iterable[Trajectory]) -> list[TokenIds]:
    return [(x.prompt, x.response.tokens.tolist()) for x in trajectories]


def decode_rows(tokenizer: Any, rows: list[TokenIds], special: Container[int] | None = None) -> Texts:
    """Without the `special` tokens: by default, any."""
    special, continues = markers(tokenizer) if special is None else special, not feeds_encoder(tokenizer)
    return Texts(
        [continuation(tokenizer, special, [], prompt) for prompt, _ in rows],
        [continuation(tokenizer, special, prompt if continues else [], response) for prompt, response in rows],
    )


def continuation(tokenizer: Any, special: Container[int], context: list[int], tokens: list[int]) -> str:
    """SentencePiece drops a text's leading space, so tokens are read in their place after their context."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode([token for token in ids if token not in special])

    if context and (parts := harmony.parts_of(tokenizer, tokens)):
        return harmony.as_text(parts)
    before, whole = decode(context), decode(context + tokens)
    return whole[len(before) :] if whole.startswith(before) else decode(tokens)


def end_markers(model: Pretrained[Policy]) -> set[int]:
    """BOS, EOS and padding, which not even a reward that reads tags is shown."""
    t = model.tokenizer
    return {t.bos_token_id, t.eos_token_id, t.pad_token_id, *model.network.eos_tokens} & markers(t).keys()


def as_sampled(model: Pretrained[Policy], rows: list[TokenIds], sources: list[PromptSource], **others: Any) -> Sampled:
    """This host's rows, for the rewards. `others` are the remaining fields."""
    return Sampled(
        texts=decode_rows(model.tokenizer, rows),
        tagged=decode_rows(model.tokenizer, rows, end_markers(model)),
        response_ids=[response for _, response in rows],
        conversations=[source.content for source in sources],
        template_options=[source.template_options for source in sources],
        **others,
    )


def of_episodes(model: Pretrained[Policy], sampled: Sampled, rows: list[Any]) -> Sampled:
    """A reward that reads texts gets each episode's last turn, so that no call or result can pass for an answer."""

    def last_turns(texts: Texts, special: Container[int]) -> Texts:
        def answer(row: Any) -> str:
            return (
                continuation(model.tokenizer, special, *row.last_turn) if row.before_call is None else row.before_call
            )

        return texts._replace(responses=list(map(answer, rows)))

    environments = [row.episode.environment for row in rows]
    return dataclasses.replace(
        sampled,
        texts=last_turns(sampled.texts, markers(model.tokenizer)),
        tagged=last_turns(sampled.tagged, end_markers(model)),
        episodes=[row.messages for row in rows],
        environments=environments if any(x is not None for x in environments) else None,
    )


def token_texts(tokenizer: Any, prompt: list[int], response: list[int]) -> list[str]:
    """The text that each token of the response adds. One that ends mid-character adds none."""
    stream, texts = DecodeStream(skip_special_tokens=False), []
    for token in (prompt[-1], *response):
        try:
            texts.append(stream.step(tokenizer.backend_tokenizer, token) or "")
        except Exception:  # a stray byte can change how earlier ones decode, and tokenizers raises plain Exception
            stream = DecodeStream(skip_special_tokens=False)
            texts.append(tokenizer.decode([token]))
    return texts[1:]
