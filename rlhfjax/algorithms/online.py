"""The step that PPO and GRPO share: sample, compare with the reference, weigh the tokens, and take clipped steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlhfjax import core
from rlhfjax.algorithms.online_config import OnlineConfig
from rlhfjax.algorithms.rollouts import PerToken, Rollout, against_reference, rescored, rollout_metrics
from rlhfjax.algorithms.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.algorithms.update import (
    Objective,
    apply_gradient,
    check_split,
    device_count,
    gathered,
    map_microbatches,
    own_part,
    row_count,
    summed_gradient,
)
from rlhfjax.errors import require
from rlhfjax.models import Policy, Prompts, generate
from rlhfjax.models.policy import Params

Config = TypeVar("Config", bound=OnlineConfig)
KL_ESTIMATORS = {"k1": core.kl_k1, "k2": core.kl_k2, "k3": core.kl_k3, "abs": core.kl_abs}
SAMPLING_STREAM, SHUFFLING_STREAM = range(2)


class OnlineState(TrainState):
    kl_coef: jax.Array


class Experience(struct.PyTreeNode):
    """What the epochs train on."""

    rollout: Rollout
    advantages: jax.Array
    targets: PerToken
    """For `other_losses`."""


@dataclass(frozen=True)
class OnlineAlgorithm:
    init: Callable[..., tuple[Any, Frozen]]
    """(key, params, base=None) -> state, frozen."""
    rollout: Callable[[Any, Frozen, Prompts], Rollout]
    train_step: Callable[[Any, Frozen, Rollout, Any], tuple[Any, Metrics]]
    """(state, frozen, a rollout of that state, scores `[B]` or `[B, T]`) -> state, metrics."""
    axis_name: str | None


def _step_key(state: OnlineState, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, state.step), stream)


@dataclass(frozen=True, eq=False)
class Steps(ABC, Generic[Config]):
    """An online algorithm supplies `experience`, and may add a head and losses."""

    policy: Policy
    optimizer: optax.GradientTransformation
    config: Config
    axis_name: str | None
    other_metrics: ClassVar[tuple[str, ...]] = ()
    """The names of those that `other_losses` returns."""

    @abstractmethod
    def experience(
        self, state: Any, rollout: Rollout, scores: jax.Array, measured: PerToken
    ) -> tuple[Any, Experience, Metrics]:
        """From per-token scores and the `measured` kl and ref_logprob, to advantages."""

    @abstractmethod
    def other_losses(self, new: PerToken, experience: Experience, axis_name: str | None) -> tuple[Any, Metrics]:
        """What is added to the clipped loss, given the `new` logprobs and values."""

    def values(self, params: Params, hidden: jax.Array) -> jax.Array | None:
        return None

    def first_state(self, key: jax.Array, params: Params) -> OnlineState:
        return OnlineState(**initial_fields(key, params, self.optimizer), kl_coef=jnp.float32(self.config.kl_coef))

    def bundle(self) -> OnlineAlgorithm:
        jitted_step = jax.jit(self.train_step, donate_argnums=0)

        def init(key: jax.Array, params: Params, base: Params = None) -> tuple[OnlineState, Frozen]:
            return self.first_state(key, {"model": params}), Frozen(reference=params, base=base)

        def train_step(state: Any, frozen: Frozen, rollout: Rollout, scores: Any) -> tuple[Any, Metrics]:
            return jitted_step(state, frozen, rollout, jnp.asarray(scores, jnp.float32))

        return OnlineAlgorithm(init, jax.jit(self.rollout), train_step, self.axis_name)

    def rollout(self, state: OnlineState, frozen: Frozen, prompts: Prompts) -> Rollout:
        batch_size, group = row_count(prompts) * device_count(self.axis_name), self.config.responses_a_prompt
        check_split(1, batch=batch_size, group=group)
        rows = own_part(jnp.arange(batch_size), self.axis_name)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(_step_key(state, SAMPLING_STREAM), rows)
        responses = generate(self.policy, frozen.under(state.params["model"]), keys, prompts, self.config, group)
        values = self.values(state.params, responses.hidden)
        return Rollout(**vars(responses), values=None if values is None else jnp.where(responses.mask, values, 0))

    def train_step(
        self, state: OnlineState, frozen: Frozen, rollout: Rollout, scores: jax.Array
    ) -> tuple[OnlineState, Metrics]:
        c, axis_name = self.config, self.axis_name
        chex.assert_equal_shape([rollout.mask, rollout.tokens])
        shapes = rollout.tokens.shape[:1], rollout.tokens.shape
        require(scores.shape in shapes, f"Scores must have the shape {shapes[0]} or {shapes[1]}, not {scores.shape}.")
        devices = device_count(axis_name)
        batch_size = len(scores) * devices
        check_split(devices, batch=batch_size, minibatch=c.minibatch_size, microbatch=c.microbatch_size)
        mask = rollout.mask.astype(bool) & (jnp.arange(rollout.mask.shape[1]) < rollout.lengths[:, None])
        rollout = rollout.replace(mask=mask)

        with jax.named_scope("reference"):
            weights, reference = frozen.under(state.params["model"]), frozen.under(frozen.reference)
            measure = partial(against_reference, self.policy, c, weights, reference)
            measured = map_microbatches(measure, rollout, c, axis_name)
        if c.kl_penalty == "exact":
            measured["kl"] = measured["kl_exact"]
        else:
            measured["kl"] = KL_ESTIMATORS[c.kl_penalty](rollout.logprobs, measured["ref_logprob"], mask=mask)

        scores = rollout.on_tokens(scores)
        metrics = {**rollout_metrics(rollout, scores, measured, axis_name), "kl_coef": state.kl_coef}
        if c.token_kl:
            metrics["token_kl"] = gathered(measured["kl"], axis_name)
        scores -= rollout.on_tokens(c.missing_eos_penalty * ~rollout.ended)
        state, experience, own_metrics = self.experience(state, rollout, scores, measured)
        with jax.named_scope("epochs"):
            state, loss_metrics = self._epochs(state, frozen, experience)

        kl_coef = state.kl_coef
        if c.kl_target is not None:
            horizon = max(c.kl_horizon, batch_size)  # a shorter one could turn the coefficient negative
            adapted = core.adapt_kl_coef(
                kl_coef, metrics["kl"], target=c.kl_target, horizon=horizon, batch_size=batch_size
            )
            kl_coef = jnp.where(jnp.isfinite(adapted), adapted, kl_coef)
        return state.replace(step=state.step + 1, kl_coef=kl_coef), metrics | own_metrics | loss_metrics

    def _forward(self, frozen: Frozen, params: Params, experience: Experience) -> PerToken:
        weights, with_entropy = frozen.under(params["model"]), self.config.entropy_coef > 0
        new, hidden = rescored(self.policy, self.config, weights, experience.rollout, with_entropy)
        values = self.values(params, hidden)
        return new if values is None else new | {"values": values}

    def _objective(self, new: PerToken, experience: Experience, axis_name: str | None) -> Objective:
        c, old, mask = self.config, experience.rollout, experience.rollout.mask
        policy_loss, policy = core.ppo_policy_loss(
            new["logprobs"],
            old.logprobs,
            experience.advantages,
            mask,
            clip=c.clip,
            dual_clip=c.dual_clip,
            axis_name=axis_name,
        )
        other, metrics = self.other_losses(new, experience, axis_name)
        loss = policy_loss + other
        if c.entropy_coef:
            loss -= c.entropy_coef * core.masked_mean(new["entropy"], mask, axis_name=axis_name)
        ratio_error = core.kl_abs(new["logprobs"], old.logprobs, mask=mask).max()
        metrics |= {"policy_loss": policy_loss, "approx_kl": policy.approx_kl, "clipfrac": policy.clipfrac}
        metrics["ratio"] = policy.ratio
        metrics["ratio_error"] = ratio_error if axis_name is None else jax.lax.pmax(ratio_error, axis_name)
        return Objective(loss, policy.count, metrics)

    def _epochs(self, state: OnlineState, frozen: Frozen, experience: Experience) -> tuple[OnlineState, Metrics]:
        """Every epoch cuts its minibatches from one permutation of the global batch."""
        c, forward = self.config, partial(self._forward, frozen)
        experience = experience.replace(rollout=experience.rollout.replace(hidden=None))  # too large to gather
        experience = gathered(experience, self.axis_name)
        batch_size = row_count(experience)
        epoch_keys = jax.random.split(_step_key(state, SHUFFLING_STREAM), c.ppo_epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, batch_size))(epoch_keys)
        minibatches = own_part(orders.reshape(-1, c.minibatch_size or batch_size), self.axis_name)

        def update(carry: tuple[OnlineState, jax.Array, jax.Array, Metrics]) -> tuple[Any, ...]:
            state, done, _, history = carry
            rows = jax.tree.map(lambda x: x[minibatches[done]], experience)
            grads, objective = summed_gradient(forward, self._objective, state.params, rows, c, self.axis_name)
            stop = objective.metrics["approx_kl"] > (c.early_stop_kl or jnp.inf)
            spike = objective.metrics["ratio"] > (c.ratio_threshold or jnp.inf)
            state, metrics = apply_gradient(state, grads, objective, self.optimizer, c, wanted=~stop & ~spike)
            return state, done + 1, stop, {name: history[name].at[done].set(metrics[name]) for name in history}

        # A while loop and not a scan, so that an early stop saves the time too.
        names = ("loss", "grad_norm", "policy_loss", "approx_kl", "clipfrac", "ratio_error", *self.other_metrics)
        history = {name: jnp.zeros(len(minibatches)) for name in names}
        before = state.updates
        state, done, _, history = jax.lax.while_loop(
            lambda carry: (carry[1] < len(minibatches)) & ~carry[2],
            update,
            (state, jnp.asarray(0), jnp.asarray(False), history),
        )
        return state, {
            **{name: history[name].sum() / done for name in names if name != "ratio_error"},
            "start_ratio_error": history["ratio_error"][0],
            "updates": state.updates - before,
            "skipped": len(minibatches) - (state.updates - before),
        }
