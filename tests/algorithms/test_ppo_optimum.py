"""On a policy small enough to list every response, PPO must find ref * exp(reward / kl_coef), normalised."""

from itertools import product

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

from rlhfjax.algorithms import PPOConfig, make_ppo
from rlhfjax.models import Prompts
from rlhfjax.recipes.online import STALE_CAP
from tests.tiny import EOS, full_logits, tiny_gpt2

V, T, KL_COEF, ROWS, STEPS = 3, 3, 0.5, 256, 150
PROMPT = [1]
RESPONSES = sorted({r[: r.index(EOS) + 1] if EOS in r else r for r in product(range(V), repeat=T)})
REWARDS = np.random.default_rng(0).normal(0, 0.8, len(RESPONSES))


def distribution(policy, params):
    logprobs = [
        log_softmax(full_logits(policy, params, PROMPT + list(r)), -1)[range(len(r)), r].sum() for r in RESPONSES
    ]
    assert abs(np.exp(logprobs).sum() - 1) < 1e-6
    return np.exp(logprobs)


def distance_from_optimum(kl_penalty, staleness=0):
    """In total variation: the reference's, and the trained policy's."""
    policy, params = tiny_gpt2(V)
    reference = distribution(policy, params)
    optimum = softmax(np.log(reference) + REWARDS / KL_COEF)
    by_tokens = np.zeros((V,) * T)
    for response, reward in zip(RESPONSES, REWARDS, strict=True):
        by_tokens[response] = reward

    config = PPOConfig(
        max_new_tokens=T,
        ppo_epochs=1,
        kl_penalty=kl_penalty,
        kl_coef=KL_COEF,
        kl_target=None,
        gamma=1.0,
        importance_cap=STALE_CAP if staleness else None,
    )
    ppo = make_ppo(policy, optax.adam(optax.cosine_decay_schedule(0.01, STEPS)), config)
    state, frozen = ppo.init(jax.random.key(0), params)
    prompts = Prompts(np.tile(PROMPT, (ROWS, 1)), np.ones((ROWS, 1), bool))
    ahead = [ppo.rollout(state, frozen, prompts, jax.random.key(1 + i)) for i in range(staleness)]
    for _ in range(STEPS):
        rollout, *ahead = *ahead, ppo.rollout(state, frozen, prompts)
        state, _ = ppo.train_step(state, frozen, rollout, by_tokens[tuple(np.asarray(rollout.tokens).T)])
    return [np.abs(p - optimum).sum() / 2 for p in (reference, distribution(policy, state.params["model"]))]


@pytest.mark.parametrize("staleness", [0, 2])
def test_k1_converges_to_the_optimum(staleness):
    before, after = distance_from_optimum("k1", staleness)
    assert before >= 0.3
    assert after < 0.03


def test_k3_as_a_reward_penalty_does_not():
    assert distance_from_optimum("k3")[1] > 0.1
