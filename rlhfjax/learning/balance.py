"""The router's auxiliary loss in an update of a mixture of experts. It is that of the global batch, in any split."""

from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Router, router_of
from rlhfjax.errors import require
from rlhfjax.learning.update import Objective, UpdateConfig
from rlhfjax.models.experts.router import RouterUsage, balance_slopes, load_metrics


def balanced_router(network: Any, config: UpdateConfig) -> Router | None:
    """That of the function which runs the model's blocks."""
    router = router_of(network)
    require(router or not config.router_aux_coef, "--router-aux-coef needs a mixture of experts.")
    return router


def summed(parts: Any, axis_name: str | None) -> Any:
    """Over the first axis, which has an entry for each shard or microbatch, and over the devices."""
    own = jax.tree.map(lambda x: x.sum(0), parts)
    return own if axis_name is None else jax.lax.psum(own, axis_name)


def slopes_for_rows(router: Router, config: UpdateConfig, counts: jax.Array, weight: jax.Array, rows: int) -> jax.Array:
    """For `add_gradient`, repeated so that any part has them. `weight` is what the summed gradient is divided by."""
    slopes = config.router_aux_coef * weight * balance_slopes(router, counts)
    return jnp.broadcast_to(slopes, (rows, *slopes.shape))


def with_balance(
    objective: Objective, router: Router, config: UpdateConfig, usage: RouterUsage, recorded: jax.Array | None = None
) -> Objective:
    """`recorded` counts the choices of a rollout that was replayed, of which the update may have left rows out."""
    aux_loss = (balance_slopes(router, usage.counts) * usage.probabilities).sum()
    metrics = {"router_aux_loss": aux_loss} | load_metrics(usage.counts if recorded is None else recorded)
    if recorded is not None:
        metrics["router_disagreement"] = usage.rerouted.sum() / jnp.maximum(usage.counts.sum(), 1)
    loss = objective.loss + config.router_aux_coef * aux_loss
    return Objective(loss, objective.weight, objective.metrics | metrics)
