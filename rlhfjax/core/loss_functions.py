"""A loss as a function of a batch: the one form that `rlhfjax.testing` audits and the steps train."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from rlhfjax.core.aggregation import Aggregation
from rlhfjax.core.policy_losses import cispo_loss, gspo_loss, ppo_policy_loss, sapo_loss
from rlhfjax.errors import UserError, error_and_place, require

LossFunction = Callable[[Any], Any]
"""From a batch to an array like its mask, alone or with a dictionary of metrics of that shape."""

POLICY_LOSSES = ("ppo", "gspo", "cispo", "sapo")
ENTROPY_THRESHOLD = "entropy threshold"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PolicyBatch:
    """What a policy loss is given. Arrays are `[B, T]`, with 0 under the mask."""

    logprobs: jax.Array
    """Under the weights that are being trained. Only these and the entropy take a gradient."""
    old_logprobs: jax.Array
    """Under the weights that sampled."""
    ref_logprobs: jax.Array | None
    """None if there is no reference."""
    advantages: jax.Array
    mask: jax.Array
    entropy: jax.Array | None = None
    """Of the distribution that is being trained, with its gradient. It is computed only for a loss that reads it."""
    columns: Mapping[str, jax.Array] = field(default_factory=dict)
    """`[B]` each: those of the data that `--loss-columns` names."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PairBatch:
    """What a preference loss is given. Arrays are `[B]`, and log-probabilities are sums over a completion."""

    chosen_logprobs: jax.Array
    rejected_logprobs: jax.Array
    ref_chosen_logprobs: jax.Array
    ref_rejected_logprobs: jax.Array
    chosen_lengths: jax.Array
    """The completion's trained tokens."""
    rejected_lengths: jax.Array
    mask: jax.Array


def usual_aggregation(loss: str | LossFunction) -> Aggregation:
    """The one that the loss's paper uses."""
    return "sequence" if loss in ("gspo", "sapo") else "token"


def policy_loss_function(
    loss: str | LossFunction,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    sapo_temperatures: tuple[float, float] = (1.0, 1.05),
) -> LossFunction:
    """The built-in loss of that name, with these settings. A function is returned as it is."""
    if callable(loss):
        return loss
    require(loss in POLICY_LOSSES, f"--loss must be a function or one of {', '.join(POLICY_LOSSES)}, not {loss!r}.")
    clips = {"clip": clip, "clip_high": clip_high, "dual_clip": dual_clip}
    chosen = {
        "ppo": partial(ppo_policy_loss, **clips),
        "gspo": partial(gspo_loss, **clips),
        "cispo": partial(cispo_loss, clip_high=clip if clip_high is None else clip_high),
        "sapo": partial(
            sapo_loss, positive_temperature=sapo_temperatures[0], negative_temperature=sapo_temperatures[1]
        ),
    }[loss]

    def built_in(batch: PolicyBatch) -> tuple[jax.Array, dict[str, jax.Array]]:
        _, aux = chosen(batch.logprobs, batch.old_logprobs, batch.advantages, batch.mask)
        return aux.unreduced, {"clipfrac": aux.clipped}

    return built_in


def above_entropy_threshold(loss: LossFunction) -> LossFunction:
    """That loss where the entropy reaches the column `ENTROPY_THRESHOLD`, and 0 elsewhere (Wang et al. 2025)."""

    @wraps(loss)
    def on_forking_tokens(batch: Any) -> Any:
        result = loss(batch)
        losses, *metrics = result if isinstance(result, tuple) else (result, {})
        return jnp.where(batch.entropy >= batch.columns[ENTROPY_THRESHOLD][:, None], losses, 0), *metrics

    return on_forking_tokens


def reads_entropy(loss: LossFunction, batch: PolicyBatch) -> bool:
    """By tracing it on that batch, of which only the shapes matter."""
    traced = jax.make_jaxpr(lambda entropy, rest: apply_loss(loss, replace(rest, entropy=entropy)))(
        batch.logprobs, batch
    )
    return dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))[1][0]


def apply_loss(loss: LossFunction, batch: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The losses and the metrics, with 0 under the mask.

    The function sees one row at a time, as a batch of one. So nothing that it computes can depend on which rows share
    a device or a microbatch.
    """
    name, unit = getattr(loss, "__name__", "function"), "token" if batch.mask.ndim == 2 else "pair"

    def checked(what: str, x: Any, mask: jax.Array) -> jax.Array:
        found = getattr(x, "shape", type(x).__name__)
        require(
            found == mask.shape,
            f"The loss {name} must give {what} for each {unit}, in the shape of batch.mask, {mask.shape}, not {found}. "
            "The step masks and averages them.",
        )
        return jnp.where(mask, x.astype(jnp.promote_types(x.dtype, jnp.float32)), 0)[0]

    def of_row(row: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        try:
            result = loss(jax.tree.map(lambda x: x[None], row))
        except Exception as error:
            lacks_reference = getattr(batch, "ref_logprobs", 0) is None
            hint = " There is no reference, so batch.ref_logprobs is None." if lacks_reference else ""
            hint += " For batch.columns, name them in --loss-columns." if isinstance(error, KeyError) else ""
            raise UserError(f"The loss {name} raised {error_and_place(error)}{hint}") from error
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        losses = checked("a loss", losses, row.mask[None])
        require(isinstance(metrics, Mapping), f"The loss {name} must give its metrics as a dictionary.")
        return losses, {str(key): checked(f"its metric {key!r}", x, row.mask[None]) for key, x in metrics.items()}

    def masked(x: jax.Array) -> jax.Array:
        return jnp.where(batch.mask if x.ndim == batch.mask.ndim else batch.mask.any(-1), x, jnp.zeros_like(x))

    return jax.vmap(of_row)(jax.tree.map(masked, batch))
