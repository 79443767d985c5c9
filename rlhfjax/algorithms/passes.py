"""Full passes of the policy, the reference and the critic over a rollout. What shaped sampling shapes scoring too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax import core
from rlhfjax.algorithms.online_config import OnlineConfig
from rlhfjax.algorithms.packing import Pack, PackPlan, fold_packs, plan_packs
from rlhfjax.algorithms.rollouts import PerToken, Rollout
from rlhfjax.algorithms.state import Frozen
from rlhfjax.algorithms.update import own_microbatch
from rlhfjax.algorithms.values import ValueFunction, head_values
from rlhfjax.generation.sampling import allowed_at, is_stop
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.lora import overlay
from rlhfjax.models.scoring import map_chunks
from rlhfjax.parallel.batch_axis import device_count, row_count
from rlhfjax.parallel.shards import by_shard, shard_count
from rlhfjax.protocols import PackedFunction, Params, Policy


@dataclass(frozen=True, eq=False)
class Passes:
    policy: Policy
    config: OnlineConfig
    reference: Policy | None = None
    """Another network. With None, the reference is the policy's network with the weights that it started from."""
    values: ValueFunction | None = None
    axis_name: str | None = None

    @property
    def critic(self) -> Any:
        return self.values.critic if self.values else None

    def completed(self, rollout: Rollout) -> Rollout:
        """With its mask within its lengths, and with `ended` where the caller left that open."""
        within = jnp.arange(rollout.tokens.shape[1]) < rollout.lengths[:, None]
        last = jnp.take_along_axis(rollout.tokens, jnp.maximum(rollout.lengths - 1, 0)[:, None], 1)[:, 0]
        ended = is_stop(self.policy, self.config, last) if rollout.ended is None else rollout.ended
        return rollout.replace(mask=rollout.mask.astype(bool) & within, ended=ended)

    def least_packed(self, width: int) -> Any:
        """The network that packs and a mesh must suit."""

        def packs(network: Any) -> tuple[bool, bool]:
            is_ours = isinstance(network.hidden, PackedFunction)
            return is_ours, is_ours and network.hidden.ignores_padding(width)

        return min(filter(None, (self.policy, self.reference, self.critic)), key=packs)

    def plan(self, prompt: int, response: int, rows: int, is_whole_batch: bool) -> PackPlan:
        """For passes over that many rows of the global batch. A minibatch is drawn without regard to groups."""
        own_rows = rows // (device_count(self.axis_name) * shard_count())
        group = self.config.responses_per_prompt if is_whole_batch else 1
        microbatch = own_microbatch(rows, self.config, self.axis_name)
        return plan_packs(self.least_packed(prompt + response - 1), own_rows, prompt, response, group, microbatch)

    def critic_values(self, params: Params, frozen: Frozen, rollout: Rollout) -> jax.Array:
        def on_pack(params: Params, frozen: Frozen, pack: Pack) -> PerToken:
            return {"values": self._values(params, frozen, pack, None)}

        return self._over_batch(on_pack, ["values"], params, frozen, rollout)["values"]

    def measure(self, params: Params, frozen: Frozen, rollout: Rollout) -> PerToken:
        """The pass before the update, which is left out if there is no reference and nothing to score afresh."""
        c = self.config
        rescoring = c.importance_cap is not None or rollout.is_edited
        if c.no_reference and not rescoring:
            return {}
        names = ["logprob", "entropy"] if c.no_reference else ["logprob", "entropy", "ref_logprob", "kl_exact"]
        if rescoring and self.values:
            names.append("values")

        def on_pack(params: Params, frozen: Frozen, pack: Pack) -> PerToken:
            weights, reference = frozen.under(params["model"]), self.reference or self.policy
            # Our own sampler's hidden states are only projected again. A saved batch has none.
            sampled = None if rescoring else pack.responses.hidden
            states = [
                pack.hidden(self.policy, weights, replays=True)[0] if sampled is None else pack.of_tokens(sampled)
            ]
            if not c.no_reference:
                ref_weights = frozen.reference if self.reference else frozen.under(frozen.reference)
                states.append(pack.hidden(reference, ref_weights)[0])

            def on_tokens(tokens: jax.Array, hidden: jax.Array, ref_hidden: Any = None, **shaping: Any) -> PerToken:
                logits = self.policy.logits(weights, hidden)
                found = {"logprob": core.token_logprobs(logits, tokens, **shaping)}
                found["entropy"] = core.token_entropy(logits, **shaping)
                if ref_hidden is not None:
                    ref_logits = _resized(reference.logits(ref_weights, ref_hidden), logits.shape[-1])
                    found["ref_logprob"] = core.token_logprobs(ref_logits, tokens, **shaping | {"allowed": None})
                    found["kl_exact"] = core.kl_exact(logits, ref_logits, **shaping)
                return found

            found = self._map_tokens(on_tokens, pack, *states)
            return found | {"values": self._values(params, frozen, pack, states[0])} if "values" in names else found

        return self._over_batch(on_pack, names, params, frozen, rollout)

    def score(self, params: Params, frozen: Frozen, rollout: Rollout) -> PerToken:
        """The policy's logprobs, and any values."""

        def on_pack(params: Params, frozen: Frozen, pack: Pack) -> PerToken:
            return {name: x for name, x in self.rescore(params, frozen, pack)[0].items() if name in names}

        names = ["logprobs", "values"] if self.values else ["logprobs"]
        return self._over_batch(on_pack, names, params, frozen, rollout)

    def rescore(self, params: Params, frozen: Frozen, pack: Pack) -> tuple[PerToken, RouterUsage | None]:
        """The update's forward pass: logprobs, `[R, T]`, and any entropies and values that the loss needs."""
        weights = frozen.under(params["model"])

        def on_tokens(tokens: jax.Array, hidden: jax.Array, **shaping: Any) -> PerToken:
            logits = self.policy.logits(weights, hidden)
            entropy = {"entropy": core.token_entropy(logits, **shaping)} if self.config.entropy_coef else {}
            return {"logprobs": core.token_logprobs(logits, tokens, **shaping), **entropy}

        hidden, usage = pack.hidden(self.policy, weights, replays=True)
        new = self._map_tokens(on_tokens, pack, hidden, differentiated=True)
        return new | {"values": self._values(params, frozen, pack, hidden)} if self.values else new, usage

    def _values(self, params: Params, frozen: Frozen, pack: Pack, policy_hidden: Any) -> jax.Array:
        if self.critic is None:
            return pack.on_rows(head_values(params, policy_hidden))
        hidden, _ = pack.hidden(self.critic, overlay(frozen.critic_base, params["critic"]))
        return pack.on_rows(head_values(params, hidden))

    def _over_batch(
        self, on_pack: Callable[..., PerToken], names: list[str], params: Params, frozen: Frozen, rollout: Rollout
    ) -> PerToken:
        prompt, response = rollout.prompts.tokens.shape[1], rollout.tokens.shape[1]
        plan = self.plan(prompt, response, row_count(rollout) * device_count(self.axis_name), is_whole_batch=True)

        def on_shard(weights: tuple[Params, Frozen], rows: Rollout) -> PerToken:
            def add_pack(pack: Pack, so_far: PerToken) -> PerToken:
                return pack.into_rows(so_far, on_pack(*weights, pack))

            empty = dict.fromkeys(names, jnp.zeros_like(rows.logprobs))
            return fold_packs(add_pack, empty, rows, rows.mask.any(-1), plan)

        return by_shard(on_shard, (params, frozen), rollout, self.least_packed(prompt + response - 1).hidden)

    def _map_tokens(
        self, function: Callable[..., PerToken], pack: Pack, *hidden: jax.Array, differentiated: bool = False
    ) -> PerToken:
        """Calls `function(tokens, *hidden, temperature=, allowed=)` on chunks of the pack's trained tokens."""

        def on_chunk(chunk: Any) -> PerToken:
            places, real, kept, tokens, *states = chunk
            # Padding is made harmless here, since a mask on the logits would cost a CPU another pass over them.
            allowed = allowed_at(self.policy, self.config, places, kept)
            allowed = None if allowed is None else allowed | ~real[:, None]
            states = [jnp.where(real[:, None], x, 0) for x in states]
            return function(jnp.where(real, tokens, 0), *states, temperature=self.config.temperature, allowed=allowed)

        real, usual = jnp.arange(pack.shape.trained) < pack.count, pack.shape.usually_trained
        per_token = (pack.places[1], real, *pack.of_tokens((pack.responses.kept, pack.responses.tokens)), *hidden)
        return pack.on_rows(map_chunks(on_chunk, per_token, self.policy.vocab_size, pack.count, usual, differentiated))


def _resized(logits: jax.Array, vocab_size: int) -> jax.Array:
    """Models with one tokenizer pad their embeddings to different sizes. No text has the ids that only one knows."""
    if logits.shape[-1] >= vocab_size:
        return logits[:, :vocab_size]
    return jnp.concatenate([logits, logits.min(-1, keepdims=True).repeat(vocab_size - logits.shape[-1], -1)], -1)
