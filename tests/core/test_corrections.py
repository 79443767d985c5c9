import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import rlhfjax as rl

BOUNDS = [{"low": 0.5, "high": 5.0}, {"low": 0.0, "high": np.inf, "cap": 1.3}, {"low": 0.8, "high": 2.0, "cap": 1.5}]


def weight(ratio, low, high, cap=np.inf):
    return min(ratio, cap) if low <= ratio <= high else 0.0


def centering_gradient(logits, sampler, ids, **options):
    return jax.grad(lambda x: rl.score_centering(jax.nn.log_softmax(x)[ids], sampler[ids], **options))(logits)


@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.parametrize("seed", range(3))
def test_centering_is_the_samplers_mean_of_the_weighted_score_if_the_tail_has_one_ratio(bounds, seed):
    logits, noise = np.random.default_rng(seed).normal(size=(2, 12))
    noise[5:] = noise[5]
    policy, sampler = log_softmax(logits), log_softmax(logits + noise)
    weights = [weight(ratio, **bounds) for ratio in np.exp(policy - sampler)]
    assert_allclose(rl.masked_importance_weights(policy, sampler, **bounds), weights, rtol=1e-5)
    mean_score = (np.exp(sampler) * weights) @ (np.eye(12) - np.exp(policy))
    for top in (5, 12):
        assert_allclose(centering_gradient(logits, sampler, np.arange(top), **bounds), mean_score, atol=1e-6)


def test_tokens_out_of_play_and_padding_reach_no_value_and_no_gradient():
    policy = jnp.array([[np.log(0.1), np.log(0.9), -np.inf], [np.nan] * 3])
    sampler = jnp.array([[np.log(0.5), np.log(0.5), -np.inf], [np.nan] * 3])
    mask = jnp.array([True, False])
    value, gradient = jax.value_and_grad(lambda x: rl.score_centering(x, sampler, mask=mask).sum())(policy)
    assert_allclose(value, 0.9 * np.log(0.9), rtol=1e-6)
    assert_allclose(gradient, [[0, 0.9, 0], [0, 0, 0]], atol=1e-7)
