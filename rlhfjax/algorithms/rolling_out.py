"""The steps of an online algorithm that make rollouts: by sampling, by extending one, or by scoring given tokens."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.algorithms.online_config import check_slots
from rlhfjax.algorithms.passes import Passes
from rlhfjax.algorithms.rollouts import Rollout
from rlhfjax.algorithms.sampler import row_keys
from rlhfjax.algorithms.state import Frozen, OnlineState
from rlhfjax.algorithms.values import head_values
from rlhfjax.errors import require
from rlhfjax.generation import Prompts, Responses, sample_on_shards, turns
from rlhfjax.generation.sampling import check_positions
from rlhfjax.parallel.batch_axis import all_gather_rows, check_split, device_count, row_count
from rlhfjax.parallel.shards import Rows, by_shard, shard_count, take_rows
from rlhfjax.protocols import Params


@dataclass(frozen=True, eq=False)
class Rollouts:
    passes: Passes

    def rollout(self, state: OnlineState, frozen: Frozen, prompts: Prompts) -> Rollout:
        p, c, devices = self.passes, self.passes.config, device_count(self.passes.axis_name)
        check_split(1, batch=row_count(prompts) * devices, group=c.responses_per_prompt)
        check_slots(c.rollout_slots, devices * shard_count())
        for role, network in (("reference", p.reference), ("critic", p.critic)):
            if network:
                check_positions(network.max_positions, c, prompts.tokens.shape[1], role)
        weights, keys = frozen.under(state.params["model"]), row_keys(state, prompts, p.axis_name)
        slots, group = c.rollout_slots and c.rollout_slots // devices, c.responses_per_prompt
        responses = sample_on_shards(p.policy, weights, keys, prompts, c, group, slots, with_entropy=c.no_reference)
        return Rollout(**vars(responses), values=self.values(state, frozen, responses))

    def values(self, state: OnlineState, frozen: Frozen, responses: Any) -> jax.Array | None:
        if self.passes.critic:
            return self.passes.critic_values(state.params, frozen, responses)
        return jnp.where(responses.mask, head_values(state.params, responses.hidden), 0) if self.passes.values else None

    def extend(self, state: OnlineState, frozen: Frozen, rollout: Rollout, given: turns.Given) -> Rollout:
        """No cache outlives a call, so the earlier turns are read again."""
        policy, c = self.passes.policy, self.passes.config
        require(
            rollout.tokens.shape[1] == c.max_new_tokens,
            f"To be extended, a rollout must be max_new_tokens = {c.max_new_tokens} wide.",
        )
        rollout = self.passes.completed(rollout)
        recorded = {x.name: getattr(rollout, x.name) for x in dataclasses.fields(Responses)}
        recorded = {name: x for name, x in recorded.items() if x is not None}

        def on_shard(weights: Params, rows: tuple[jax.Array, dict[str, Any], turns.Given]) -> dict[str, Any]:
            keys, own, given = rows
            now, _ = turns.prefilled(policy, c, weights, keys, own["prompts"], 1, "entropy" in own)
            now = turns.resumed(now._replace(responses=now.responses.replace(**own)), given)
            responses = turns.decoded(policy, c, now, c.max_new_tokens).responses
            return {name: getattr(responses, name) for name in own}

        weights = policy.for_decoding(frozen.under(state.params["model"]))
        found = by_shard(on_shard, weights, (row_keys(state, rollout.prompts, self.passes.axis_name), recorded, given))
        found["ended"] &= ~given.finished | (given.counts == 0)  # an observation that did not fit cuts its episode
        observed = (0 if rollout.observed is None else rollout.observed) + given.counts * ~given.finished
        longer = dataclasses.replace(rollout, **found, observed=observed)
        if longer.hidden is None:
            return self.score(state, frozen, longer)
        return longer.replace(values=self.values(state, frozen, longer))

    def score(self, state: OnlineState, frozen: Frozen, rollout: Rollout) -> Rollout:
        rollout = self.passes.completed(rollout).replace(hidden=None)
        return rollout.replace(**self.passes.score(state.params, frozen, rollout))

    def refill(self, state: OnlineState, frozen: Frozen, rows: Rows, others: Rows, sources: jax.Array) -> Rows:
        def chosen(own: jax.Array, other: jax.Array) -> jax.Array:
            return jnp.where((sources < 0).reshape(-1, *[1] * (own.ndim - 1)), own, other)

        wanted = all_gather_rows(jnp.maximum(sources, 0), self.passes.axis_name)
        return jax.tree.map(chosen, rows, take_rows(others, wanted, self.passes.axis_name))
