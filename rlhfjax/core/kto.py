"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024): learning from unpaired good and bad completions."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import as_mask, assert_scalars, masked_inputs
from rlhfjax.core.loss_aux import KTOLossAux
from rlhfjax.core.masks import global_sum, masked_mean


@partial(jax.jit, static_argnames="axis_name")
def kto_reference_point(
    mismatched_logratios: ArrayLike, *, mask: ArrayLike | None = None, axis_name: str | None = None
) -> jax.Array:
    """z0, the estimate of the KL that rewards are measured against. It takes no gradient.

        z0 = max(0, mean(log pi(y' | x) - log ref(y' | x))),    y' another row's completion

    Args:
        mismatched_logratios: `[...]`, one a sequence.
        mask: `[...]`, true at real rows.
        axis_name: a mapped axis; the mean is then that of all its devices, and is clamped afterwards.

    Returns:
        A scalar.

    >>> float(kto_reference_point(jnp.array([-3.0, 1.0]))), float(kto_reference_point(jnp.array([3.0, -1.0])))
    (0.0, 1.0)
    """
    mask, logratios = masked_inputs(mask, mismatched_logratios=mismatched_logratios)
    return jnp.maximum(masked_mean(jax.lax.stop_gradient(logratios), mask, axis_name=axis_name), 0)


@partial(jax.jit, static_argnames="axis_name")
def kto_loss(
    logratios: ArrayLike,
    labels: ArrayLike,
    z0: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
    desirable_weight: ArrayLike = 1.0,
    undesirable_weight: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    axis_name: str | None = None,
) -> tuple[jax.Array, KTOLossAux]:
    """The KTO loss, averaged over real rows.

        desirable:    desirable_weight   * (1 - sigmoid(beta * (logratio - z0)))
        undesirable:  undesirable_weight * (1 - sigmoid(beta * (z0 - logratio)))

    Args:
        logratios: `[...]`, log pi - log ref of each whole completion.
        labels: `[...]`, true for desirable rows.
        z0: a scalar from `kto_reference_point`; takes no gradient.
        beta: how soon the loss saturates as the policy leaves the reference.
        desirable_weight: see above.
        undesirable_weight: see above.
        mask: `[...]`, true at real rows.
        axis_name: a mapped axis; the mean is then that of all its devices.

    >>> float(kto_loss(jnp.zeros(2), jnp.array([True, False]), 0.0)[0])
    0.5
    """
    assert_scalars(z0=z0, beta=beta, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
    mask, logratios, labels = masked_inputs(mask, logratios=logratios, labels=labels)
    desirable = as_mask(labels, mask.shape, "labels")
    gain = beta * (logratios - jax.lax.stop_gradient(z0))
    losses = jnp.where(desirable, desirable_weight * jax.nn.sigmoid(-gain), undesirable_weight * jax.nn.sigmoid(gain))

    mean = partial(masked_mean, axis_name=axis_name)
    good, bad = mean(beta * logratios, desirable), mean(beta * logratios, mask & ~desirable)
    return mean(losses, mask), KTOLossAux(
        unreduced=jnp.where(mask, losses, 0),
        count=global_sum(mask, axis_name),
        desirable_reward=good,
        undesirable_reward=bad,
        margin=good - bad,
    )
