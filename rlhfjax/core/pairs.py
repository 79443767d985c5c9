"""Losses on preference pairs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import assert_scalars, masked_inputs
from rlhfjax.core.loss_aux import PairLossAux
from rlhfjax.core.masks import global_sum, masked_mean


@partial(jax.jit, static_argnames="axis_name")
def bradley_terry_loss(
    chosen_scores: ArrayLike,
    rejected_scores: ArrayLike,
    *,
    margin: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PairLossAux]:
    """The negative log-likelihood that the chosen answer wins, averaged over real pairs.

        loss = -log sigmoid(chosen - rejected - margin)

    Args:
        chosen_scores: `[...]`.
        rejected_scores: `[...]`.
        margin: a scalar or `[...]`, the lead that is asked for.
        mask: `[...]`, true at real pairs.
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> loss, aux = bradley_terry_loss(jnp.array([2.0]), jnp.array([1.0]), margin=1.0)
    >>> round(float(loss), 3), float(aux.accuracy)
    (0.693, 1.0)
    """
    if jnp.asarray(margin).ndim == 0:
        margin = jnp.full(jnp.asarray(chosen_scores).shape, margin)
    mask, chosen, rejected, margin = masked_inputs(
        mask, chosen_scores=chosen_scores, rejected_scores=rejected_scores, margin=margin
    )
    lead = chosen - rejected
    losses = jnp.where(mask, -jax.nn.log_sigmoid(lead - margin), 0)

    mean = partial(masked_mean, mask=mask, axis_name=axis_name)
    return mean(losses), PairLossAux(
        unreduced=losses,
        count=global_sum(mask, axis_name),
        accuracy=mean((jnp.sign(lead) + 1) / 2),
        chosen_reward=mean(chosen),
        rejected_reward=mean(rejected),
        margin=mean(lead),
    )


@partial(jax.jit, static_argnames="axis_name")
def dpo_loss(
    chosen_logratios: ArrayLike,
    rejected_logratios: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
    mask: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, PairLossAux]:
    """Direct preference optimisation (Rafailov et al. 2023): Bradley-Terry on the rewards that a policy implies.

        loss = -log sigmoid(beta * (chosen_logratio - rejected_logratio))

    Args:
        chosen_logratios: `[...]`, log pi - log ref of each whole completion.
        rejected_logratios: `[...]`.
        beta: how strongly the policy is held to the reference.
        mask: `[...]`, true at real pairs.
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> round(float(dpo_loss(jnp.zeros(2), jnp.zeros(2))[0]), 3)
    0.693
    """
    assert_scalars(beta=beta)
    mask, chosen, rejected = masked_inputs(
        mask, chosen_logratios=chosen_logratios, rejected_logratios=rejected_logratios
    )
    return bradley_terry_loss(beta * chosen, beta * rejected, mask=mask, axis_name=axis_name)
