"""Reward models: a classifier with one label, trained to score the chosen answer above the rejected."""

from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from rlhfjax.algorithms.offline import Batch, Method, OfflineAlgorithm, OfflineConfig, PerRow, make_offline
from rlhfjax.algorithms.update import Objective
from rlhfjax.core import bradley_terry_loss, masked_mean
from rlhfjax.core.loss_aux import statistics
from rlhfjax.errors import require_not_negative
from rlhfjax.models import Classifier
from rlhfjax.models.policy import Params
from rlhfjax.models.sequences import sequence_scores


@dataclass(frozen=True, kw_only=True)
class RewardConfig(OfflineConfig):
    margin: float = 0.0
    """The lead asked of every chosen answer. A column named margin adds to it."""
    center_coef: float = 0.0
    """The weight of mean((chosen + rejected)^2), which keeps scores about 0. 0.01 is usual."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "margin", "center_coef")


def make_reward(
    classifier: Classifier, optimizer: optax.GradientTransformation, config: RewardConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Its batches hold `sequences`, `[B, 2, L]`, and may hold `margins`."""
    return make_offline(_Reward(classifier, config), optimizer, config, axis_name)


@dataclass(frozen=True)
class _Reward(Method):
    classifier: Classifier
    config: RewardConfig

    @property
    def network(self) -> Any:
        return self.classifier.logits

    def constants(self, params: Params, batch: Batch) -> PerRow:
        margins = jnp.zeros(len(batch.sequences.tokens)) if batch.margins is None else batch.margins
        return {"margin": margins + self.config.margin}

    def forward(self, params: Params, batch: Batch) -> jax.Array:
        chex.assert_shape(batch.sequences.tokens, (None, 2, None))
        return sequence_scores(self.classifier, params, batch.sequences)

    def objective(self, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
        chosen, rejected = outputs.T
        loss, aux = bradley_terry_loss(chosen, rejected, margin=constants["margin"], axis_name=axis_name)
        off_centre = masked_mean((chosen + rejected) ** 2, jnp.ones_like(chosen, bool), axis_name=axis_name)
        return Objective(loss + self.config.center_coef * off_centre, aux.count, statistics(aux))
