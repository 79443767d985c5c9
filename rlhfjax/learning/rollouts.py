"""A rollout, and the statistics that are logged of it."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rlhfjax import core
from rlhfjax.core.masks import global_sum
from rlhfjax.learning.state import Metrics
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.sampling.trajectories import (
    Prompts,
    Responses,
    TokenRecord,
    Trajectory,
    dense_kept,
    padded,
    padded_prompts,
)

PerToken = dict[str, jax.Array]


class Rollout(Responses):
    """To leave tokens out of training, pass on `rollout.replace(mask=...)`. To drop responses, use `without_rows`.

    To add a tool's answer and sample on, use the algorithm's `extend`. A rollout whose tokens or prompts you replace is
    scored afresh before it is trained on, unless you give its `logprobs` too.
    """

    observed: Any = struct.field(default=None, kw_only=True)
    """`[B]`, how many of a row's tokens were given and not sampled; None if none were."""
    columns: Any = struct.field(default_factory=dict, kw_only=True)
    """Arrays `[B]` by name, which a loss reads as `batch.columns`."""
    is_edited: bool = struct.field(default=False, kw_only=True, pytree_node=False)
    """Whether `logprobs` and `values` are not those of its tokens."""
    sequences: int = struct.field(default=1, kw_only=True, pytree_node=False)
    """How many adjacent rows make one episode. Each has its episode's score, and those that it lacks have no length."""

    @property
    def is_from_sampler(self) -> bool:
        """Whether its logprobs are those that our sampler recorded, which alone come with an entropy."""
        return self.entropy is not None

    @classmethod
    def of(cls, prompts: Prompts, tokens: Any, lengths: Any, mask: Any = None, ended: Any = None) -> Self:
        """Responses from elsewhere, for an algorithm's `score` or `train_step`.

        Args:
            prompts: `[B, P]`.
            tokens: `[B, T]`, padded on the right.
            lengths: `[B]`.
            mask: `[B, T]`, the tokens to score and train on; by default all.
            ended: `[B]`, false where a response was cut off; by default, where its last token is no stop token.
        """
        tokens, lengths = jnp.asarray(tokens), jnp.asarray(lengths)
        real = jnp.arange(tokens.shape[1]) < lengths[:, None]
        mask = real if mask is None else real & jnp.asarray(mask, bool)
        ended = None if ended is None else jnp.asarray(ended, bool)
        return cls(prompts.left_padded(), tokens, lengths, ended, mask, jnp.zeros(tokens.shape), is_edited=True)

    def without_rows(self, dropped: Any) -> Self:
        """The rows where `dropped` `[B]` is true have no response. They leave their groups and every mean.

        A row whose tokens are only masked is not trained either, but its score still counts.
        """
        return self.replace(lengths=self.lengths * ~dropped, mask=self.mask * ~dropped[:, None])

    def join(self, per_token: Any) -> Any:
        """From `[B, T]` to a row for each episode, which has its sequences one after another."""
        return jax.tree.map(lambda x: x.reshape(-1, self.sequences * x.shape[1]), per_token)

    def episodes(self) -> Self:
        """A row for each, for advantages and statistics; no model can read it. Its longest sequence meets the limit."""
        if self.sequences == 1:
            return self
        sampled = self.lengths - (0 if self.observed is None else self.observed)
        lengths, sampled, ended = (x.reshape(-1, self.sequences) for x in (self.lengths, sampled, self.ended))
        return dataclasses.replace(
            self,
            prompts=jax.tree.map(lambda x: x[:: self.sequences], self.prompts),
            **{name: self.join(getattr(self, name)) for name in ("tokens", "mask", "logprobs", "entropy", "values")},
            lengths=lengths.max(1),
            observed=lengths.max(1) - sampled.sum(1),  # so that the difference is all that was sampled
            ended=(ended | (lengths == 0)).all(1),
            sequences=1,
        )

    def on_tokens(self, scores: jax.Array) -> jax.Array:
        """`[B, T]`. A row's score goes on its last trained token."""
        return core.token_rewards(scores, jnp.zeros(self.mask.shape), self.mask, kl_coef=0.0)


def _replace(rollout: Rollout, **changes: Any) -> Rollout:
    """What was recorded of other tokens is dropped, so that it cannot be trained on."""
    if any(changes.get(name, getattr(rollout, name)) is not getattr(rollout, name) for name in ("tokens", "prompts")):
        stale = dict.fromkeys(("kept", "entropy", "observed", "routing", "top_tokens", "top_logprobs"))
        zeros = jnp.zeros_like(changes.get("tokens", rollout.tokens), rollout.logprobs.dtype)
        unscored = {"logprobs": zeros, "values": None, "is_edited": True}
        changes = (stale if "logprobs" in changes else stale | unscored) | changes
    if "logprobs" in changes:
        changes = {"is_edited": False, "entropy": None} | changes
    return dataclasses.replace(rollout, **changes)


Rollout.replace = _replace  # type: ignore[assignment]  # flax sets its own when it makes the class


def to_rollout(
    trajectories: list[Trajectory], width: int, max_new_tokens: int, vocab_size: int, to_devices: Any = jnp.asarray
) -> Rollout:
    """Padded, with prompts of that `width`. All but `kept`, which `to_devices` places, are numpy arrays."""
    responses = [x.response._replace(kept=None) for x in trajectories]
    record: TokenRecord = jax.tree.map(lambda *rows: padded(rows, max_new_tokens), *responses)
    if (kept := [x.response.kept for x in trajectories])[0] is not None:
        most = int(all_gather_hosts(np.array([max(map(len, kept))])).max())
        entries = to_devices(padded(kept, 1 << most.bit_length()))  # a power of two, so that few sizes compile
        record = record._replace(kept=dense_kept(entries, max_new_tokens, vocab_size))
    limits = None if trajectories[0].limit is None else np.array([x.limit for x in trajectories], np.int32)
    if record.routing is not None:
        of_prompts = padded([x.prompt_routing for x in trajectories], width, left=True)
        record = record._replace(routing=np.concatenate([of_prompts, record.routing], 1))
    lengths = np.array([len(x.response.tokens) for x in trajectories], np.int32)
    per_row: dict[str, Any] = {"lengths": lengths, "ended": np.array([x.ended for x in trajectories])}
    prompts = padded_prompts([x.prompt for x in trajectories], width).replace(limits=limits)
    return Rollout(prompts, **per_row, **record._asdict(), observed=lengths - record.mask.sum(-1, np.int32))


def variance(x: jax.Array, mask: jax.Array, axis_name: str | None) -> jax.Array:
    mean = partial(core.masked_mean, mask=mask, axis_name=axis_name)
    return mean((x - mean(x)) ** 2)


def rollout_metrics(rollout: Rollout, rewards: jax.Array, measured: PerToken, axis_name: str | None) -> Metrics:
    """Over the rows that have a response; for the KL, over those that have a token to train on."""
    real_rows, trained_rows = rollout.lengths > 0, rollout.mask.any(-1)
    row_mean = partial(core.masked_mean, mask=real_rows, axis_name=axis_name)
    token_mean = partial(core.masked_mean, mask=rollout.mask, axis_name=axis_name)
    metrics = {
        "reward": row_mean(rewards),
        "reward_std": jnp.sqrt(variance(rewards, real_rows, axis_name)),
        "logprob": token_mean(rollout.logprobs),
        "response_length": row_mean(rollout.lengths - (0 if rollout.observed is None else rollout.observed)),
        "ended": row_mean(rollout.ended),
    }
    if (entropy := measured.get("entropy", rollout.entropy)) is not None:
        metrics["entropy"] = token_mean(entropy)
    if "kl" not in measured:
        return metrics
    kl, degrees = measured["kl"].sum(-1), jnp.maximum(global_sum(trained_rows, axis_name) - 1, 1)
    row_mean = partial(row_mean, mask=trained_rows)
    # The exact KL may be that of some rows. Per token it varies far less than their lengths do.
    exact_tokens, tokens = row_mean(measured["is_exact"].sum(-1)), row_mean(rollout.mask.sum(-1))
    return metrics | {
        "kl": row_mean(kl),
        "kl_stderr": jnp.sqrt(variance(kl, trained_rows, axis_name) / degrees),
        "kl_exact": row_mean(measured["kl_exact"].sum(-1)) * jnp.where(tokens > 0, tokens / exact_tokens, 1),
        "ref_logprob": token_mean(measured["ref_logprob"]),
    }


def correction_metrics(weights: jax.Array, logratios: jax.Array, mask: jax.Array, axis_name: str | None) -> Metrics:
    """`logratios` are of the policy to the sampler."""
    mean, largest = partial(core.masked_mean, mask=mask, axis_name=axis_name), jnp.abs(logratios).max()
    return {
        "importance_weight": mean(weights),
        "masked_share": mean(weights == 0),
        "sampler_approx_kl": mean(logratios**2 / 2),
        "sampler_ratio_error": largest if axis_name is None else jax.lax.pmax(largest, axis_name),
    }
