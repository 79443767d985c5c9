"""What the online step offers any algorithm: functions of one's own, other references, critics and masked rows."""

import dataclasses
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import rel_entr, softmax

import rlhfjax as rl
from rlhfjax.algorithms import Frozen, GRPOConfig, OnlineConfig, PPOConfig, make_grpo, make_online, make_ppo
from rlhfjax.errors import UserError
from rlhfjax.hub import load_classifier, load_policy
from rlhfjax.models import init_lora, place_weights
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from tests.tiny import (
    assert_same_gradient,
    flat,
    plain_policy,
    ragged_prompts,
    recording,
    response_hidden,
    scaled,
    tiny_gpt2,
)

POLICY, PARAMS = tiny_gpt2()
PROMPTS, KEY = ragged_prompts(4).repeated(4), jax.random.key(0)
SCORES = np.random.default_rng(1).normal(1, 2, 16).astype(np.float32)
SGD, MOVED = recording(optax.sgd(0.1)), scaled(PARAMS, 0.9)
PPO = make_ppo(POLICY, SGD, PPOConfig(max_new_tokens=5, ppo_epochs=1, value_rate_multiple=10, scale_scores=True))


def grpo_with(optimizer=SGD, policy=POLICY, axis_name=None, **settings):
    return make_grpo(policy, optimizer, GRPOConfig(max_new_tokens=5, group_size=4, **settings), axis_name)


@cache
def sampled(no_reference):
    """The first rollout of any `grpo_with`, so that a test of the update compiles only that."""
    grpo = grpo_with(no_reference=no_reference)
    return grpo.rollout(*grpo.init(KEY, PARAMS), PROMPTS)


def step(algorithm, scores=SCORES, edit=lambda rollout: rollout, frozen=None, rollout=None, **weights):
    state, own = algorithm.init(KEY, PARAMS, **weights)
    rollout = rollout or algorithm.rollout(state, frozen or own, PROMPTS)
    return *algorithm.train_step(state, frozen or own, edit(rollout), scores), rollout


@jax.jit(static_argnums=0)
def logprobs_of(policy, params, rollout):
    hidden = response_hidden(policy, params, rollout.prompts, rollout.tokens, rollout.lengths)
    logits = policy.logits(params, hidden.reshape(-1, hidden.shape[-1])).reshape(*rollout.tokens.shape, -1)
    return rl.token_logprobs(logits[..., :11], rollout.tokens, mask=rollout.mask)


def test_an_algorithm_from_two_pure_functions():
    def centred(batch):
        scores = batch.scores.sum(-1)
        return (scores - rl.masked_mean(scores, batch.mask.any(-1), axis_name=batch.axis_name))[:, None] * batch.mask

    config = OnlineConfig(max_new_tokens=5, ppo_epochs=1, no_reference=True, loss=lambda b: -b.advantages * b.logprobs)
    state, _, rollout = step(pmap_algorithm(make_online(POLICY, SGD, config, "d", advantages=centred)))
    rollout = jax.device_get(rollout)

    def reinforce(params):
        return -((SCORES - SCORES.mean()) @ logprobs_of(POLICY, params, rollout)).sum() / rollout.mask.sum()

    assert_same_gradient(jax.jit(jax.grad(reinforce))(PARAMS), state.opt_state[0])


def test_a_loss_that_pools_its_rows_still_cannot_depend_on_the_split_and_every_row_reaches_it():
    def pooling(b):
        return -(b.advantages + 1) * b.logprobs / b.mask.sum(), {"kl": b.mask * 7.0, "mine": b.advantages >= 0}

    settings, rollout = {"loss": pooling, "no_reference": True}, jax.device_get(sampled(no_reference=True))
    one, metrics, _ = step(grpo_with(**settings), 0 * SCORES, rollout=rollout)
    four = step(pmap_algorithm(grpo_with(axis_name="d", microbatch_size=8, **settings)), 0 * SCORES, rollout=rollout)
    assert_same_gradient(one.opt_state[0], four[0].opt_state[0])
    assert (metrics["loss/kl"], metrics["mine"]) == (7, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda b: b.logprobs.sum()}, "a loss for each token"),
        ({"loss": lambda b: (b.logprobs, {"n": 1})}, "its metric 'n' for each token"),
        ({"loss": lambda b: b.logprobs - b.ref_logprobs}, "TypeError at .*test_online.py.* no reference"),
        ({"advantages": lambda scores: scores}, r"called as fn\(scores, mask=mask\)"),
        ({"advantages": lambda scores, mask: scores.sum(-1)}, "one number per response"),
        ({"kl_coef": 0.1}, "--kl-coef 0.1 needs a reference"),
    ],
)
def test_a_function_that_cannot_be_trained_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        step(grpo_with(no_reference=True, **settings), rollout=sampled(no_reference=True))


def test_with_no_reference_there_is_no_pass_and_the_same_gradient_and_entropy():
    calls = []
    counted = dataclasses.replace(POLICY, hidden=lambda *a: calls.append(1) or POLICY.hidden(*a))
    algorithm = grpo_with(policy=counted, no_reference=True)
    state, metrics, _ = step(algorithm)
    assert len(calls) == 1 and not jax.tree.leaves(algorithm.init(KEY, PARAMS)[1])
    expected, with_reference, _ = step(grpo_with(kl_coef=0.0), rollout=sampled(no_reference=False))
    assert_same_gradient(expected.opt_state[0], state.opt_state[0])
    assert metrics["entropy"] == approx(float(with_reference["entropy"]), rel=1e-5) and "kl" not in metrics


def test_a_reference_of_another_shape_and_a_wider_embedding():
    teacher, weights = tiny_gpt2(vocab_size=13, layers=2)
    config = GRPOConfig(max_new_tokens=5, group_size=4)
    _, metrics, rollout = step(make_grpo(POLICY, SGD, config, reference=teacher), reference=weights)
    expected = (rollout.logprobs - logprobs_of(teacher, weights, rollout)).sum(-1).mean()
    assert metrics["kl"] == approx(float(expected), rel=1e-4) and metrics["kl_exact"] > 0.5


@pytest.mark.parametrize("layout", ["one", pytest.param("fsdp=2,tensor=2", marks=pytest.mark.slow)])
def test_a_critic_starts_from_a_reward_model_and_alone_learns_from_the_value_loss(layout, tiny_model, tiny_family):
    mesh = make_mesh(layout) if "=" in layout else None
    (model, params), (critic, weights) = (
        load_policy(tiny_model, mesh=mesh),
        load_classifier(tiny_family("llama"), new_head_key=KEY, mesh=mesh),
    )
    head = np.linspace(-1, 1, 16, dtype=np.float32)
    config = PPOConfig(max_new_tokens=4, ppo_epochs=1, advantages=lambda r, v, mask: (0 * r, mask * 2.0))
    ppo = make_ppo(model.network, SGD, config, critic=critic.network)
    ppo = mesh_algorithm(ppo, mesh) if mesh else ppo
    state, frozen = ppo.init(KEY, params, critic=weights | {"score": {"kernel": head[:, None]}})
    rollout = ppo.rollout(state, frozen, PROMPTS)
    state, _ = ppo.train_step(state, frozen, rollout, SCORES)
    rollout, backbone = jax.device_get((rollout, {name: x for name, x in weights.items() if name != "score"}))

    def value_loss(backbone):
        values = response_hidden(critic.network, backbone, rollout.prompts, rollout.tokens, rollout.lengths) @ head
        return 0.1 * rl.masked_mean((values - 2) ** 2 / 2, rollout.mask), values * rollout.mask

    expected, values = jax.jit(jax.grad(value_loss, has_aux=True))(backbone)
    assert_allclose(rollout.values, values, atol=1e-5)
    assert_same_gradient(expected, state.opt_state[0]["critic"])
    assert not flat(state.opt_state[0]["model"]).any()
    if mesh:
        assert state.params["critic"]["blocks"]["up"]["kernel"].sharding == weights["blocks"]["up"]["kernel"].sharding


def test_the_value_head_may_learn_faster():
    state, _, _ = step(PPO)
    gradient = state.opt_state[0][0]
    assert_same_gradient(state.params["value_head"], -flat(gradient["value_head"]))
    assert_allclose(flat(state.params["model"]), flat(PARAMS) - 0.1 * flat(gradient["model"]), atol=1e-6)


def test_dropped_rows_leave_every_mean_and_the_controller():
    kept = np.arange(16) % 4 < 2
    algorithm = grpo_with(kl_target=1e-4, kl_horizon=100.0)
    state, metrics, rollout = step(algorithm, np.where(kept, 1, np.nan), lambda r: r.without_rows(~kept), Frozen(MOVED))
    kl = (rollout.logprobs - logprobs_of(POLICY, MOVED, rollout)).sum(-1)[kept]
    expected = {"reward": 1, "reward_std": 0, "kl": kl.mean(), "kl_stderr": kl.std(ddof=1) / 8**0.5}
    expected |= {"response_length": rollout.lengths[kept].mean(), "ended": rollout.ended[kept].mean()}
    assert_allclose([metrics[name] for name in expected], list(expected.values()), atol=1e-5)
    assert state.kl_coef == approx(0.05 * (1 + np.sign(kl.mean()) * 0.2 * 8 / 100))


def test_truncated_responses_leave_the_loss_and_their_penalised_scores_stay_in_the_baseline():
    settings = {"no_reference": True, "advantages": "unscaled", "mask_truncated": True, "overlong_share": 0.4}
    state, metrics, rollout = step(grpo_with(**settings), rollout=sampled(no_reference=True))
    scores = (SCORES - np.clip((rollout.lengths - 3) / 2, 0, 1)).reshape(4, 4)
    advantages = (scores - scores.mean(1, keepdims=True)).ravel() * rollout.ended

    def loss(params):
        return -(advantages @ logprobs_of(POLICY, params, rollout)).sum() / (rollout.lengths @ rollout.ended)

    assert_same_gradient(jax.jit(jax.grad(loss))(PARAMS), state.opt_state[0])
    assert 0 < metrics["ended"] < 1 and metrics["reward"] == approx(SCORES.mean())


@pytest.mark.parametrize(
    ("make", "config", "score"),
    [
        (make_grpo, GRPOConfig(group_size=4, max_new_tokens=5), 0.7),
        (make_grpo, GRPOConfig(group_size=4, max_new_tokens=5, kl_as="loss", kl_penalty="k3", ppo_epochs=2), 0.7),
        (make_ppo, PPOConfig(max_new_tokens=5), 0.0),
    ],
)
def test_equal_rewards_at_the_reference_leave_the_weights_still(make, config, score):
    algorithm = make(POLICY, optax.adam(0.1), config)
    state, frozen = algorithm.init(KEY, PARAMS)
    for scores in (np.full(16, score), np.full(16, score)):
        state, metrics = algorithm.train_step(state, frozen, algorithm.rollout(state, frozen, PROMPTS), scores)
    assert_array_equal(flat(state.params["model"]), flat(PARAMS))
    assert metrics["kl"] == 0
    for scores in (SCORES, np.full(16, score)):
        state, metrics = algorithm.train_step(state, frozen, algorithm.rollout(state, frozen, PROMPTS), scores)
    assert metrics["grad_norm"] > 1e-3


def test_scores_that_overflow_skip_their_update_and_spoil_no_later_one():
    state, metrics, _ = step(PPO, 1e25 * SCORES)
    assert metrics["updates"] == 0 and np.isfinite(flat(state)).all()


def test_a_model_of_ones_own_that_lora_or_a_mesh_cannot_serve_gets_a_message():
    own = {"weights": jnp.ones((8, 8)), "up": {"kernel": jnp.ones(8)}}
    with pytest.raises(UserError, match="no matrix to adapt"):
        init_lora(KEY, own, 2)
    with pytest.warns(UserWarning, match="cannot shard 1 matrices .* such as weights"):
        place_weights(own, make_mesh("fsdp=4"))

    def stepped(policy):
        grpo = grpo_with(policy=policy)
        state, frozen = grpo.init(KEY, init_lora(KEY, PARAMS, 2), PARAMS)
        return grpo.train_step(state, frozen, grpo.rollout(state, frozen, PROMPTS), SCORES)

    jax.eval_shape(lambda: stepped(plain_policy(POLICY)))
    with pytest.raises(UserError, match="never reads its adapter"):
        jax.eval_shape(lambda: stepped(dataclasses.replace(POLICY, hidden=lambda _, *a: POLICY.hidden(PARAMS, *a))))


def test_devices_share_the_callers_frozen_weights_and_no_tracer_escapes():
    mesh = make_mesh("fsdp=4")
    params = place_weights(PARAMS, mesh)
    with jax.checking_leaks():
        _, frozen = mesh_algorithm(grpo_with(), mesh).init(KEY, params)
    assert all(a is b for a, b in zip(jax.tree.leaves(frozen), jax.tree.leaves(params), strict=True))


@pytest.mark.parametrize("layout", ["one", pytest.param("pmap", marks=pytest.mark.slow)])
def test_a_large_batchs_exact_kl_is_that_of_every_few_rows_and_its_reference_pass_is_whole(layout, monkeypatch):
    monkeypatch.setattr("rlhfjax.learning.passes.FEWEST_EXACT_TOKENS", 25)  # so one row in three
    algorithm = grpo_with() if layout == "one" else pmap_algorithm(grpo_with(axis_name="d"))
    _, metrics, rollout = step(algorithm, frozen=Frozen(MOVED), rollout=jax.device_get(sampled(no_reference=False)))
    hidden = (response_hidden(POLICY, x, rollout.prompts, rollout.tokens, rollout.lengths) for x in (PARAMS, MOVED))
    own, other = (POLICY.logits(x, y.reshape(80, -1)) for x, y in zip((PARAMS, MOVED), hidden, strict=True))
    exact = (rel_entr(softmax(own, -1), softmax(other, -1)).sum(-1).reshape(16, 5) * rollout.mask)[::3]
    assert metrics["kl_exact"] == approx(exact.sum() / rollout.mask[::3].sum() * rollout.lengths.mean(), rel=1e-3)
    assert metrics["kl"] == approx(
        float((rollout.logprobs - logprobs_of(POLICY, MOVED, rollout)).sum(-1).mean()), abs=1e-5
    )


def test_a_rollout_holds_a_few_bytes_a_token():
    rollout = jax.eval_shape(PPO.rollout, *PPO.init(KEY, PARAMS), PROMPTS)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(rollout)) <= 24 * rollout.tokens.size
