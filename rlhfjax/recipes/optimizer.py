"""From settings to an optax optimiser and its schedule."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax

from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, first_line, flag, require, require_between, require_not_negative, require_positive

Schedule = Literal["constant", "linear", "cosine", "inverse_sqrt"]
UNDECAYED = ("bias", "scale", "_distances.embedding")
"""By name, since a stack of layers gives a norm two axes. T5's table of distances is a bias."""
INVERSE_SQRT_UPDATES = 10_000
"""As in transformers, that schedule's unit of time where there is no warm-up."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    learning_rate: float | None = None
    """The peak learning rate."""
    optimizer: str | Callable[..., optax.GradientTransformation] | optax.GradientTransformation = "adam"
    """An optax optimiser, such as adam, adamw, adafactor, lion or sgd. From Python, also a function that makes one
    from a `learning_rate`, or one that is made already and has its own rate."""
    adam_betas: tuple[float, ...] = ()
    """The two decay rates of the moments, for Adam and its kin."""
    adam_epsilon: float | None = None
    """What Adam and its kin add to the denominator of each step."""
    weight_decay: float = 0.0
    """For optimisers that have it. As in transformers, it spares biases and norms."""
    decay_all_weights: bool | None = None
    """Let --weight-decay shrink biases and norms too."""
    scale_by_weights: bool | None = None
    """With adafactor: scale each step by the size of its weights, as optax does and transformers' Trainer does not."""
    schedule: Schedule = "constant"
    """How the learning rate falls over the run."""
    min_rate_ratio: float = 0.0
    """The floor that a linear or cosine schedule falls to, as a share of the peak."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""
    warmup_ratio: float | None = None
    """The share of all updates over which the learning rate rises to its peak. It overrides --warmup-steps."""
    warmup_from_zero: bool = False
    """Give a warm-up's first update the rate 0, as transformers does, although it then learns nothing."""

    def __post_init__(self) -> None:
        require_between(self, 0, 1, "min_rate_ratio", "warmup_ratio")
        require_positive(self, "adam_epsilon")
        require(
            len(self.adam_betas) in (0, 2) and all(0 <= beta < 1 for beta in self.adam_betas),
            f"--adam-betas must be two numbers from 0 to below 1, as in 0.9 0.95; not {self.adam_betas}.",
        )
        require(
            self.schedule in ("linear", "cosine") or not self.min_rate_ratio,
            "--min-rate-ratio needs --schedule linear or cosine.",
        )
        for field in fields(OptimizerOptions) if self.has_own_rate else ():
            require(
                field.name == "optimizer" or getattr(self, field.name) == field.default,
                f"This optimizer is made already, so {field.name} would change nothing. Leave that out, or give a "
                "function of the learning rate, such as functools.partial(optax.adamw, b2=0.95).",
            )
        require_not_negative(self, "learning_rate", "weight_decay", "warmup_steps")
        require(self.schedule in get_args(Schedule), f"--schedule must be one of {', '.join(get_args(Schedule))}.")

    @property
    def has_own_rate(self) -> bool:
        return isinstance(self.optimizer, optax.GradientTransformation)


def make_schedule(settings: OptimizerOptions, steps: int, updates_per_step: int) -> optax.Schedule:
    """The rate at each update, or NaN if only the optimiser knows it."""
    if settings.has_own_rate:
        return optax.constant_schedule(math.nan)
    peak, updates, floor = settings.learning_rate or 0.0, steps * updates_per_step, settings.min_rate_ratio
    ratio = settings.warmup_ratio
    warmup = settings.warmup_steps * updates_per_step if ratio is None else math.ceil(ratio * updates)
    remaining = max(updates - warmup, 1)
    after_warmup = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, floor * peak, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining, floor),
        "inverse_sqrt": lambda count: peak * (1 + jnp.maximum(count, 0) / (warmup or INVERSE_SQRT_UPDATES)) ** -0.5,
    }[settings.schedule]
    if not warmup:
        return after_warmup
    first = 0.0 if settings.warmup_from_zero else peak / (warmup + 1)
    return optax.join_schedules([optax.linear_schedule(first, peak, warmup), after_warmup], [warmup])


def make_optimizer(settings: OptimizerOptions, schedule: optax.Schedule) -> optax.GradientTransformation:
    given = settings.optimizer
    if settings.has_own_rate:
        return given
    try:
        optimizer = _from_factory(settings, schedule)
        if isinstance(given, str):  # the user's own may be made for the model's tree of weights, and fit no other
            jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), {"kernel": jnp.zeros((2, 2))})
    except UserError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(given, str):
            raise UserError(
                f"--optimizer {given!r} is not an optax optimiser that needs only a learning rate. Try adam or adamw."
            ) from None
        raise UserError(f"optimizer(learning_rate=schedule) failed: {first_line(error)}") from error
    require(isinstance(optimizer, optax.GradientTransformation), f"optimizer returned {optimizer!r:.60}, no optimiser.")
    return optimizer


def _from_factory(settings: OptimizerOptions, schedule: optax.Schedule) -> optax.GradientTransformation:
    factory: Any = settings.optimizer
    name = factory if isinstance(factory, str) else getattr(factory, "__name__", "function")
    if isinstance(factory, str):
        factory = _adafactor if name == "adafactor" and not settings.scale_by_weights else getattr(optax, name)
    parameters, options = inspect.signature(factory).parameters, dict[str, Any]()

    def give(setting: str, **values: Any) -> None:
        require(values.keys() <= parameters.keys(), f"--optimizer {name} has no {flag(setting)}. Use adamw.")
        options.update(values)

    # By name, an optimiser decays only if the flag says so. A function keeps its own default.
    if settings.weight_decay or (isinstance(settings.optimizer, str) and "weight_decay" in parameters):
        give("weight_decay", weight_decay=settings.weight_decay)
    if settings.adam_betas:
        give("adam_betas", b1=settings.adam_betas[0], b2=settings.adam_betas[1])
    if settings.adam_epsilon:
        give("adam_epsilon", eps=settings.adam_epsilon)
    if settings.weight_decay and not settings.decay_all_weights:
        mask = next((x for x in ("weight_decay_mask", "mask") if x in parameters), None)
        require(mask, f"--optimizer {name} cannot spare biases and norms. Use adamw, or give --decay-all-weights.")
        options[str(mask)] = _are_matrices
    return factory(learning_rate=schedule, **options)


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
