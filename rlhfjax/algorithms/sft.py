"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from rlhfjax.core.masks import global_sum
from rlhfjax.core.sections import section
from rlhfjax.learning.offline import Method, OfflineAlgorithm, OfflineConfig, PerRow, batch_logprobs, make_offline
from rlhfjax.learning.update import Objective
from rlhfjax.models import Policy


@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig):
    pass


def make_sft(
    policy: Policy, optimizer: optax.GradientTransformation, config: SFTConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Supervised fine-tuning, with the loss averaged over all trained tokens of a batch.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser.
        config: an `SFTConfig`.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.

    Returns:
        The functions `init`, `train_step`, `predict` and `evaluate`. Batches hold `sequences`, `[B, L]`.

    Example::

        sft = make_sft(model.network, optax.adam(2e-5), SFTConfig())
        state, frozen = sft.init(jax.random.key(0), params)
        state, metrics = sft.train_step(state, frozen, training.encode_batch("sft", model.tokenizer, rows, 256))
    """
    method = Method(
        network=policy.hidden,
        forward=partial(batch_logprobs, policy),
        constants=lambda params, batch: {"tokens": batch.sequences.scored.sum(-1)},
        objective=_objective,
    )
    return make_offline(method, optimizer, section(config, SFTConfig), axis_name)


def _objective(logprobs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
    tokens = global_sum(constants["tokens"], axis_name)
    return Objective(-global_sum(logprobs, axis_name) / jnp.maximum(tokens, 1), tokens, {"trained_tokens": tokens})
