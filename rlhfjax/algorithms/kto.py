"""KTO: a batch of B rows gives B losses, measured against one z0 from its B mismatched pairs."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from rlhfjax.core import kto_loss, kto_reference_point, masked_mean
from rlhfjax.core.loss_aux import statistics
from rlhfjax.core.protocols import Params
from rlhfjax.core.sections import section
from rlhfjax.errors import UserError, require_not_negative, require_positive
from rlhfjax.learning.offline import (
    Batch,
    Method,
    OfflineAlgorithm,
    OfflineConfig,
    PerRow,
    batch_logprobs,
    make_offline,
)
from rlhfjax.learning.state import Metrics
from rlhfjax.learning.update import Objective
from rlhfjax.models import Policy
from rlhfjax.models.sequences import sequence_logprobs


@dataclass(frozen=True, kw_only=True)
class KTOConfig(OfflineConfig):
    beta: float = 0.1
    """KTO's beta, the scale of the log-ratio. With a larger one, the loss saturates nearer to the reference."""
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
    """Kahneman-Tversky optimisation (Ethayarajh et al. 2024), on completions labelled good or bad.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser.
        config: a `KTOConfig`.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.

    Returns:
        The functions `init`, `train_step`, `predict` and `evaluate`, and `reference_logprobs`. Batches hold
        `sequences`, `mismatched` and `labels`.

    Example::

        kto = make_kto(model.network, optax.adam(2e-5), KTOConfig())
        state, frozen = kto.init(jax.random.key(0), params)
        state, metrics = kto.train_step(state, frozen, training.encode_batch("kto", model.tokenizer, rows, 256))
    """
    config = section(config, KTOConfig)
    method = Method(
        network=policy.hidden,
        forward=partial(batch_logprobs, policy),
        reference=partial(_reference, policy),
        constants=partial(_constants, policy),
        pool=_pool,
        objective=partial(_objective, config),
        held_out_metrics=_held_out_metrics,
    )
    return make_offline(method, optimizer, config, axis_name)


def _reference(policy: Policy, params: Params, batch: Batch) -> jax.Array:
    if batch.joint_budget is None or batch.mismatched is None:
        matched = sequence_logprobs(policy, params, batch.sequences)
        return jnp.stack([matched, _constants(policy, params, batch)["mismatched"]], -1)
    sides = (side.replace(budget=batch.joint_budget) for side in (batch.sequences, batch.mismatched))
    return sequence_logprobs(policy, params, jax.tree.map(lambda *x: jnp.stack(x, 1), *sides))


def _constants(policy: Policy, params: Params, batch: Batch) -> PerRow:
    if batch.labels is None or batch.mismatched is None:
        raise UserError("A KTO batch needs labels and mismatched sequences. training.encode_batch makes both.")
    return {"labels": batch.labels, "mismatched": sequence_logprobs(policy, params, batch.mismatched)}


def _pool(constants: PerRow, axis_name: str | None) -> PerRow:
    logratios = constants["mismatched"] - constants["reference"][:, 1]
    z0 = kto_reference_point(logratios, axis_name=axis_name)
    unclamped = masked_mean(logratios, jnp.ones_like(logratios, bool), axis_name=axis_name)
    return constants | {"z0": jnp.full_like(logratios, z0), "z0_unclamped": jnp.full_like(logratios, unclamped)}


def _objective(config: KTOConfig, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
    pooled = {name: constants[name][0] for name in ("z0", "z0_unclamped")}
    loss, aux = kto_loss(
        outputs - constants["reference"][:, 0],
        constants["labels"],
        pooled["z0"],
        beta=config.beta,
        desirable_weight=config.desirable_weight,
        undesirable_weight=config.undesirable_weight,
        axis_name=axis_name,
    )
    return Objective(loss, aux.count, pooled | statistics(aux))


def _held_out_metrics(outputs: jax.Array, constants: PerRow) -> Metrics:
    """The chance that a good row has a higher log-ratio than a bad one. A tie counts half; one class gives NaN."""
    logratios, good = outputs - constants["reference"][:, 0], constants["labels"].astype(bool)
    bad = jnp.sort(jnp.where(good, jnp.inf, logratios))
    beaten = (jnp.searchsorted(bad, logratios, "left") + jnp.searchsorted(bad, logratios, "right")) / 2
    return {"auc": jnp.where(good, beaten, 0).sum() / good.sum() / (~good).sum()}
