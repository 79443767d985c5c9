"""Three methods of 2025 that need more than logprobs. Each is for `--loss recent_losses.py:NAME`."""

from typing import Any

import jax
import jax.numpy as jnp

import rlhfjax as rl


def clipped(batch: Any, advantages: jax.Array) -> jax.Array:
    return rl.ppo_policy_loss(batch.logprobs, batch.old_logprobs, advantages, batch.mask)[1].unreduced


def forking_tokens(batch: Any) -> jax.Array:
    """Only the fifth of each response's tokens that has the highest entropy (after Wang et al.)."""
    threshold = jnp.nanquantile(jnp.where(batch.mask, batch.entropy, jnp.nan), 0.8, axis=-1, keepdims=True)
    return jnp.where(batch.entropy >= threshold, clipped(batch, batch.advantages), 0)


def entropy_shaped(batch: Any) -> jax.Array:
    """A bonus for entropy, too small to turn an advantage's sign (Cheng et al.)."""
    return clipped(batch, batch.advantages + jnp.minimum(0.4 * batch.entropy, abs(batch.advantages) / 2))


def by_difficulty(batch: Any) -> jax.Array:
    """Hard problems weigh more. It needs `--loss-columns pass_rate`."""
    return clipped(batch, batch.advantages) * (2 - batch.columns["pass_rate"])[:, None]
