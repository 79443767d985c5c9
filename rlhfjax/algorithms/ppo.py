"""PPO for language models (Ziegler et al. 2019): sample, penalise KL, estimate advantages, take clipped steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlhfjax import core
from rlhfjax.algorithms.moments import Moments
from rlhfjax.algorithms.ppo_config import PPOConfig
from rlhfjax.algorithms.state import Frozen, Metrics, TrainState, initial_fields
from rlhfjax.algorithms.update import (
    Objective,
    apply_gradient,
    check_split,
    device_count,
    map_microbatches,
    row_count,
    summed_gradient,
)
from rlhfjax.core.masks import global_sum
from rlhfjax.errors import require
from rlhfjax.models import Policy, Prompts, Responses, generate
from rlhfjax.models.generation import response_hidden, tokens_in_play
from rlhfjax.models.policy import Params
from rlhfjax.models.scoring import map_chunks

KL_ESTIMATORS = {"k1": core.kl_k1, "k2": core.kl_k2, "k3": core.kl_k3, "abs": core.kl_abs}
SAMPLING_STREAM, SHUFFLING_STREAM = range(2)
AVERAGED_METRICS = ("loss", "grad_norm", "policy_loss", "value_loss", "approx_kl", "clipfrac", "value_clipfrac")
PerToken = dict[str, jax.Array]


class PPOState(TrainState):
    kl_coef: jax.Array
    score_moments: Moments


class Rollout(Responses):
    """To leave tokens out of training, as a tool's output, pass on `rollout.replace(mask=...)`."""

    values: jax.Array
    """`[B, T]`, from the same states as the tokens."""


class Experience(struct.PyTreeNode):
    """What the epochs train on."""

    rollout: Rollout
    advantages: jax.Array
    returns: jax.Array


@dataclass(frozen=True)
class PPO:
    init: Callable[..., tuple[PPOState, Frozen]]
    """(key, params, base=None) -> state, frozen."""
    rollout: Callable[[PPOState, Frozen, Prompts], Rollout]
    train_step: Callable[[PPOState, Frozen, Rollout, Any], tuple[PPOState, Metrics]]
    """(state, frozen, a rollout of that state, scores `[B]` or `[B, T]`) -> state, metrics."""
    axis_name: str | None


def make_ppo(
    policy: Policy, optimizer: optax.GradientTransformation, config: PPOConfig, axis_name: str | None = None
) -> PPO:
    """PPO as jitted functions. With an `axis_name` they take one device's rows: see `parallel.pmap_algorithm`."""
    steps = _Steps(policy, optimizer, config, axis_name)
    jitted_step = jax.jit(steps.train_step, donate_argnums=0)

    def train_step(state: PPOState, frozen: Frozen, rollout: Rollout, scores: Any) -> tuple[PPOState, Metrics]:
        return jitted_step(state, frozen, rollout, jnp.asarray(scores, jnp.float32))

    return PPO(steps.init, jax.jit(steps.rollout), train_step, axis_name)


def _values(params: Params, hidden: jax.Array) -> jax.Array:
    return hidden @ params["value_head"]["kernel"] + params["value_head"]["bias"]


def _step_key(state: PPOState, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, state.step), stream)


@dataclass(frozen=True, eq=False)
class _Steps:
    policy: Policy
    optimizer: optax.GradientTransformation
    config: PPOConfig
    axis_name: str | None

    def init(self, key: jax.Array, params: Params, base: Params = None) -> tuple[PPOState, Frozen]:
        value_head = {"kernel": jnp.zeros(self.policy.hidden_size, jnp.float32), "bias": jnp.zeros((), jnp.float32)}
        fields = initial_fields(key, {"model": params, "value_head": value_head}, self.optimizer)
        state = PPOState(**fields, kl_coef=jnp.float32(self.config.kl_coef), score_moments=Moments.empty())
        return state, Frozen(reference=params, base=base)

    def rollout(self, state: PPOState, frozen: Frozen, prompts: Prompts) -> Rollout:
        rows = self._own_part(jnp.arange(row_count(prompts) * device_count(self.axis_name)))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(_step_key(state, SAMPLING_STREAM), rows)
        responses = generate(self.policy, frozen.under(state.params["model"]), keys, prompts, self.config)
        return Rollout(**vars(responses), values=jnp.where(responses.mask, _values(state.params, responses.hidden), 0))

    def train_step(
        self, state: PPOState, frozen: Frozen, rollout: Rollout, scores: jax.Array
    ) -> tuple[PPOState, Metrics]:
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
            measured = map_microbatches(partial(self._measure, state.params, frozen), rollout, c, axis_name)
        if c.kl_penalty == "exact":
            kl = measured["kl_exact"]
        else:
            kl = KL_ESTIMATORS[c.kl_penalty](rollout.logprobs, measured["ref_logprob"], mask=mask)

        shaped, moments = self._shape_scores(scores, rollout, state.score_moments)
        experience = self._experience(rollout, core.token_rewards(shaped, kl, mask, kl_coef=state.kl_coef))
        metrics = {**self._rollout_metrics(experience, scores, kl, measured), "kl_coef": state.kl_coef}
        if c.token_kl:
            metrics["token_kl"] = kl if axis_name is None else jax.lax.all_gather(kl, axis_name, tiled=True)
        with jax.named_scope("epochs"):
            state, loss_metrics = self._epochs(state, frozen, experience)

        kl_coef = state.kl_coef
        if c.kl_target is not None:
            horizon = max(c.kl_horizon, batch_size)  # a shorter one could turn the coefficient negative
            adapted = core.adapt_kl_coef(
                kl_coef, metrics["kl"], target=c.kl_target, horizon=horizon, batch_size=batch_size
            )
            kl_coef = jnp.where(jnp.isfinite(adapted), adapted, kl_coef)
        return state.replace(step=state.step + 1, kl_coef=kl_coef, score_moments=moments), metrics | loss_metrics

    def _own_part(self, rows: jax.Array) -> jax.Array:
        """This device's share of the last axis."""
        if self.axis_name is None:
            return rows
        size = rows.shape[-1] // device_count(self.axis_name)
        return jax.lax.dynamic_slice_in_dim(rows, jax.lax.axis_index(self.axis_name) * size, size, -1)

    def _map_tokens(self, function: Callable[..., PerToken], rollout: Rollout, *hidden: jax.Array) -> PerToken:
        """Calls `function(tokens, *hidden, temperature=, mask=, allowed=)` on chunks of the responses' tokens."""
        shape = rollout.tokens.shape

        def on_chunk(chunk: Any) -> PerToken:
            slots, kept, mask, *arguments = chunk
            allowed = tokens_in_play(self.policy, self.config, slots, kept)
            return function(*arguments, temperature=self.config.temperature, mask=mask, allowed=allowed)

        per_token = (jnp.indices(shape)[1], rollout.kept, rollout.mask, rollout.tokens, *hidden)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), per_token)
        return jax.tree.map(lambda x: x.reshape(shape), map_chunks(on_chunk, flat, self.policy.vocab_size))

    def _measure(self, params: Params, frozen: Frozen, rollout: Rollout) -> PerToken:
        """The reference pass. The policy's states are the sampler's own, and are only projected again."""
        weights, reference = frozen.under(params["model"]), frozen.under(frozen.reference)

        def compare(tokens: jax.Array, hidden: jax.Array, ref_hidden: jax.Array, **policy: Any) -> PerToken:
            logits, ref_logits = self.policy.logits(weights, hidden), self.policy.logits(reference, ref_hidden)
            return {
                "ref_logprob": core.token_logprobs(ref_logits, tokens, **{**policy, "allowed": None}),
                "kl_exact": core.kl_exact(logits, ref_logits, **policy),
                "entropy": core.token_entropy(logits, **policy),
            }

        ref_hidden = response_hidden(self.policy, reference, rollout.prompts, rollout.tokens, rollout.lengths)
        hidden = rollout.hidden
        if hidden is None:  # as in a saved batch
            hidden = response_hidden(self.policy, weights, rollout.prompts, rollout.tokens, rollout.lengths)
        return self._map_tokens(compare, rollout, hidden, ref_hidden)

    def _shape_scores(self, scores: jax.Array, rollout: Rollout, moments: Moments) -> tuple[jax.Array, Moments]:
        """Per-token scores after the EOS penalty, centring, scaling and clipping. Moments are of each row's total."""
        c = self.config
        on_tokens = partial(core.token_rewards, kl=jnp.zeros(rollout.mask.shape), mask=rollout.mask, kl_coef=0.0)
        scores = on_tokens(scores) - on_tokens(c.missing_eos_penalty * ~rollout.ended)
        moments = moments.including(scores.sum(-1), rollout.mask.any(-1), self.axis_name)
        if c.center_scores:
            scores -= on_tokens(jnp.full(len(scores), moments.mean))
        if c.scale_scores:
            scores /= moments.std
        if c.score_clip is not None:
            scores = jnp.clip(scores, -c.score_clip, c.score_clip)
        return scores, moments

    def _experience(self, rollout: Rollout, rewards: jax.Array) -> Experience:
        c, mask = self.config, rollout.mask
        whiten = partial(core.masked_whiten, mask=mask, axis_name=self.axis_name)
        if c.whiten_rewards:
            rewards = whiten(rewards) + core.masked_mean(rewards, mask, axis_name=self.axis_name)
        advantages, returns = core.gae(rewards, rollout.values, mask, gamma=c.gamma, lam=c.lam)
        return Experience(rollout, whiten(advantages) if c.whiten_advantages else advantages, returns)

    def _rollout_metrics(self, experience: Experience, scores: jax.Array, kl: jax.Array, measured: PerToken) -> Metrics:
        rollout = experience.rollout
        every_row = jnp.ones(len(scores), bool)
        row_mean = partial(core.masked_mean, mask=every_row, axis_name=self.axis_name)
        token_mean = partial(core.masked_mean, mask=rollout.mask, axis_name=self.axis_name)

        def variance(x: jax.Array, mean: Callable[[jax.Array], jax.Array]) -> jax.Array:
            return mean((x - mean(x)) ** 2)

        unexplained = variance(experience.returns - rollout.values, token_mean)
        total = variance(experience.returns, token_mean)
        degrees = jnp.maximum(global_sum(every_row, self.axis_name) - 1, 1)
        rewards = scores if scores.ndim == 1 else jnp.where(rollout.mask, scores, 0).sum(-1)
        return {
            "reward": row_mean(rewards),
            "reward_std": jnp.sqrt(variance(rewards, row_mean)),
            "ended": row_mean(rollout.ended),
            "kl": row_mean(kl.sum(-1)),
            "kl_stderr": jnp.sqrt(variance(kl.sum(-1), row_mean) / degrees),
            "kl_exact": row_mean(measured["kl_exact"].sum(-1)),
            "entropy": token_mean(measured["entropy"]),
            "logprob": token_mean(rollout.logprobs),
            "ref_logprob": token_mean(measured["ref_logprob"]),
            "explained_variance": jnp.where(total == 0, 0, 1 - unexplained / jnp.where(total == 0, 1, total)),
            "response_length": row_mean(rollout.lengths),
        }

    def _forward(self, frozen: Frozen, params: Params, experience: Experience) -> PerToken:
        weights = frozen.under(params["model"])

        def score(tokens: jax.Array, hidden: jax.Array, **policy: Any) -> PerToken:
            logits = self.policy.logits(weights, hidden)
            entropy = {"entropy": core.token_entropy(logits, **policy)} if self.config.entropy_coef else {}
            return {"logprobs": core.token_logprobs(logits, tokens, **policy), **entropy}

        rollout = experience.rollout
        hidden = response_hidden(self.policy, weights, rollout.prompts, rollout.tokens, rollout.lengths)
        return {**self._map_tokens(score, rollout, hidden), "values": _values(params, hidden)}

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
        value_loss, value = core.ppo_value_loss(
            new["values"], old.values, experience.returns, mask, clip=c.value_clip, axis_name=axis_name
        )
        loss = policy_loss + c.value_coef * value_loss
        if c.entropy_coef:
            loss -= c.entropy_coef * core.masked_mean(new["entropy"], mask, axis_name=axis_name)
        ratio_error = core.kl_abs(new["logprobs"], old.logprobs, mask=mask).max()
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "approx_kl": policy.approx_kl,
            "clipfrac": policy.clipfrac,
            "value_clipfrac": value.clipfrac,
            "ratio": policy.ratio,
            "ratio_error": ratio_error if axis_name is None else jax.lax.pmax(ratio_error, axis_name),
        }
        return Objective(loss, policy.count, metrics)

    def _epochs(self, state: PPOState, frozen: Frozen, experience: Experience) -> tuple[PPOState, Metrics]:
        """Every epoch cuts its minibatches from one permutation of the global batch."""
        c, forward = self.config, partial(self._forward, frozen)
        experience = experience.replace(rollout=experience.rollout.replace(hidden=None))  # too large to gather
        if self.axis_name is not None:
            experience = jax.lax.all_gather(experience, self.axis_name, tiled=True)
        batch_size = row_count(experience)
        epoch_keys = jax.random.split(_step_key(state, SHUFFLING_STREAM), c.ppo_epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, batch_size))(epoch_keys)
        minibatches = self._own_part(orders.reshape(-1, c.minibatch_size or batch_size))

        def update(carry: tuple[PPOState, jax.Array, jax.Array, Metrics]) -> tuple[Any, ...]:
            state, done, _, history = carry
            rows = jax.tree.map(lambda x: x[minibatches[done]], experience)
            grads, objective = summed_gradient(forward, self._objective, state.params, rows, c, self.axis_name)
            stop = objective.metrics["approx_kl"] > (c.early_stop_kl or jnp.inf)
            spike = objective.metrics["ratio"] > (c.ratio_threshold or jnp.inf)
            state, metrics = apply_gradient(state, grads, objective, self.optimizer, c, wanted=~stop & ~spike)
            return state, done + 1, stop, {name: history[name].at[done].set(metrics[name]) for name in history}

        # A while loop and not a scan, so that an early stop saves the time too.
        history = {name: jnp.zeros(len(minibatches)) for name in (*AVERAGED_METRICS, "ratio_error")}
        before = state.updates
        state, done, _, history = jax.lax.while_loop(
            lambda carry: (carry[1] < len(minibatches)) & ~carry[2],
            update,
            (state, jnp.asarray(0), jnp.asarray(False), history),
        )
        return state, {
            **{name: history[name].sum() / done for name in AVERAGED_METRICS},
            "start_ratio_error": history["ratio_error"][0],
            "updates": state.updates - before,
            "skipped": len(minibatches) - (state.updates - before),
        }
