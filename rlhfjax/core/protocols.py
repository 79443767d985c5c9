"""How the algorithms see a model: a few pure functions of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

Params = Any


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


class Cache(Protocol):
    """All that the sampler may do with what a model remembers of its rows. An index past the end stands for no row."""

    def emptied(self, slots: int, prompts: int, group: int) -> Self:
        """One of this kind for `slots` rows. It may store `prompts` apart, each with seats for `group` rows."""

    def take(self, rows: jax.Array, *, shares_prompts: bool = False) -> Self:
        """Those rows. Each has a copy of its prompt, unless they go on sharing them in their seats."""

    def put(self, other: Self, rows: jax.Array, seats: jax.Array | None) -> Self:
        """With each of the other's rows forked into its `rows`, `[other rows, copies]`.

        The copies get those `seats`, all of one prompt. With None they have their prompt already, and keep their seats.
        """


class Read(NamedTuple):
    hidden: jax.Array
    """`[rows, D]`, which predicts the token after each row's last."""
    cache: Any
    routing: jax.Array | None = None
    """`[rows, width, layers * chosen]`; None without experts."""


class CachedModel(NamedTuple):
    """A model as the sampler sees it."""

    prefill: Callable[[Params, jax.Array, jax.Array, int], Read]
    """As `Policy.prefill`. It makes a `Cache`."""
    extend: Callable[[Params, Any, jax.Array, jax.Array], Read]
    """(params, cache, tokens `[rows, width]`, counts `[rows]`). Each row reads that many tokens, which may be none."""


@dataclass(frozen=True, eq=False)
class CachedFunction:
    """The `prefill` or `decode` of one of our networks, which leads the sampler to its whole `model`."""

    function: Callable[..., Read]
    model: CachedModel

    def __call__(self, *arguments: Any) -> tuple[jax.Array, Any]:
        return self.function(*arguments)[:2]


@dataclass(frozen=True, eq=False)
class PackedFunction:
    """The `hidden` or `logits` of one of our networks, which can do more than the protocol asks.

    It honours a `SharedBudget`, and on a mesh gathers each block's weights when it reaches them. This is a property of
    the function and not of the `Policy`, so that `dataclasses.replace` with a function of your own stays right.
    """

    function: Callable[..., jax.Array]
    ignores_padding: Callable[[int], bool] = lambda width: False
    """Whether, for rows of that width, not even attention spends anything on those that are empty."""
    narrowed: Callable[[Params], Params] = lambda params: params
    """Any part of the weights, with the matrices in the type that it and `logits` multiply in, for many calls."""
    router: Router | None = None
    routed: Any = None
    """With a `router`: the same function, which returns a `RouterUsage` too. A `hidden` may be given `replay=`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> jax.Array:
        return self.function(*arguments, **keywords)


def router_of(function: Any) -> Router | None:
    return function.router if isinstance(function, PackedFunction) else None


def narrowed_for(function: Any, params: Params) -> Params:
    return function.narrowed(params) if isinstance(function, PackedFunction) and params is not None else params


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
    prefill: Callable[[Params, jax.Array, jax.Array, int], tuple[jax.Array, Any]]
    """(params, left-padded tokens `[B, P]`, mask, the most tokens to follow) -> the last hidden `[B, D]`, cache."""
    decode: Callable[[Params, Any, jax.Array], tuple[jax.Array, Any]]
    """(params, cache, tokens `[B]`) -> their hidden `[B, D]`, cache."""
    for_decoding: Callable[[Params], Params] = lambda params: params
    """The same weights, in the type and layout that `prefill`, `decode` and `logits` use during one generation."""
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
