"""PPO's clipped losses (Schulman et al. 2017)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import assert_scalars, masked_inputs
from rlhfjax.core.loss_aux import PolicyLossAux, ValueLossAux
from rlhfjax.core.masks import global_sum, masked_mean

# exp overflows float32 at 89. A ratio of e^20 is already far past any clip or guard.
MAX_LOGRATIO = 20.0


@partial(jax.jit, static_argnames="axis_name")
def ppo_policy_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip: ArrayLike = 0.2,
    dual_clip: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PolicyLossAux]:
    """The clipped surrogate, averaged over real tokens.

        loss_t = max(-A_t * ratio_t, -A_t * clip(ratio_t, 1 - clip, 1 + clip)),    ratio = pi / old

    Args:
        logprobs: `[..., T]`, the only argument that takes a gradient.
        old_logprobs: `[..., T]`, from the sampler.
        advantages: `[..., T]`.
        mask: `[..., T]`, true at real tokens.
        clip: how far the ratio may move before it stops paying.
        dual_clip: above 1; where A_t < 0, caps the loss at -A_t * dual_clip (Ye et al. 2020).
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> one = jnp.ones(1)
    >>> float(ppo_policy_loss(-one, -6 * one, -one, one, dual_clip=3.0)[0])
    3.0
    """
    assert_scalars(clip=clip)
    mask, logprobs, old_logprobs, advantages = masked_inputs(
        mask, logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages
    )
    old_logprobs, advantages = jax.lax.stop_gradient((old_logprobs, advantages))
    logratios = logprobs - old_logprobs
    ratios = jnp.exp(jnp.minimum(logratios, MAX_LOGRATIO))
    plain, clipped = -advantages * ratios, -advantages * jnp.clip(ratios, 1 - clip, 1 + clip)
    losses = jnp.where(clipped > plain, clipped, plain)
    if dual_clip is not None:
        assert_scalars(dual_clip=dual_clip)
        losses = jnp.where(advantages < 0, jnp.minimum(losses, -advantages * dual_clip), losses)

    mean = partial(masked_mean, mask=mask, axis_name=axis_name)
    return mean(losses), PolicyLossAux(
        unreduced=losses,
        count=global_sum(mask, axis_name),
        clipfrac=mean(clipped > plain),
        approx_kl=mean(logratios**2 / 2),
        ratio=mean(ratios),
    )


@partial(jax.jit, static_argnames="axis_name")
def ppo_value_loss(
    values: ArrayLike,
    old_values: ArrayLike,
    returns: ArrayLike,
    mask: ArrayLike,
    *,
    clip: ArrayLike | None = 0.2,
    axis_name: str | None = None,
) -> tuple[jax.Array, ValueLossAux]:
    """The clipped squared error of the value head, averaged over real tokens.

        loss_t = max((V_t - R_t)^2, (clip(V_t, old_t - clip, old_t + clip) - R_t)^2) / 2

    Args:
        values: `[..., T]`, the only argument that takes a gradient.
        old_values: `[..., T]`, from the sampler.
        returns: `[..., T]`.
        mask: `[..., T]`, true at real tokens.
        clip: how far a value may move before it stops paying; None never clips.
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> one = jnp.ones(1)
    >>> float(ppo_value_loss(one, 0 * one, one, one, clip=0.5)[0])
    0.125
    """
    clip = jnp.inf if clip is None else clip
    assert_scalars(clip=clip)
    mask, values, old_values, returns = masked_inputs(mask, values=values, old_values=old_values, returns=returns)
    old_values, returns = jax.lax.stop_gradient((old_values, returns))
    plain = (values - returns) ** 2 / 2
    clipped = (jnp.clip(values, old_values - clip, old_values + clip) - returns) ** 2 / 2
    is_clipped = (jnp.abs(values - old_values) > clip) & (clipped > plain)
    losses = jnp.where(is_clipped, clipped, plain)

    mean = partial(masked_mean, mask=mask, axis_name=axis_name)
    return mean(losses), ValueLossAux(unreduced=losses, count=global_sum(mask, axis_name), clipfrac=mean(is_clipped))
