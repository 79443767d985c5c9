"""KTO: a batch of B rows gives B losses, measured against one z0 from its B mismatched pairs."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from rlhfjax.algorithms.offline import Batch, OfflineAlgorithm, OfflineConfig, PerRow, PolicyMethod, make_offline
from rlhfjax.algorithms.state import Metrics
from rlhfjax.algorithms.update import Objective
from rlhfjax.core import kto_loss, kto_reference_point, masked_mean
from rlhfjax.core.loss_aux import statistics
from rlhfjax.errors import UserError, require_not_negative, require_positive
from rlhfjax.models import Policy
from rlhfjax.models.policy import Params
from rlhfjax.models.sequences import sequence_logprobs


@dataclass(frozen=True, kw_only=True)
class KTOConfig(OfflineConfig):
    beta: float = 0.1
    """How soon the loss saturates as the policy leaves the reference."""
    desirable_weight: float = 1.0
    """The weight of a good row's loss."""
    undesirable_weight: float = 1.0
    """The weight of a bad row's loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "beta")
        require_not_negative(self, "desirable_weight", "undesirable_weight")


def make_kto(
    policy: Policy, optimizer: optax.GradientTransformation, config: KTOConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Its batches hold `sequences`, `mismatched` and `labels`."""
    return make_offline(_KTO(policy, config), optimizer, config, axis_name)


@dataclass(frozen=True)
class _KTO(PolicyMethod):
    uses_reference: ClassVar[bool] = True
    config: KTOConfig

    def reference(self, params: Params, batch: Batch) -> jax.Array:
        if batch.joint_budget is None or batch.mismatched is None:
            return jnp.stack([self.forward(params, batch), self.constants(params, batch)["mismatched"]], -1)
        sides = (side.replace(budget=batch.joint_budget) for side in (batch.sequences, batch.mismatched))
        return sequence_logprobs(self.policy, params, jax.tree.map(lambda *x: jnp.stack(x, 1), *sides))

    def constants(self, params: Params, batch: Batch) -> PerRow:
        if batch.labels is None or batch.mismatched is None:
            raise UserError("A KTO batch needs labels and mismatched sequences. training.encode_batch makes both.")
        return {"labels": batch.labels, "mismatched": sequence_logprobs(self.policy, params, batch.mismatched)}

    def pool(self, constants: PerRow, axis_name: str | None) -> PerRow:
        logratios = constants["mismatched"] - constants["reference"][:, 1]
        z0 = kto_reference_point(logratios, axis_name=axis_name)
        unclamped = masked_mean(logratios, jnp.ones_like(logratios, bool), axis_name=axis_name)
        return constants | {"z0": jnp.full_like(logratios, z0), "z0_unclamped": jnp.full_like(logratios, unclamped)}

    def objective(self, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
        pooled = {name: constants[name][0] for name in ("z0", "z0_unclamped")}
        loss, aux = kto_loss(
            outputs - constants["reference"][:, 0],
            constants["labels"],
            pooled["z0"],
            beta=self.config.beta,
            desirable_weight=self.config.desirable_weight,
            undesirable_weight=self.config.undesirable_weight,
            axis_name=axis_name,
        )
        return Objective(loss, aux.count, pooled | statistics(aux))

    def held_out_metrics(self, outputs: jax.Array, constants: PerRow) -> Metrics:
        """The chance that a good row has a higher log-ratio than a bad one. A tie counts half; one class gives NaN."""
        logratios, good = outputs - constants["reference"][:, 0], constants["labels"].astype(bool)
        bad = jnp.sort(jnp.where(good, jnp.inf, logratios))
        beaten = (jnp.searchsorted(bad, logratios, "left") + jnp.searchsorted(bad, logratios, "right")) / 2
        return {"auc": jnp.where(good, beaten, 0).sum() / good.sum() / (~good).sum()}
