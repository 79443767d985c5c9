"""Policy-gradient losses. They differ in how they treat a probability ratio that has moved away from 1."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import assert_scalars, masked_inputs
from rlhfjax.core.aggregation import Aggregation, aggregate_loss
from rlhfjax.core.loss_aux import PolicyLossAux
from rlhfjax.core.masks import masked_mean

# exp overflows float32 at 89. A ratio of e^20 is already far past any clip or guard.
MAX_LOGRATIO = 20.0

_jit = partial(jax.jit, static_argnames=("aggregation", "axis_name"))


def probability_ratios(logratios: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(logratios, MAX_LOGRATIO))


def _inputs(
    logprobs: ArrayLike, old_logprobs: ArrayLike, advantages: ArrayLike, mask: ArrayLike
) -> tuple[jax.Array, ...]:
    """The mask, the logprobs, their log-ratios and the advantages. Only the logprobs take a gradient."""
    mask, logprobs, old_logprobs, advantages = masked_inputs(
        mask, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages
    )
    return mask, logprobs, logprobs - jax.lax.stop_gradient(old_logprobs), jax.lax.stop_gradient(advantages)


def _clipped_surrogate(
    ratios: jax.Array, advantages: jax.Array, clip: ArrayLike, clip_high: ArrayLike | None, dual_clip: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and whether the clip removed its gradient."""
    clip_high = clip if clip_high is None else clip_high
    assert_scalars(clip=clip, clip_high=clip_high)
    plain, clipped = -advantages * ratios, -advantages * jnp.clip(ratios, 1 - clip, 1 + clip_high)
    losses = jnp.where(clipped > plain, clipped, plain)
    if dual_clip is not None:
        assert_scalars(dual_clip=dual_clip)
        losses = jnp.where(advantages < 0, jnp.minimum(losses, -advantages * dual_clip), losses)
    return losses, clipped > plain


def _aggregated(
    losses: jax.Array, clipped: jax.Array, logratios: jax.Array, mask: jax.Array, axis_name: str | None, **how: Any
) -> tuple[jax.Array, PolicyLossAux]:
    loss, count = aggregate_loss(losses, mask, **how, axis_name=axis_name)
    mean = partial(masked_mean, mask=mask, axis_name=axis_name)
    return loss, PolicyLossAux(
        unreduced=losses,
        count=count,
        clipfrac=mean(clipped),
        approx_kl=mean(logratios**2 / 2),
        ratio=mean(probability_ratios(logratios)),
        clipped=clipped,
    )


@_jit
def ppo_policy_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip: ArrayLike = 0.2,
    clip_high: ArrayLike | None = None,
    dual_clip: ArrayLike | None = None,
    aggregation: Aggregation = "token",
    max_length: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PolicyLossAux]:
    """PPO's clipped surrogate (Schulman et al. 2017).

        loss_t = max(-A_t * ratio_t, -A_t * clip(ratio_t, 1 - clip, 1 + clip_high)),    ratio = pi / old

    Args:
        logprobs: `[..., T]`, the only argument that takes a gradient.
        old_logprobs: `[..., T]`, from the sampler.
        advantages: `[..., T]`.
        mask: `[..., T]`, true at real tokens.
        clip: PPO's epsilon.
        clip_high: a separate epsilon for the upper bound, as in DAPO's clip-higher (Yu et al. 2025). None takes `clip`.
        dual_clip: above 1; where A_t < 0, caps the loss at -A_t * dual_clip (Ye et al. 2020).
        aggregation: see `aggregate_loss`.
        max_length: see `aggregate_loss`.
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> one = jnp.ones(1)
    >>> float(ppo_policy_loss(-one, -6 * one, -one, one, dual_clip=3.0)[0])
    3.0
    >>> float(ppo_policy_loss(-one, -6 * one, one, one, clip_high=0.25)[0])
    -1.25
    """
    mask, _, logratios, advantages = _inputs(logprobs, old_logprobs, advantages, mask)
    losses, clipped = _clipped_surrogate(probability_ratios(logratios), advantages, clip, clip_high, dual_clip)
    return _aggregated(losses, clipped, logratios, mask, axis_name, aggregation=aggregation, max_length=max_length)


@_jit
def gspo_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip: ArrayLike = 3e-4,
    clip_high: ArrayLike | None = 4e-4,
    dual_clip: ArrayLike | None = None,
    aggregation: Aggregation = "sequence",
    max_length: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PolicyLossAux]:
    """Group sequence policy optimisation (Zheng et al. 2025): PPO's surrogate, with one ratio per response.

        loss_t = max(-A_t * s, -A_t * clip(s, 1 - clip, 1 + clip_high)),    s = exp(mean_t log(pi_t / old_t))

    Arguments are those of `ppo_policy_loss`. A geometric mean moves little, so the paper's epsilons are small.

    >>> moved_both_ways, one = jnp.array([-1.0, -3.0]), jnp.ones(2)
    >>> float(gspo_loss(moved_both_ways, -2 * one, one, one)[0])
    -1.0
    """
    mask, _, logratios, advantages = _inputs(logprobs, old_logprobs, advantages, mask)
    ratios = probability_ratios(logratios.sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1))
    losses, clipped = _clipped_surrogate(ratios, advantages, clip, clip_high, dual_clip)
    return _aggregated(losses, clipped, logratios, mask, axis_name, aggregation=aggregation, max_length=max_length)


@_jit
def cispo_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip_high: ArrayLike = 4.0,
    aggregation: Aggregation = "token",
    max_length: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PolicyLossAux]:
    """CISPO (MiniMax 2025): REINFORCE with a capped importance weight, so that every token keeps its gradient.

        loss_t = -stop_gradient(min(ratio_t, 1 + clip_high)) * A_t * log pi_t

    Arguments are those of `ppo_policy_loss`. `clipfrac` is the share of tokens whose weight was capped.

    >>> one = jnp.ones(1)
    >>> jax.grad(lambda logprobs: cispo_loss(logprobs, -9 * one, one, one)[0])(-one).tolist()
    [-5.0]
    """
    assert_scalars(clip_high=clip_high)
    mask, logprobs, logratios, advantages = _inputs(logprobs, old_logprobs, advantages, mask)
    ratios = jax.lax.stop_gradient(probability_ratios(logratios))
    losses, capped = -jnp.minimum(ratios, 1 + clip_high) * advantages * logprobs, ratios > 1 + clip_high
    return _aggregated(losses, capped, logratios, mask, axis_name, aggregation=aggregation, max_length=max_length)


@_jit
def sapo_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    positive_temperature: ArrayLike = 1.0,
    negative_temperature: ArrayLike = 1.05,
    aggregation: Aggregation = "sequence",
    max_length: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PolicyLossAux]:
    """Soft adaptive policy optimisation (Gao et al. 2025): a smooth gate in place of the clip.

        loss_t = -A_t * sigmoid(tau * (ratio_t - 1)) * 4 / tau

    tau is `positive_temperature` where A_t > 0, and `negative_temperature` elsewhere. Other arguments are those of
    `ppo_policy_loss`. At a ratio of 1 the gradient is PPO's. Nothing is clipped, so `clipfrac` is 0.

    >>> one = jnp.ones(1)
    >>> jax.grad(lambda logprobs: sapo_loss(logprobs, -one, one, one)[0])(-one).tolist()
    [-1.0]
    """
    assert_scalars(positive_temperature=positive_temperature, negative_temperature=negative_temperature)
    mask, _, logratios, advantages = _inputs(logprobs, old_logprobs, advantages, mask)
    tau = jnp.where(advantages > 0, positive_temperature, negative_temperature)
    losses = -advantages * jax.nn.sigmoid(tau * (probability_ratios(logratios) - 1)) * 4 / tau
    clipped = jnp.zeros_like(mask)
    return _aggregated(losses, clipped, logratios, mask, axis_name, aggregation=aggregation, max_length=max_length)
