"""From settings to an optax optimiser and its schedule."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, require, require_not_negative

UNDECAYED = ("bias", "scale", "_distances.embedding")
"""By name, since a stack of layers gives a norm two axes. T5's table of distances is a bias."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    learning_rate: float | None = None
    """The peak learning rate."""
    optimizer: str = "adam"
    """An optax optimiser, such as adam, adamw, adafactor, lion or sgd."""
    weight_decay: float = 0.0
    """For optimisers that have it. As in transformers, it spares biases and norms."""
    decay_all_weights: bool | None = None
    """Let --weight-decay shrink biases and norms too."""
    scale_by_weights: bool | None = None
    """With adafactor: scale each step by the size of its weights, as optax does and transformers' Trainer does not."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays to 0 over the run."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""

    def __post_init__(self) -> None:
        require_not_negative(self, "learning_rate", "weight_decay", "warmup_steps")
        require(self.schedule in ("constant", "linear", "cosine"), "--schedule must be constant, linear or cosine.")


def make_schedule(settings: OptimizerOptions, steps: int, updates_per_step: int) -> optax.Schedule:
    """The rate at each update. No update has the rate 0, which would waste its batch."""
    peak, warmup = settings.learning_rate or 0.0, settings.warmup_steps * updates_per_step
    remaining = max(steps * updates_per_step - warmup, 1)
    after_warmup = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
    }[settings.schedule]
    if not warmup:
        return after_warmup
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), after_warmup], [warmup])


def make_optimizer(settings: OptimizerOptions, schedule: optax.Schedule) -> optax.GradientTransformation:
    name, options = settings.optimizer, dict[str, Any]()
    try:
        factory = _adafactor if name == "adafactor" and not settings.scale_by_weights else getattr(optax, name)
        parameters = inspect.signature(factory).parameters
        if "weight_decay" in parameters:
            options["weight_decay"] = settings.weight_decay
        optimizer = factory(learning_rate=schedule, **options)
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), {"kernel": jnp.zeros((2, 2))})
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"--optimizer {name!r} is not an optax optimiser that needs only a learning rate. Try adam or adamw."
        ) from None
    require(options or not settings.weight_decay, f"--optimizer {name} has no --weight-decay. Use adamw.")
    if not settings.weight_decay or settings.decay_all_weights:
        return optimizer
    mask = next((x for x in ("weight_decay_mask", "mask") if x in parameters), None)
    require(mask, f"--optimizer {name} cannot spare biases and norms. Use adamw, or give --decay-all-weights.")
    return factory(learning_rate=schedule, **options, **{str(mask): _are_matrices})


def _are_matrices(params: Params) -> Params:
    def is_matrix(path: Any, _: jax.Array) -> bool:
        return not jax.tree_util.keystr(path, simple=True, separator=".").endswith(UNDECAYED)

    return jax.tree.map_with_path(is_matrix, params)


def _adafactor(learning_rate: optax.Schedule) -> optax.GradientTransformation:
    """As in transformers' Trainer, which factors every matrix, and sees each layer of a stack as a tensor apart."""
    of_tensor = optax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=2), optax.clip_by_block_rms(1.0))

    def by_layer(function: Any, path: Any, *arrays: Any) -> Any:
        is_stacked = "blocks" in jax.tree_util.keystr(path)
        return (jax.vmap(function) if is_stacked else function)(*arrays)

    def update(grads: Params, state: optax.OptState, params: Params = None) -> tuple[Params, optax.OptState]:
        both = jax.tree.map_with_path(partial(by_layer, of_tensor.update), grads, state, params)
        return jax.tree.map(lambda _, x: x[0], grads, both), jax.tree.map(lambda _, x: x[1], grads, both)

    scaling = optax.GradientTransformation(partial(jax.tree.map_with_path, partial(by_layer, of_tensor.init)), update)
    return optax.chain(scaling, optax.scale_by_learning_rate(learning_rate))
