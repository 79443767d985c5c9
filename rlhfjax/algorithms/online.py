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
from rlhfjax.algorithms.online_config import OnlineConfig, check_slots
from rlhfjax.algorithms.packing import Pack, PackPlan, fold_packs, plan_packs
from rlhfjax.algorithms.rollouts import PerToken, Rollout, against_reference, rescored, rollout_metrics
from rlhfjax.algorithms.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.algorithms.update import (
    Objective,
    add_gradient,
    apply_gradient,
    check_split,
    device_count,
    gathered,
    own_microbatch,
    own_part,
    row_count,
    summed_gradient,
)
from rlhfjax.errors import require
from rlhfjax.models import Policy, Prompts, generate
from rlhfjax.models.lora import overlay
from rlhfjax.models.policy import Params
from rlhfjax.models.shards import by_shard, shard_count, take_rows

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

    def has_other_losses(self, experience: Experience) -> jax.Array | bool:
        """Whether each row has a gradient even if its advantages are 0."""
        return True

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
        c, devices = self.config, device_count(self.axis_name)
        batch_size, group = row_count(prompts) * devices, c.responses_a_prompt
        check_split(1, batch=batch_size, group=group)
        rows = own_part(jnp.arange(batch_size), self.axis_name)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(_step_key(state, SAMPLING_STREAM), rows)
        weights, slots = frozen.under(state.params["model"]), c.rollout_slots
        check_slots(slots, devices * shard_count())
        responses = generate(self.policy, weights, keys, prompts, c, group, slots and slots // devices)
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
            measure = partial(self._against_reference, self._plan(rollout, batch_size, c.responses_a_prompt))
            measured = by_shard(measure, (state.params["model"], frozen), rollout, self.policy.hidden)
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

    def _plan(self, rollout: Rollout, rows: int, group: int) -> PackPlan:
        """For passes over that many rows of the global batch."""
        own_rows = rows // (device_count(self.axis_name) * shard_count())
        microbatch = own_microbatch(rows, self.config, self.axis_name)
        return plan_packs(
            self.policy, own_rows, rollout.prompts.tokens.shape[1], rollout.tokens.shape[1], group, microbatch
        )

    def _against_reference(self, plan: PackPlan, weights: tuple[Params, Frozen], rollout: Rollout) -> PerToken:
        trained, frozen = weights
        measure = partial(
            against_reference, self.policy, self.config, frozen.under(trained), frozen.under(frozen.reference)
        )
        empty = dict.fromkeys(("ref_logprob", "kl_exact", "entropy"), jnp.zeros_like(rollout.logprobs))
        return fold_packs(
            lambda pack, out: pack.into_rows(out, measure(pack)), empty, rollout, rollout.mask.any(-1), plan
        )

    def _needed(self, experience: Experience) -> jax.Array:
        """The rows that can change the gradient. With an early stop all can, through `approx_kl`."""
        every_row = self.config.entropy_coef > 0 or self.config.early_stop_kl is not None
        return (experience.advantages != 0).any(-1) | self.has_other_losses(experience) | every_row

    def _own_gradient(
        self, plan: PackPlan, params: Params, base: Params, experience: Experience
    ) -> tuple[Params, PerToken]:
        """One device's gradient, and its tokens' new logprobs and values. A row that is not needed keeps the old."""
        c, old = self.config, experience.rollout
        small = experience.replace(rollout=old.replace(kept=None))

        def objective(pack: Pack, params: Params) -> tuple[Objective, PerToken]:
            new, hidden = rescored(self.policy, c, overlay(base, params["model"]), pack, c.entropy_coef > 0)
            if (values := self.values(params, hidden)) is not None:
                new["values"] = pack.on_rows(values)
            return self._objective(new, pack.of_rows(small), None), new

        def add_pack(pack: Pack, so_far: tuple[Params, PerToken]) -> tuple[Params, PerToken]:
            total, new = add_gradient(so_far[0], partial(objective, pack), params)
            return total, pack.into_rows(so_far[1], new)

        new = {"logprobs": old.logprobs}
        if "value_head" in params:
            new["values"] = old.values
        if c.entropy_coef:
            new["entropy"] = jnp.zeros_like(old.logprobs)
        total = None if plan.is_single else optax.tree.zeros_like(params)  # no second copy, if it can be helped
        return fold_packs(add_pack, (total, new), old, self._needed(experience), plan)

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
        scored = mask & self._needed(experience)[:, None]
        _, drift = core.ppo_policy_loss(
            new["logprobs"], old.logprobs, experience.advantages, scored, axis_name=axis_name
        )
        metrics |= {"policy_loss": policy_loss, "clipfrac": policy.clipfrac, "approx_kl": drift.approx_kl}
        metrics["ratio"] = drift.ratio
        metrics["ratio_error"] = ratio_error if axis_name is None else jax.lax.pmax(ratio_error, axis_name)
        return Objective(loss, policy.count, metrics)

    def _epochs(self, state: OnlineState, frozen: Frozen, experience: Experience) -> tuple[OnlineState, Metrics]:
        """Every epoch cuts its minibatches from one permutation of the global batch."""
        c, axis_name = self.config, self.axis_name
        experience = experience.replace(rollout=experience.rollout.replace(hidden=None))
        batch_size = row_count(experience) * device_count(axis_name)
        size = c.minibatch_size or batch_size
        epoch_keys = jax.random.split(_step_key(state, SHUFFLING_STREAM), c.ppo_epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, batch_size))(epoch_keys)
        minibatches = jnp.sort(orders.reshape(-1, size))  # so that the rows of a group are adjacent, and share a prompt
        plan = self._plan(experience.rollout, size, c.responses_a_prompt if size == batch_size else 1)

        def update(carry: tuple[OnlineState, jax.Array, jax.Array, Metrics]) -> tuple[Any, ...]:
            state, done, _, history = carry
            rows = experience if size == batch_size else take_rows(experience, minibatches[done], axis_name)
            own_gradient = partial(self._own_gradient, plan)
            grads, new = summed_gradient(own_gradient, state.params, frozen.base, rows, self.policy.hidden, axis_name)
            objective = self._objective(new, rows, axis_name)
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
