"""Keys, further turns and given tokens, in a loop of one's own."""

from functools import cache
from itertools import product

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

from rlhfjax.algorithms import GRPOConfig, PPOConfig, Rollout, make_grpo, make_ppo
from rlhfjax.errors import UserError
from rlhfjax.models import Prompts
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from tests.tiny import full_logits, ragged_prompts, tiny_gpt2

POLICY, PARAMS = tiny_gpt2()
PROMPTS = ragged_prompts()
OBSERVATIONS = [[3, 4], None, [], [5] * 20, [7], [1, 2, 3], None, [9]]


def ppo(layout="one"):
    return ppo_on(layout)  # a cache would tell the default from "one", and compile for both


@cache
def ppo_on(layout):
    config = PPOConfig(max_new_tokens=12, ppo_epochs=1, stop_tokens=(1, 2, 3))
    if layout == "pmap":
        return pmap_algorithm(make_ppo(POLICY, optax.sgd(0.1), config, "devices"))
    algorithm = make_ppo(POLICY, optax.sgd(0.1), config)
    return mesh_algorithm(algorithm, make_mesh(layout)) if "=" in layout else algorithm


def plain_logprobs(rollout):
    found = np.zeros(rollout.tokens.shape)
    for i, (tokens, mask) in enumerate(zip(PROMPTS.tokens, PROMPTS.mask, strict=True)):
        response = np.asarray(rollout.tokens)[i, : rollout.lengths[i]]
        logits = full_logits(POLICY, PARAMS, [*tokens[mask], *response])[mask.sum() - 1 : -1]
        found[i, : len(response)] = log_softmax(logits, -1)[range(len(response)), response]
    return found * np.asarray(rollout.mask)


def two_turns(layout):
    state, frozen = ppo(layout).init(jax.random.key(0), PARAMS)
    first = ppo(layout).rollout(state, frozen, PROMPTS, key=jax.random.key(5))
    return state, frozen, first, ppo(layout).extend(state, frozen, first, OBSERVATIONS, key=jax.random.key(6))


def test_a_key_chooses_the_samples():
    state, frozen = ppo().init(jax.random.key(0), PARAMS)
    tokens = [ppo().rollout(state, frozen, PROMPTS, key=jax.random.key(seed)).tokens.tolist() for seed in (1, 1, 2)]
    assert tokens[0] == tokens[1] != tokens[2]


def test_an_extended_rollout_keeps_its_tokens_masks_the_observation_and_trains_at_ratio_1():
    state, frozen, first, both = two_turns("one")
    for i, observation in enumerate(OBSERVATIONS):
        old, new = int(first.lengths[i]), int(both.lengths[i])
        fits = observation is not None and old + len(observation) < 12
        given = observation if fits else []
        assert both.tokens[i, : old + len(given)].tolist() == first.tokens[i, :old].tolist() + given
        assert both.mask[i].tolist() == [place < old or old + len(given) <= place < new for place in range(12)]
        assert (new > old + len(given)) == fits
    assert not both.ended[3]
    assert_allclose(both.logprobs, plain_logprobs(both), atol=1e-4)
    _, metrics = ppo().train_step(state, frozen, both, np.arange(8))
    assert metrics["start_ratio_error"] < 1e-4 and metrics["kl"] == 0
    assert metrics["response_length"] == both.mask.sum(-1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["pmap", "fsdp=2,tensor=2"])
def test_every_layout_extends_alike(layout):
    assert_array_equal(two_turns(layout)[3].tokens, two_turns("one")[3].tokens)


def test_given_tokens_are_scored_and_spliced_ones_train_at_ratio_1():
    state, frozen, rollout, _ = two_turns("one")
    given = ppo().score(state, frozen, Rollout.of(PROMPTS, rollout.tokens, rollout.lengths))
    assert_allclose(given.logprobs, plain_logprobs(rollout), atol=1e-4)
    spliced = rollout.replace(tokens=rollout.tokens.at[:, 0].set(7), mask=rollout.mask.at[:, 0].set(False))
    _, metrics = ppo().train_step(state, frozen, spliced, np.arange(8))
    assert metrics["start_ratio_error"] < 1e-4
    assert_allclose(metrics["logprob"], plain_logprobs(spliced).sum() / spliced.mask.sum(), atol=1e-4)


def test_mistakes_are_refused():
    grpo = make_grpo(POLICY, optax.sgd(0.1), GRPOConfig(group_size=2, max_new_tokens=4))
    with pytest.raises(UserError, match=r"Row 1 has another prompt.*repeated\(2\)"):
        grpo.rollout(*grpo.init(jax.random.key(0), PARAMS), PROMPTS)
    state, frozen, rollout, _ = two_turns("one")
    for observations, words in (([[1]], "each of the 8 rows"), (["text"] * 8, "token ids"), ([[11]] * 8, "below 11")):
        with pytest.raises(UserError, match=words):
            ppo().extend(state, frozen, rollout, observations)


def test_ppo_finds_the_optimum_of_a_two_turn_game():
    """A move earns a reward and is answered by a token. The second move's reward depends on both moves."""
    kl_coef, rows, steps, moves = 0.5, 128, 120, range(3)
    policy, params = tiny_gpt2(3)
    first_rewards, *second_rewards = np.random.default_rng(0).normal(0, 0.8, (4, 3))
    rewards = first_rewards[:, None] + np.array(second_rewards)

    def distribution(weights):
        logprobs = np.zeros((3, 3))
        for a, b in product(moves, moves):
            table = log_softmax(full_logits(policy, weights, [1, a, (a + 1) % 3]), -1)
            logprobs[a, b] = table[0, a] + table[2, b]
        return np.exp(logprobs)

    config = PPOConfig(max_new_tokens=3, stop_tokens=moves, ppo_epochs=1, kl_coef=kl_coef, kl_target=None)
    game = make_ppo(policy, optax.adam(optax.cosine_decay_schedule(0.01, steps)), config)
    state, frozen = game.init(jax.random.key(0), params)
    prompts = Prompts(np.ones((rows, 1), np.int32), np.ones((rows, 1), bool))
    for _ in range(steps):
        rollout = game.rollout(state, frozen, prompts)
        rollout = game.extend(state, frozen, rollout, (np.asarray(rollout.tokens)[:, :1] + 1) % 3)
        a, _, b = np.asarray(rollout.tokens).T
        scores = np.stack([first_rewards[a], np.full(rows, 99), rewards[a, b] - first_rewards[a]], 1)
        state, _ = game.train_step(state, frozen, rollout, scores)
    optimum = softmax(np.log(distribution(params)) + rewards / kl_coef)
    before, after = (np.abs(distribution(x) - optimum).sum() / 2 for x in (params, state.params["model"]))
    assert before > 0.3 and after < 0.03
