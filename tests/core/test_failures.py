"""Small inputs on which other trainers gave wrong numbers."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import rlhfjax as rl
from rlhfjax.core._inputs import masked_inputs

ONE = np.ones(1, np.float32)


def test_top_k_sampling_gives_the_kl_of_what_was_sampled():
    pi, ref = np.log([0.4, 0.3, 0.3]), np.log([0.9, 0.05, 0.05])
    token, logprob = rl.sample_tokens(jax.random.key(0), pi, top_k=1)
    assert rl.kl_k1(logprob, rl.token_logprobs(ref, token)) == approx(0.105, abs=1e-3)
    assert rl.kl_exact(pi, ref, allowed=rl.allowed_tokens(pi, top_k=1)) == approx(0.105, abs=1e-3)


def test_a_program_does_not_depend_on_the_checks_that_were_traced_before_it():
    """Or the compilation cache would miss it."""
    first, second = (jax.jit(lambda x: masked_inputs(x, x=x)).lower(ONE).as_text() for _ in range(2))
    assert first == second


def test_a_banned_eos_gives_a_positive_kl():
    pi, ref, allowed = np.log([0.99, 0.01]), np.log([0.5, 0.5]), np.array([False, True])
    token, logprob = rl.sample_tokens(jax.random.key(0), pi, allowed=allowed)
    assert rl.kl_k1(logprob, rl.token_logprobs(ref, token)) == approx(0.693, abs=1e-3)


def test_tokens_out_of_play_leave_gradients_finite():
    logits, allowed = jnp.array([1.0, 2.0, -jnp.inf, 0.5]), jnp.array([True, False, True, True])

    def total(logits, temperature):
        shaped = {"temperature": temperature, "allowed": allowed}
        kl = rl.kl_exact(logits, jnp.zeros(4), **shaped)
        return kl + rl.token_entropy(logits, **shaped) + rl.token_logprobs(logits, 0, **shaped)

    assert all(np.isfinite(grad).all() for grad in jax.grad(total, (0, 1))(logits, 0.7))


def test_k3_does_not_cancel():
    logratios = np.linspace(-1e-3, 1e-3, 2001, dtype=np.float32)
    k3 = rl.kl_k3(logratios, np.zeros_like(logratios))
    assert (k3 >= 0).all()
    np.testing.assert_allclose(k3, np.expm1(-logratios.astype(float)) + logratios, rtol=1e-5)


@pytest.mark.parametrize("logratio", [5.0, 89.0, 1e4])
def test_a_huge_ratio_with_a_negative_advantage(logratio):
    assert rl.ppo_policy_loss(ONE * logratio, 0 * ONE, -ONE, ONE, dual_clip=3.0)[0] == 3
    for advantage in (-1, 0, 1):
        (loss, aux), grad = jax.value_and_grad(rl.ppo_policy_loss, has_aux=True)(
            ONE * logratio, 0 * ONE, advantage * ONE, ONE
        )
        assert np.isfinite([loss, *grad, aux.approx_kl]).all()
        assert aux.ratio > 10


def test_whitening_one_token_none_or_equal_ones():
    x = np.array([7.3, 7.3, 7.3], np.float32)
    for mask in ([1, 0, 0], [0, 0, 0], [1, 1, 1]):
        np.testing.assert_allclose(rl.masked_whiten(x, np.array(mask)), 0, atol=1e-6)


def test_a_return_includes_its_own_reward():
    assert rl.gae([0, 0, 1], [0, 0, 0], [1, 1, 1], gamma=1, lam=1)[1].tolist() == [1, 1, 1]


def test_z0_is_clamped_after_the_mean_over_devices():
    z0 = jax.pmap(lambda x: rl.kto_reference_point(x, axis_name="d"), "d")(np.array([[-3.0], [1.0]]))
    assert z0.tolist() == [0, 0]


def test_z0_takes_no_gradient():
    assert jax.grad(rl.kto_reference_point)(ONE) == 0
    assert jax.grad(lambda z0: rl.kto_loss(ONE, ONE > 0, z0)[0])(1.0) == 0


def test_a_one_sided_kto_batch_is_finite():
    loss, aux = rl.kto_loss(np.array([1.0, -2.0]), np.array([True, True]), 0.0)
    assert np.isfinite([loss, aux.margin]).all()
    assert aux.undesirable_reward == 0


def test_an_id_outside_the_vocabulary_gives_no_plausible_number():
    assert np.isnan(rl.token_logprobs(np.zeros((2, 3)), np.array([3, -1]))).all()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (rl.masked_mean, (ONE, 2 * ONE), "only 0 and 1"),
        (rl.gae, (np.nan * ONE, ONE, ONE), "rewards must be finite"),
        (rl.token_logprobs, (ONE, np.array(1)), "vocabulary"),
        (rl.kto_loss, (ONE, 3 * ONE, 0.0), "labels"),
    ],
)
def test_value_checks_fire_only_under_chexify(function, arguments, message):
    jax.jit(function)(*arguments)
    with pytest.raises((AssertionError, ValueError), match=message):
        chex.chexify(function, async_check=False)(*arguments)


def test_importing_the_package_loads_core_alone():
    code = "import sys, rlhfjax; print([m for m in ('flax', 'optax', 'transformers', 'datasets') if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
