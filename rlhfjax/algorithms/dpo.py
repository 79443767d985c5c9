"""Direct preference optimisation and its kin: the policy is its own reward model."""

from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.core.loss_aux import PairLossAux, statistics
from rlhfjax.core.loss_functions import LossFunction, PairBatch, apply_loss
from rlhfjax.core.pairs import averaged_over_pairs
from rlhfjax.core.protocols import Params, Policy
from rlhfjax.core.sections import section
from rlhfjax.errors import require, require_between, require_choice_or_function, require_not_negative, require_positive
from rlhfjax.learning.offline import (
    Batch,
    Forward,
    Method,
    OfflineAlgorithm,
    OfflineConfig,
    PerRow,
    batch_logprobs,
    make_offline,
)
from rlhfjax.learning.state import named_apart
from rlhfjax.learning.update import Objective

PAIR_LOSSES = ("sigmoid", "ipo", "simpo", "orpo")


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    loss: str | LossFunction = "sigmoid"
    """sigmoid (DPO's own), ipo, simpo, orpo, or your own function, as file.py:name. simpo and orpo hold no
    reference."""
    beta: float = 0.1
    """The strength of the KL constraint. For simpo, the scale of rewards; for orpo, the odds ratio's coefficient."""
    label_smoothing: float = 0.0
    """For sigmoid and simpo: the chance that a pair is labelled the wrong way round."""
    simpo_margin: float = 0.5
    """SimPO's gamma, the target margin between the rewards."""
    sft_coef: float | None = None
    """The coefficient of an SFT loss on the chosen answers."""

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice_or_function(self, "loss", PAIR_LOSSES)
        require_positive(self, "beta")
        require_not_negative(self, "sft_coef", "simpo_margin")
        require_between(self, 0, 0.5, "label_smoothing")
        require(
            not self.label_smoothing or self.loss in ("sigmoid", "simpo"),
            "--label-smoothing needs --loss sigmoid or simpo.",
        )


def make_dpo(
    policy: Policy, optimizer: optax.GradientTransformation, config: DPOConfig, axis_name: str | None = None
) -> OfflineAlgorithm:
    """Direct preference optimisation (Rafailov et al. 2023), IPO, SimPO or ORPO, on preference pairs.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser.
        config: a `DPOConfig`. Its `loss` may be a function of your own.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.

    Returns:
        The functions `init`, `train_step`, `predict` and `evaluate`, and `reference_logprobs`. Batches hold
        `sequences`, `[B, 2, L]`, the chosen first.

    Example::

        dpo = make_dpo(model.network, optax.adam(5e-6), DPOConfig())
        state, frozen = dpo.init(jax.random.key(0), params)
        state, metrics = dpo.train_step(state, frozen, training.encode_batch("dpo", model.tokenizer, rows, 256))
    """
    config = section(config, DPOConfig)
    require(
        callable(config.loss) or config.loss in PAIR_LOSSES, f"Give make_dpo the function itself, not {config.loss}."
    )

    def forward(params: Params, batch: Batch) -> Forward:
        chex.assert_shape(batch.sequences.tokens, (None, 2, None))
        return batch_logprobs(policy, params, batch)

    method = Method(
        network=policy.hidden,
        forward=forward,
        reference=(lambda params, batch: forward(params, batch)[0]) if config.has_reference else None,
        constants=lambda params, batch: {"lengths": batch.sequences.scored.sum(-1)},
        pool=_with_mean_chosen_length,
        objective=partial(_objective, config),
    )
    return make_offline(method, optimizer, config, axis_name)


def _with_mean_chosen_length(constants: PerRow, axis_name: str | None) -> PerRow:
    """Divided by it, the SFT term's mean over rows is a mean over the global batch's tokens."""
    lengths = constants["lengths"][:, 0]
    mean = core.masked_mean(lengths, jnp.ones_like(lengths, bool), axis_name=axis_name)
    return constants | {"mean_chosen_length": jnp.full(len(lengths), jnp.maximum(mean, 1))}


def _objective(config: DPOConfig, logprobs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective:
    every_pair, metrics = jnp.ones(len(logprobs), bool), {}
    mean = partial(core.masked_mean, mask=every_pair, axis_name=axis_name)
    if callable(config.loss):
        reference, lengths = constants["reference"], constants["lengths"]
        chosen, rejected = config.beta * (logprobs - reference).T
        sides = [side for pair in (logprobs, reference, lengths) for side in pair.T]
        losses, per_pair = apply_loss(config.loss, PairBatch(*sides, mask=every_pair))  # type: ignore[misc]
        loss, aux = averaged_over_pairs(losses, chosen, rejected, every_pair, axis_name)
        metrics = named_apart({name: mean(x) for name, x in per_pair.items()})
    else:
        loss, aux = _built_in_loss(config, logprobs, constants, axis_name)
    if sft_coef := float(config.loss == "orpo") if config.sft_coef is None else config.sft_coef:
        metrics["sft_loss"] = mean(-logprobs[:, 0] / constants["mean_chosen_length"])
        loss += sft_coef * metrics["sft_loss"]
    return Objective(loss, aux.count, metrics | statistics(aux))


def _built_in_loss(
    c: DPOConfig, logprobs: jax.Array, constants: PerRow, axis_name: str | None
) -> tuple[jax.Array, PairLossAux]:
    totals = logprobs - constants["reference"] if c.has_reference else logprobs
    chosen, rejected = (totals if c.loss == "sigmoid" else totals / jnp.maximum(constants["lengths"], 1)).T
    loss = {
        "sigmoid": partial(core.dpo_loss, label_smoothing=c.label_smoothing),
        "ipo": partial(core.ipo_loss),
        "simpo": partial(core.simpo_loss, margin=c.simpo_margin, label_smoothing=c.label_smoothing),
        "orpo": partial(core.odds_ratio_loss),
    }[str(c.loss)]
    return loss(chosen, rejected, beta=c.beta, axis_name=axis_name)
