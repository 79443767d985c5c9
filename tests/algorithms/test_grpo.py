"""Group advantages against numpy, and the GRPO step against a plain loop and across devices."""

import dataclasses
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import rlhfjax as rl
from rlhfjax import testing
from rlhfjax.algorithms import Frozen, GRPOConfig, Rollout, make_grpo
from rlhfjax.errors import UserError
from rlhfjax.models import Sampling, generate
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from tests.tiny import assert_same_gradient, flat, loaded, plain_policy, ragged_prompts, recording, scaled, tiny_gpt2

GROUP, (POLICY, PARAMS) = 6, tiny_gpt2()
PROMPTS = ragged_prompts(4).repeated(GROUP)
SCORES = np.random.default_rng(1).normal(1, 2, 24).astype(np.float32)
REFERENCE = scaled(PARAMS, 0.9)


@given(testing.rollouts())
def test_advantages_match_numpy(b):
    found = [rl.group_advantages(b.rewards, mask=b.mask, normalize=n) for n in (True, False)]
    found = np.stack([*found, rl.leave_one_out_advantages(b.rewards, mask=b.mask)])
    for row, real in enumerate(b.mask):
        r = b.rewards[row, real].astype(float)
        expected = 0
        if len(r) > 1:
            others = [np.delete(r, i).mean() for i in range(len(r))]
            expected = [(r - r.mean()) / (r.std(ddof=1) + 1e-4), r - r.mean(), r - others]
        assert_allclose(found[:, row, real], expected, atol=1e-5)


def test_equal_rewards_give_exactly_zero():
    scores = np.random.default_rng(0).normal(0, 1000, (5000, 1)).astype(np.float32).repeat(6, 1)
    assert (scores.mean(-1) != scores[:, 0]).any()
    for advantages in (rl.group_advantages, rl.leave_one_out_advantages):
        assert not advantages(scores).any()


@cache
def grpo_with(placement, group, **settings):
    config = GRPOConfig(max_new_tokens=5, group_size=group, kl_coef=0.3, **settings)
    grpo = make_grpo(POLICY, recording(optax.sgd(0.1)), config, "d" if placement == "pmap" else None)
    if placement == "mesh":
        return mesh_algorithm(grpo, make_mesh("fsdp=4"))
    return pmap_algorithm(grpo) if placement == "pmap" else grpo


def step(placement=None, group=GROUP, score_scale=1, **settings):
    """The `settings` are those of the update, so one compiled rollout serves them all."""
    grpo = grpo_with(placement, group, **settings)
    state, frozen = grpo.init(jax.random.key(0), PARAMS)[0], Frozen(reference=REFERENCE)
    rollout = grpo_with(placement, group).rollout(state, frozen, ragged_prompts(24 // group).repeated(group))
    return *grpo.train_step(state, frozen, rollout, score_scale * SCORES), jax.device_get(rollout)


@pytest.mark.parametrize("settings", [{"advantages": "rloo"}, {"kl_as": "loss", "kl_penalty": "k3"}])
def test_the_gradient_matches_a_plain_loop(settings):
    state, _, rollout = step(**settings)
    assert set(state.params) == {"model"}
    tokens, mask = np.concatenate([rollout.prompts.tokens, rollout.tokens], 1), rollout.mask
    real = np.concatenate([rollout.prompts.mask, mask], 1)

    def logprobs(params):
        logits = POLICY.logits(params, POLICY.hidden(params, tokens, real, jnp.arange(tokens.size), 1, None))
        logits = logits.reshape(24, 10, -1)[:, 4:-1]
        return -optax.softmax_cross_entropy_with_integer_labels(logits, rollout.tokens) * mask

    def loss(params):
        new, ref = logprobs(params), logprobs(REFERENCE)
        if "kl_as" in settings:
            r = SCORES.reshape(-1, GROUP)
            advantages = (r - r.mean(1, keepdims=True)) / (r.std(1, ddof=1, keepdims=True) + 1e-4)
            return (-advantages.reshape(-1, 1) * new + 0.3 * (jnp.exp(ref - new) - 1 - (ref - new))).sum() / mask.sum()
        r = jax.lax.stop_gradient(SCORES - 0.3 * (new - ref).sum(1)).reshape(-1, GROUP)
        return -((r - (r.sum(1, keepdims=True) - r) / (GROUP - 1)).reshape(-1, 1) * new).sum() / mask.sum()

    assert_same_gradient(jax.jit(jax.grad(loss))(PARAMS), state.opt_state[0])


@pytest.mark.parametrize("placement", ["pmap", pytest.param("mesh", marks=pytest.mark.slow)])
def test_groups_of_8_may_span_devices_of_6_rows(placement):
    (one, one_metrics, one_rollout), (four, metrics, rollout) = step(group=8), step(placement, group=8)
    assert_array_equal(rollout.tokens, one_rollout.tokens)
    assert_same_gradient(one.opt_state[0], four.opt_state[0])
    assert_allclose(flat(metrics), flat(one_metrics), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_groups_prompt_is_prefilled_once_with_the_same_samples(family, tiny_family):
    (plain, params), prefilled = loaded(tiny_family(family)), []
    model = plain.decode.model
    model = model._replace(prefill=lambda p, x, *a: prefilled.append(len(x)) or plain.prefill.model.prefill(p, x, *a))
    policy = dataclasses.replace(plain, decode=dataclasses.replace(plain.decode, model=model))
    keys, sampling = jax.random.split(jax.random.key(0), 24), Sampling(max_new_tokens=3)
    apart, shared = (generate(policy, params, keys, PROMPTS, sampling, group) for group in (1, GROUP))
    assert prefilled == [1, 24, 1, 4]  # one row is traced for its shapes
    assert_array_equal(shared.tokens, apart.tokens)
    assert_allclose(shared.logprobs, apart.logprobs, atol=1e-5)
    assert np.isnan(generate(policy, params, keys, ragged_prompts(24), sampling, GROUP).logprobs[1, 0])


def test_where_scores_are_equal_the_kl_keeps_its_own_weight():
    normalized, unscaled = step(group=8, score_scale=0), step(group=8, score_scale=0, advantages="unscaled")
    assert GRPOConfig().advantages == "normalized"
    assert_same_gradient(normalized[0].opt_state[0], unscaled[0].opt_state[0])


def test_what_would_not_work_is_refused():
    with pytest.raises(UserError, match="k1 has no expected gradient"):
        GRPOConfig(kl_as="loss")
    with pytest.raises(UserError, match="--group-size must be 2 or more"):
        GRPOConfig(group_size=1)


def test_a_rollout_from_elsewhere_trains_though_its_groups_differ_in_prompt_and_it_has_values():
    def gradient(policy):
        config = GRPOConfig(max_new_tokens=4, group_size=4, ignore_eos=True)
        grpo, keys = make_grpo(policy, recording(optax.sgd(0.1)), config), jax.random.split(jax.random.key(0), 8)
        sampled = generate(POLICY, PARAMS, keys, ragged_prompts(8, width=8), config)
        rollout = Rollout(**vars(sampled)).replace(values=np.zeros((8, 4)))
        return grpo.train_step(*grpo.init(keys[0], PARAMS), rollout, SCORES[:8])[0].opt_state[0]

    assert_same_gradient(gradient(plain_policy(POLICY)), gradient(POLICY))


def test_a_model_of_ones_own_never_gets_a_row_without_tokens():
    def hidden(params, tokens, mask, token_indices, *others):
        lengths = mask.sum(-1).repeat(mask.shape[1])[token_indices, None]
        return POLICY.hidden(params, tokens, mask, token_indices, *others) / mask.sum(-1).min() * lengths

    grpo = make_grpo(
        dataclasses.replace(POLICY, hidden=hidden),
        recording(optax.sgd(0.1)),
        GRPOConfig(group_size=6, max_new_tokens=5, ratio_threshold=None),
    )
    state, frozen = grpo.init(jax.random.key(0), PARAMS)
    rollout = grpo_with(None, GROUP).rollout(state, frozen, PROMPTS)
    _, metrics = grpo.train_step(state, frozen, rollout.replace(mask=rollout.mask.at[3].set(False)), SCORES)
    assert metrics["skipped"] == 0
