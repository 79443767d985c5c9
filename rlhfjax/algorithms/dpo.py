"""Direct preference optimisation: the policy is its own reward model."""

from dataclasses import dataclass
from typing import ClassVar

import chex
import jax
import optax

from rlhfjax.algorithms.offline import Batch, OfflineAlgorithm, OfflineConfig, PerRow, PolicyMethod, make_offline
from rlhfjax.algorithms.update import Objective
from rlhfjax.core import dpo_loss
from rlhfjax.core.loss_aux import statistics
from rlhfjax.errors import require_positive
from rlhfjax.models import Policy
from rlhfjax.models.policy import Params


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    beta: float = 0.1
    """How strongly the policy is held to the reference."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "beta")


def make_dpo(
    policy: Policy, optimizer: optax.GradientTransformation, config: DPOConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Its batches hold `sequences`, `[B, 2, L]`."""
    return make_offline(_DPO(policy, config), optimizer, config, axis_name)


@dataclass(frozen=True)
class _DPO(PolicyMethod):
    uses_reference: ClassVar[bool] = True
    config: DPOConfig

    def forward(self, params: Params, batch: Batch) -> jax.Array:
        chex.assert_shape(batch.sequences.tokens, (None, 2, None))
        return super().forward(params, batch)

    def objective(self, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
        chosen, rejected = (outputs - constants["reference"]).T
        loss, aux = dpo_loss(chosen, rejected, beta=self.config.beta, axis_name=axis_name)
        return Objective(loss, aux.count, statistics(aux))
