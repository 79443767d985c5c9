"""Which rows count: masked tokens, dropped rows, groups with equal scores, and responses from elsewhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from rlhfjax.algorithms import GRPOConfig, Rollout, ScoredBatch, grpo, make_grpo
from rlhfjax.learning.passes import Passes
from tests.tiny import EOS, ragged_prompts, tiny_gpt2

POLICY, PARAMS = tiny_gpt2()
CONFIG = GRPOConfig(max_new_tokens=3, group_size=4, advantages="unscaled")
TOKENS = np.array([[5, EOS, 0], [5, 6, 7], [5, 6, EOS], [4, 4, 0]])
GIVEN = Rollout.of(ragged_prompts(1, vocab_size=6).repeated(4), TOKENS, [2, 3, 3, 2])


def test_masking_a_rows_tokens_keeps_its_score_and_dropping_it_does_not():
    # The reference embeds fewer tokens than the policy, as a teacher with less padding in its table does.
    teacher, weights = tiny_gpt2(vocab_size=6)
    algorithm = make_grpo(POLICY, optax.sgd(0.1), dataclasses.replace(CONFIG, kl_coef=0.0), reference=teacher)
    last, scores = np.arange(4) == 3, np.array([1.0, 3.0, 4.0, 6.0])

    def metrics_of(rollout):
        state, frozen = algorithm.init(jax.random.key(0), PARAMS, reference=weights)
        return algorithm.train_step(state, frozen, rollout, scores)[1]

    masked, dropped = metrics_of(GIVEN.replace(mask=GIVEN.mask & ~last[:, None])), metrics_of(GIVEN.without_rows(last))
    for metrics, mean in ((masked, 3.5), (dropped, 8 / 3)):
        assert metrics["reward"] == approx(mean)
        assert metrics["loss"] == approx(-np.dot(scores[:3] - mean, [2, 3, 3]) / 8, abs=1e-5)
        assert np.isfinite(metrics["kl_exact"]) and metrics["updates"] == 1


def test_a_response_from_elsewhere_has_ended_if_the_caller_or_its_last_token_says_so():
    passes = Passes(POLICY, CONFIG)
    assert_array_equal(passes.with_defaults(GIVEN).ended, [True, False, True, False])
    told = Rollout.of(GIVEN.prompts, TOKENS, GIVEN.lengths, ended=[0, 0, 1, 1])
    assert_array_equal(passes.with_defaults(told).ended, [False, False, True, True])


def test_with_dynamic_sampling_a_group_of_equal_scores_learns_nothing_from_its_lengths():
    rewards, penalties = jnp.array([0.0, 0, 0, 0, 1, 0, 0, 1]), jnp.array([0, -1.0, 0, -1] * 2)
    ones, kl = jnp.ones((8, 1), bool), jnp.arange(8.0)[:, None] * (jnp.arange(8) < 4)[:, None]
    batch = ScoredBatch(rewards[:, None], kl, 0.1, None, ones, None, None, rewards, penalties, ones[:, 0])
    skipping, plain = (grpo._compare_within_groups(CONFIG, skips, batch).advantages[:, 0] for skips in (True, False))
    assert_allclose(skipping, [0, 0, 0, 0, 1, -1, 0, 0])
    assert_allclose(plain[:4], [0.65, -0.45, 0.45, -0.65], rtol=1e-5)
