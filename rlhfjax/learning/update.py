"""One optimiser update, the same however its rows are spread over devices and microbatches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from rlhfjax.core.protocols import Params
from rlhfjax.errors import require_not_negative, require_positive
from rlhfjax.learning.state import Metrics, TrainState
from rlhfjax.parallel.batch_axis import check_split, device_count
from rlhfjax.parallel.sharding import platform
from rlhfjax.parallel.shards import Rows, gradient_by_shard, shard_count

State = TypeVar("State", bound=TrainState)


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    microbatch_size: int | None = None
    """Rows in memory at once, over all devices. It does not change the result."""
    max_grad_norm: float | None = None
    """Clip the gradient to this global norm; none does not clip."""
    router_aux_coef: float = 0.0
    """For a mixture of experts: the coefficient of the router's load-balancing loss, taken over the global batch."""

    def __post_init__(self) -> None:
        require_not_negative(self, "router_aux_coef")
        require_positive(self, "microbatch_size", "max_grad_norm")


class Objective(NamedTuple):
    loss: jax.Array
    weight: jax.Array
    """How many tokens or rows `loss` is the mean of."""
    metrics: Metrics


def own_microbatch(rows: int, config: UpdateConfig, axis_name: str | None) -> int:
    """The rows of a microbatch on one shard, where the global batch has `rows`."""
    shards = device_count(axis_name) * shard_count()
    check_split(shards, batch=rows, microbatch=config.microbatch_size)
    return (config.microbatch_size or rows) // shards


class Narrowed(NamedTuple):
    """Weights that were narrowed once for all the parts of a batch."""

    params: Params
    widened: Callable[[Params], tuple[Params]]
    """From their gradient to that of the weights that are trained."""

    @classmethod
    def of(cls, narrow: Callable[[Params], Params], params: Params) -> "Narrowed":
        return cls(*jax.vjp(narrow, params))


def add_gradient(
    total: Params | None, part: Callable[[Params], tuple[Objective, Any, Any]], weights: Narrowed, slopes: Any
) -> Any:
    """Adds the gradient of one part's loss * weight to `total`, if there is one. Returns it with the part's outputs.

    Parts and devices are summed, and `apply_gradient` divides once: short rows weigh the same in any split.
    A part returns its objective, outputs and any `RouterUsage`; `slopes` are those of `balance.slopes_for_rows`.
    """

    def summed_loss(params: Params) -> tuple[jax.Array, Any]:
        (loss, weight, _), outputs, usage = part(params)
        aux_loss = 0 if slopes is None else (slopes[0] * usage.probabilities).sum()
        return loss * weight + aux_loss, (outputs, jax.tree.map(lambda x: x[None], usage))

    grads, outputs = jax.grad(summed_loss, has_aux=True)(weights.params)
    (grads,) = weights.widened(grads)
    return grads if total is None else optax.tree.add(total, grads), outputs


def summed_gradient(
    own_gradient: Callable[[Params, Params, Rows], tuple[Params, Rows]],
    params: Params,
    base: Params,
    rows: Rows,
    network: Any,
    axis_name: str | None,
) -> tuple[Params, Rows]:
    """Sums `own_gradient(params, base, a device's rows)` over the devices, once. The outputs stay with their rows."""
    grads, outputs = gradient_by_shard(own_gradient, params, base, rows, network)
    return grads if axis_name is None else jax.lax.psum(grads, axis_name), outputs


def apply_gradient(
    state: State,
    summed_grads: Params,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    config: UpdateConfig,
    wanted: jax.Array | bool = True,
) -> tuple[State, Metrics]:
    """Updates the weights. An update that is unwanted, empty or not finite changes nothing, and is counted."""
    # Dot products and a late division, so that no squared or scaled copy of the gradient is ever stored.
    scale = 1 / jnp.maximum(objective.weight, 1)
    norm = scale * jnp.sqrt(
        sum(jnp.tensordot(g, g, g.ndim, precision="highest") for g in jax.tree.leaves(summed_grads))
    )
    if config.max_grad_norm is not None:
        scale *= jnp.minimum(1, config.max_grad_norm / norm)

    def update(state: State) -> State:
        changes, opt_state = optimizer.update(optax.tree.scale(scale, summed_grads), state.opt_state, state.params)
        params = optax.apply_updates(state.params, changes)
        return state.replace(params=params, opt_state=opt_state, updates=state.updates + 1)

    applied = wanted & (objective.weight > 0) & jnp.isfinite(objective.loss) & jnp.isfinite(norm)
    # Each way updates in place on its platform, where the other would keep copies of Adam's moments.
    if platform() == "gpu":
        state = optax.tree.where(applied, update(state), state)
    else:
        state = jax.lax.cond(applied, update, lambda state: state, state)
    return state, {"loss": objective.loss, "grad_norm": norm, "skipped": (~applied).astype(int), **objective.metrics}
