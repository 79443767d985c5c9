"""How the algorithms see a model: a few pure functions of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

Params = Any
Cache = Any


class Budget(NamedTuple):
    """The most tokens, and trained tokens, in any one microbatch on one device."""

    tokens: int
    trained: int


@dataclass(frozen=True)
class SharedBudget:
    """A `Budget` in which a prompt counts once if the row above has it too. Only a `PackedFunction` is given one."""

    tokens: int
    trained: int


class Router(NamedTuple):
    """Of a mixture of experts. A token's routing is its `layers * chosen` experts."""

    layers: int
    """Those that have experts."""
    experts: int
    chosen: int
    """Experts per token."""
    renormalizes: bool
    """Whether a token's gates sum to 1."""

    @property
    def dtype(self) -> Any:
        return np.min_scalar_type(self.experts - 1)


@dataclass(frozen=True, eq=False)
class RoutedFunction:
    """The `prefill` or `decode` of one of our networks."""

    with_routing: Callable[..., tuple[jax.Array, Cache, jax.Array | None]]
    """Also returns the routing of the tokens that it read, which is None without experts."""

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[jax.Array, Cache]:
        return self.with_routing(*arguments, **keywords)[:2]


def with_routing(function: Callable[..., Any], *arguments: Any) -> tuple[jax.Array, Cache, jax.Array | None]:
    if isinstance(function, RoutedFunction):
        return function.with_routing(*arguments)
    hidden, cache = function(*arguments)
    return hidden, cache, None


@dataclass(frozen=True, eq=False)
class PackedFunction:
    """The `hidden` or `logits` of one of our networks, which can do more than the protocol asks.

    It honours a `SharedBudget`, and on a mesh gathers each block's weights when it reaches them. This is a property of
    the function and not of the `Policy`, so that `dataclasses.replace` with a function of your own stays right.
    """

    function: Callable[..., jax.Array]
    ignores_padding: Callable[[int], bool] = lambda width: False
    """Whether, for rows of that width, not even attention spends anything on padding."""
    router: Router | None = None
    routed: Any = None
    """With a `router`: the same function, which returns a `RouterUsage` too. A `hidden` may be given `replay=`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> jax.Array:
        return self.function(*arguments, **keywords)


def router_of(function: Any) -> Router | None:
    return function.router if isinstance(function, PackedFunction) else None


class HiddenFunction(Protocol):
    def __call__(
        self,
        params: Params,
        tokens: jax.Array,
        mask: jax.Array,
        token_indices: jax.Array,
        start: int | jax.Array,
        budget: Budget | None,
        /,
    ) -> jax.Array:
        """The hidden states `[K, D]` that predict what follows `token_indices` `[K]` in the flat `[B, L]` tokens.

        Responses begin at the column `start`, one number or `[B]`: an encoder reads what lies before it, and a
        decoder-only model has no use for it. A `budget` allows skipping padding, and may be ignored.
        """


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A language model. Build one from your own functions to train any network."""

    hidden: HiddenFunction
    logits: Callable[[Params, jax.Array], jax.Array]
    """(params, hidden `[K, D]`) -> float32 logits `[K, V]`."""
    prefill: Callable[[Params, jax.Array, jax.Array, int], tuple[jax.Array, Cache]]
    """(params, left-padded tokens `[B, P]`, mask, room for more tokens) -> the next token's hidden `[B, D]`, cache."""
    decode: Callable[[Params, Cache, jax.Array], tuple[jax.Array, Cache]]
    """(params, cache, tokens `[B]`) -> their hidden `[B, D]`, cache."""
    for_decoding: Callable[[Params], Params] = lambda params: params
    """The same weights, in the type and layout that `prefill`, `decode` and `logits` use during one generation."""
    repeat_cache: Callable[[Cache, int], Cache] | None = None
    """(cache, n) -> the cache with each row n times. Without it, every row of a group is prefilled."""
    vocab_size: int
    hidden_size: int
    max_positions: int
    eos_tokens: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A model that gives each sequence one logit per label."""

    logits: Callable[[Params, jax.Array, jax.Array, int | None], jax.Array]
    """(params, right-padded tokens `[B, L]`, mask, budget) -> float32 logits `[B, labels]`."""
    labels: tuple[str, ...]
    max_positions: int
    hidden: HiddenFunction | None = None
    """A decoder's, as in `Policy`. With it and `hidden_size`, the classifier can be PPO's critic."""
    hidden_size: int | None = None
    vocab_size: int | None = None
