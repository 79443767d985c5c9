"""The KL that an online step penalises, and the controller of its coefficient."""

import jax
import jax.numpy as jnp

from rlhfjax import core
from rlhfjax.core.protocols import Params
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.rollouts import PerToken, Rollout

KL_ESTIMATORS = {"k1": core.kl_k1, "k2": core.kl_k2, "k3": core.kl_k3, "abs": core.kl_abs}
PASS_ROUNDING = 2e-3
"""How far two passes of one model may differ in a log-probability, at temperature 1."""


def are_equal(weights: Params, others: Params) -> jax.Array:
    """Once training has moved the weights, only the smallest array is read."""
    if jax.tree.map(jnp.shape, weights) != jax.tree.map(jnp.shape, others):
        return jnp.asarray(False)
    pairs = list(zip(jax.tree.leaves(weights), jax.tree.leaves(others), strict=True))
    one, other = min(pairs, key=lambda pair: pair[0].size)
    return jax.lax.cond(
        (one == other).all(), lambda: jnp.stack([(a == b).all() for a, b in pairs]).all(), lambda: jnp.asarray(False)
    )


def with_kl(config: OnlineConfig, rollout: Rollout, measured: PerToken, is_reference: jax.Array) -> PerToken:
    """Adds "kl". Where the policy is the reference it is exactly 0: Adam would make a full step of its rounding."""
    is_same = is_reference & rollout.mask
    if not rollout.is_from_sampler:
        is_same &= jnp.abs(measured["logprob"] - rollout.logprobs) < PASS_ROUNDING / min(config.temperature, 1)
    ref_logprob = jnp.where(is_same, rollout.logprobs, measured["ref_logprob"])
    if config.kl_penalty == "exact":
        kl = jnp.where(is_same, 0, measured["kl_exact"])
    else:
        kl = KL_ESTIMATORS[config.kl_penalty](rollout.logprobs, ref_logprob, mask=rollout.mask)
    return measured | {"ref_logprob": ref_logprob, "kl": kl}


def adapted_coef(config: OnlineConfig, kl_coef: jax.Array, kl: jax.Array, real_rows: jax.Array) -> jax.Array:
    if config.kl_target is None:
        return kl_coef
    horizon = jnp.maximum(config.kl_horizon, real_rows)  # a shorter one could turn the coefficient negative
    adapted = core.adapt_kl_coef(kl_coef, kl, target=config.kl_target, horizon=horizon, batch_size=real_rows)
    return jnp.where(jnp.isfinite(adapted), adapted, kl_coef).astype(kl_coef.dtype)
