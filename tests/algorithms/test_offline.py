"""SFT, reward, DPO and KTO steps against plain loops, and the same on any number of devices and microbatches."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from rlhfjax import algorithms as rl
from rlhfjax.models import Budget, Classifier, Sequences, init_lora
from rlhfjax.models.layout import last_token_indices
from rlhfjax.parallel import pmap_algorithm
from tests.tiny import assert_replicas_agree, assert_same_gradient, flat, full_logits, recording, scaled, tiny_gpt2

ROWS, L = 16, 9
POLICY, PARAMS = tiny_gpt2()
LABELS, MARGINS = np.arange(ROWS) % 3 == 0, np.linspace(0, 1, ROWS, dtype=np.float32)
REFERENCE = scaled(PARAMS, 1.3)


def last_token_logits(params, tokens, mask, budget):
    return POLICY.logits(
        params, POLICY.hidden(params, tokens, mask, last_token_indices(mask), 1, budget and Budget(budget, 0))
    )


ALGORITHMS = {
    "sft": (rl.make_sft, POLICY, rl.SFTConfig, {}),
    "dpo": (rl.make_dpo, POLICY, rl.DPOConfig, {"beta": 0.3}),
    "kto": (rl.make_kto, POLICY, rl.KTOConfig, {"beta": 0.3, "desirable_weight": 2.0}),
    "reward": (
        rl.make_reward,
        Classifier(logits=last_token_logits, labels=("REWARD",), max_positions=32),
        rl.RewardConfig,
        {"margin": 0.2, "center_coef": 0.1},
    ),
}


def ragged(seed, *shape):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, L + 1, (*shape, 1))
    mask = np.arange(L) < lengths
    return Sequences(random.integers(11, size=mask.shape), mask, mask & (np.arange(L) >= random.integers(1, lengths)))


def batch_for(name, rows_together=None):
    """With `rows_together`, packed into the least budget that microbatches of that many rows allow."""

    def packed(sequences):
        if rows_together is None:
            return sequences
        groups = (x.reshape(ROWS // rows_together, -1).sum(-1) for x in (sequences.mask, sequences.trained))
        return sequences.replace(budget=Budget(*(int(x.max()) for x in groups)))

    if name in ("dpo", "reward"):
        return rl.Batch(packed(ragged(0, ROWS, 2)), margins=MARGINS)
    return rl.Batch(packed(ragged(0, ROWS)), labels=LABELS, mismatched=packed(ragged(1, ROWS)))


def algorithm_for(name, devices=1, microbatch=None):
    return _algorithm_for(name, devices, microbatch)  # a cache would tell a default from the same value, given


@cache
def _algorithm_for(name, devices, microbatch):
    make, network, config, settings = ALGORITHMS[name]
    config = config(microbatch_size=microbatch, max_grad_norm=None, **settings)
    algorithm = make(network, recording(optax.sgd(0.1)), config, "d" if devices > 1 else None)
    return pmap_algorithm(algorithm) if devices > 1 else algorithm


def start(algorithm):
    state, frozen = algorithm.init(jax.random.key(0), PARAMS)
    return state, frozen if frozen.reference is None else algorithm.init(jax.random.key(0), REFERENCE)[1]


def plain_logits(params, sequences):
    tokens = sequences.tokens.reshape(-1, L)
    hidden = POLICY.hidden(params, tokens, tokens >= 0, jnp.arange(tokens.size), 1, None)
    return POLICY.logits(params, hidden).reshape(*sequences.tokens.shape, -1)


def plain_logprobs(params, sequences):
    losses = optax.softmax_cross_entropy_with_integer_labels(
        plain_logits(params, sequences)[..., :-1, :], sequences.tokens[..., 1:]
    )
    return -(losses * sequences.trained[..., 1:]).sum(-1)


def plain_loss(name, params, batch):
    def logratios(sequences):
        return plain_logprobs(params, sequences) - plain_logprobs(REFERENCE, sequences)

    sequences = batch.sequences
    if name == "sft":
        return -plain_logprobs(params, sequences).sum() / sequences.trained.sum()
    if name == "dpo":
        chosen, rejected = logratios(sequences).T
        return jnp.log1p(jnp.exp(-0.3 * (chosen - rejected))).mean()
    if name == "kto":
        gain = 0.3 * (logratios(sequences) - jax.lax.stop_gradient(jnp.maximum(logratios(batch.mismatched).mean(), 0)))
        return jnp.where(LABELS, 2 * (1 - jax.nn.sigmoid(gain)), 1 - jax.nn.sigmoid(-gain)).mean()
    last = sequences.mask.sum(-1, keepdims=True) - 1
    chosen, rejected = jnp.take_along_axis(plain_logits(params, sequences)[..., 0], last, -1)[..., 0].T
    return jnp.mean(jnp.log1p(jnp.exp(rejected - chosen + MARGINS + 0.2)) + 0.1 * (chosen + rejected) ** 2)


@cache
def expected(name):
    return jax.jit(jax.value_and_grad(lambda params: plain_loss(name, params, batch_for(name))))(PARAMS)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    ("devices", "microbatch", "rows_together"),
    [
        (1, None, None),
        pytest.param(4, None, 4, marks=pytest.mark.slow),
        pytest.param(1, 4, 4, marks=pytest.mark.slow),
        (4, 4, 1),
    ],
)
def test_any_split_and_packing_gives_the_plain_loss_and_gradient(name, devices, microbatch, rows_together):
    algorithm = algorithm_for(name, devices, microbatch)
    state, metrics = algorithm.train_step(*start(algorithm), batch_for(name, rows_together))
    loss, grads = expected(name)
    assert metrics["loss"] == approx(float(loss), rel=1e-5)
    assert_same_gradient(grads, state.opt_state[0])
    if name == "kto":
        assert metrics["z0"] == metrics["z0_unclamped"] > 0.1
    if devices > 1:
        assert_replicas_agree((state, metrics))


@pytest.mark.parametrize(("name", "loss"), [("kto", 0.5 * (1 + LABELS.mean())), ("dpo", np.log(2))])
def test_the_first_loss(name, loss):
    algorithm = algorithm_for(name)
    _, metrics = algorithm.train_step(*algorithm.init(jax.random.key(0), PARAMS), batch_for(name))
    assert metrics["loss"] == approx(loss, abs=1e-6)


def test_z0_is_clamped_and_its_mean_is_still_reported():
    kto = algorithm_for("kto")
    state, _ = kto.init(jax.random.key(0), REFERENCE)
    _, metrics = kto.train_step(state, rl.Frozen(reference=PARAMS), batch_for("kto"))
    assert metrics["z0"] == 0 > metrics["z0_unclamped"]


@pytest.mark.parametrize("name", ["kto", "dpo"])
def test_a_reference_computed_ahead_gives_the_same_step_without_its_weights(name):
    algorithm, batch = algorithm_for(name), batch_for(name)
    state, frozen = start(algorithm)
    batch = batch.replace(reference=algorithm.reference_logprobs(state, frozen, batch))
    state, _ = algorithm.train_step(state, rl.Frozen(), batch)
    assert_same_gradient(expected(name)[1], state.opt_state[0])


def test_kto_gives_a_loss_and_a_mismatched_pair_for_each_row_and_the_auc_of_all_pairs():
    kto, batch = algorithm_for("kto"), batch_for("kto")
    predictions = kto.predict(*start(kto), batch)
    assert {len(x) for x in jax.tree.leaves(predictions)} == {ROWS}
    logratios = np.asarray(predictions[0] - predictions[1]["reference"][:, 0])
    metrics = kto.evaluate(predictions)
    assert metrics["loss"] == approx(float(expected("kto")[0]), rel=1e-5)
    assert metrics["auc"] == approx(np.mean([good > bad for good in logratios[LABELS] for bad in logratios[~LABELS]]))


@pytest.mark.parametrize("budget", [Budget(8, ROWS * L), Budget(ROWS * L, 8)])
def test_too_small_a_budget_skips_the_update(budget):
    sft = algorithm_for("sft")
    state, metrics = sft.train_step(*start(sft), rl.Batch(ragged(0, ROWS).replace(budget=budget)))
    assert metrics["skipped"] == 1
    assert_array_equal(flat(state.params), flat(PARAMS))


def test_with_lora_the_reference_is_the_starting_adapter():
    fresh = init_lora(jax.random.key(0), PARAMS, 2)
    trained = jax.tree.map(lambda x: x + 0.2 * np.random.default_rng(0).normal(size=x.shape), fresh)
    dpo = algorithm_for("dpo")
    state, frozen = dpo.init(jax.random.key(0), trained, PARAMS)
    state, metrics = dpo.train_step(state, frozen, batch_for("dpo"))
    assert metrics["loss"] == approx(np.log(2), abs=1e-6)
    assert (flat(state.params) != flat(trained)).mean() > 0.9

    plain, untouched, adapted = (
        full_logits(POLICY, p, [1, 2, 3]) for p in (PARAMS, frozen.under(fresh), frozen.under(trained))
    )
    assert_allclose(untouched, plain, atol=1e-6)
    assert np.abs(adapted - plain).max() > 0.1
