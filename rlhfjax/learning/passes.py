"""Full passes of the policy, the reference and the critic over a rollout. What shaped sampling shapes scoring too."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.core.protocols import PackedFunction, Params, Policy, narrowed_for
from rlhfjax.core.sampling import log_partition, policy_logits
from rlhfjax.core.values import head_values
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.packing import Pack, PackPlan, fold_packs, plan_packs
from rlhfjax.learning.rollouts import PerToken, Rollout
from rlhfjax.learning.state import Frozen
from rlhfjax.learning.update import Narrowed, Objective, add_gradient, own_microbatch
from rlhfjax.learning.values import ValueFunction
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.lora import overlay
from rlhfjax.models.scoring import map_chunks
from rlhfjax.parallel.batch_axis import device_count, row_count, row_numbers
from rlhfjax.parallel.shards import by_shard, gradient_by_shard, shard_count
from rlhfjax.sampling.settings import allowed_at, is_stop

FEWEST_EXACT_TOKENS, LONGEST_EXACT_STRIDE = 512, 8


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

    def with_defaults(self, rollout: Rollout) -> Rollout:
        """With its mask within its lengths, and with `ended` where the caller left that open."""
        within = jnp.arange(rollout.tokens.shape[1]) < rollout.lengths[:, None]
        last = jnp.take_along_axis(rollout.tokens, jnp.maximum(rollout.lengths - 1, 0)[:, None], 1)[:, 0]
        ended = is_stop(self.policy, self.config, last) if rollout.ended is None else rollout.ended
        return rollout.replace(mask=rollout.mask.astype(bool) & within, ended=ended)

    def limiting_network(self, width: int) -> Any:
        """The network that packs and a mesh must suit."""

        def packs(network: Any) -> tuple[bool, bool]:
            is_ours = isinstance(network.hidden, PackedFunction)
            return is_ours, is_ours and network.hidden.ignores_padding(width)

        return min(filter(None, (self.policy, self.reference, self.critic)), key=packs)

    def narrowed(self, params: Params) -> Params:
        """Of `TrainState.params`. See `PackedFunction.narrowed`."""
        networks = {"model": self.policy, "critic": self.critic}
        return {name: narrowed_for(networks[name].hidden, x) if networks.get(name) else x for name, x in params.items()}

    def narrowed_frozen(self, frozen: Frozen) -> Frozen:
        return Frozen(
            narrowed_for((self.reference or self.policy).hidden, frozen.reference),
            narrowed_for(self.policy.hidden, frozen.base),
            narrowed_for(self.critic and self.critic.hidden, frozen.critic_base),
        )

    def plan(self, prompt: int, response: int, rows: int, is_whole_batch: bool, stride: int = 1) -> PackPlan:
        """For passes over that many rows of the global batch, or over one in `stride` of them."""
        own_rows = rows // (device_count(self.axis_name) * shard_count())
        group = self.config.responses_per_prompt if is_whole_batch and stride == 1 else 1  # a minibatch is shuffled
        microbatch = min(own_microbatch(rows, self.config, self.axis_name), -(-own_rows // stride))
        plan = plan_packs(self.limiting_network(prompt + response - 1), own_rows, prompt, response, group, microbatch)
        return plan if stride == 1 else plan._replace(name="exact_packs")

    def exact_kl_stride(self, rows: int, response: int) -> int:
        """The exact KL needs a pass of the policy. Where it is only logged, a large batch spares most rows that."""
        c = self.config
        is_needed = c.kl_penalty == "exact" or c.correction.is_wanted
        return 1 if is_needed else max(min(rows * response // FEWEST_EXACT_TOKENS, rows // 2, LONGEST_EXACT_STRIDE), 1)

    def critic_values(self, params: Params, frozen: Frozen, rollout: Rollout) -> jax.Array:
        return self._over_batch(partial(self._measure_pack, ["values"]), ["values"], params, frozen, rollout)["values"]

    def reference_pass(self, params: Params, frozen: Frozen, rollout: Rollout) -> PerToken:
        """The pass before the update: the reference's logprobs, and whatever the sampler has not recorded."""
        c, (rows, response) = self.config, rollout.tokens.shape
        rescoring = (
            c.correction.is_wanted or rollout.is_edited or (c.top_entropy_quantile < 1 and not rollout.is_from_sampler)
        )
        of_values = ["values"] if self.values and (rescoring or rollout.values is None) else []
        of_reference = [] if c.no_reference else ["ref_logprob"]
        exact = ["kl_exact", "is_exact"] if of_reference else []

        def measured(names: list[str], needed: Any = True, stride: int = 1) -> PerToken:
            return self._over_batch(partial(self._measure_pack, names), names, params, frozen, rollout, needed, stride)

        if rescoring or (of_values and not self.critic) or (of_reference and not rollout.is_from_sampler):
            return measured(["logprob", "entropy", *of_reference, *exact, *of_values])
        stride = self.exact_kl_stride(rows * device_count(self.axis_name), response)
        if stride == 1 or not of_reference:
            return measured([*of_reference, *exact, *of_values]) if of_reference or of_values else {}
        is_exact = row_numbers(rollout, self.axis_name) % stride == 0
        found = measured([*of_reference, *exact, *of_values], is_exact, stride)
        return found | {name: found[name] + x for name, x in measured([*of_reference, *of_values], ~is_exact).items()}

    def _measure_pack(self, names: list[str], params: Params, frozen: Frozen, pack: Pack) -> PerToken:
        reference, states = self.reference or self.policy, {}
        weights = frozen.under(params["model"])
        if "logprob" in names or "kl_exact" in names:
            states["policy"] = pack.hidden(self.policy, weights, replays=True)[0]
        if "ref_logprob" in names:
            ref_weights = frozen.reference if self.reference else frozen.under(frozen.reference)
            states["reference"] = pack.hidden(reference, ref_weights)[0]

        def on_tokens(tokens: jax.Array, hidden: PerToken, **shaping: Any) -> PerToken:
            found = {}
            if "policy" in hidden:
                logits = self.policy.logits(weights, hidden["policy"])
                found["logprob"] = core.token_logprobs(logits, tokens, **shaping)
                found["entropy"] = core.token_entropy(logits, **shaping)
            if "reference" in hidden:
                ref_logits = _resized(reference.logits(ref_weights, hidden["reference"]), self.policy.vocab_size)
                found["ref_logprob"] = core.token_logprobs(ref_logits, tokens, **shaping | {"allowed": None})
            if "kl_exact" in names:
                found |= {"kl_exact": core.kl_exact(logits, ref_logits, **shaping), "is_exact": jnp.ones(len(tokens))}
            return {name: x for name, x in found.items() if name in names}

        found = self._map_tokens(on_tokens, pack, states) if states else {}
        return found | (
            {"values": self._values(params, frozen, pack, states.get("policy"))} if "values" in names else {}
        )

    def score(self, params: Params, frozen: Frozen, rollout: Rollout) -> PerToken:
        """The policy's logprobs, and any values."""

        def on_pack(params: Params, frozen: Frozen, pack: Pack) -> PerToken:
            return {name: x for name, x in self.forward(params, frozen, pack)[0].items() if name in names}

        names = ["logprobs", "values"] if self.values else ["logprobs"]
        return self._over_batch(on_pack, names, params, frozen, rollout)

    def logprobs(self, params: Params, frozen: Frozen, rollout: Rollout) -> jax.Array:
        """The loop over packs has no fixed length, so its backward pass is written out, one pack at a time."""
        rollout = self.with_defaults(rollout).replace(top_tokens=None, top_logprobs=None)
        prompt, response = rollout.prompts.tokens.shape[1], rollout.tokens.shape[1]
        alone, mesh = dataclasses.replace(self, values=None), jax.sharding.get_abstract_mesh()

        def own_gradient(plan: PackPlan, params: Params, bases: Frozen, rows: tuple[Rollout, jax.Array]) -> Any:
            (rollout, slopes), weights, bases = rows, Narrowed.of(alone.narrowed, params), alone.narrowed_frozen(bases)

            def add_pack(pack: Pack, total: Params) -> Params:
                def part(params: Params) -> Any:
                    found = alone.forward(params, bases, pack)[0]["logprobs"]
                    return Objective((found * pack.of_rows(slopes)).sum(), jnp.ones(()), {}), None, None

                return add_gradient(total, part, weights, None)[0]

            return fold_packs(add_pack, optax.tree.zeros_like(params), rollout, (slopes != 0).any(-1), plan), None

        def backward(given: tuple[Params, Frozen, Rollout], slopes: jax.Array) -> tuple[Params, None, None]:
            params, frozen, rollout = given
            with jax.sharding.use_abstract_mesh(mesh):  # this is traced after the caller has left it
                plan = self.plan(prompt, response, row_count(rollout) * device_count(self.axis_name), True)
                network, bases = self.limiting_network(prompt + response - 1).hidden, frozen.replace(reference=None)
                gradient, _ = gradient_by_shard(partial(own_gradient, plan), params, bases, (rollout, slopes), network)
            return gradient, None, None

        scored = jax.custom_vjp(lambda *given: alone.score(*given)["logprobs"])
        scored.defvjp(lambda *given: (scored(*given), given), backward)
        return scored(params, frozen, rollout)

    def forward(
        self, params: Params, frozen: Frozen, pack: Pack, with_entropy: bool = False
    ) -> tuple[PerToken, RouterUsage | None]:
        """The update's forward pass: logprobs, `[R, T]`, and whatever else the loss needs of each token."""
        c, weights = self.config, frozen.under(params["model"])

        def on_tokens(tokens: jax.Array, given: PerToken, **shaping: Any) -> PerToken:
            logits = self.policy.logits(weights, given["hidden"])
            found = {"logprobs": core.token_logprobs(logits, tokens, **shaping)}
            if with_entropy:
                found["entropy"] = core.token_entropy(logits, **shaping)
            if "top_tokens" in given:
                logits = policy_logits(logits, **shaping)
                top = jnp.take_along_axis(logits, given["top_tokens"], -1) - log_partition(logits)[:, None]
                found["centering"] = core.score_centering(top, given["top_logprobs"], **c.correction.bounds)
            return found

        hidden, usage = pack.hidden(self.policy, weights, replays=True)
        top = {name: x for name in ("top_tokens", "top_logprobs") if (x := getattr(pack.responses, name)) is not None}
        new = self._map_tokens(on_tokens, pack, {"hidden": hidden} | pack.of_tokens(top), differentiated=True)
        return new | {"values": self._values(params, frozen, pack, hidden)} if self.values else new, usage

    def _values(self, params: Params, frozen: Frozen, pack: Pack, policy_hidden: Any) -> jax.Array:
        if self.critic is None:
            return pack.on_rows(head_values(params["value_head"], policy_hidden))
        hidden, _ = pack.hidden(self.critic, overlay(frozen.critic_base, params["critic"]))
        return pack.on_rows(head_values(params["value_head"], hidden))

    def _over_batch(
        self,
        on_pack: Callable[..., PerToken],
        names: list[str],
        params: Params,
        frozen: Frozen,
        rollout: Rollout,
        needed: Any = True,
        stride: int = 1,
    ) -> PerToken:
        """With 0 in the rows that are not `needed`, of which one in `stride` is expected to be."""
        prompt, response = rollout.prompts.tokens.shape[1], rollout.tokens.shape[1]
        plan = self.plan(prompt, response, row_count(rollout) * device_count(self.axis_name), True, stride)

        def on_shard(weights: tuple[Params, Frozen], rows: tuple[Rollout, jax.Array]) -> PerToken:
            def add_pack(pack: Pack, so_far: PerToken) -> PerToken:
                return pack.into_rows(so_far, on_pack(params, frozen, pack))

            params, frozen = self.narrowed(weights[0]), self.narrowed_frozen(weights[1])
            empty = dict.fromkeys(names, jnp.zeros_like(rows[0].logprobs))
            return fold_packs(add_pack, empty, *rows, plan)

        rows = rollout, rollout.mask.any(-1) & needed
        return by_shard(on_shard, (params, frozen), rows, self.limiting_network(prompt + response - 1).hidden)

    def _map_tokens(
        self, function: Callable[..., PerToken], pack: Pack, hidden: Any, differentiated: bool = False
    ) -> PerToken:
        """Calls `function(tokens, hidden, temperature=, allowed=)` on chunks of the pack's trained tokens."""

        def on_chunk(chunk: Any) -> PerToken:
            places, real, kept, tokens, states = chunk
            # Padding is made harmless here, since a mask on the logits would cost a CPU another pass over them.
            allowed = allowed_at(self.policy, self.config, places, kept)
            allowed = None if allowed is None else allowed | ~real[:, None]
            states = jax.tree.map(lambda x: jnp.where(real[:, None], x, 0), states)
            return function(jnp.where(real, tokens, 0), states, temperature=self.config.temperature, allowed=allowed)

        real, usual = jnp.arange(pack.shape.trained) < pack.count, pack.shape.usually_trained
        per_token = (pack.places[1], real, *pack.of_tokens((pack.responses.kept, pack.responses.tokens)), hidden)
        return pack.on_rows(map_chunks(on_chunk, per_token, self.policy.vocab_size, pack.count, usual, differentiated))


def _resized(logits: jax.Array, vocab_size: int) -> jax.Array:
    """Models with one tokenizer pad their embeddings to different sizes. No text has the ids that only one knows."""
    if logits.shape[-1] >= vocab_size:
        return logits[:, :vocab_size]
    return jnp.concatenate([logits, logits.min(-1, keepdims=True).repeat(vocab_size - logits.shape[-1], -1)], -1)
