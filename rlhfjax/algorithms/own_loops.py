"""What a loop of the user's own calls besides `train_step`: sampling, one more turn, and scoring given tokens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import require
from rlhfjax.learning.config import check_slots
from rlhfjax.learning.passes import Passes
from rlhfjax.learning.rollouts import Rollout
from rlhfjax.learning.state import Frozen, OnlineState, raw_key, sampling_keys, sampling_weights
from rlhfjax.parallel.batch_axis import check_split, device_count, row_count, row_numbers
from rlhfjax.parallel.rows import to_host
from rlhfjax.parallel.shards import shard_count
from rlhfjax.sampling.generate import Context, sample_batch
from rlhfjax.sampling.settings import check_positions
from rlhfjax.sampling.slots import SlotFunctions
from rlhfjax.sampling.trajectories import Prompts, Responses, TokenRecord


class NextTurns(NamedTuple):
    context: Context
    """Each response with its observation. It has no length where the row is left as it is."""
    ends: Any
    is_cut: Any
    """True where an observation did not fit."""


@dataclass(frozen=True, eq=False)
class OwnLoop:
    passes: Passes

    def rollout(self, state: OnlineState, frozen: Frozen, prompts: Prompts) -> Rollout:
        p, c, devices = self.passes, self.passes.config, device_count(self.passes.axis_name)
        check_split(1, batch=row_count(prompts) * devices, group=c.responses_per_prompt)
        for role, network in (("reference", p.reference), ("critic", p.critic)):
            if network:
                check_positions(network.max_positions, c, prompts.tokens.shape[1], role)
        responses = self._sample(state, frozen, prompts, c.responses_per_prompt)
        return self._with_critic(state, frozen, Rollout(**vars(responses)))

    def extend(self, state: OnlineState, frozen: Frozen, rollout: Rollout, turns: NextTurns) -> Rollout:
        """No cache outlives a call, so the earlier turns are read again."""
        old, goes_on = self.passes.with_defaults(rollout), turns.ends > 0
        require(
            old.tokens.shape[1] == self.passes.config.max_new_tokens,
            f"To be extended, a rollout must be max_new_tokens = {self.passes.config.max_new_tokens} wide.",
        )
        new = self._sample(state, frozen, old.prompts.replace(limits=turns.ends), 1, turns.context)

        def joined(name: str, is_new: jax.Array) -> Any:
            before, after = getattr(old, name), getattr(new, name)
            if before is None or after is None:
                return None
            return jnp.where(is_new.reshape(is_new.shape + (1,) * (after.ndim - is_new.ndim)), after, before)

        longer = dataclasses.replace(
            old,
            **{name: joined(name, new.mask) for name in TokenRecord._fields if name not in ("tokens", "routing")},
            **{name: joined(name, goes_on) for name in ("lengths", "routing")},
            tokens=jnp.where(new.mask, new.tokens, turns.context.tokens),
            ended=joined("ended", goes_on) & ~turns.is_cut,
            observed=(0 if old.observed is None else old.observed) + goes_on * (turns.context.lengths - old.lengths),
        )
        return (self._with_critic if old.is_from_sampler else self.score)(state, frozen, longer)

    def score(self, state: OnlineState, frozen: Frozen, rollout: Rollout) -> Rollout:
        rollout = self.passes.with_defaults(rollout)
        return rollout.replace(**self.passes.score(state.params, frozen, rollout))

    def _sample(
        self, state: OnlineState, frozen: Frozen, prompts: Prompts, group: int, context: Context | None = None
    ) -> Responses:
        p, c, devices = self.passes, self.passes.config, device_count(self.passes.axis_name)
        check_slots(c.rollout_slots, devices * shard_count())
        keys = sampling_keys(state.key, state.step, row_numbers(prompts, p.axis_name))
        weights, slots = sampling_weights(state, frozen), c.rollout_slots and c.rollout_slots // devices
        return sample_batch(
            SlotFunctions(p.policy, c, top_tokens=c.top_tokens), weights, keys, prompts, group, slots, context
        )

    def _with_critic(self, state: OnlineState, frozen: Frozen, rollout: Rollout) -> Rollout:
        p = self.passes
        return rollout.replace(values=p.critic_values(state.params, frozen, rollout)) if p.critic else rollout


def _with_key(state: OnlineState, key: jax.Array | None) -> OnlineState:
    return state if key is None else state.replace(key=raw_key(key))


def rollout_arguments(
    group: int, state: OnlineState, frozen: Frozen, prompts: Prompts, key: jax.Array | None = None
) -> tuple[Any, ...]:
    # Where the prompts cannot be read here, the token loop gives such a group NaN, and its update is skipped.
    is_readable = jax.process_count() == 1 and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(prompts))
    if group > 1 and is_readable and np.ndim(prompts.tokens) == 2 and len(prompts.tokens) % group == 0:
        rows = [tokens[mask > 0] for tokens, mask in zip(*to_host((prompts.tokens, prompts.mask)), strict=True)]
        other = next((i for i, row in enumerate(rows) if not np.array_equal(row, rows[i - i % group])), None)
        require(
            other is None,
            f"Row {other} has another prompt than the first row of its group. Each prompt must stand in {group} "
            f"adjacent rows: pass prompts.repeated({group}).",
        )
    return _with_key(state, key), frozen, prompts


def extend_arguments(
    vocab_size: int,
    state: OnlineState,
    frozen: Frozen,
    rollout: Rollout,
    observations: Sequence[Sequence[int] | None],
    key: jax.Array | None = None,
    max_turn_tokens: int | None = None,
) -> tuple[Any, ...]:
    tokens, lengths, limits = to_host((rollout.tokens, rollout.lengths, rollout.prompts.limits))
    rows, width = tokens.shape
    require(len(observations) == rows, f"Give one observation, or None, for each of the {rows} rows.")
    require(max_turn_tokens is None or max_turn_tokens > 0, "max_turn_tokens must be above 0.")
    tokens, (starts, ends), is_cut = tokens.copy(), np.zeros((2, rows), np.int32), np.zeros(rows, bool)
    for row, observation in enumerate(observations):
        if observation is None:
            continue
        ids, limit = np.asarray(observation), width if limits is None else min(limits[row], width)
        require(
            ids.ndim == 1 and (not len(ids) or (ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < vocab_size)),
            f"The observation of row {row} must be a list of token ids, each below {vocab_size}.",
        )
        start = lengths[row] + len(ids)
        is_cut[row] = start >= limit
        if start < limit:
            tokens[row, lengths[row] : start] = ids
            starts[row], ends[row] = start, min(start + (max_turn_tokens or width), limit)
    return _with_key(state, key), frozen, rollout, NextTurns(Context(tokens, starts), ends, is_cut)
