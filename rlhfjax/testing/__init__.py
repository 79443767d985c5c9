"""Strategies, ready checks and an exact oracle, for testing estimators and losses of your own. Needs hypothesis."""

from rlhfjax.testing.checks import check_devices, check_gradients, check_jit_and_vmap, check_microbatches, check_padding
from rlhfjax.testing.oracle import audit_advantage_estimator, audit_kl_estimator
from rlhfjax.testing.strategies import kto_batches, logits, masks, policy_pairs, rollouts

__all__ = [
    "audit_advantage_estimator",
    "audit_kl_estimator",
    "check_devices",
    "check_gradients",
    "check_jit_and_vmap",
    "check_microbatches",
    "check_padding",
    "kto_batches",
    "logits",
    "masks",
    "policy_pairs",
    "rollouts",
]
