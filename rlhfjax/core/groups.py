"""Advantages from comparing several responses to one prompt, with no value head."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import masked_inputs


def _centred(scores: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Each score less its group's mean, and the number of others in the group."""
    mask, scores = masked_inputs(mask, scores=scores)
    count = mask.sum(-1, keepdims=True)
    # The mean of equal floats need not equal them. Their differences from one of them are exactly 0.
    shifted = jnp.where(mask, scores - jnp.take_along_axis(scores, mask.argmax(-1, keepdims=True), -1), 0)
    centred = shifted - shifted.sum(-1, keepdims=True) / jnp.maximum(count, 1)
    return jnp.where(mask, centred, 0), jnp.maximum(count - 1, 1)


@partial(jax.jit, static_argnames="normalize")
def group_advantages(scores: ArrayLike, *, mask: ArrayLike | None = None, normalize: bool = True) -> jax.Array:
    """GRPO's advantages (Shao et al. 2024); unscaled, those of Dr. GRPO (Liu et al. 2025).

        A_i = (r_i - mean(r)) / (std(r) + 1e-4),    with the n - 1 deviation

    Args:
        scores: `[..., G]`, a group along the last axis.
        mask: `[..., G]`, true at real responses.
        normalize: false leaves out the division, which weights up the prompts whose scores differ the least.

    Returns:
        `[..., G]`, with 0 under the mask. A group of equal scores gives exactly 0.

    >>> group_advantages(jnp.array([1.0, 2.0, 6.0]), normalize=False).tolist()
    [-2.0, -1.0, 3.0]
    """
    centred, others = _centred(scores, mask)
    if not normalize:
        return centred
    variance = (centred**2).sum(-1, keepdims=True) / others
    deviation = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return centred / (deviation + 1e-4)


@jax.jit
def leave_one_out_advantages(scores: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """RLOO's advantages (Kool et al. 2019), whose baseline does not depend on the response, and so adds no bias.

        A_i = r_i - mean of r_j over j != i

    Shapes are those of `group_advantages`. A response with no other in its group gives 0.

    >>> leave_one_out_advantages(jnp.array([1.0, 2.0, 6.0])).tolist()
    [-3.0, -1.5, 4.5]
    """
    centred, others = _centred(scores, mask)
    return centred * (others + 1) / others
