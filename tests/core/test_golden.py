"""The values and gradients that TRL 0.11.4 computes."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rlhfjax as rl

GOLDEN = json.loads(Path(__file__).with_name("trl_0.11.4.json").read_text())


def inputs(case):
    return SimpleNamespace(**{name: np.array(x) if isinstance(x, list) else x for name, x in case["inputs"].items()})


def assert_all_match(found, expected):
    assert set(found) == set(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("case", GOLDEN["ppo"], ids=lambda case: case["inputs"]["kl_penalty"])
def test_ppo(case):
    x = inputs(case)
    old, ref = (rl.token_logprobs(logits, x.tokens, mask=x.mask) for logits in (x.logits, x.ref_logits))
    if x.kl_penalty == "full":
        kl = rl.kl_exact(x.logits, x.ref_logits, mask=x.mask)
    else:
        kl = {"kl": rl.kl_k1, "abs": rl.kl_abs, "mse": rl.kl_k2}[x.kl_penalty](old, ref, mask=x.mask)
    rewards = rl.token_rewards(x.scores, kl, x.mask, kl_coef=x.kl_coef)
    advantages, returns = rl.gae(rewards, x.values, x.mask, gamma=x.gamma, lam=x.lam)
    whitened = rl.masked_whiten(advantages, x.mask)
    (policy_loss, policy), policy_grad = jax.value_and_grad(rl.ppo_policy_loss, has_aux=True)(
        x.new_logprobs, old, whitened, x.mask, clip=x.clip
    )
    (value_loss, value), value_grad = jax.value_and_grad(rl.ppo_value_loss, has_aux=True)(
        x.new_values, x.values, returns, x.mask, clip=x.clip
    )
    found = {
        "logprobs": old,
        "kl": kl,
        "rewards": rewards,
        "returns": returns,
        "whitened_advantages": whitened,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "policy_clipfrac": policy.clipfrac,
        "value_clipfrac": value.clipfrac,
        "policy_loss_grad": policy_grad,
        "value_loss_grad": value_grad,
    }
    assert_all_match(found, case["expected"])


@pytest.mark.parametrize("case", GOLDEN["kto"])
def test_kto(case):
    x = inputs(case)
    z0 = rl.kto_reference_point(x.mismatched_logratios)
    (loss, _), grad = jax.value_and_grad(rl.kto_loss, has_aux=True)(
        x.logratios,
        x.labels,
        z0,
        beta=x.beta,
        desirable_weight=x.desirable_weight,
        undesirable_weight=x.undesirable_weight,
    )
    assert_all_match({"loss": loss, "z0": z0, "grad": grad}, case["expected"])


@pytest.mark.parametrize("case", GOLDEN["controller"])
def test_controller(case):
    assert rl.adapt_kl_coef(**case["inputs"]) == pytest.approx(case["expected"], rel=1e-6)
