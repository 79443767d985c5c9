"""The checks catch planted faults, and pass on every function of ours."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, given

import rlhfjax as rl
from rlhfjax import testing
from rlhfjax.testing import check_devices, check_gradients, check_jit_and_vmap, check_microbatches, check_padding

KTO = testing.kto_batches()


def mean(x, mask):
    return jnp.where(mask, x, 0).sum() / jnp.maximum(mask.sum(), 1)


def gae_that_stops_at_holes(b):
    def backwards(future, token):
        future = jnp.where(token[1], token[0] + 0.9 * future, 0)
        return future, future

    return jax.lax.scan(backwards, jnp.zeros(len(b.mask)), (b.rewards.T, b.mask.T), reverse=True)[1].T


def on_all(x, axis_name):
    return x if axis_name is None else jax.lax.pmean(x, axis_name)


def z0_clamped_on_each_device(b, axis_name):
    return on_all(jnp.maximum(jnp.where(b.mask, b.mismatched_logratios, 0).mean(), 0), axis_name)


@jax.custom_jvp
def exp_with_a_wrong_rule(x):
    return jnp.exp(x)


exp_with_a_wrong_rule.defjvps(lambda tangent, _, x: tangent * x)

FAULTS = {
    "a mask off by one": (check_padding, lambda b: mean(b.logprobs[:, 1:], b.mask[:, :-1]), "in the padding"),
    "masking by multiplication": (check_padding, lambda b: (b.rewards * b.mask).sum(), "With inf in the padding"),
    "where after exp": (check_padding, lambda b: mean(jnp.exp(b.logprobs), b.mask), "the gradient by logprobs"),
    "a mean over padding too": (check_padding, lambda b: jnp.where(b.mask, b.values, 0).mean(), "two more entries"),
    "a count of padded labels": (partial(check_padding, batches=KTO), lambda b: 1.0 * b.labels.sum(), "in the padding"),
    "returns cut at holes": (check_padding, gae_that_stops_at_holes, "moved to the end"),
    "an empty batch": (check_gradients, lambda b: jnp.where(b.mask, b.values, 0).sum() / b.mask.sum(), "not finite"),
    "a root at 0": (check_gradients, lambda b: jnp.sqrt(mean(b.values**2, b.mask)), "gradient by values is not finite"),
    "a wrong derivative": (check_gradients, lambda b: exp_with_a_wrong_rule(b.logprobs), "finite differences"),
    "a missing stop-gradient": (
        partial(check_gradients, constants=["advantages"]),
        lambda b: -mean(b.advantages * jnp.exp(b.logprobs), b.mask),
        "advantages should take no gradient",
    ),
    "indexing by a mask": (check_jit_and_vmap, lambda b: b.values[b.mask].sum(), "cannot be traced"),
    "a mean of row means": (check_microbatches, lambda b: jax.vmap(mean)(b.values, b.mask).mean(), "2 microbatches"),
    "a mean of device means": (check_devices, lambda b, axis: on_all(mean(b.values, b.mask), axis), "On 2 devices"),
    "whitening on each device": (check_devices, lambda b, _: rl.masked_whiten(b.advantages, b.mask), "On 2 devices"),
    "a clamp on each device": (partial(check_devices, batches=KTO), z0_clamped_on_each_device, "On 2 devices"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    check, function, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        check(function)


def test_a_failure_shows_a_small_input_and_compiles_no_more_for_shrinking():
    traces = []

    def blind_to_large_ratios(b):
        traces.append(1)
        return jnp.where(b.mask, jnp.log(3 - b.logratios), 0)

    with pytest.raises(AssertionError, match="not finite") as failure:
        check_gradients(blind_to_large_ratios, KTO)
    shown = str(failure.value).partition("smallest input")[2]
    assert "3.0" in shown
    assert "mismatched" not in shown
    assert len(traces) < 10


@pytest.mark.slow
def test_right_functions_of_other_styles_pass():
    check_gradients(lambda b: (jnp.exp(b.logprobs.astype(jnp.float32)) * b.advantages).sum(), examples=15)
    check_gradients(
        lambda b: jnp.exp(b.logprobs - jax.lax.stop_gradient(b.logprobs)), surrogates=["logprobs"], examples=5
    )
    check_microbatches(lambda b: (b.scores.mean(), {"count": len(b.scores)}), examples=15)
    check_devices(lambda b, axis: on_all(b.values.mean(0), axis), examples=15)


def kto(b, axis=None):
    z0 = rl.kto_reference_point(b.mismatched_logratios, mask=b.mask, axis_name=axis)
    return rl.kto_loss(b.logratios, b.labels, z0, undesirable_weight=2.0, mask=b.mask, axis_name=axis)


# The function, the fields that it holds constant, and whether it is a mean over real entries.
OURS = {
    "masked_mean": (lambda b, axis=None: rl.masked_mean(b.values, b.mask, axis_name=axis), (), True),
    "masked_whiten": (lambda b, axis=None: rl.masked_whiten(b.values, b.mask, axis_name=axis), (), False),
    **{
        name: (lambda b, _=None, name=name: getattr(rl, name)(b.logprobs, b.ref_logprobs, mask=b.mask), (), False)
        for name in ("kl_k1", "kl_k2", "kl_k3", "kl_abs")
    },
    "kl_exact": (lambda b, _=None: rl.kl_exact(b.logits, b.ref_logits, temperature=0.7, mask=b.mask), (), False),
    "token_entropy": (lambda b, _=None: rl.token_entropy(b.logits, mask=b.mask), (), False),
    "token_logprobs": (lambda b, _=None: rl.token_logprobs(b.logits, b.tokens, mask=b.mask), (), False),
    "token_rewards": (lambda b, _=None: rl.token_rewards(b.scores, b.rewards, b.mask, kl_coef=0.1), (), False),
    "gae": (lambda b, _=None: rl.gae(b.rewards, b.values, b.mask, gamma=0.9), (), False),
    "ppo_policy_loss": (
        lambda b, axis=None: rl.ppo_policy_loss(
            b.logprobs, b.old_logprobs, b.advantages, b.mask, dual_clip=3.0, axis_name=axis
        ),
        ("old_logprobs", "advantages"),
        True,
    ),
    "ppo_value_loss": (
        lambda b, axis=None: rl.ppo_value_loss(b.values, b.old_values, b.returns, b.mask, axis_name=axis),
        ("old_values", "returns"),
        True,
    ),
    **{
        name: (
            lambda b, axis=None, name=name: getattr(rl, name)(b.values, b.returns, mask=b.mask, axis_name=axis),
            (),
            True,
        )
        for name in ("bradley_terry_loss", "dpo_loss")
    },
    **{
        name: (lambda b, _=None, name=name: getattr(rl, name)(b.rewards, mask=b.mask), (), False)
        for name in ("group_advantages", "leave_one_out_advantages")
    },
    "truncated_importance_weights": (
        lambda b, _=None: rl.truncated_importance_weights(b.logprobs, b.old_logprobs, cap=2.0, mask=b.mask),
        ("logprobs", "old_logprobs"),
        False,
    ),
    "masked_importance_weights": (
        lambda b, _=None: rl.masked_importance_weights(b.logprobs, b.old_logprobs, mask=b.mask),
        ("logprobs", "old_logprobs"),
        False,
    ),
    "kto_loss": (kto, ("mismatched_logratios",), False),
}
# These take no mask, or are covered inside another.
APART = {"sample_tokens", "allowed_tokens", "adapt_kl_coef", "kto_reference_point", "soft_length_penalty"}
APART |= {"aggregate_loss", "score_centering"}
IN_TEST_LOSS_CHECKS = {f"{name}_loss" for name in ("gspo", "cispo", "sapo", "ipo", "simpo", "odds_ratio")}


def test_every_public_function_is_listed():
    assert {*OURS, *APART, *IN_TEST_LOSS_CHECKS} == set(rl.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("name", OURS)
def test_our_own_function_passes(name):
    function, constants, is_mean = OURS[name]
    options = {"batches": KTO if name == "kto_loss" else None, "examples": 25}
    check_padding(function, **options)
    check_gradients(function, constants=constants, **options)
    check_jit_and_vmap(function, **options)
    check_devices(function, **options)
    if is_mean:
        check_microbatches(function, **options)


@given(testing.masks(kind="ragged"), testing.masks(kind="empty"), testing.policy_pairs())
def test_the_strategies_keep_their_promises(ragged, empty, pair):
    assert ragged[:, 0].all() and (np.diff(ragged.astype(int)) <= 0).all() and not empty.any()
    assert rl.kl_exact(*pair).min() > -1e-6


def test_masks_have_holes_and_shrink_to_one_entry():
    assert find(testing.masks(), lambda mask: (np.diff(mask.astype(int)) > 0).any()).sum() == 1
