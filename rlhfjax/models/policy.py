"""How the algorithms see a model: a few pure functions of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax

Params = Any
Cache = Any


class HiddenFunction(Protocol):
    def __call__(
        self, params: Params, tokens: jax.Array, mask: jax.Array, cells: jax.Array, budget: int | None, /
    ) -> jax.Array:
        """Final hidden states `[K, D]` of tokens `[B, L]`, at the `cells` `[K]` of the flattened grid.

        `budget`, if given, is at least the number of real tokens. It allows skipping padding, and may be ignored.
        """


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A causal language model. Build one from your own functions to train any network."""

    hidden: HiddenFunction
    logits: Callable[[Params, jax.Array], jax.Array]
    """(params, hidden `[K, D]`) -> float32 logits `[K, V]`."""
    prefill: Callable[[Params, jax.Array, jax.Array, int], tuple[jax.Array, Cache]]
    """(params, left-padded tokens `[B, P]`, mask, room for more tokens) -> the last token's hidden `[B, D]`, cache."""
    decode: Callable[[Params, Cache, jax.Array], tuple[jax.Array, Cache]]
    """(params, cache, tokens `[B]`) -> their hidden `[B, D]`, cache."""
    vocab_size: int
    hidden_size: int
    max_positions: int
    eos_tokens: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A model that gives each sequence one logit a label."""

    logits: Callable[[Params, jax.Array, jax.Array, int | None], jax.Array]
    """(params, right-padded tokens `[B, L]`, mask, budget) -> float32 logits `[B, labels]`."""
    labels: tuple[str, ...]
    max_positions: int
