"""Between text and the arrays of a rollout."""

import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from tokenizers.decoders import DecodeStream

from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.tokens import feeds_encoder, markers, pad, prompt_tokens
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained
from rlhfjax.models import Policy, Prompts, Responses
from rlhfjax.parallel import to_host
from rlhfjax.rewards.responses import Sampled, Texts


def encode_prompts(tokenizer: Any, texts: Sequence[str], width: int, *, keep_start: bool = False) -> Prompts:
    """Prompts `[len(texts), width]`. A longer text keeps its end, or its start. One `width` means one compilation."""
    require(len(texts) and not isinstance(texts, str), "Prompts must be a list of one or more texts.")
    return padded_prompts([tokens for tokens, _ in prompt_tokens(tokenizer, texts, width, keep_start)], width)


def padded_prompts(rows: Sequence[Sequence[int]], width: int) -> Prompts:
    return Prompts(*map(jnp.asarray, pad(rows, width)))


def decode_rollout(tokenizer: Any, rollout: Responses) -> tuple[list[str], list[str]]:
    """This host's prompts as the model saw them, and the responses without special tokens."""
    return decode_without(markers(tokenizer), tokenizer, rollout)


def decode_without(special: Container[int], tokenizer: Any, rollout: Responses) -> tuple[list[str], list[str]]:
    tokens, mask, responses, lengths = to_host(
        (rollout.prompts.tokens, rollout.prompts.mask, rollout.tokens, rollout.lengths)
    )
    continues = not feeds_encoder(tokenizer)
    prompts = [row[real].tolist() for row, real in zip(tokens, mask, strict=True)]
    answers = [
        continuation(tokenizer, special, prompt if continues else [], response[:length].tolist())
        for prompt, response, length in zip(prompts, responses, lengths, strict=True)
    ]
    return [continuation(tokenizer, special, [], prompt) for prompt in prompts], answers


def continuation(tokenizer: Any, special: Container[int], context: list[int], tokens: list[int]) -> str:
    """SentencePiece drops a text's leading space, so tokens are read in their place after their context."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode([token for token in ids if token not in special])

    before, whole = decode(context), decode(context + tokens)
    return whole[len(before) :] if whole.startswith(before) else decode(tokens)


def end_markers(model: Pretrained[Policy]) -> set[int]:
    """BOS, EOS and padding, which not even a reward that reads tags is shown."""
    t = model.tokenizer
    return {t.bos_token_id, t.eos_token_id, t.pad_token_id, *model.network.eos_tokens} & markers(t).keys()


def as_sampled(model: Pretrained[Policy], rollout: Responses, sources: list[PromptSource], **others: Any) -> Sampled:
    """This host's rows, for the rewards. `others` are the remaining fields."""
    tokenizer = model.tokenizer
    tokens, lengths = to_host((rollout.tokens, rollout.lengths))
    return Sampled(
        texts=Texts(*decode_rollout(tokenizer, rollout)),
        tagged=Texts(*decode_without(end_markers(model), tokenizer, rollout)),
        response_ids=[row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)],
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


def token_texts(tokenizer: Any, rollout: Responses) -> Iterator[list[str]]:
    """For each of this host's responses, the text that each token adds. One that ends mid-character adds none."""
    for prompt, tokens, length in zip(*to_host((rollout.prompts.tokens, rollout.tokens, rollout.lengths)), strict=True):
        stream, texts = DecodeStream(skip_special_tokens=False), []
        for token in (int(prompt[-1]), *tokens[:length].tolist()):
            try:
                texts.append(stream.step(tokenizer.backend_tokenizer, token) or "")
            except Exception:  # a stray byte can change how earlier ones decode, and tokenizers raises plain Exception
                stream = DecodeStream(skip_special_tokens=False)
                texts.append(tokenizer.decode([token]))
        yield texts[1:]
