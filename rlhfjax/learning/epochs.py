"""The updates on one rollout: epochs of minibatches, each with one objective however it is split."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlhfjax import core
from rlhfjax.core.aggregation import aggregation_weights
from rlhfjax.core.loss_functions import PolicyBatch, apply_loss, reads_entropy
from rlhfjax.core.masks import global_sum
from rlhfjax.core.policy_losses import probability_ratios
from rlhfjax.core.protocols import Params, Router
from rlhfjax.errors import require
from rlhfjax.learning.balance import balanced_router, slopes_for_rows, summed, with_balance
from rlhfjax.learning.kl_penalty import KL_ESTIMATORS
from rlhfjax.learning.packing import Pack, PackPlan, fold_packs, read_tokens
from rlhfjax.learning.passes import Passes
from rlhfjax.learning.rollouts import PerToken, Rollout
from rlhfjax.learning.state import Frozen, Metrics, OnlineState, named_apart
from rlhfjax.learning.update import Narrowed, Objective, add_gradient, apply_gradient, summed_gradient
from rlhfjax.models.experts.router import RouterUsage, count_choices
from rlhfjax.parallel.batch_axis import device_count, row_count
from rlhfjax.parallel.shards import take_rows


class Experience(struct.PyTreeNode):
    """What the epochs train on. Arrays are `[B, T]`, or None where the algorithm has no use for them."""

    rollout: Rollout
    advantages: jax.Array
    returns: Any
    ref_logprobs: Any
    importance_weights: Any
    token_weights: Any = None
    """The aggregation of one minibatch, as factors on a mean over its tokens. So any part can be summed alone."""
    kl_coef: Any = None
    """`[B]`, for a KL term in the loss."""
    balance_slopes: Any = None
    """`[B, layers, experts]`, for a router's auxiliary loss."""


@dataclass(frozen=True, eq=False)
class Epochs:
    passes: Passes
    optimizer: optax.GradientTransformation

    @property
    def router(self) -> Router | None:
        return balanced_router(self.passes.policy.hidden, self.passes.config)

    def run(
        self, key: jax.Array, state: OnlineState, frozen: Frozen, experience: Experience, is_reference: jax.Array
    ) -> tuple[OnlineState, Metrics]:
        """Every epoch cuts its minibatches from one permutation of the global batch."""
        c, axis_name, old = self.passes.config, self.passes.axis_name, experience.rollout
        experience, bases = experience.replace(rollout=old.replace(entropy=None)), frozen.replace(reference=None)
        batch_size = row_count(experience) * device_count(axis_name)
        size = old.sequences * (c.minibatch_size or 0) or batch_size
        prompt, response, keys = old.prompts.tokens.shape[1], old.tokens.shape[1], jax.random.split(key, c.ppo_epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, batch_size // old.sequences))(keys)
        rows = orders[..., None] * old.sequences + jnp.arange(old.sequences)  # an episode stays whole
        minibatches = jnp.sort(rows.reshape(-1, size))  # so that the rows of a group are adjacent, and share a prompt
        own_gradient = partial(self._own_gradient, self.passes.plan(prompt, response, size, size == batch_size))
        network = self.passes.limiting_network(prompt + response - 1).hidden

        def whole_objective(new: PerToken, usage: Any, rows: Experience, recorded: Any, axis: str | None) -> Objective:
            objective = self._objective(new, rows, axis)
            return with_balance(objective, self.router, c, usage, recorded) if self.router else objective

        def metric_shapes(rows: Experience) -> Objective:
            usage = RouterUsage.zeros(self.router) if self.router else None
            recorded = None if usage is None or old.routing is None else usage.counts
            return whole_objective(self._unchanged(rows), usage, rows, recorded, None)

        def update(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, done, _, is_reference, history = carry
            rows = experience if size == batch_size else take_rows(experience, minibatches[done], axis_name)
            rows = self._weighted(rows, jnp.where(is_reference, 0, state.kl_coef))
            rows, recorded = self._balanced(rows)
            grads, (new, usage) = summed_gradient(own_gradient, state.params, bases, rows, network, axis_name)
            objective = whole_objective(new, summed(usage, axis_name), rows, recorded, axis_name)
            stop = objective.metrics["approx_kl"] > (c.early_stop_kl or jnp.inf)
            spike = objective.metrics["ratio"] > (c.ratio_threshold or jnp.inf)
            state, metrics = apply_gradient(state, grads, objective, self.optimizer, c, wanted=~stop & ~spike)
            history = {name: history[name].at[done].set(metrics[name]) for name in history}
            return state, done + 1, stop, is_reference & (metrics["grad_norm"] == 0), history

        # A while loop and not a scan, so that an early stop saves the time too.
        outline = jax.eval_shape(metric_shapes, self._weighted(experience, state.kl_coef))
        history = dict.fromkeys(("loss", "grad_norm", *outline.metrics), jnp.zeros(len(minibatches)))
        before = state.updates
        state, done, _, _, history = jax.lax.while_loop(
            lambda carry: (carry[1] < len(minibatches)) & ~carry[2],
            update,
            (state, jnp.asarray(0), jnp.asarray(False), is_reference, history),
        )
        return state, {
            **{name: values.sum() / done for name, values in history.items() if name not in ("ratio", "ratio_error")},
            "start_ratio_error": history["ratio_error"][0],
            "start_approx_kl": history["approx_kl"][0],
            "updates": state.updates - before,
            "skipped": len(minibatches) - (state.updates - before),
        }

    def _weighted(self, minibatch: Experience, kl_coef: jax.Array) -> Experience:
        c, mask, axis_name = self.passes.config, minibatch.rollout.mask, self.passes.axis_name
        weights, count = aggregation_weights(minibatch.rollout.join(mask), c.aggregation, c.max_new_tokens, axis_name)
        weights = weights.reshape(mask.shape) * global_sum(mask, axis_name) / jnp.maximum(count, 1)
        has_kl_term = c.kl_in_loss and not c.no_reference
        return minibatch.replace(token_weights=weights, kl_coef=jnp.full(len(mask), kl_coef) if has_kl_term else None)

    def _balanced(self, minibatch: Experience) -> tuple[Experience, jax.Array | None]:
        """Also the experts' load, which the recorded routing gives without a pass."""
        c, old, axis_name = self.passes.config, minibatch.rollout, self.passes.axis_name
        if self.router is None or old.routing is None:
            require(
                not c.router_aux_coef, "router_aux_coef needs the routing that `rollout` recorded for these tokens."
            )
            return minibatch, None
        read = read_tokens(old.prompts.mask > 0, old.mask) & old.mask.any(-1, keepdims=True)
        counts = summed(count_choices(self.router, old.routing, read)[None], axis_name)
        slopes = slopes_for_rows(self.router, c, counts, global_sum(old.mask, axis_name), len(read))
        return minibatch.replace(balance_slopes=slopes if c.router_aux_coef else None), counts

    def _needed(self, experience: Experience) -> jax.Array:
        """The rows that can change the gradient. With an early stop all can, through `approx_kl`."""
        c = self.passes.config
        every_row = bool(
            self.passes.values or callable(c.loss) or c.entropy_coef or c.early_stop_kl or c.router_aux_coef
        )
        has_kl_term = experience.kl_coef is not None and experience.kl_coef != 0
        return (experience.advantages != 0).any(-1) | has_kl_term | every_row

    def _needs_entropy(self, experience: Experience) -> bool:
        c = self.passes.config
        if c.entropy_coef or c.top_entropy_quantile < 1:
            return True
        return callable(c.loss) and reads_entropy(
            c.loss, _for_the_loss({"logprobs": experience.advantages}, experience)
        )

    def _unchanged(self, experience: Experience) -> PerToken:
        """What stands in for the update's forward pass on a row that is not needed."""
        old = experience.rollout
        new = {"logprobs": old.logprobs}
        if self.passes.values:
            new["values"] = old.values
        if self._needs_entropy(experience):
            new["entropy"] = jnp.zeros_like(old.logprobs)
        if old.top_tokens is not None:
            new["centering"] = jnp.zeros_like(old.logprobs)
        return new

    def _own_gradient(
        self, plan: PackPlan, params: Params, bases: Frozen, experience: Experience
    ) -> tuple[Params, Any]:
        """One device's gradient; its tokens' new logprobs and values, and any `RouterUsage` as one row."""
        small = experience.replace(rollout=experience.rollout.replace(kept=None, routing=None), balance_slopes=None)
        with_entropy = self._needs_entropy(experience)
        weights, bases = Narrowed.of(self.passes.narrowed, params), self.passes.narrowed_frozen(bases)

        def objective(pack: Pack, params: Params) -> tuple[Objective, PerToken, RouterUsage | None]:
            new, usage = self.passes.forward(params, bases, pack, with_entropy)
            return self._objective(new, pack.of_rows(small), None), new, usage

        def add_pack(pack: Pack, so_far: Any) -> Any:
            total, (rows, used) = so_far
            total, (new, usage) = add_gradient(total, partial(objective, pack), weights, experience.balance_slopes)
            return total, (pack.into_rows(rows, new), optax.tree.add(used, usage))

        total = None if plan.is_single else optax.tree.zeros_like(params)  # no second copy, if it can be helped
        unused = jax.tree.map(lambda x: x[None], RouterUsage.zeros(self.router)) if self.router else None
        start = total, (self._unchanged(experience), unused)
        return fold_packs(add_pack, start, experience.rollout, self._needed(experience), plan)

    def _objective(self, new: PerToken, experience: Experience, axis_name: str | None) -> Objective:
        c, values, old, mask = self.passes.config, self.passes.values, experience.rollout, experience.rollout.mask
        mean = partial(core.masked_mean, mask=mask, axis_name=axis_name)
        logratios = core.kl_k1(new["logprobs"], old.logprobs, mask=mask)

        losses, per_token = apply_loss(c.loss_function, _for_the_loss(new, experience))
        if experience.importance_weights is not None:
            losses *= experience.importance_weights
        if c.score_centering:
            losses += experience.advantages * new["centering"]
        metrics = named_apart({name: mean(x) for name, x in per_token.items()})
        loss = metrics["policy_loss"] = mean(experience.token_weights * losses)

        if experience.kl_coef is not None:
            kl = KL_ESTIMATORS[c.kl_penalty](new["logprobs"], experience.ref_logprobs, mask=mask)
            kl = kl * probability_ratios(logratios) if c.kl_times_ratio else kl
            loss += mean(experience.token_weights * experience.kl_coef[:, None] * kl)
        if values:
            value_loss, aux = core.ppo_value_loss(
                new["values"], old.values, experience.returns, mask, clip=values.clip, axis_name=axis_name
            )
            loss += values.coef * value_loss
            metrics |= {"value_loss": value_loss, "value_clipfrac": aux.clipfrac}
        if c.entropy_coef:
            loss -= c.entropy_coef * mean(new["entropy"])

        computed, error = mask & self._needed(experience)[:, None], jnp.abs(logratios).max()
        metrics["approx_kl"] = mean(logratios**2 / 2, mask=computed)
        metrics["ratio"] = mean(probability_ratios(logratios), mask=computed)
        metrics["ratio_error"] = error if axis_name is None else jax.lax.pmax(error, axis_name)
        return Objective(loss, global_sum(mask, axis_name), metrics)


def _for_the_loss(new: PerToken, experience: Experience) -> PolicyBatch:
    """A loss that only mentions the entropy must find an array there too."""
    old, entropy = experience.rollout, new.get("entropy", jnp.zeros_like(new["logprobs"]))
    given = old.logprobs, experience.ref_logprobs, experience.advantages, old.mask
    return PolicyBatch(new["logprobs"], *given, entropy, old.columns)
