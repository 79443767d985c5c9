"""Against DeepMind's rlax, on random inputs. It has no masks, so it gets each row's real tokens."""

import jax
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

import rlhfjax as rl


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def test_gae(random):
    (rewards, values), mask = random.normal(size=(2, 4, 9)), random.permuted(np.tile(np.arange(9) < 6, (4, 1)), axis=1)
    gamma, lam = random.uniform(0.5, 1, 2).tolist()
    advantages = np.asarray(rl.gae(rewards, values, mask, gamma=gamma, lam=lam)[0])
    for row, real in enumerate(mask):
        with_last = np.append(values[row, real], 0)
        expected = rlax.truncated_generalized_advantage_estimation(
            rewards[row, real], np.full(6, gamma), lam, with_last
        )
        assert_allclose(advantages[row, real], expected, atol=1e-5)


def test_the_clipped_loss_and_its_gradient(random):
    (logprobs, old, advantages), mask = random.normal(0, 0.3, (3, 4, 9)), random.random((4, 9)) < 0.7
    ours = jax.value_and_grad(lambda x: rl.ppo_policy_loss(x, old, advantages, mask, clip=0.2)[0])
    theirs = jax.value_and_grad(
        lambda x: rlax.clipped_surrogate_pg_loss(jax.numpy.exp(x - old)[mask], advantages[mask], 0.2)
    )
    for found, expected in zip(ours(logprobs), theirs(logprobs), strict=True):
        assert_allclose(found, expected, atol=1e-6)


def test_the_exact_kl(random):
    logits, ref_logits = random.normal(0, 3, (2, 5, 11))
    expected = rlax.categorical_kl_divergence(logits / 0.7, ref_logits / 0.7)
    assert_allclose(rl.kl_exact(logits, ref_logits, temperature=0.7), expected, rtol=1e-5)
