"""The audit of whole recipes, against closed forms and against the real step."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from pytest import approx

from rlhfjax.algorithms import GRPOConfig, make_grpo
from rlhfjax.errors import UserError
from rlhfjax.models import Prompts
from rlhfjax.recipes.online import STALE_CAP
from rlhfjax.testing import audit_policy_gradient, policy_gradient
from tests.tabular import language_policy
from tests.tiny import recording


def test_rloo_over_a_constant_is_the_true_gradient_over_that_constant():
    audit = audit_policy_gradient(advantages="rloo", aggregation="constant", group_size=3)
    assert_allclose(audit.expected_gradient, audit.true_gradient / 3, atol=1e-12)
    assert (audit.direction_bias, audit.gradient_bias) == approx((0, 2 / 3), abs=1e-9)


@pytest.mark.parametrize("biased", [{"advantages": "normalized"}, {"aggregation": "sequence"}, {"staleness": 0.5}])
def test_dividing_by_the_deviation_or_the_length_and_clipping_stale_tokens_turn_the_gradient(biased):
    settings = {"advantages": "rloo", "aggregation": "constant", "group_size": 3} | biased
    assert audit_policy_gradient(**settings).direction_bias > 0.03


def test_the_whole_sequences_ratio_undoes_any_staleness():
    def importance_sampling(b):
        return -jnp.exp((b.logprobs - b.old_logprobs).sum(-1, keepdims=True)) * b.advantages / b.mask.sum()

    audit = audit_policy_gradient(importance_sampling, "rloo", 2, "constant", staleness=1.0)
    assert audit.direction_bias == approx(0, abs=1e-9)


def test_one_order_of_a_group_stands_for_all_unless_the_order_matters(monkeypatch):
    ordered = audit_policy_gradient(group_size=3)
    monkeypatch.setattr(policy_gradient, "MOST_ORDERED_GROUPS", 1)
    unordered = audit_policy_gradient(group_size=3)
    assert_allclose(unordered.expected_gradient, ordered.expected_gradient, atol=1e-12)
    assert unordered.gradient_variance == approx(ordered.gradient_variance)
    with pytest.raises(UserError, match="depend on the order"):
        audit_policy_gradient(advantages=lambda scores, mask: scores - scores[:, :1], group_size=3)


@pytest.mark.parametrize(
    ("loss", "advantages", "aggregation", "staleness"),
    [("ppo", "normalized", "token", 0.5), pytest.param("gspo", "rloo", "sequence", 0.0, marks=pytest.mark.slow)],
)
def test_it_agrees_with_sampling_through_the_real_step(loss, advantages, aggregation, staleness):
    audit, trials = audit_policy_gradient(loss, advantages, 4, aggregation, staleness), 20_000
    settings = {"loss": loss, "advantages": advantages, "loss_aggregation": aggregation, "ratio_threshold": None}
    config = GRPOConfig(max_new_tokens=3, group_size=4, no_reference=True, **settings)
    grpo = make_grpo(language_policy(audit.prefixes, 3), recording(optax.sgd(0.0)), config)
    rewards = np.zeros((3, 3, 3), np.float32)
    for sequence, reward in audit.rewards.items():
        rewards[(*sequence, 0, 0)[:3]] = reward

    def gradient(key):
        sampler, trained = (grpo.init(key, {"logits": np.float32(x)}) for x in (audit.sampler_logits, audit.logits))
        rollout = grpo.rollout(*sampler, Prompts(jnp.ones((4, 1), int), jnp.ones((4, 1), bool)))
        state, _ = grpo.train_step(*trained, rollout, jnp.asarray(rewards)[*rollout.tokens.T])
        return -state.opt_state[0]["model"]["logits"]

    found = np.asarray(jax.jit(jax.vmap(gradient))(jax.random.split(jax.random.key(0), trials)), float)
    standard_errors = found.std(0) / trials**0.5
    assert (np.abs(found.mean(0) - audit.expected_gradient) < 4 * standard_errors).all()
    assert np.linalg.norm(standard_errors) < 0.03 * np.linalg.norm(audit.expected_gradient)
    assert found.var(0).sum() == approx(audit.gradient_variance, rel=0.05)


@pytest.mark.slow
def test_the_table_in_the_docs_is_the_oracles():
    root = Path(__file__).parents[2]
    assert runpy.run_path(str(root / "scripts/recipe_table.py"))["table"]() in (root / "docs/estimators.md").read_text()


@pytest.mark.slow
def test_the_defaults_row_in_the_table_of_corrections_is_the_oracles():
    root = Path(__file__).parents[2]
    row = runpy.run_path(str(root / "scripts/staleness_table.py"))["row"](f"`--importance-cap {STALE_CAP:g}`")
    assert row in (root / "docs/estimators.md").read_text()


def test_whole_importance_weights_leave_no_bias_where_a_response_is_one_token():
    options = {"advantages": "rloo", "aggregation": "constant", "group_size": 2, "length": 1, "staleness": 1.0}
    assert audit_policy_gradient(**options, importance_cap=float("inf")).gradient_bias < 1e-9
    assert audit_policy_gradient(**options).gradient_bias > 0.1


def test_with_score_centering_a_constant_advantage_moves_nothing():
    options = {"advantages": lambda scores, mask: scores * 0 + 1, "aggregation": "constant", "group_size": 1}
    options |= {"staleness": 1.0, "ratio_mask": (0.5, 2.0)}
    drifts = [abs(audit_policy_gradient(**options, score_centering=x).expected_gradient).max() for x in (True, False)]
    assert drifts[0] < 1e-12 and drifts[1] > 0.01
