"""A mixture of experts is updated with the experts that sampled, and alike on every layout."""

import dataclasses
from functools import cache

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax import algorithms as rl
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.models import Sequences, init_lora
from rlhfjax.models.experts.router import count_choices
from rlhfjax.models.networks import llama_block
from rlhfjax.models.sequences import routed_logprobs
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from tests.tiny import assert_same_gradient, flat, ragged_prompts, recording, tiny_gpt2, trained_adapter

SCORES = np.random.default_rng(1).normal(size=16).astype(np.float32)
GRPO = rl.GRPOConfig(max_new_tokens=8, group_size=4, stop_tokens=tuple(range(40)), router_aux_coef=0.5)


def test_in_bfloat16_the_update_replays_the_samplers_experts_and_would_otherwise_choose_others(
    tiny_family, monkeypatch
):
    model, params = load_policy(tiny_family("qwen3_moe"), dtype="bfloat16")
    config = rl.GRPOConfig(max_new_tokens=32, ignore_eos=True, group_size=4, no_reference=True)
    grpo, router = rl.make_grpo(model.network, optax.sgd(0.0), config), model.network.hidden.router
    state, frozen = grpo.init(jax.random.key(0), params)
    rollout = grpo.rollout(state, frozen, ragged_prompts(4, 9, 320).repeated(4))

    used, mixture = [], llama_block.mixture

    def spied(experts, weights, x, choices):
        jax.debug.callback(lambda chosen: used.append(np.asarray(chosen)), choices.experts, ordered=True)
        return mixture(experts, weights, x, choices)

    monkeypatch.setattr(llama_block, "mixture", spied)

    def experts_of_update(rollout):
        """`[layers, tokens, chosen]` in the forward pass, in which each group's prompt stands once."""
        used.clear()
        metrics = jax.block_until_ready(grpo.train_step(jax.tree.map(np.array, state), frozen, rollout, SCORES)[1])
        return np.stack([x[x[:, 0] < router.experts] for x in used[: router.layers]]), metrics

    read = np.concatenate(
        [rollout.prompts.mask & (np.arange(16) % 4 == 0)[:, None], np.tile(np.arange(32) < 31, (16, 1))], 1
    )
    sampled = np.asarray(rollout.routing)[read].reshape(-1, router.layers, router.chosen).swapaxes(0, 1)
    (replayed, metrics), (afresh, _) = experts_of_update(rollout), experts_of_update(rollout.replace(routing=None))
    assert_array_equal(replayed, sampled)
    assert (np.sort(afresh) != np.sort(sampled)).any() and metrics["router_disagreement"] > 0


@cache
def online_step(folder, layout, is_lora=False, **changes):
    mesh = make_mesh(layout) if "=" in layout else None
    model, params = load_policy(folder, mesh=mesh)
    config, key = dataclasses.replace(GRPO, **changes), jax.random.key(0)
    grpo = rl.make_grpo(model.network, recording(optax.sgd(0.1)), config, "d" if layout == "pmap" else None)
    grpo = mesh_algorithm(grpo, mesh) if mesh else pmap_algorithm(grpo) if layout == "pmap" else grpo
    state, frozen = (
        grpo.init(key, init_lora(key, trained_adapter(params), 2), params) if is_lora else grpo.init(key, params)
    )
    rollout = grpo.rollout(state, frozen, ragged_prompts(4, 9, 320).repeated(4))
    state, metrics = grpo.train_step(state, frozen, rollout, SCORES)
    return jax.device_get((rollout, state.opt_state[0], metrics))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "changes"),
    [("expert=2,fsdp=2", {"microbatch_size": 8}), ("expert=2,tensor=2", {"rollout_slots": 8}), ("pmap", {})],
)
def test_grpo_with_the_auxiliary_loss_has_one_gradient_on_every_layout(layout, changes, tiny_family):
    folder = tiny_family("qwen3_moe")
    (one_rollout, one, one_metrics), (rollout, gradient, metrics) = (
        online_step(folder, "one"),
        online_step(folder, layout, **changes),
    )
    assert_array_equal(rollout.tokens, one_rollout.tokens)
    assert metrics["start_ratio_error"] < 1e-4 and metrics["router_disagreement"] == 0
    assert_same_gradient(one, gradient)
    assert_allclose(flat(metrics), flat(one_metrics), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_experts_adapters_train_alike_on_a_mesh(tiny_family):
    one, sharded = (online_step(tiny_family("qwen3_moe"), layout, True)[1] for layout in ("one", "expert=2,fsdp=2"))
    assert np.abs(one["model"]["blocks"]["experts_down"]["lora_down"]).max() > 0
    assert_same_gradient(one, sharded)


@pytest.mark.slow
def test_microbatches_on_a_mesh_get_the_gradient_of_the_whole_batchs_auxiliary_loss(tiny_family):
    rows, mesh = ragged_prompts(8, 9, 320), make_mesh("data=2,expert=2")
    sequences = Sequences(jax.numpy.asarray(rows.tokens * rows.mask), rows.mask, rows.mask)
    model, params = load_policy(tiny_family("qwen3_moe"))

    def loss(params):
        logprobs, usage = routed_logprobs(model.network, params, sequences)
        tokens = sequences.scored.sum()  # as many are read as are predicted
        balance = 8 * (usage.counts / tokens * usage.probabilities / tokens).sum(-1).mean()
        return -logprobs.sum() / tokens + 3 * balance

    config = rl.SFTConfig(router_aux_coef=3, microbatch_size=4, max_grad_norm=None)
    sft = mesh_algorithm(rl.make_sft(model.network, recording(optax.sgd(0.1)), config), mesh)
    start = sft.init(jax.random.key(0), load_policy(tiny_family("qwen3_moe"), mesh=mesh)[1])
    (state, metrics), (expected, gradient) = (
        sft.train_step(*start, rl.Batch(sequences)),
        jax.jit(jax.value_and_grad(loss))(params),
    )
    assert_allclose(metrics["loss"], expected, rtol=1e-5)
    assert_same_gradient(gradient, state.opt_state[0])


def test_a_record_is_counted_by_layer_under_its_mask(tiny_family):
    router = load_policy(tiny_family("qwen3_moe"))[0].network.hidden.router
    routing, mask = np.array([[[0, 1, 7, 1], [1, 2, 7, 6], [5, 5, 5, 5]]], np.uint8), np.array([[True, True, False]])
    assert count_choices(router, routing, mask).tolist() == [[1, 2, 1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0, 1, 2]]


def test_what_cannot_be_done_is_refused(tiny_family):
    with pytest.raises(UserError, match="needs a mixture of experts"):
        rl.make_sft(tiny_gpt2()[0], optax.sgd(0.1), rl.SFTConfig(router_aux_coef=0.1))
    with pytest.raises(UserError, match="8 experts cannot be shared among expert x tensor = 3"):
        load_policy(tiny_family("qwen3_moe"), mesh=make_mesh("expert=3", jax.devices()[:3]))
