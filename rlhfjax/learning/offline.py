"""The step that SFT, reward models, DPO and KTO share: one update on one batch of given sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import optax
from flax import struct

from rlhfjax.core.protocols import PackedFunction, Params, Policy, SharedBudget, narrowed_for
from rlhfjax.errors import require
from rlhfjax.learning.balance import balanced_router, slopes_for_rows, summed, with_balance
from rlhfjax.learning.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.learning.update import (
    Narrowed,
    Objective,
    UpdateConfig,
    add_gradient,
    apply_gradient,
    own_microbatch,
    summed_gradient,
)
from rlhfjax.models import Sequences
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.lora import check_adapter_is_read, overlay
from rlhfjax.models.sequences import routed_logprobs
from rlhfjax.parallel.batch_axis import device_count, row_count
from rlhfjax.parallel.shards import Rows, by_shard

PerRow = dict[str, jax.Array]
Forward = tuple[jax.Array, RouterUsage | None]


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(UpdateConfig):
    max_grad_norm: float | None = 1.0
    """Clip the gradient to this global norm; none does not clip."""


class Batch(struct.PyTreeNode):
    sequences: Sequences
    """`[B, L]`; or for pairs `[B, 2, L]`, the chosen first."""
    labels: jax.Array | None = None
    """KTO: `[B]`, true for desirable rows."""
    mismatched: Sequences | None = None
    """KTO: `[B, L]`, each row's prompt with another row's completion."""
    margins: jax.Array | None = None
    """Reward models: `[B]`, added to the config's margin."""
    reference: jax.Array | None = None
    """KTO and DPO: the result of `reference_logprobs`, if it was computed ahead."""
    joint_budget: SharedBudget | None = struct.field(pytree_node=False, default=None)
    """KTO: if given, the reference reads each prompt once for both of its completions."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """The pure functions that set an offline algorithm apart."""

    network: Any
    """The function that runs the model's blocks."""
    forward: Callable[[Params, Batch], Forward]
    """The values per row that take a gradient, and how a mixture of experts used its router."""
    objective: Callable[[jax.Array, PerRow, str | None], Objective]
    """From those values, the constants and an axis name."""
    reference: Callable[[Params, Batch], jax.Array] | None = None
    """What the reference contributes to each row, as the constant "reference". None if there is no reference."""
    constants: Callable[[Params, Batch], PerRow] = lambda params, batch: {}
    """What else the objective needs of each row. It takes no gradient."""
    pool: Callable[[PerRow, str | None], PerRow] = lambda constants, axis_name: constants
    """Adds statistics of the global batch to the constants, repeated for each row so that any microbatch has them."""
    held_out_metrics: Callable[[jax.Array, PerRow], Metrics] = lambda outputs, constants: {}
    """Metrics that make sense only over a whole data set."""


def batch_logprobs(policy: Policy, params: Params, batch: Batch) -> Forward:
    return routed_logprobs(policy, params, batch.sequences)


@dataclass(frozen=True)
class OfflineAlgorithm:
    init: Callable[..., tuple[TrainState, Frozen]]
    """(key, params, base=None) -> state, frozen."""
    train_step: Callable[[TrainState, Frozen, Batch], tuple[TrainState, Metrics]]
    predict: Callable[[TrainState, Frozen, Batch], Any]
    """A pytree of per-row arrays. Join those of a held-out set, and pass them to `evaluate`."""
    reference_logprobs: Callable[[TrainState, Frozen, Batch], jax.Array]
    """For `Batch.reference`. Once every batch has its own, `frozen.reference` can be dropped."""
    axis_name: str | None
    _method: Method

    def evaluate(self, predictions: Any) -> Metrics:
        """The loss and metrics of all the rows as one batch, so they do not depend on the batch size."""
        outputs, constants = predictions
        constants = self._method.pool(constants, None)
        loss, _, metrics = self._method.objective(outputs, constants, None)
        return {"loss": loss, **metrics, **self._method.held_out_metrics(outputs, constants)}


def _scan_microbatches(function: Callable[[Any, Rows], tuple[Any, Rows]], start: Any, rows: Rows, size: int) -> Any:
    """Scans `function` over `size` of the rows at a time, and joins its outputs."""
    if size == row_count(rows):
        return function(start, rows)
    end, outputs = jax.lax.scan(function, start, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows))
    return end, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)


def make_offline(
    method: Method, optimizer: optax.GradientTransformation, config: UpdateConfig, axis_name: str | None
) -> OfflineAlgorithm:
    router, narrow = balanced_router(method.network, config), partial(narrowed_for, method.network)

    def outputs_of(params: Params, batch: Batch) -> jax.Array:
        return method.forward(params, batch)[0]

    def microbatch(batch: Batch) -> int:
        return own_microbatch(row_count(batch) * device_count(axis_name), config, axis_name)

    def each_microbatch(function: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
        def on_shard(params: Params, rows: Batch) -> Any:
            params = narrow(params)
            return _scan_microbatches(lambda _, part: (None, function(params, part)), None, rows, size)[1]

        size = microbatch(batch)
        return by_shard(on_shard, params, batch, method.network)

    def own_gradient(size: int, params: Params, base: Params, rows: tuple[Batch, PerRow, Any]) -> tuple[Params, Any]:
        def objective(batch: Batch, constants: PerRow, params: Params) -> tuple[Objective, jax.Array, Any]:
            outputs, usage = method.forward(overlay(base, params["model"]), batch)
            return method.objective(outputs, constants, None), outputs, usage

        weights, base = Narrowed.of(lambda params: {"model": narrow(params["model"])}, params), narrow(base)
        # A single microbatch needs no second copy of the gradient to sum into.
        start = None if size == row_count(rows) else optax.tree.zeros_like(params)
        return _scan_microbatches(
            lambda total, part: add_gradient(total, partial(objective, *part[:2]), weights, part[2]), start, rows, size
        )

    def balance_slopes(weights: Params, batch: Batch, constants: PerRow) -> jax.Array | None:
        """Every microbatch needs the whole batch's load, which takes a pass of its own."""

        def counted(params: Params, part: Batch) -> Any:
            outputs, usage = method.forward(params, part)
            return outputs, usage and usage.counts[None]

        if router is None or not config.router_aux_coef:
            return None
        outputs, counts = each_microbatch(counted, weights, batch)
        weight = method.objective(outputs, constants, axis_name).weight
        return slopes_for_rows(router, config, summed(counts, axis_name), weight, row_count(batch))

    def init(key: jax.Array, params: Params, base: Params = None) -> tuple[TrainState, Frozen]:
        state = TrainState(**initial_fields(key, {"model": params}, optimizer))
        return state, Frozen(reference=params if method.reference else None, base=base)

    def reference_logprobs(state: TrainState, frozen: Frozen, batch: Batch) -> jax.Array:
        require(frozen.reference is not None, "There is no reference in `frozen`, and none in the batch.")
        with jax.named_scope("reference"):
            return each_microbatch(method.reference or outputs_of, frozen.under(frozen.reference), batch)

    def constants_of(state: TrainState, frozen: Frozen, batch: Batch) -> PerRow:
        constants = each_microbatch(method.constants, frozen.under(state.params["model"]), batch)
        if method.reference:
            ahead = batch.reference
            constants["reference"] = reference_logprobs(state, frozen, batch) if ahead is None else ahead
        return constants

    def train_step(state: TrainState, frozen: Frozen, batch: Batch) -> tuple[TrainState, Metrics]:
        if frozen.base is not None and not isinstance(method.network, PackedFunction):
            check_adapter_is_read(lambda weights: outputs_of(weights, batch), frozen.base, state.params["model"])
        constants = method.pool(constants_of(state, frozen, batch), axis_name)
        slopes = balance_slopes(frozen.under(state.params["model"]), batch, constants)
        gradient, rows = partial(own_gradient, microbatch(batch)), (batch, constants, slopes)
        grads, (outputs, usage) = summed_gradient(gradient, state.params, frozen.base, rows, method.network, axis_name)
        objective = method.objective(outputs, constants, axis_name)
        if router:
            objective = with_balance(objective, router, config, summed(usage, axis_name))
        state, metrics = apply_gradient(state, grads, objective, optimizer, config)
        return state.replace(step=state.step + 1), metrics

    def predict(state: TrainState, frozen: Frozen, batch: Batch) -> tuple[jax.Array, PerRow]:
        outputs = each_microbatch(outputs_of, frozen.under(state.params["model"]), batch)
        return outputs, constants_of(state, frozen, batch)

    jitted_step = jax.jit(train_step, donate_argnums=0)
    return OfflineAlgorithm(init, jitted_step, jax.jit(predict), jax.jit(reference_logprobs), axis_name, method)
