"""How tokens are drawn, and when a response ends. What shapes sampling here shapes scoring too."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Policy
from rlhfjax.errors import flag, require, require_between, require_not_negative, require_positive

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

    def stops(self, policy: Policy) -> tuple[int, ...]:
        """The tokens that end a turn."""
        return self.stop_tokens + (() if self.ignore_eos else policy.eos_tokens)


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
    return (tokens[..., None] == jnp.array(sampling.stops(policy), int)).any(-1)


def allowed_at(policy: Policy, sampling: Sampling, places: jax.Array, kept: jax.Array | None) -> jax.Array | None:
    """`[K, V]`, what the sampler could draw at these places of a response; None if anything."""
    if kept is not None:
        return jnp.unpackbits(kept, axis=-1, count=policy.vocab_size).astype(bool)
    if sampling.min_new_tokens:
        return (places[:, None] >= sampling.min_new_tokens) | ~is_stop(policy, sampling, jnp.arange(policy.vocab_size))
    return None
