"""Corrections for tokens that were drawn from another distribution than the trained one, such as a stale one."""

import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import as_float, as_mask, assert_scalars, masked_inputs
from rlhfjax.core.policy_losses import probability_ratios


@jax.jit
def truncated_importance_weights(
    logprobs: ArrayLike, sampler_logprobs: ArrayLike, *, cap: ArrayLike = 2.0, mask: ArrayLike | None = None
) -> jax.Array:
    """Weights for the losses of tokens that another sampler drew (Ionides 2008; Yao et al. 2025).

        w_t = min(pi_t / sampler_t, cap)

    Arrays and the result are `[...]`. The result is 0 under the mask, and takes no gradient.

    >>> truncated_importance_weights(jnp.log(jnp.array([0.1, 0.9])), jnp.log(jnp.array([0.2, 0.2]))).round(3).tolist()
    [0.5, 2.0]
    """
    return masked_importance_weights(logprobs, sampler_logprobs, low=0.0, high=math.inf, cap=cap, mask=mask)


@jax.jit
def masked_importance_weights(
    logprobs: ArrayLike,
    sampler_logprobs: ArrayLike,
    *,
    low: ArrayLike = 0.5,
    high: ArrayLike = 5.0,
    cap: ArrayLike = math.inf,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Importance weights that leave out the tokens on which the policy and the sampler disagree the most.

        w_t = min(r_t, cap) if low <= r_t <= high, and else 0,    r = pi / sampler

    Arrays and the result are `[...]`. The result is 0 under the mask, and takes no gradient.

    >>> masked_importance_weights(jnp.log(jnp.array([0.05, 0.4])), jnp.log(jnp.array([0.2, 0.2]))).round(3).tolist()
    [0.0, 2.0]
    """
    assert_scalars(low=low, high=high, cap=cap)
    mask, logprobs, sampler_logprobs = masked_inputs(mask, logprobs=logprobs, sampler_logprobs=sampler_logprobs)
    ratios = probability_ratios(logprobs - sampler_logprobs)
    return jax.lax.stop_gradient(jnp.where(mask & (low <= ratios) & (ratios <= high), jnp.minimum(ratios, cap), 0))


@jax.jit
def score_centering(
    top_logprobs: ArrayLike,
    sampler_top_logprobs: ArrayLike,
    *,
    low: ArrayLike = 0.5,
    high: ArrayLike = 5.0,
    cap: ArrayLike = math.inf,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """A term whose gradient is the sampler's expectation of the weighted score, as in TRL's asynchronous trainer.

        c_t = sum_v stop_gradient(pi_v * (k(pi_v / q_v) - k(pi_tail / q_tail))) * log pi_v,    k(r) = w(r) / r
        loss_t = -A_t * (w_t * log pi_t - c_t)

    Weights w that are cut or masked give the score a mean, along which even a constant advantage moves the policy.
    This takes that mean away. v runs over the likeliest tokens of the sampler q. The others are one tail, in which the
    ratio is taken to be the same throughout.

    Args:
        top_logprobs: `[..., K]`, the policy's at those tokens. Only these take a gradient.
        sampler_top_logprobs: `[..., K]`, with -inf where the sampler had fewer tokens in play.
        low: with `high` and `cap`, those of `masked_importance_weights`.
        high: see `low`.
        cap: see `low`.
        mask: `[...]`, true at real tokens.

    Returns:
        `[...]`, with 0 under the mask.

    >>> policy, sampler = jnp.log(jnp.array([0.2, 0.8])), jnp.log(jnp.array([0.5, 0.5]))
    >>> gradient = jax.grad(lambda logits: score_centering(jax.nn.log_softmax(logits), sampler))(policy)
    >>> [round(x, 2) for x in gradient.tolist()]
    [-0.16, 0.16]
    """
    assert_scalars(low=low, high=high, cap=cap)
    logprobs, sampler = as_float(top_logprobs), as_float(sampler_top_logprobs)
    chex.assert_equal_shape([logprobs, sampler])
    in_play = as_mask(mask, logprobs.shape[:-1])[..., None] & (sampler > -jnp.inf)
    logprobs, sampler = (jnp.where(in_play, x, 0) for x in (logprobs, sampler))
    p, q = (jnp.where(in_play, jnp.exp(x), 0) for x in (logprobs, sampler))

    def kept_share(ratios: jax.Array) -> jax.Array:
        return jnp.where((low <= ratios) & (ratios <= high), jnp.where(ratios > cap, cap / ratios, 1), 0)

    p_tail, q_tail = (1 - x.sum(-1, keepdims=True) for x in (p, q))
    tail_ratio = jnp.maximum(p_tail, 0) / jnp.maximum(q_tail, jnp.finfo(q.dtype).tiny)
    factors = p * (kept_share(probability_ratios(logprobs - sampler)) - kept_share(tail_ratio))
    return (jax.lax.stop_gradient(factors) * logprobs).sum(-1)


class Correction(NamedTuple):
    """What the flags ask for. The update and the oracle both apply it."""

    importance_cap: float | None = None
    ratio_mask: tuple[float, float] | None = None
    centers_scores: bool = False

    @property
    def is_wanted(self) -> bool:
        return self != Correction()

    @property
    def bounds(self) -> dict[str, Any]:
        low, high = self.ratio_mask or (0.0, math.inf)
        return {"low": low, "high": high, "cap": self.importance_cap or math.inf}
