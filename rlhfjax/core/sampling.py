"""One definition of the policy's distribution, shared by sampling and scoring."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from rlhfjax.core._inputs import as_float, as_mask, assert_scalars, debug_check

TABLE_ROWS = 256
SOFTMAX_STATISTICS = "softmax statistics"
"""The name under which a remat policy finds each token's largest logit and partition."""


def policy_logits(
    logits: ArrayLike, temperature: ArrayLike, allowed: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """Tempered logits whose largest is 0, with -inf at excluded tokens. Masked positions become uniform."""
    assert_scalars(temperature=temperature)
    debug_check(jnp.asarray(temperature) >= 0, "temperature must not be negative")
    logits = as_float(logits)
    is_allowed = as_mask(allowed, logits.shape, "allowed")
    real = as_mask(mask, logits.shape[:-1])[..., None]
    logits = jnp.where(real, jnp.where(is_allowed, logits, -jnp.inf), 0)
    largest = checkpoint_name(jax.lax.stop_gradient(logits.max(-1, keepdims=True)), SOFTMAX_STATISTICS)
    debug_check(jnp.all(jnp.isfinite(largest)), "logits must not be NaN, and must leave an allowed token")

    # Shift before dividing: GPT-2's logits lie near -100, and a low temperature would magnify their rounding.
    if isinstance(temperature, int | float) and temperature > 0:
        return (logits - largest) / temperature
    greedy = jnp.asarray(temperature) == 0
    likeliest = jax.lax.cond(greedy, partial(jnp.argmax, axis=-1), lambda x: jnp.zeros(x.shape[:-1], int), logits)
    excluded = jnp.where(greedy, ~_is_token(logits, likeliest), logits == -jnp.inf)
    tempered = jnp.where(excluded, 0, logits - largest) / jnp.where(greedy, 1, temperature)
    return jnp.where(excluded, -jnp.inf, tempered)


def log_partition(logits: jax.Array) -> jax.Array:
    """logsumexp of `policy_logits`, which need no further shift."""
    return jnp.log(checkpoint_name(jnp.exp(logits).sum(-1), SOFTMAX_STATISTICS))


def entropy_of(logits: jax.Array) -> jax.Array:
    """Of `policy_logits`. It needs no exponentials but those of `log_partition`."""
    weights = jnp.exp(logits)
    return log_partition(logits) - (weights * jnp.where(weights > 0, logits, 0)).sum(-1) / weights.sum(-1)


def _is_token(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[-1]) == tokens[..., None]


def _selected(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.where(_is_token(logits, tokens), logits, 0).sum(-1)


def _gathered(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip")[..., 0]


@jax.custom_jvp
def _token_logit(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """A CPU would store the whole select. Elsewhere it fuses, and suits a sharded vocabulary."""
    return jax.lax.platform_dependent(logits, tokens, cpu=_gathered, default=_selected)


# A select's gradient fuses with the softmax's, where a gather's is a scatter.
_token_logit.defjvps(lambda tangents, _, __, tokens: _selected(tangents, tokens), None)


def _column_sums(*tables: jax.Array) -> Any:
    """A GPU reads what they are made from only once if they are one reduction. That does not vectorise on a CPU."""

    def together(*tables: jax.Array) -> Any:
        zeros = tuple(jnp.zeros((), x.dtype) for x in tables)
        return jax.lax.reduce(tables, zeros, partial(jax.tree.map, jnp.add), (tables[0].ndim - 2,))

    return jax.lax.platform_dependent(*tables, cuda=together, default=lambda *tables: tuple(x.sum(-2) for x in tables))


def _draw(key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A large vocabulary is a table: drawing a column and then a row needs far less noise, and one pass over it.

    Inverting the cumulative sum would need less still, but there rounding in any likelier token changes the result.
    """
    *batch, size = logits.shape
    if size <= 4 * TABLE_ROWS:
        tokens = jax.random.categorical(key, logits)
        return tokens, _token_logit(logits, tokens) - log_partition(logits), entropy_of(logits)
    padded = jnp.pad(logits, [(0, 0)] * len(batch) + [(0, -size % TABLE_ROWS)], constant_values=-jnp.inf)
    table, (column_key, row_key) = padded.reshape(*batch, TABLE_ROWS, -1), jax.random.split(key)
    weights = jnp.exp(table)
    masses, moments = _column_sums(weights, weights * jnp.where(weights > 0, table, 0))
    column, total = jax.random.categorical(column_key, jnp.log(masses)), masses.sum(-1)
    ids = jnp.arange(TABLE_ROWS) * table.shape[-1] + column[..., None]
    candidates = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=-jnp.inf)
    row = jax.random.categorical(row_key, candidates)
    logprobs = _selected(candidates, row) - jnp.log(total)
    return row * table.shape[-1] + column, logprobs, jnp.log(total) - moments.sum(-1) / total


@jax.jit
def token_logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    allowed: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The log-probability of each token under the logits of its own slot.

        log softmax(logits / temperature over the allowed tokens)[token]

    Args:
        logits: `[..., V]`.
        tokens: `[...]` integers.
        temperature: what the tokens were sampled at; 0 is greedy.
        allowed: `[..., V]`, the allowed tokens. Any other has log-probability -inf.
        mask: `[...]`, true at real tokens.

    Returns:
        `[...]`, with 0 under the mask and NaN for an id outside the vocabulary.

    >>> round(float(token_logprobs(jnp.log(jnp.array([0.25, 0.75])), jnp.array(0))), 3)
    -1.386
    """
    logits, tokens = jnp.asarray(logits), jnp.asarray(tokens)
    chex.assert_type(tokens, int)
    chex.assert_shape(tokens, logits.shape[:-1])
    mask = as_mask(mask, tokens.shape)
    tokens = jnp.where(mask, tokens, 0).astype(int)
    known = (tokens >= 0) & (tokens < logits.shape[-1])
    debug_check(jnp.all(known), "token ids must lie in the vocabulary")
    logits = policy_logits(logits, temperature, allowed, mask)
    logprobs = _token_logit(logits, tokens) - log_partition(logits)
    return jnp.where(mask, jnp.where(known, logprobs, jnp.nan), 0)


@partial(jax.jit, static_argnames="top_k")
def allowed_tokens(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int = 0,
    top_p: ArrayLike = 1.0,
    allowed: ArrayLike | None = None,
) -> jax.Array:
    """The tokens that `sample_tokens` draws from. Pass them to `token_logprobs` to score what was sampled.

        keep v  if  v is allowed,  fewer than top_k tokens are likelier,  and their probability is below top_p

    The steps apply in that order, each to the renormalised result of the last. Tied tokens stay or go together.

    Args:
        logits: `[..., V]`.
        temperature: applied first; 0 keeps the likeliest token alone.
        top_k: 0 keeps all.
        top_p: 1 keeps all.
        allowed: `[..., V]`, the allowed tokens beforehand.

    Returns:
        `[..., V]` booleans.

    >>> allowed_tokens(jnp.log(jnp.array([0.5, 0.2, 0.3])), top_p=0.7).tolist()
    [True, False, True]
    """
    chex.assert_scalar_non_negative(top_k)
    assert_scalars(top_p=top_p)
    logits = jax.lax.stop_gradient(policy_logits(logits, temperature, allowed))
    return jax.lax.cond(
        jnp.asarray(top_p) < 1, lambda: truncate(logits, top_k, top_p), lambda: truncate(logits, top_k, None)
    )


def truncate(logits: jax.Array, top_k: int, top_p: ArrayLike | None, bits_a_pass: int = 1) -> jax.Array:
    """`allowed_tokens` of `policy_logits`, with top-p switched off while tracing if it is None."""
    largest_whole = partial(_largest_whole, bits_a_pass)
    kept, whole = logits > -jnp.inf, jnp.dtype(f"int{8 * logits.dtype.itemsize}")
    # Floats that are not negative are ordered as their bits are.
    if 0 < top_k < logits.shape[-1]:
        ranks = jnp.iinfo(whole).max - jnp.abs(logits).view(whole)
        kept &= ranks >= largest_whole(lambda floor: (ranks >= floor).sum(-1, keepdims=True) >= top_k, ranks)
    if top_p is None:
        return kept
    probs = jnp.where(kept, jnp.exp(logits), 0)
    mass = top_p * probs.sum(-1, keepdims=True)

    def holds_the_mass(floor: jax.Array) -> jax.Array:
        return jnp.where(probs.view(whole) >= floor, probs, 0).sum(-1, keepdims=True) >= mass

    is_likeliest = logits == 0  # it stays whatever the mass
    return kept & (is_likeliest | (probs.view(whole) >= largest_whole(holds_the_mass, probs.view(whole))))


def _largest_whole(bits: int, holds: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    """`[..., 1]`: the largest integer that `holds`, if all below it do. Found some `bits` at a time, with no sort."""
    turns, largest = -(-(8 * like.dtype.itemsize - 1) // bits), jnp.iinfo(like.dtype).max

    def with_next_bits(turn: jax.Array, found: jax.Array) -> jax.Array:
        shift = (bits * (turns - 1 - turn)).astype(like.dtype)
        passed = [holds(found | digit << shift) & (digit <= largest >> shift) for digit in range(1, 2**bits)]
        return found | jnp.sum(jnp.stack(passed), 0, like.dtype) << shift

    return jax.lax.fori_loop(0, turns, with_next_bits, jnp.zeros_like(like[..., :1]))


@partial(jax.jit, static_argnames="top_k")
def sample_tokens(
    key: jax.Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int = 0,
    top_p: ArrayLike = 1.0,
    allowed: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Draws tokens, and reports their log-probability under the distribution that they were drawn from.

        token ~ softmax(logits / temperature over allowed_tokens(...))

    Args:
        key: one key, or one per row (a leading part of `[...]`). With its own key a row does not depend on its batch.
        logits: `[..., V]`.
        temperature: 0 is greedy.
        top_k: see `allowed_tokens`.
        top_p: see `allowed_tokens`.
        allowed: `[..., V]`, the allowed tokens.

    Returns:
        Tokens `[...]` and their log-probabilities `[...]`.

    >>> token, logprob = sample_tokens(jax.random.key(0), jnp.array([1.0, 3.0, 2.0]), top_k=1)
    >>> int(token), float(logprob)
    (1, 0.0)
    """
    allowed = allowed_tokens(logits, temperature=temperature, top_k=top_k, top_p=top_p, allowed=allowed)
    return draw_tokens(key, policy_logits(logits, temperature, allowed))[:2]


def draw_tokens(key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`sample_tokens` of `policy_logits`, and their entropy."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    chex.assert_shape(key, logits.shape[:-1][: key.ndim], custom_message="one key, or one per row")
    draw = _draw
    for _ in range(key.ndim):
        draw = jax.vmap(draw)
    return draw(key, logits)
