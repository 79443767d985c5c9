"""Reward models: a classifier with one label, trained to score the chosen answer above the rejected."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import optax

from rlhfjax.core import bradley_terry_loss, masked_mean
from rlhfjax.core.loss_aux import statistics
from rlhfjax.core.protocols import Params
from rlhfjax.core.sections import section
from rlhfjax.errors import require_not_negative
from rlhfjax.learning.offline import Batch, Forward, Method, OfflineAlgorithm, OfflineConfig, PerRow, make_offline
from rlhfjax.learning.update import Objective
from rlhfjax.models import Classifier
from rlhfjax.models.sequences import routed_scores


@dataclass(frozen=True, kw_only=True)
class RewardConfig(OfflineConfig):
    margin: float = 0.0
    """The margin by which each chosen answer should outscore the rejected. A column named margin adds to it."""
    center_coef: float = 0.0
    """The coefficient of mean((chosen + rejected)^2), which centres the scores on 0. 0.01 is usual."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "margin", "center_coef")


def make_reward(
    classifier: Classifier, optimizer: optax.GradientTransformation, config: RewardConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """A reward model, trained with the Bradley-Terry loss on preference pairs.

    Args:
        classifier: a model with one label, as from `hub.load_classifier(name, new_head_key=key)`.
        optimizer: any optax optimiser.
        config: a `RewardConfig`.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.

    Returns:
        The functions `init`, `train_step`, `predict` and `evaluate`. Batches hold `sequences`, `[B, 2, L]`, and
        may hold `margins`.

    Example::

        reward = make_reward(model.network, optax.adam(2e-5), RewardConfig())
        state, frozen = reward.init(jax.random.key(0), params)
        state, metrics = reward.train_step(state, frozen, training.encode_batch("reward", model.tokenizer, rows, 256))
    """
    config = section(config, RewardConfig)

    def forward(params: Params, batch: Batch) -> Forward:
        chex.assert_shape(batch.sequences.tokens, (None, 2, None))
        return routed_scores(classifier, params, batch.sequences)

    def constants(params: Params, batch: Batch) -> PerRow:
        margins = jnp.zeros(len(batch.sequences.tokens)) if batch.margins is None else batch.margins
        return {"margin": margins + config.margin}

    def objective(scores: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
        chosen, rejected = scores.T
        loss, aux = bradley_terry_loss(chosen, rejected, margin=constants["margin"], axis_name=axis_name)
        off_centre = masked_mean((chosen + rejected) ** 2, jnp.ones_like(chosen, bool), axis_name=axis_name)
        return Objective(loss + config.center_coef * off_centre, aux.count, statistics(aux))

    method = Method(network=classifier.logits, forward=forward, constants=constants, objective=objective)
    return make_offline(method, optimizer, config, axis_name)
