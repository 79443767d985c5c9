"""The step that SFT, reward models, DPO and KTO share: one update on one batch of given sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import optax
from flax import struct

from rlhfjax.algorithms.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.algorithms.update import Objective, UpdateConfig, apply_gradient, map_microbatches, summed_gradient
from rlhfjax.errors import require
from rlhfjax.models import Sequences
from rlhfjax.models.policy import Params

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


class Method(ABC):
    """What sets an offline algorithm apart."""

    uses_reference: ClassVar[bool] = False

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


def make_offline(
    method: Method, optimizer: optax.GradientTransformation, config: UpdateConfig, axis_name: str | None
) -> OfflineAlgorithm:
    def each_microbatch(function: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
        return map_microbatches(lambda rows: function(params, rows), batch, config, axis_name)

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
        grads, objective = summed_gradient(
            lambda params, rows: method.forward(frozen.under(params["model"]), rows[0]),
            lambda outputs, rows, axis_name: method.objective(outputs, rows[1], axis_name),
            state.params,
            (batch, method.pool(constants_of(state, frozen, batch), axis_name)),
            config,
            axis_name,
        )
        state, metrics = apply_gradient(state, grads, objective, optimizer, config)
        return state.replace(step=state.step + 1), metrics

    def predict(state: TrainState, frozen: Frozen, batch: Batch) -> tuple[jax.Array, PerRow]:
        outputs = each_microbatch(method.forward, frozen.under(state.params["model"]), batch)
        return outputs, constants_of(state, frozen, batch)

    jitted_step = jax.jit(train_step, donate_argnums=0)
    return OfflineAlgorithm(init, jitted_step, jax.jit(predict), jax.jit(reference_logprobs), axis_name, method)
