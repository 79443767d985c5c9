"""Sampling responses with a KV cache, on the device from the first token to the last."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.core import allowed_tokens, sample_tokens
from rlhfjax.errors import flag, require, require_between, require_not_negative, require_positive
from rlhfjax.models.policy import Params, Policy
from rlhfjax.models.scoring import hidden_before
from rlhfjax.models.sharding import any_shard, by_shard

_SEARCH = "a search picks its tokens by comparing continuations, and draws them from no distribution"
_EDIT = "it reshapes the distribution in a way that the rollout does not record"
UNREPLAYABLE = dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "penalty_alpha"), _SEARCH)
UNREPLAYABLE |= dict.fromkeys(("repetition_penalty", "no_repeat_ngram_size", "typical_p", "min_p"), _EDIT)
UNREPLAYABLE |= dict.fromkeys(("bad_words_ids", "sequence_bias", "forced_eos_token_id"), _EDIT)


def refuse_unreplayable(options: Iterable[str]) -> None:
    """Gives the reason why these options of transformers' `generate` are missing here."""
    for name in options:
        require(
            name not in UNREPLAYABLE,
            f"{flag(name)} is not offered: {UNREPLAYABLE.get(name)}. An update could not score what was sampled, so "
            "its ratio and KL would be wrong. Use --temperature, --top-k, --top-p or --min-new-tokens.",
        )


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How responses are drawn."""

    max_new_tokens: int = 32
    """The longest response."""
    min_new_tokens: int = 0
    """EOS and stop tokens are out of play until a response has this many tokens."""
    temperature: float = 1.0
    """Divides the logits; 0 is greedy."""
    top_k: int = 0
    """Sample among this many likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    stop_tokens: tuple[int, ...] = ()
    """Token ids that end a response, as EOS does."""
    ignore_eos: bool = False
    """Treat EOS as any other token."""

    def __new__(cls, **options: Any) -> Self:
        refuse_unreplayable(options)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens", "top_p")
        require_not_negative(self, "temperature", "top_k")
        require_between(self, 0, 1, "top_p")
        require_between(self, 0, self.max_new_tokens, "min_new_tokens")
        object.__setattr__(self, "stop_tokens", tuple(self.stop_tokens))  # a list could not be a static argument

    @property
    def is_truncated(self) -> bool:
        """Whether some tokens can be out of play."""
        return self.top_k > 0 or self.top_p < 1 or self.min_new_tokens > 0


class Prompts(struct.PyTreeNode):
    tokens: jax.Array
    """`[B, P]`, padded on either side."""
    mask: jax.Array
    """`[B, P]`, true at real tokens. Every row needs one."""
    limits: jax.Array | None = None
    """`[B]`, each row's longest response, up to `max_new_tokens`."""

    def repeated(self, times: int) -> Self:
        return jax.tree.map(lambda x: jnp.repeat(x, times, 0), self)


class Responses(struct.PyTreeNode):
    prompts: Prompts
    """Left-padded."""
    tokens: jax.Array
    """`[B, T]`, with the EOS or stop token that ended the row, and 0 after it."""
    lengths: jax.Array
    ended: jax.Array
    """`[B]`, true if the row ended by itself and not at its limit."""
    mask: jax.Array
    """`[B, T]`, the tokens to train on: at first, all within `lengths`."""
    logprobs: jax.Array
    """`[B, T]`, under the distribution that was sampled from."""
    hidden: jax.Array
    """`[B, T, D]`, the states that each token was drawn from."""
    kept: jax.Array | None
    """`[B, T, V / 8]`, the tokens that top-k and top-p left in play, one bit each; None without them."""


def check_fits(policy: Policy, sampling: Sampling, prompt_tokens: int) -> None:
    require(
        prompt_tokens + sampling.max_new_tokens <= policy.max_positions,
        f"Prompts of {prompt_tokens} tokens and responses of {sampling.max_new_tokens} pass the model's "
        f"{policy.max_positions} positions. Lower --max-new-tokens, or shorten the prompts "
        "(in training, with --max-prompt-tokens).",
    )
    for token in sampling.stop_tokens:
        require(0 <= token < policy.vocab_size, f"--stop-tokens: {token} is not among {policy.vocab_size} token ids.")


def _is_stop(policy: Policy, sampling: Sampling, tokens: jax.Array) -> jax.Array:
    stops = sampling.stop_tokens + (() if sampling.ignore_eos else policy.eos_tokens)
    return (tokens[..., None] == jnp.array(stops, int)).any(-1)


def tokens_in_play(policy: Policy, sampling: Sampling, slots: jax.Array, kept: jax.Array | None) -> jax.Array | None:
    """`[K, V]`, what the sampler could draw at these slots of a response; None if anything."""
    if kept is not None:
        return jnp.unpackbits(kept, axis=-1, count=policy.vocab_size).astype(bool)
    if sampling.min_new_tokens:
        return (slots[:, None] >= sampling.min_new_tokens) | ~_is_stop(policy, sampling, jnp.arange(policy.vocab_size))
    return None


def _left_padded(prompts: Prompts) -> Prompts:
    chex.assert_rank(prompts.tokens, 2)
    chex.assert_equal_shape([prompts.tokens, prompts.mask])
    mask = prompts.mask.astype(bool)
    order = jnp.argsort(mask, stable=True)
    return prompts.replace(tokens=jnp.take_along_axis(prompts.tokens, order, 1), mask=jnp.sort(mask))


@partial(jax.jit, static_argnames=("policy", "sampling", "group"))
def generate(
    policy: Policy, params: Params, keys: jax.Array, prompts: Prompts, sampling: Sampling, group: int = 1
) -> Responses:
    """Samples one response a row, and stops as soon as every row has ended. `keys` holds one key a row.

    If each prompt stands in a `group` of adjacent rows, a device prefills it once.
    """
    params = policy.for_decoding(params)
    return by_shard(lambda rows: _generate(policy, params, rows[0], rows[1], sampling, group), (keys, prompts))


def _prefill(policy: Policy, params: Params, prompts: Prompts, room: int, group: int) -> tuple[jax.Array, Any]:
    times = math.gcd(group, len(prompts.tokens))
    if times == 1 or policy.repeat_cache is None:
        return policy.prefill(params, prompts.tokens, prompts.mask, room)
    hidden, cache = policy.prefill(params, prompts.tokens[::times], prompts.mask[::times], room)
    # A row that is not its group's prompt gets NaN, so that its update is skipped and not silently wrong.
    tokens = jnp.where(prompts.mask, prompts.tokens, -1)
    is_copy = (tokens == jnp.repeat(tokens[::times], times, 0)).all(-1, keepdims=True)
    return jnp.where(is_copy, jnp.repeat(hidden, times, 0), jnp.nan), policy.repeat_cache(cache, times)


def _generate(
    policy: Policy, params: Params, keys: jax.Array, prompts: Prompts, sampling: Sampling, group: int
) -> Responses:
    prompts = _left_padded(prompts)
    rows, width = prompts.tokens.shape
    check_fits(policy, sampling, width)
    longest = sampling.max_new_tokens
    limits = jnp.full(rows, longest) if prompts.limits is None else jnp.minimum(prompts.limits, longest)
    chex.assert_shape(limits, (rows,))
    records_kept = sampling.top_k > 0 or sampling.top_p < 1

    def running(out: Responses) -> jax.Array:
        return ~out.ended & (out.lengths < limits)

    def draw(out: Responses, slot: jax.Array, hidden: jax.Array) -> Responses:
        logits = policy.logits(params, hidden)
        allowed = tokens_in_play(policy, sampling, jnp.full(rows, slot), None)
        if out.kept is not None:
            allowed = allowed_tokens(
                logits, temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p, allowed=allowed
            )
            out = out.replace(kept=out.kept.at[:, slot].set(jnp.packbits(allowed, axis=-1)))
        slot_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, slot)
        tokens, logprobs = sample_tokens(slot_keys, logits, temperature=sampling.temperature, allowed=allowed)
        live = running(out)
        return out.replace(
            tokens=out.tokens.at[:, slot].set(jnp.where(live, tokens, 0)),
            lengths=out.lengths + live,
            ended=out.ended | (live & _is_stop(policy, sampling, tokens)),
            mask=out.mask.at[:, slot].set(live),
            logprobs=out.logprobs.at[:, slot].set(jnp.where(live, logprobs, 0)),
            hidden=out.hidden.at[:, slot].set(jnp.where(live[:, None], hidden, 0)),
        )

    def next_token(carry: tuple[Responses, jax.Array, Any]) -> tuple[Responses, jax.Array, Any]:
        out, slot, cache = carry
        hidden, cache = policy.decode(params, cache, out.tokens[:, slot])
        return draw(out, slot + 1, hidden), slot + 1, cache

    with jax.named_scope("prefill"):
        hidden, cache = _prefill(policy, params, prompts, longest, group)
    empty = Responses(
        prompts=prompts,
        tokens=jnp.zeros((rows, longest), int),
        lengths=jnp.zeros(rows, int),
        ended=jnp.zeros(rows, bool),
        mask=jnp.zeros((rows, longest), bool),
        logprobs=jnp.zeros((rows, longest), jnp.promote_types(hidden.dtype, jnp.float32)),
        hidden=jnp.zeros((rows, longest, hidden.shape[-1]), hidden.dtype),
        kept=jnp.zeros((rows, longest, -(-policy.vocab_size // 8)), jnp.uint8) if records_kept else None,
    )
    first = jnp.asarray(0)
    with jax.named_scope("decode"):
        start = (draw(empty, first, hidden), first, cache)
        return jax.lax.while_loop(lambda carry: any_shard(running(carry[0]).any()), next_token, start)[0]


def response_hidden(
    policy: Policy, params: Params, prompts: Prompts, tokens: jax.Array, lengths: jax.Array
) -> jax.Array:
    """`[B, T, D]`: in one full pass, the states that `generate` drew these responses from."""
    rows, longest = tokens.shape
    mask = jnp.concatenate([prompts.mask, jnp.arange(longest) < lengths[:, None]], 1)
    cells = jnp.arange(mask.size).reshape(mask.shape)[:, -longest:]
    joined = jnp.concatenate([prompts.tokens, tokens], 1)
    hidden = hidden_before(policy, params, joined, mask, cells.ravel(), prompts.tokens.shape[1])
    return hidden.reshape(rows, longest, -1)
