"""The step that PPO and GRPO share: compare a rollout with the reference, estimate advantages, and update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from rlhfjax import core
from rlhfjax.core.loss_functions import ENTROPY_THRESHOLD
from rlhfjax.core.masks import global_sum, least_of_largest
from rlhfjax.core.protocols import PackedFunction, Params
from rlhfjax.errors import require
from rlhfjax.learning.epochs import Epochs, Experience
from rlhfjax.learning.kl_penalty import adapted_coef, are_equal, with_kl
from rlhfjax.learning.moments import Moments
from rlhfjax.learning.passes import Passes
from rlhfjax.learning.rollouts import PerToken, Rollout, correction_metrics, rollout_metrics
from rlhfjax.learning.state import SHUFFLING_STREAM, Frozen, Metrics, OnlineState, initial_fields, step_key
from rlhfjax.models.lora import check_adapter_is_read
from rlhfjax.parallel.batch_axis import all_gather_rows, check_split, device_count

ENTROPY_ROUNDING = 1e-5
"""The update computes entropies anew, and must still keep the token that set the threshold."""


class ScoredBatch(NamedTuple):
    """What advantages are estimated from: one device's rows, `[B, T]`, with 0 under the mask."""

    scores: jax.Array
    """Less any length penalty. A response's one score lies on its last trained token."""
    kl: jax.Array
    """The penalised estimate. It is 0 if there is no reference, or if the KL is a term of the loss."""
    kl_coef: jax.Array
    values: Any
    """None without a `ValueFunction`."""
    mask: jax.Array
    score_moments: Any
    """The running `mean` and `std` of all responses' scores, this batch's included; None unless they are kept."""
    axis_name: str | None
    """Pass it to the functions of `rlhfjax`, so that their statistics are those of the global batch."""
    rewards: jax.Array
    """`[B]`, each response's score before any length penalty, even if all of its tokens are masked."""
    length_penalties: jax.Array
    """`[B]`, 0 or below."""
    has_response: jax.Array
    """`[B]`, false at a row that was dropped."""


class Advantages(NamedTuple):
    advantages: jax.Array
    returns: jax.Array | None = None
    """The targets of a `ValueFunction`."""
    metrics: Metrics | None = None
    """Scalars to log, which must be the same on every device."""


AdvantageFunction = Callable[[ScoredBatch], jax.Array | Advantages]


@dataclass(frozen=True, eq=False)
class Learner:
    passes: Passes
    epochs: Epochs
    advantages: AdvantageFunction
    keeps_score_moments: bool

    def init(
        self,
        key: jax.Array,
        params: Params,
        base: Params = None,
        *,
        reference: Params = None,
        critic: Params = None,
        critic_base: Params = None,
    ) -> tuple[OnlineState, Frozen]:
        p = self.passes
        require(
            (reference is None) == (p.reference is None),
            "Give `init` a reference's weights if, and only if, the algorithm was made with a `reference`.",
        )
        require(p.values or critic is None, "This algorithm has no value function, so it takes no critic.")
        trained = {"model": params} | (p.values.initial_params(p.policy, critic) if p.values else {})
        state = OnlineState(
            **initial_fields(key, trained, self.epochs.optimizer),
            kl_coef=jnp.float32(p.config.kl_coef),
            score_moments=Moments.empty() if self.keeps_score_moments else None,
        )
        reference = params if reference is None and not p.config.no_reference else reference
        return state, Frozen(reference=reference, base=base, critic_base=critic_base)

    def train_step(
        self, state: OnlineState, frozen: Frozen, rollout: Rollout, scores: jax.Array, measured: PerToken | None = None
    ) -> tuple[OnlineState, Metrics]:
        c, axis_name = self.passes.config, self.passes.axis_name
        self._check(state, frozen, rollout, scores)
        rollout = self.passes.with_defaults(rollout)
        mask, metrics, importance_weights = rollout.mask, Metrics(), None

        measured = self.reference_pass(state, frozen, rollout) if measured is None else measured
        measured = {name: jnp.where(mask, x, 0) for name, x in measured.items()}
        rollout = rollout.replace(values=measured.get("values", rollout.values))
        if rollout.is_edited:
            rollout = rollout.replace(logprobs=measured["logprob"])
        if c.correction.is_wanted:  # the ratio that is clipped is then that to the policy as it is now
            logprobs = measured["logprob"], rollout.logprobs
            importance_weights = core.masked_importance_weights(*logprobs, **c.correction.bounds, mask=mask)
            metrics |= correction_metrics(importance_weights, core.kl_k1(*logprobs, mask=mask), mask, axis_name)
            rollout = rollout.replace(logprobs=measured["logprob"])
        if c.top_entropy_quantile < 1:
            entropy = measured.get("entropy", rollout.entropy)
            threshold = least_of_largest(entropy, mask, c.top_entropy_quantile, axis_name) - ENTROPY_ROUNDING
            rollout = rollout.replace(columns=rollout.columns | {ENTROPY_THRESHOLD: jnp.full(len(mask), threshold)})
        is_reference = self._is_reference(state, frozen)
        if not c.no_reference:
            measured = with_kl(c, rollout, measured, is_reference)
            if c.token_kl:
                metrics["token_kl"] = all_gather_rows(measured["kl"][:: rollout.sequences], axis_name)

        episodes = rollout.episodes(), scores[:: rollout.sequences], rollout.join(measured)
        metrics |= rollout_metrics(episodes[0], _totals(*episodes[:2]), episodes[2], axis_name)
        metrics["kl_coef"] = state.kl_coef
        # A value function follows one context, so each of an episode's sequences gets its own returns.
        state, estimate = self._estimate(state, *((rollout, scores, measured) if self.passes.values else episodes))
        estimate = estimate._replace(advantages=estimate.advantages.reshape(mask.shape))
        trained = rollout.replace(mask=mask & rollout.ended[:, None]) if c.mask_truncated else rollout
        experience = Experience(
            trained, estimate.advantages, estimate.returns, measured.get("ref_logprob"), importance_weights
        )
        with jax.named_scope("epochs"):
            key = step_key(state.key, state.step, SHUFFLING_STREAM)
            state, loss_metrics = self.epochs.run(key, state, frozen, experience, is_reference)

        if not c.no_reference:
            real_rows = global_sum(rollout.join(mask).any(-1), axis_name)
            state = state.replace(kl_coef=adapted_coef(c, state.kl_coef, metrics["kl"], real_rows))
        return state.replace(step=state.step + 1), (estimate.metrics or {}) | loss_metrics | metrics

    def reference_pass(self, state: OnlineState, frozen: Frozen, rollout: Rollout) -> PerToken:
        with jax.named_scope("reference"):
            return self.passes.reference_pass(state.params, frozen, rollout)

    def _check(self, state: OnlineState, frozen: Frozen, rollout: Rollout, scores: jax.Array) -> None:
        policy, c, devices = self.passes.policy, self.passes.config, device_count(self.passes.axis_name)
        chex.assert_equal_shape([rollout.mask, rollout.tokens])
        for name, column in rollout.columns.items():
            chex.assert_shape(column, rollout.lengths.shape, custom_message=f"the column {name!r}")
        shapes = rollout.tokens.shape[:1], rollout.tokens.shape
        require(scores.shape in shapes, f"Scores must have the shape {shapes[0]} or {shapes[1]}, not {scores.shape}.")
        check_split(devices, batch=len(scores) * devices, minibatch=c.minibatch_size, microbatch=c.microbatch_size)
        require(c.no_reference or frozen.reference is not None, "`frozen` holds no reference. Set no_reference=True.")
        require(
            not c.score_centering or rollout.top_tokens is not None,
            "score_centering needs the likeliest tokens that this algorithm's `rollout` records.",
        )
        if frozen.base is not None and not isinstance(policy.hidden, PackedFunction):
            row = jnp.zeros((1, 2), int), jnp.ones((1, 2), bool), jnp.ones(1, int), 1, None
            check_adapter_is_read(lambda weights: policy.hidden(weights, *row), frozen.base, state.params["model"])

    def _is_reference(self, state: OnlineState, frozen: Frozen) -> jax.Array:
        """Whether the policy's distribution is still the reference's. A truncated one never is."""
        c = self.passes.config
        if c.no_reference or c.is_truncated or self.passes.reference:
            return jnp.asarray(False)
        return are_equal(state.params["model"], frozen.reference)

    def _length_penalties(self, rollout: Rollout) -> jax.Array:
        c, own_limits = self.passes.config, rollout.prompts.limits
        penalties = -c.missing_eos_penalty * ~rollout.ended
        if c.overlong_share:
            limits = c.max_new_tokens if own_limits is None else jnp.clip(own_limits, 1, c.max_new_tokens)
            penalties += core.soft_length_penalty(rollout.lengths, max_length=limits, buffer=c.overlong_share * limits)
        return jnp.where(rollout.lengths > 0, penalties, 0)

    def _estimate(
        self, state: OnlineState, rollout: Rollout, scores: jax.Array, measured: PerToken
    ) -> tuple[OnlineState, Advantages]:
        p, mask, has_response = self.passes, rollout.mask, rollout.lengths > 0
        rewards, penalties = _totals(rollout, scores), self._length_penalties(rollout)
        scores = rollout.on_tokens(scores) + rollout.on_tokens(penalties)
        if state.score_moments is not None:
            moments = state.score_moments.including(rewards + penalties, has_response, p.axis_name)
            state = state.replace(score_moments=moments)
        kl = jnp.zeros_like(scores) if p.config.no_reference or p.config.kl_in_loss else measured["kl"]
        values = jnp.where(mask, rollout.values, 0) if p.values else None
        per_row = rewards, penalties, has_response
        batch = ScoredBatch(scores, kl, state.kl_coef, values, mask, state.score_moments, p.axis_name, *per_row)
        found = self.advantages(batch)
        estimate = Advantages(*found) if isinstance(found, tuple) else Advantages(found)
        chex.assert_shape(estimate.advantages, mask.shape, custom_message="advantages")
        require(not p.values or estimate.returns is not None, "A value function needs returns beside the advantages.")
        return state, estimate._replace(advantages=jnp.where(mask, estimate.advantages, 0))


def _totals(rollout: Rollout, scores: jax.Array) -> jax.Array:
    """`[B]`, from a score for each row or for each token."""
    return jnp.where(rollout.lengths > 0, scores, 0) if scores.ndim == 1 else rollout.on_tokens(scores).sum(-1)
