"""PPO's value loss (Schulman et al. 2017)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import assert_scalars, masked_inputs
from rlhfjax.core.loss_aux import ValueLossAux
from rlhfjax.core.masks import global_sum, masked_mean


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
        clip: the value is clipped to [old - clip, old + clip]. None never clips.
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


def head_values(head: dict[str, jax.Array], hidden: jax.Array) -> jax.Array:
    """Of a linear value head, with every bit of its inputs."""
    return jnp.matmul(hidden, head["kernel"], precision="highest") + head["bias"]
