"""The PPO step against a plain loop, and the same on any number of devices and microbatches."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import log_softmax

from rlhfjax.algorithms import Frozen, PPOConfig, make_ppo
from rlhfjax.errors import UserError
from rlhfjax.models import scoring
from rlhfjax.parallel import pmap_algorithm
from tests.tiny import (
    assert_replicas_agree,
    assert_same_gradient,
    flat,
    full_logits,
    ragged_prompts,
    recording,
    scaled,
    tiny_gpt2,
)

ROWS, T = 16, 6
PROMPTS = ragged_prompts(ROWS)
SCORES = np.random.default_rng(1).normal(1, 2, ROWS).astype(np.float32)
OPTIMIZERS = {"sgd": recording(optax.sgd(0.05)), "adam": optax.adam(0.01)}
EVERY_OPTION = {
    "temperature": 0.8,
    "gamma": 0.9,
    "lam": 0.8,
    "entropy_coef": 0.05,
    "missing_eos_penalty": 0.5,
    "center_scores": True,
    "scale_scores": True,
    "score_clip": 1.5,
    "whiten_rewards": True,
    "dual_clip": 3.0,
}


@cache
def ppo_with(devices=1, optimizer="sgd", model=(), **settings):
    config = PPOConfig(**{"max_new_tokens": T, "ppo_epochs": 1, **settings})
    ppo = make_ppo(tiny_gpt2(**dict(model))[0], OPTIMIZERS[optimizer], config, "d" if devices > 1 else None)
    return pmap_algorithm(ppo) if devices > 1 else ppo


def start(ppo, moved=True, prompts=PROMPTS, sampler=None):
    """State, frozen and a rollout. If `moved`, the reference differs from the policy and the values are not 0.

    A `sampler` is an algorithm that samples as `ppo` does, and whose rollout is compiled already.
    """
    params = tiny_gpt2()[1]
    state, frozen = ppo.init(jax.random.key(0), params)
    if moved:
        frozen = Frozen(reference=scaled(params, 0.9))
        state.params["value_head"]["kernel"] += np.linspace(-0.3, 0.2, 16, dtype=np.float32)
    return state, frozen, (sampler or ppo).rollout(state, frozen, prompts)


def step(ppo, moved=True, scores=SCORES, edit=lambda rollout: rollout, sampler=None):
    state, frozen, rollout = start(ppo, moved, sampler=sampler)
    return *ppo.train_step(state, frozen, edit(rollout), scores), rollout


def sequences(rollout):
    for row in range(ROWS):
        yield (
            PROMPTS.tokens[row][PROMPTS.mask[row]].tolist(),
            np.asarray(rollout.tokens)[row, : rollout.lengths[row]].tolist(),
        )


def test_the_gradient_and_metrics_match_a_plain_loop():
    ppo, policy = ppo_with(**EVERY_OPTION), tiny_gpt2()[0]
    state, frozen, rollout = start(ppo)
    params = jax.tree.map(np.array, state.params)
    tokens, targets = np.zeros((ROWS, 12), np.int32), []
    old, ref = [], []
    for row, (prompt, response) in enumerate(sequences(rollout)):
        tokens[row, : len(prompt + response)] = prompt + response
        # The logprob and the value of response token t both come from the position before it.
        targets += [(row * 12 + len(prompt) - 1 + t, token) for t, token in enumerate(response)]
        for weights, found in ((params["model"], old), (frozen.reference, ref)):
            logits = full_logits(policy, weights, prompt + response)[len(prompt) - 1 : -1]
            found.append(log_softmax(logits / 0.8, -1)[np.arange(len(response)), response])
    token_indices, chosen = np.array(targets).T

    @jax.jit
    def forward(params):
        hidden = policy.hidden(params["model"], tokens, tokens >= 0, token_indices, 1, None)
        values = hidden @ params["value_head"]["kernel"] + params["value_head"]["bias"]
        return jax.nn.log_softmax(policy.logits(params["model"], hidden) / 0.8), values

    def whiten(x):
        return (x - x.mean()) / np.sqrt(x.var(ddof=1) + 1e-8)

    values = np.asarray(forward(params)[1])
    scores = SCORES - 0.5 * ~np.asarray(rollout.ended)
    ends = np.cumsum(rollout.lengths) - 1
    rewards = -0.2 * (np.concatenate(old) - np.concatenate(ref))
    rewards[ends] += np.clip(whiten(scores), -1.5, 1.5)
    rewards = whiten(rewards) + rewards.mean()
    advantages = rewards - values
    for i in reversed(range(len(rewards))):
        if i not in ends:
            advantages[i] += 0.9 * (values[i + 1] + 0.8 * advantages[i + 1])

    def loss(params):
        logprobs, new_values = forward(params)
        entropy = -(jnp.exp(logprobs) * logprobs).sum(-1)
        surrogate = whiten(advantages) * logprobs[np.arange(len(chosen)), chosen]
        return jnp.mean(-surrogate + 0.1 * (new_values - advantages - values) ** 2 / 2 - 0.05 * entropy)

    state, metrics = ppo.train_step(state, frozen, rollout, SCORES)
    assert_same_gradient(jax.jit(jax.grad(loss))(params), state.opt_state[0])
    kl = np.array([(a - b).sum() for a, b in zip(old, ref, strict=True)])
    expected = {
        "reward": SCORES.mean(),
        "kl": kl.mean(),
        "kl_stderr": kl.std(ddof=1) / 4,
        "logprob": np.concatenate(old).mean(),
        "ref_logprob": np.concatenate(ref).mean(),
        "response_length": len(rewards) / ROWS,
        "value_loss": np.mean(advantages**2) / 2,
        "explained_variance": 1 - advantages.var() / (advantages + values).var(),
    }
    assert {name: float(metrics[name]) for name in expected} == approx(expected, abs=1e-5)
    assert state.kl_coef == approx(0.2 * (1 - 0.2 * ROWS / 10_000))


@pytest.mark.parametrize(
    ("devices", "microbatch"),
    [pytest.param(4, None, marks=pytest.mark.slow), pytest.param(1, 4, marks=pytest.mark.slow), (4, 4)],
)
def test_devices_and_microbatches_change_neither_tokens_nor_gradient(devices, microbatch):
    one, one_metrics, one_rollout = step(ppo_with(**EVERY_OPTION))
    many, metrics, rollout = step(ppo_with(devices, microbatch_size=microbatch, **EVERY_OPTION))
    assert len(set(rollout.lengths.tolist())) > 2
    assert_array_equal(rollout.tokens, one_rollout.tokens)
    assert_same_gradient(one.opt_state[0], many.opt_state[0])
    assert_allclose(flat(metrics), flat(one_metrics), rtol=1e-4, atol=1e-5)
    if devices > 1:
        assert_replicas_agree((many, metrics))


def test_minibatches_and_an_early_stop_are_the_same_on_every_device():
    settings = {"ppo_epochs": 3, "minibatch_size": 4, "early_stop_kl": 0.02}
    (one, one_metrics, _), (four, metrics, _) = (step(ppo_with(devices, **settings)) for devices in (1, 4))
    assert 1 < metrics["updates"] == one_metrics["updates"] == 12 - metrics["skipped"] < 12
    assert_allclose(flat(four.params), flat(one.params), atol=1e-5)
    assert_replicas_agree(four)

    # Only the first device's rows have drifted: all devices still decide as one.
    def drift(rollout):
        return rollout.replace(logprobs=np.asarray(rollout.logprobs) + 2.0 * (np.arange(ROWS) < 4)[:, None])

    four, metrics, _ = step(ppo_with(4, **settings), edit=drift)
    assert metrics["updates"] == step(ppo_with(1, **settings), edit=drift)[1]["updates"] < one_metrics["updates"]
    assert_replicas_agree(four)


def test_at_step_0_kl_is_0_and_the_ratio_is_1():
    _, metrics, _ = step(ppo_with(**EVERY_OPTION), moved=False)
    assert max(abs(metrics[name]) for name in ("kl", "kl_exact", "start_ratio_error")) < 1e-5


def test_truncated_sampling_is_scored_as_it_was_sampled(monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", 250)
    _, metrics, _ = step(ppo_with(top_k=5, top_p=0.8, min_new_tokens=2, kl_penalty="full"), moved=False)
    assert metrics["start_ratio_error"] < 1e-5
    assert metrics["kl"] == metrics["kl_exact"] > 0.5


@pytest.mark.parametrize(("penalty", "per_token"), [("abs", 1), ("mse", 0.5)])
def test_the_logged_kl_is_the_penalised_one(penalty, per_token):
    def two_tokens_below_the_reference(rollout):
        return rollout.replace(logprobs=rollout.logprobs - 1)

    settings = {"max_new_tokens": 2, "ignore_eos": True, "kl_coef": 1.0, "kl_target": None, "lam": 1.0}
    ppo, sampler = ppo_with(kl_penalty=penalty, **settings), ppo_with(**settings)
    state, metrics, _ = step(ppo, False, 0 * SCORES, two_tokens_below_the_reference, sampler)
    assert metrics["kl"] == approx(2 * per_token, abs=1e-5)
    # The values are 0, so the value loss shows the returns: -2 and -1 penalties.
    assert metrics["value_loss"] == approx((4 + 1) * per_token**2 / 4, abs=1e-5)
    assert state.kl_coef == 1


@pytest.mark.parametrize(
    ("scores", "edit"),
    [
        (SCORES, lambda rollout: rollout.replace(logprobs=rollout.logprobs - 5)),
        (SCORES, lambda rollout: rollout.replace(logprobs=rollout.logprobs - 89)),
        (SCORES, lambda rollout: rollout.replace(mask=rollout.mask & False)),
        (np.where(np.arange(ROWS) == 3, np.nan, SCORES), lambda rollout: rollout),
    ],
    ids=["ratio", "overflowing ratio", "no tokens", "nan"],
)
def test_a_skipped_update_changes_nothing_and_is_counted(scores, edit):
    ppo = ppo_with(optimizer="adam")
    state, frozen, rollout = start(ppo)
    state, _ = ppo.train_step(state, frozen, rollout, SCORES)  # so that Adam has momentum to coast on
    before = flat((state.params, state.opt_state))
    state, metrics = ppo.train_step(state, frozen, edit(ppo.rollout(state, frozen, PROMPTS)), scores)
    assert_array_equal(flat((state.params, state.opt_state)), before)
    assert (metrics["skipped"], state.updates, state.step) == (1, 1, 2)
    assert np.isfinite(flat(state)).all()


@pytest.mark.parametrize("tokens", [ROWS, 1])
def test_one_token_responses_cause_no_spike(tokens):
    def first_tokens(rollout):
        return rollout.replace(mask=np.outer(np.arange(ROWS) < tokens, np.arange(T) == 0))

    _, metrics, _ = step(ppo_with(**EVERY_OPTION), edit=first_tokens)
    assert np.isfinite(flat(metrics)).all()
    assert metrics["skipped"] == 0
    assert metrics["grad_norm"] < 10


def test_more_padding_and_per_token_scores_on_the_last_token_change_nothing():
    def two_more_pads(rollout):
        padded = {name: getattr(rollout, name) for name in ("tokens", "mask", "logprobs", "values", "entropy")}
        return rollout.replace(**{name: np.pad(x, [(0, 0), (0, 2), (0, 0)][: x.ndim]) for name, x in padded.items()})

    ppo = ppo_with(**EVERY_OPTION)
    by_row, metrics, rollout = step(ppo)
    on_last_token = SCORES[:, None] * (np.arange(T + 2) == np.asarray(rollout.lengths)[:, None] - 1)
    by_token, token_metrics, _ = step(ppo, scores=on_last_token, edit=two_more_pads)
    assert_same_gradient(by_row.opt_state[0], by_token.opt_state[0])
    assert token_metrics["reward"] == approx(metrics["reward"])


def test_tokens_masked_out_of_a_response_are_context_but_are_not_trained():
    holes = np.arange(T) != 1

    def masked(junk):
        return lambda r: r.replace(mask=np.tile(holes, (ROWS, 1)), logprobs=jnp.where(holes, r.logprobs, junk))

    (clean, metrics, _), (dirty, _, _) = (step(ppo_with(**EVERY_OPTION), edit=masked(junk)) for junk in (0.0, np.nan))
    assert metrics["start_ratio_error"] < 1e-5
    assert_array_equal(flat(clean.params), flat(dirty.params))


def test_score_moments_run_over_all_steps():
    ppo = ppo_with(optimizer="adam")
    state, frozen, _ = start(ppo)
    for scores in (SCORES, 3 * SCORES - 4):
        state, _ = ppo.train_step(state, frozen, ppo.rollout(state, frozen, PROMPTS), scores.tolist())
    seen = np.concatenate([SCORES, 3 * SCORES - 4])
    assert_allclose([state.score_moments.mean, state.score_moments.std], [seen.mean(), seen.std(ddof=1)], rtol=1e-5)


def test_rematerialisation_keeps_the_gradient_and_clipping_only_scales_it():
    plain, metrics, _ = step(ppo_with(**EVERY_OPTION))
    rematerialised = ppo_with(model=(("remat", True),), max_grad_norm=0.01, **EVERY_OPTION)
    clipped, _, _ = step(rematerialised, sampler=ppo_with(**EVERY_OPTION))
    assert metrics["grad_norm"] == approx(np.linalg.norm(flat(plain.opt_state[0])), rel=1e-5)
    assert_same_gradient(flat(plain.opt_state[0]) * 0.01 / metrics["grad_norm"], clipped.opt_state[0])


def test_bfloat16_computes_over_float32_weights_and_logits():
    state, metrics, rollout = step(ppo_with(model=(("dtype", jnp.bfloat16),)), moved=False)
    assert {x.dtype for x in jax.tree.leaves((state.params, rollout.logprobs))} == {jnp.dtype("float32")}
    assert abs(metrics["kl_exact"]) < 1e-3
    assert metrics["skipped"] == 0
    exact = start(ppo_with(optimizer="adam"), moved=False)[2]
    assert 0 < np.abs(rollout.entropy[:, 0] - exact.entropy[:, 0]).max() < 0.1


def test_the_state_is_donated_and_the_callers_weights_are_not():
    ppo = ppo_with(optimizer="adam")
    state, frozen, rollout = start(ppo, moved=False)
    ppo.train_step(state, frozen, rollout, SCORES)
    assert all(x.is_deleted() for x in jax.tree.leaves(state.params))
    assert not any(x.is_deleted() for x in jax.tree.leaves((frozen, tiny_gpt2()[1])))


def test_sizes_that_do_not_divide_are_refused():
    with pytest.raises(UserError, match="6 rows cannot be shared among 4 devices"):
        start(ppo_with(4), prompts=ragged_prompts(6))
    with pytest.raises(UserError, match="--minibatch-size 5 does not divide --batch-size 16"):
        step(ppo_with(minibatch_size=5, **EVERY_OPTION), sampler=ppo_with(**EVERY_OPTION))
    with pytest.raises(UserError, match=r"Scores must have the shape \(16,\)"):
        step(ppo_with(**EVERY_OPTION), scores=SCORES[1:])
