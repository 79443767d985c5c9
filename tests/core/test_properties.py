"""What holds for any input, against plain loops and closed forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, rel_entr, softmax

import rlhfjax as rl

SHAPE, V = (4, 5), 6
numbers = st.floats(-5, 5, width=32, allow_subnormal=False)
grids, masks = arrays(np.float32, SHAPE, elements=numbers), arrays(bool, SHAPE)
logit_rows = arrays(np.float32, V, elements=numbers)
unit, temperatures = st.floats(0, 1), st.floats(0.3, 3)

# Each takes three arrays and a mask of one shape.
LOSSES = {
    "policy": lambda a, b, c, mask, **kw: rl.ppo_policy_loss(a, b, c, mask, dual_clip=3.0, **kw),
    "value": rl.ppo_value_loss,
    "kto": lambda a, b, c, mask, **kw: rl.kto_loss(a, b > 0, 0.3, mask=mask, **kw),
    "bradley_terry": lambda a, b, c, mask, **kw: rl.bradley_terry_loss(a, b, margin=c, mask=mask, **kw),
    "dpo": lambda a, b, c, mask, **kw: rl.dpo_loss(a, b, mask=mask, **kw),
}
MASKED = {name: lambda *x, loss=loss: loss(*x)[0] for name, loss in LOSSES.items()} | {
    "mean": lambda a, b, c, mask: rl.masked_mean(a, mask),
    "whiten": lambda a, b, c, mask: rl.masked_whiten(a, mask),
    "k1": lambda a, b, c, mask: rl.kl_k1(a, b, mask=mask),
    "k2": lambda a, b, c, mask: rl.kl_k2(a, b, mask=mask),
    "k3": lambda a, b, c, mask: rl.kl_k3(a, b, mask=mask),
    "abs": lambda a, b, c, mask: rl.kl_abs(a, b, mask=mask),
    "exact": lambda a, b, c, mask: rl.kl_exact(jnp.stack([a, b], -1), jnp.stack([c, a], -1), mask=mask),
    "entropy": lambda a, b, c, mask: rl.token_entropy(jnp.stack([a, b], -1), mask=mask),
    "logprobs": lambda a, b, c, mask: rl.token_logprobs(jnp.stack([a, b], -1), jnp.where(mask, 1, -100), mask=mask),
    "rewards": lambda a, b, c, mask: rl.token_rewards(a, b, mask, kl_coef=0.1),
    "gae": lambda a, b, c, mask: sum(rl.gae(a, b, mask)),
    "z0": lambda a, b, c, mask: rl.kto_reference_point(a, mask=mask),
}


@partial(jax.jit, static_argnums=0)
def value_and_gradients(name, inputs, mask):
    value, pullback = jax.vjp(lambda *x: MASKED[name](*x, mask), *inputs)
    return value, *pullback(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))


@pytest.mark.parametrize("name", MASKED)
@given(st.tuples(grids, grids, grids), masks, st.sampled_from([np.nan, np.inf, -np.inf, 1e30]))
def test_padding_reaches_no_value_and_no_gradient(name, inputs, mask, junk):
    clean = value_and_gradients(name, inputs, mask)
    dirty = value_and_gradients(name, tuple(np.where(mask, x, np.float32(junk)) for x in inputs), mask)
    for one, other in zip(clean, dirty, strict=True):
        assert np.isfinite(other).all()
        assert_array_equal(one, other)


@pytest.mark.parametrize("name", MASKED)
def test_bfloat16_is_computed_in_float32(name):
    x = jnp.ones(SHAPE, jnp.bfloat16)
    assert jax.eval_shape(MASKED[name], x, x, x, x > 0).dtype == jnp.float32


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_would_broadcast_is_refused(name):
    x = jnp.ones(SHAPE)
    with pytest.raises(AssertionError, match="Chex"):
        MASKED[name](x, x, x, x[:, :1] > 0)


@pytest.mark.parametrize("name", LOSSES)
def test_devices_give_the_one_device_loss_and_gradient(name):
    def loss_and_grad(weight, a, b, c, mask, axis_name=None):
        loss, grad = jax.value_and_grad(lambda w: LOSSES[name](w * a, b, c, mask, axis_name=axis_name)[0])(weight)
        return loss, jax.lax.pmean(grad, axis_name) if axis_name else grad

    spread = jax.pmap(partial(loss_and_grad, axis_name="d"), "d", in_axes=(None, 0, 0, 0, 0))
    whole = jax.jit(loss_and_grad)

    @given(grids, grids, grids, masks)
    def check(a, b, c, mask):
        for on_each, on_one in zip(spread(0.3, a, b, c, mask), whole(0.3, a, b, c, mask), strict=True):
            assert_allclose(on_each, np.full(4, on_one), rtol=1e-4, atol=1e-4)

    check()


@pytest.mark.parametrize("name", LOSSES)
@given(grids, grids, grids, masks)
def test_a_loss_is_the_mean_of_its_unreduced_terms(name, a, b, c, mask):
    loss, aux = LOSSES[name](a, b, c, mask)
    assert aux.count == mask.sum()
    assert_allclose(loss * aux.count, np.sum(aux.unreduced), rtol=1e-4, atol=1e-4)


@given(grids, grids, masks, unit, unit)
def test_gae_is_the_discounted_sum_of_td_errors_over_real_tokens(rewards, values, mask, gamma, lam):
    advantages, returns = map(np.asarray, rl.gae(rewards, values, mask, gamma=gamma, lam=lam))
    for row, real in enumerate(mask):
        r, v = rewards[row, real], np.append(values[row, real], 0)
        errors = r + gamma * v[1:] - v[:-1]
        expected = [sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(r))]
        assert_allclose(advantages[row, real], expected, atol=2e-5)
        assert_allclose(returns[row, real], expected + v[:-1], atol=2e-5)


@given(arrays(np.float32, SHAPE[0], elements=numbers), masks)
def test_a_score_is_paid_once_at_the_last_real_token(scores, mask):
    expected = np.zeros(SHAPE)
    for row in np.flatnonzero(mask.any(-1)):
        expected[row, np.flatnonzero(mask[row])[-1]] = scores[row]
    assert_array_equal(rl.token_rewards(scores, np.zeros(SHAPE), mask, kl_coef=1.0), expected)


@given(grids, masks)
def test_whitening_matches_numpy(x, mask):
    real = x[mask].astype(float)
    expected = (real - real.mean()) / np.sqrt(real.var(ddof=1) + 1e-8) if len(real) > 1 else 0 * real
    assert_allclose(np.asarray(rl.masked_whiten(x, mask))[mask], expected, atol=1e-4)


@given(logit_rows, logit_rows, temperatures)
def test_k1_and_k3_average_to_the_exact_kl(logits, ref_logits, temperature):
    pi, ref = (softmax(x.astype(float) / temperature) for x in (logits, ref_logits))
    exact = rel_entr(pi, ref).sum()
    assert_allclose(rl.kl_exact(logits, ref_logits, temperature=temperature), exact, rtol=1e-5, atol=1e-5)
    assert_allclose(rl.token_entropy(logits, temperature=temperature), -pi @ np.log(pi), atol=1e-5)
    for estimator in (rl.kl_k1, rl.kl_k3):
        assert_allclose(pi @ np.asarray(estimator(np.log(pi), np.log(ref))), exact, rtol=1e-4, atol=1e-5)


@given(
    st.lists(st.integers(-20, 20), min_size=V, max_size=V, unique=True), st.sampled_from([0, 2, 4]), unit, temperatures
)
def test_sampling_reports_the_truncated_distribution(quarters, top_k, top_p, temperature):
    logits = np.array(quarters) / 4
    order = np.argsort(-logits)[: top_k or V]
    probs = softmax(logits[order] / temperature)
    before = np.cumsum(probs) - probs
    if top_p < 1 and np.abs(before[1:] - top_p).min() < 1e-5:
        return  # rounding decides
    kept = order[: V if top_p == 1 else max((before < top_p).sum(), 1)]
    expected = dict(zip(kept, log_softmax(logits[kept] / temperature), strict=True))

    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    allowed = rl.allowed_tokens(logits, **settings)
    token, logprob = rl.sample_tokens(jax.random.key(quarters[0] + 20), logits, **settings)
    assert set(np.flatnonzero(allowed)) == set(kept)
    assert_allclose(logprob, expected[int(token)], atol=1e-5)
    assert_allclose(rl.token_logprobs(logits, token, temperature=temperature, allowed=allowed), logprob, atol=1e-6)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.95), (300, 1.0), (300, 0.5), (0, 1e-9)])
def test_truncating_a_large_vocabulary_with_ties_keeps_what_a_sort_would(top_k, top_p):
    logits = (np.random.default_rng(0).normal(-100, 3, (6, 5000)).round(1) * [[1], [1], [1], [1], [9], [0]]).astype(
        np.float32
    )
    found = rl.allowed_tokens(logits, top_k=top_k, top_p=top_p)
    for row, allowed in zip(logits.astype(float), found, strict=True):
        descending = np.sort(row)[::-1]
        descending = descending[descending >= descending[top_k - 1]]
        before = np.cumsum(softmax(descending)) - softmax(descending)
        assert_array_equal(allowed, row >= descending[(before < top_p) | (top_p == 1)].min())


def test_sample_frequencies_follow_the_distribution():
    logits = np.log([0.5, 0.3, 0.15, 0.05])
    tokens, _ = rl.sample_tokens(jax.random.key(0), np.tile(logits, (40_000, 1)), temperature=2.0, top_k=3)
    assert_allclose(np.bincount(tokens, minlength=4) / 40_000, [*softmax(logits[:3] / 2), 0], atol=0.01)


def test_a_large_vocabulary_is_sampled_in_two_stages_with_the_same_frequencies():
    likely, probs = [0, 5, 6, 700, 1099], [0.4, 0.3, 0.15, 0.1, 0.05]  # 0, 5 and 700 share a column
    logits = np.full(1100, -np.inf, np.float32)
    logits[likely] = np.log(probs)
    tokens, logprobs = rl.sample_tokens(jax.random.key(0), np.tile(logits, (10_000, 1)))
    assert_allclose(np.bincount(tokens, minlength=1100) / 10_000, np.exp(logits), atol=0.015)
    assert_allclose(logprobs, logits[np.asarray(tokens)], atol=1e-6)


def test_a_row_with_its_own_key_does_not_depend_on_its_batch():
    keys, logits = jax.random.split(jax.random.PRNGKey(0), 16), np.zeros((16, 50))
    together, _ = rl.sample_tokens(keys, logits)
    assert together.tolist() == [int(rl.sample_tokens(key, logits[0])[0]) for key in keys]


def test_temperature_0_is_greedy_even_when_traced():
    sample = jax.vmap(lambda t: rl.sample_tokens(jax.random.key(0), jnp.array([1.0, 3.0, 3.0]), temperature=t))
    tokens, logprobs = sample(jnp.zeros(2))
    assert (tokens.tolist(), logprobs.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("name", ["logprobs", "exact", "entropy", "k3", "kto", "bradley_terry", "dpo", "whiten"])
def test_gradients_match_finite_differences(name):
    a, b, c = np.random.default_rng(0).normal(size=(3, *SHAPE))
    with jax.enable_x64():
        total = jax.jit(lambda a: jnp.sum(MASKED[name](a, b, c, c > -1) * (b + 2)))
        slope = (total(a + 1e-6 * c) - total(a - 1e-6 * c)) / 2e-6
        assert_allclose(np.vdot(jax.grad(total)(a), c), slope, rtol=1e-6)
