"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from rlhfjax.algorithms.offline import Batch, OfflineAlgorithm, OfflineConfig, PerRow, PolicyMethod, make_offline
from rlhfjax.algorithms.update import Objective
from rlhfjax.core.masks import global_sum
from rlhfjax.models import Policy
from rlhfjax.models.policy import Params


@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig):
    pass


def make_sft(
    policy: Policy, optimizer: optax.GradientTransformation, config: SFTConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Its batches hold `sequences`, `[B, L]`."""
    return make_offline(_SFT(policy), optimizer, config, axis_name)


@dataclass(frozen=True)
class _SFT(PolicyMethod):
    def constants(self, params: Params, batch: Batch) -> PerRow:
        return {"tokens": batch.sequences.scored.sum(-1)}

    def objective(self, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
        tokens = global_sum(constants["tokens"], axis_name)
        return Objective(-global_sum(outputs, axis_name) / jnp.maximum(tokens, 1), tokens, {"trained_tokens": tokens})
