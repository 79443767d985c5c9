"""The step that SFT, reward models, DPO and KTO share: one update on one batch of given sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import optax
from flax import struct

from rlhfjax.algorithms.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.algorithms.update import (
    Objective,
    UpdateConfig,
    add_gradient,
    apply_gradient,
    device_count,
    own_microbatch,
    row_count,
    summed_gradient,
)
from rlhfjax.errors import require
from rlhfjax.models import Policy, Sequences
from rlhfjax.models.lora import overlay
from rlhfjax.models.policy import Params, SharedBudget
from rlhfjax.models.sequences import sequence_logprobs
from rlhfjax.models.shards import Rows, by_shard

PerRow = dict[str, jax.Array]


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(UpdateConfig):
    max_grad_norm: float | None = 1.0
    """Scale the gradient down to this norm."""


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


class Method(ABC):
    """What sets an offline algorithm apart."""

    uses_reference: ClassVar[bool] = False

    @property
    @abstractmethod
    def network(self) -> Any:
        """The function that runs the model's blocks."""

    def reference(self, params: Params, batch: Batch) -> jax.Array:
        """What the reference contributes to each row."""
        return self.forward(params, batch)

    def constants(self, params: Params, batch: Batch) -> PerRow:
        """What the objective needs of each row, beyond `forward`. Takes no gradient."""
        return {}

    def pool(self, constants: PerRow, axis_name: str | None) -> PerRow:
        """Adds statistics of the global batch, repeated for each row so that any microbatch has them."""
        return constants

    @abstractmethod
    def forward(self, params: Params, batch: Batch) -> jax.Array:
        """The per-row values that take a gradient."""

    @abstractmethod
    def objective(self, outputs: jax.Array, constants: PerRow, axis_name: str | None) -> Objective: ...

    def held_out_metrics(self, outputs: jax.Array, constants: PerRow) -> Metrics:
        """Metrics that make sense only over a whole data set."""
        return {}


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


@dataclass(frozen=True)
class PolicyMethod(Method):
    """One that trains a language model on the log-probabilities of its sequences."""

    policy: Policy

    @property
    def network(self) -> Any:
        return self.policy.hidden

    def forward(self, params: Params, batch: Batch) -> jax.Array:
        return sequence_logprobs(self.policy, params, batch.sequences)


def _scan_microbatches(function: Callable[[Any, Rows], tuple[Any, Rows]], start: Any, rows: Rows, size: int) -> Any:
    """Scans `function` over `size` of the rows at a time, and joins its outputs."""
    if size == row_count(rows):
        return function(start, rows)
    end, outputs = jax.lax.scan(function, start, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows))
    return end, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)


def make_offline(
    method: Method, optimizer: optax.GradientTransformation, config: UpdateConfig, axis_name: str | None
) -> OfflineAlgorithm:
    def microbatch(batch: Batch) -> int:
        return own_microbatch(row_count(batch) * device_count(axis_name), config, axis_name)

    def each_microbatch(function: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
        def on_shard(params: Params, rows: Batch) -> Any:
            return _scan_microbatches(lambda _, part: (None, function(params, part)), None, rows, size)[1]

        size = microbatch(batch)
        return by_shard(on_shard, params, batch, method.network)

    def own_gradient(size: int, params: Params, base: Params, rows: tuple[Batch, PerRow]) -> tuple[Params, jax.Array]:
        def objective(part: tuple[Batch, PerRow], params: Params) -> tuple[Objective, jax.Array]:
            outputs = method.forward(overlay(base, params["model"]), part[0])
            return method.objective(outputs, part[1], None), outputs

        # A single microbatch needs no second copy of the gradient to sum into.
        start = None if size == row_count(rows) else optax.tree.zeros_like(params)
        return _scan_microbatches(
            lambda total, part: add_gradient(total, partial(objective, part), params), start, rows, size
        )

    def init(key: jax.Array, params: Params, base: Params = None) -> tuple[TrainState, Frozen]:
        state = TrainState(**initial_fields(key, {"model": params}, optimizer))
        return state, Frozen(reference=params if method.uses_reference else None, base=base)

    def reference_logprobs(state: TrainState, frozen: Frozen, batch: Batch) -> jax.Array:
        require(frozen.reference is not None, "There is no reference in `frozen`, and none in the batch.")
        with jax.named_scope("reference"):
            return each_microbatch(method.reference, frozen.under(frozen.reference), batch)

    def constants_of(state: TrainState, frozen: Frozen, batch: Batch) -> PerRow:
        constants = each_microbatch(method.constants, frozen.under(state.params["model"]), batch)
        if method.uses_reference:
            ahead = batch.reference
            constants["reference"] = reference_logprobs(state, frozen, batch) if ahead is None else ahead
        return constants

    def train_step(state: TrainState, frozen: Frozen, batch: Batch) -> tuple[TrainState, Metrics]:
        constants = method.pool(constants_of(state, frozen, batch), axis_name)
        gradient, rows = partial(own_gradient, microbatch(batch)), (batch, constants)
        grads, outputs = summed_gradient(gradient, state.params, frozen.base, rows, method.network, axis_name)
        objective = method.objective(outputs, constants, axis_name)
        state, metrics = apply_gradient(state, grads, objective, optimizer, config)
        return state.replace(step=state.step + 1), metrics

    def predict(state: TrainState, frozen: Frozen, batch: Batch) -> tuple[jax.Array, PerRow]:
        outputs = each_microbatch(method.forward, frozen.under(state.params["model"]), batch)
        return outputs, constants_of(state, frozen, batch)

    jitted_step = jax.jit(train_step, donate_argnums=0)
    return OfflineAlgorithm(init, jitted_step, jax.jit(predict), jax.jit(reference_logprobs), axis_name, method)
