"""Packs, shared prompts and slots give the plain computation's tokens, loss and gradient, and cost what they hold."""

import dataclasses
import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax import algorithms as rl
from rlhfjax.core.protocols import PackedFunction
from rlhfjax.hub import load_policy
from rlhfjax.learning.packing import fold_packs, plan_packs
from rlhfjax.models import Prompts, Responses, init_lora
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from tests.tiny import as_for_long_rows, assert_same_gradient, flat, plain_policy, ragged_prompts, recording, tiny_gpt2

ROWS, GROUP, T = 32, 4, 10
SCORES = np.random.default_rng(1).normal(1, 2, ROWS).astype(np.float32)
SHARED = {"max_new_tokens": T, "stop_tokens": tuple(range(50))}
ALGORITHMS = {
    "grpo": (rl.make_grpo, rl.GRPOConfig(**SHARED, group_size=GROUP, kl_as="loss", kl_penalty="k3", top_p=0.9)),
    "ppo": (rl.make_ppo, rl.PPOConfig(**SHARED, ppo_epochs=1, minibatch_size=16, top_k=200, entropy_coef=0.1)),
}


def step(folder, name, layout, is_plain=False, **changes):
    mesh = make_mesh(layout) if "=" in layout else None
    model, params = load_policy(folder, mesh=mesh, remat=changes.pop("remat", False))
    (make, config), policy = ALGORITHMS[name], plain_policy(model.network) if is_plain else model.network
    config = dataclasses.replace(config, **changes)
    algorithm = make(policy, recording(optax.sgd(0.01)), config, "d" if layout == "pmap" else None)
    algorithm = (
        mesh_algorithm(algorithm, mesh) if mesh else pmap_algorithm(algorithm) if layout == "pmap" else algorithm
    )
    state, frozen = algorithm.init(jax.random.key(0), params)
    frozen = frozen.replace(reference=jax.jit(partial(optax.tree.scale, 0.9))(frozen.reference))
    rollout = algorithm.rollout(state, frozen, ragged_prompts(ROWS // GROUP, 9, 320).repeated(GROUP))
    holes = np.random.default_rng(2).random((ROWS, T)) > 0.2
    state, metrics = algorithm.train_step(state, frozen, rollout.replace(mask=np.asarray(rollout.mask) & holes), SCORES)
    return jax.device_get((rollout.tokens, state.opt_state[0], metrics))


@cache
def plain_step(folder, name):
    return step(folder, name, "one", is_plain=True)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "name", "layout", "remat"),
    [
        ("llama", "grpo", "one", False),
        slow("llama", "ppo", "pmap", "attention"),
        slow("llama", "grpo", "fsdp=2,tensor=2", "projections"),
        slow("gemma3_text", "grpo", "fsdp=2,tensor=2", "full"),
        slow("gpt2", "grpo", "one", "attention"),
        slow("gpt2", "grpo", "pmap", False),
        slow("gpt2", "ppo", "fsdp=2,tensor=2", False),
        slow("t5", "grpo", "one", False),
        slow("t5", "grpo", "pmap", "full"),
        slow("t5", "grpo", "data=2,fsdp=2", False),
    ],
)
def test_only_rounding_changes(family, name, layout, remat, tiny_family):
    expected_tokens, expected_gradient, expected_metrics = plain_step(tiny_family(family), name)
    with as_for_long_rows(halvings=1):
        tokens, gradient, metrics = step(
            tiny_family(family), name, layout, microbatch_size=8, rollout_slots=20, remat=remat
        )
    assert_array_equal(tokens, expected_tokens)
    assert_same_gradient(expected_gradient, gradient)
    assert metrics["skipped"] == 0
    assert_allclose(flat(metrics), flat(expected_metrics), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_model_of_ones_own_gets_whole_weights_on_a_mesh(tiny_family):
    _, expected, _ = plain_step(tiny_family("llama"), "grpo")
    _, found, _ = step(tiny_family("llama"), "grpo", "fsdp=4", is_plain=True, microbatch_size=8, rollout_slots=16)
    assert_same_gradient(expected, found)


@pytest.mark.slow
def test_adapters_over_a_quantised_base_learn_on_a_mesh_as_on_one_device(tiny_family):
    def gradient(mesh):
        model, base = load_policy(tiny_family("llama"), storage="int8", mesh=mesh)
        grpo = rl.make_grpo(model.network, recording(optax.sgd(0.1)), ALGORITHMS["grpo"][1])
        grpo = mesh_algorithm(grpo, mesh) if mesh else grpo
        state, frozen = grpo.init(jax.random.key(0), init_lora(jax.random.key(0), base, 2), base)
        rollout = grpo.rollout(state, frozen, ragged_prompts(ROWS // GROUP, 9, 320).repeated(GROUP))
        return grpo.train_step(state, frozen, rollout, SCORES)[0].opt_state[0]

    assert_same_gradient(gradient(None), gradient(make_mesh("fsdp=2,tensor=2")))


@cache
def packer():
    """From lengths to the number of packs that hold each row, and whether every pack fits its shape."""
    plan = plan_packs(tiny_gpt2()[0], 12, 200, 300, 4, 3)

    def record(pack, so_far):
        prompts, mask = pack.of_rows((pack.responses.prompts, pack.responses.mask))
        is_new = jnp.append(True, (prompts.tokens[1:] != prompts.tokens[:-1]).any(-1))
        tokens = (is_new * prompts.mask.sum(-1)).sum() + mask.sum() - mask.any(-1).sum()
        fits = (tokens <= pack.shape.tokens) & (mask.sum() <= pack.shape.trained)
        return so_far[0].at[pack.rows].add(1, mode="drop"), so_far[1] & fits, so_far[2] + pack.shape.tokens

    @jax.jit
    def pack(prompt_lengths, lengths, needed):
        prompts = Prompts(jnp.arange(1, 4)[:, None].repeat(200, 1), jnp.arange(200)[::-1] < prompt_lengths[:, None])
        mask = jnp.arange(300) < lengths[:, None]
        responses = Responses(prompts.repeated(4), mask.astype(int), lengths, None, mask, None, None, None)
        return fold_packs(record, (jnp.zeros(12, int), True, 0), responses, needed, plan)

    return plan, pack


def lists(elements, size):
    return st.lists(elements, min_size=size, max_size=size).map(np.array)


@given(lists(st.integers(1, 200), 3), lists(st.integers(0, 300), 12), lists(st.booleans(), 12))
def test_every_needed_row_is_in_one_pack_that_holds_it_and_no_other_row_is(prompt_lengths, lengths, needed):
    plan, pack = packer()
    times, fits, cost = pack(prompt_lengths, lengths, needed)
    assert_array_equal(times, needed & (lengths > 0))
    assert fits
    assert cost <= plan.most_packs * plan.shapes[-1].tokens
    assert plan.shapes[-1].tokens <= 3 * (200 + 300)


@given(st.integers(1, 40), st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 16), st.integers(1, 8))
@example(4, 1, 6, 4, 4)  # more trained tokens than tokens
def test_full_rows_fit_the_planned_packs(rows, prompt, response, group, microbatch):
    plan = plan_packs(tiny_gpt2()[0], rows, prompt, response, group, microbatch)
    largest, prompts = plan.shapes[-1], -(-plan.full_rows // math.gcd(group, rows))
    assert plan.full_rows * plan.most_packs >= rows
    assert largest.rows >= plan.full_rows and largest.trained >= plan.full_rows * response
    assert prompts * prompt + plan.full_rows * (response - 1) <= largest.tokens <= microbatch * (prompt + response)


def test_the_cost_of_the_packs_follows_the_lengths():
    _, pack = packer()
    prompts, every = np.full(3, 20), np.ones(12, bool)
    full, halved = (pack(prompts, np.array(lengths * 6), every)[2] for lengths in ([300, 300], [300, 30]))
    assert full < 1.15 * (3 * 20 + 12 * 300)
    assert halved < 0.62 * full
    assert pack(prompts, np.full(12, 300), ~every)[2] == 0


def test_groups_whose_advantages_are_0_are_not_computed_and_still_count_in_the_mean():
    (policy, params), scored = tiny_gpt2(), []

    def counted(params, tokens, mask, *arguments):
        jax.debug.callback(lambda rows: scored.append(int(rows)), mask.any(-1).sum())
        return policy.hidden(params, tokens, mask, *arguments)

    def grpo_with(**settings):
        config = rl.GRPOConfig(max_new_tokens=5, group_size=GROUP, kl_coef=0.0, microbatch_size=4, **settings)
        counting = dataclasses.replace(policy, hidden=PackedFunction(counted))
        return rl.make_grpo(counting, recording(optax.sgd(0.1)), config)

    sampler = grpo_with()
    rollout = sampler.rollout(*sampler.init(jax.random.key(0), params), ragged_prompts(ROWS // GROUP).repeated(GROUP))

    def gradient(**settings):
        grpo = grpo_with(**settings)
        state, frozen = grpo.init(jax.random.key(0), params)
        found = flat(grpo.train_step(state, frozen, rollout, SCORES * (np.arange(ROWS) // 8 == 1))[0].opt_state[0])
        jax.effects_barrier()
        rows = sum(scored) - 2 * ROWS  # less the reference pass, with its exact KL
        scored.clear()
        return found, rows

    (skipping, few), (computing, every) = gradient(), gradient(early_stop_kl=100.0)
    assert (few, every) == (8, ROWS)
    assert_same_gradient(computing, skipping)
