"""What generation is given and returns, and how one token is drawn."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.core import token_entropy
from rlhfjax.core.sampling import draw_tokens, policy_logits, truncate
from rlhfjax.errors import flag, require, require_between, require_not_negative, require_positive
from rlhfjax.protocols import Policy

ROWS_DRAWN_AT_ONCE = 32
"""Top-k and top-p pass over the logits many times, so those should fit in a chip's fast memory."""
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

    max_new_tokens: int = 512
    """The most tokens in a response."""
    min_new_tokens: int = 0
    """EOS and stop tokens are not allowed until a response has this many tokens."""
    temperature: float = 1.0
    """The sampling temperature, which divides the logits; 0 is greedy."""
    top_k: int = 0
    """Top-k sampling: draw from the k likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Nucleus sampling: draw from the likeliest tokens that together hold this much probability."""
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
        require_between(self, 0, self.max_new_tokens or float("inf"), "min_new_tokens")
        object.__setattr__(self, "stop_tokens", tuple(self.stop_tokens))  # a list could not be a static argument

    @property
    def is_truncated(self) -> bool:
        """Whether some tokens can be excluded."""
        return self.top_k > 0 or self.top_p < 1 or self.min_new_tokens > 0

    @property
    def records_kept(self) -> bool:
        """Whether the allowed tokens depend on the logits, so that a rollout must remember them."""
        return self.top_k > 0 or self.top_p < 1


class Prompts(struct.PyTreeNode):
    tokens: jax.Array
    """`[B, P]`, padded on either side."""
    mask: jax.Array
    """`[B, P]`, true at real tokens. Every row needs one."""
    limits: jax.Array | None = None
    """`[B]`, each row's longest response, up to `max_new_tokens`."""

    def repeated(self, times: int) -> Self:
        return jax.tree.map(lambda x: jnp.repeat(x, times, 0), self)

    def left_padded(self) -> Self:
        chex.assert_rank(self.tokens, 2)
        chex.assert_equal_shape([self.tokens, self.mask])
        mask = self.mask.astype(bool)
        order = jnp.argsort(mask, stable=True)
        return self.replace(tokens=jnp.take_along_axis(self.tokens, order, 1), mask=jnp.sort(mask))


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
    """`[B, T, V / 8]`, the tokens that top-k and top-p allowed, one bit each; None without them."""
    entropy: jax.Array | None = struct.field(default=None, kw_only=True)
    """`[B]`, summed over each response. Only an algorithm with no reference pass has the sampler measure it."""
    routing: jax.Array | None = struct.field(default=None, kw_only=True)
    """`[B, P + T, layers * chosen]`, the experts of each token that was read; None without experts."""


def check_fits(policy: Policy, sampling: Sampling, prompt_tokens: int) -> None:
    check_positions(policy.max_positions, sampling, prompt_tokens)
    for token in sampling.stop_tokens:
        require(0 <= token < policy.vocab_size, f"--stop-tokens: {token} is not among {policy.vocab_size} token ids.")


def check_positions(positions: int, sampling: Sampling, prompt_tokens: int, role: str = "model") -> None:
    require(
        prompt_tokens + sampling.max_new_tokens <= positions,
        f"Prompts of {prompt_tokens} tokens and responses of {sampling.max_new_tokens} pass the {role}'s "
        f"{positions} positions. Lower --max-new-tokens, or shorten the prompts "
        "(in training, with --max-prompt-tokens).",
    )


def is_stop(policy: Policy, sampling: Sampling, tokens: jax.Array) -> jax.Array:
    stops = sampling.stop_tokens + (() if sampling.ignore_eos else policy.eos_tokens)
    return (tokens[..., None] == jnp.array(stops, int)).any(-1)


def allowed_at(policy: Policy, sampling: Sampling, places: jax.Array, kept: jax.Array | None) -> jax.Array | None:
    """`[K, V]`, what the sampler could draw at these places of a response; None if anything."""
    if kept is not None:
        return jnp.unpackbits(kept, axis=-1, count=policy.vocab_size).astype(bool)
    if sampling.min_new_tokens:
        return (places[:, None] >= sampling.min_new_tokens) | ~is_stop(policy, sampling, jnp.arange(policy.vocab_size))
    return None


class Drawn(NamedTuple):
    tokens: jax.Array
    logprobs: jax.Array
    kept: jax.Array | None
    entropy: jax.Array
    """The compiler drops it unless it is read."""


def draw(policy: Policy, sampling: Sampling, keys: jax.Array, places: jax.Array, logits: jax.Array) -> Drawn:
    """Each token depends on its row's key and its place in the response."""

    def of_row(row: tuple[jax.Array, ...]) -> Drawn:
        key, place, logits = row
        is_allowed = allowed_at(policy, sampling, place[None], None)
        logits = policy_logits(logits[None], sampling.temperature, is_allowed)[0]
        kept = None
        if sampling.records_kept:
            allowed = truncate(logits, sampling.top_k, sampling.top_p if sampling.top_p < 1 else None)
            logits, kept = jnp.where(allowed, logits, -jnp.inf), jnp.packbits(allowed)
        return Drawn(*draw_tokens(jax.random.fold_in(key, place), logits), kept, token_entropy(logits))

    rows = len(logits)
    at_once = max(size for size in range(1, ROWS_DRAWN_AT_ONCE + 1) if rows % size == 0)
    if at_once == rows or at_once < ROWS_DRAWN_AT_ONCE // 4:
        return jax.vmap(of_row)((keys, places, logits))
    return jax.lax.map(of_row, (keys, places, logits), batch_size=at_once)
