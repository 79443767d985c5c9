"""Losses that read entropy and columns, and updates of one's own, against a plain pass over whole rows."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from rlhfjax import algorithms as rl
from rlhfjax import core, training
from rlhfjax.errors import UserError
from rlhfjax.models import place_weights
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from rlhfjax.testing import audit_policy_gradient, check_padding
from tests.tiny import assert_same_gradient, ragged_prompts, recording, response_hidden, tiny_gpt2, trained_adapter

EXAMPLE = Path(__file__).parents[2] / "scripts/examples/recent_losses.py"
LOSSES = runpy.run_path(str(EXAMPLE))
POLICY, PARAMS = tiny_gpt2()
SIGNS, RATES = np.resize([1.0, -0.5, 2.0], 8)[:, None], np.linspace(0, 1, 8, dtype=np.float32)
CONFIG = {"max_new_tokens": 6, "no_reference": True, "ppo_epochs": 1, "microbatch_size": 4}
slow = pytest.mark.slow


def online(layout, **options):
    def advantages(batch):
        return batch.rewards[:, None] * batch.mask

    config, axis = rl.OnlineConfig(**CONFIG | options), "devices" if layout == "pmap" else None
    algorithm = rl.make_online(POLICY, recording(optax.sgd(0.1)), config, axis, advantages=advantages)
    if layout in (None, "pmap"):
        return pmap_algorithm(algorithm) if layout else algorithm, PARAMS
    return mesh_algorithm(algorithm, mesh := make_mesh(layout)), place_weights(PARAMS, mesh)


@pytest.fixture(scope="module")
def rollout():
    algorithm, _ = online(None)
    found = algorithm.rollout(*algorithm.init(jax.random.key(0), PARAMS), ragged_prompts())
    return jax.device_get(found).replace(columns={"pass_rate": RATES})


def plain(params, rollout):
    """Each token's logprob and entropy."""
    hidden = response_hidden(POLICY, params, rollout.prompts, rollout.tokens, rollout.lengths)
    table = jax.nn.log_softmax(POLICY.logits(params, hidden.reshape(48, -1))).reshape(8, 6, -1)
    return jnp.take_along_axis(table, rollout.tokens[..., None], -1)[..., 0], -(jnp.exp(table) * table).sum(-1)


def with_entropy_bonus(batch):
    return -batch.advantages * batch.logprobs - 0.3 * batch.entropy


@pytest.mark.parametrize("layout", [None, pytest.param("fsdp=2,tensor=2", marks=slow)])
@pytest.mark.parametrize("name", ["forking_tokens", "entropy_shaped", "by_difficulty", "bonus", "quantile"])
def test_the_gradient_is_that_of_a_plain_implementation(name, layout, rollout):
    mask, entropy = rollout.mask, np.asarray(plain(PARAMS, rollout)[1])
    weights = {
        "forking_tokens": SIGNS
        * (entropy >= [[np.quantile(x[real], 0.8)] for x, real in zip(entropy, mask, strict=True)]),
        "entropy_shaped": SIGNS + np.minimum(0.4 * entropy, abs(SIGNS) / 2),
        "by_difficulty": SIGNS * (2 - RATES[:, None]),
        "bonus": SIGNS,
        "quantile": SIGNS * (entropy >= np.quantile(entropy[mask], 0.7)),
    }[name]

    def loss(params):
        logprobs, entropy = plain(params, rollout)
        return -jnp.mean(weights * logprobs + 0.3 * entropy * (name == "bonus"), where=mask)

    options = {"top_entropy_quantile": 0.3} if name == "quantile" else {"loss": LOSSES.get(name, with_entropy_bonus)}
    algorithm, params = online(layout, **options)
    state, _ = algorithm.train_step(*algorithm.init(jax.random.key(0), params), rollout, SIGNS[:, 0])
    assert_same_gradient(state.opt_state[0]["model"], jax.jit(jax.grad(loss))(PARAMS))


def test_a_loss_that_does_not_read_the_entropy_does_not_pay_for_it(rollout, monkeypatch):
    def computes_entropy(loss):
        calls, algorithm = [], online(None, loss=loss)[0]
        monkeypatch.setattr(core, "token_entropy", lambda *x, **options: calls.append(x) or entropy(*x, **options))
        jax.eval_shape(algorithm.train_step, *algorithm.init(jax.random.key(0), PARAMS), rollout, SIGNS[:, 0])
        return bool(calls)

    entropy = core.token_entropy
    assert [computes_entropy(LOSSES[name]) for name in ("by_difficulty", "entropy_shaped")] == [False, True]


@slow
def test_the_oracle_and_the_checks_take_such_losses():
    options = {"advantages": "rloo", "aggregation": "constant", "group_size": 2}
    usual = audit_policy_gradient(**options).expected_gradient
    weighted = audit_policy_gradient(LOSSES["by_difficulty"], **options, columns={"pass_rate": 0.5})
    assert_allclose(weighted.expected_gradient, 1.5 * usual, atol=1e-12)
    assert audit_policy_gradient(LOSSES["forking_tokens"], **options).direction_bias > 0.1
    for name in ("entropy_shaped", "by_difficulty"):
        check_padding(LOSSES[name], examples=5)


@pytest.mark.parametrize(
    "layout", [None, pytest.param("pmap", marks=slow), pytest.param("fsdp=2,tensor=2", marks=slow)]
)
def test_grad_passes_through_logprobs(layout, rollout):
    algorithm, params = online(layout)
    state, frozen = algorithm.init(jax.random.key(0), params)

    def loss(logprobs):
        return jnp.sum(
            SIGNS * jnp.tanh(jnp.where(rollout.mask, logprobs, 0).sum(-1, keepdims=True) / 9) * (RATES[:, None] > 0)
        )

    value, gradient = jax.value_and_grad(lambda x: loss(algorithm.logprobs(x, frozen, rollout)))(state.params)
    expected = jax.jit(jax.value_and_grad(lambda x: loss(plain(x, rollout)[0])))(PARAMS)
    assert_allclose(value, expected[0], rtol=1e-5)
    assert_same_gradient(gradient["model"], expected[1])
    if layout != "pmap":
        jitted = jax.jit(jax.grad(lambda params, *given: loss(algorithm.logprobs(params, *given))))
        assert_same_gradient(jitted(state.params, frozen, rollout)["model"], expected[1])


@slow
def test_logprobs_give_an_adapter_its_gradient_and_a_value_head_none(rollout):
    ppo, adapter = rl.make_ppo(POLICY, optax.sgd(0.1), rl.PPOConfig(**CONFIG)), trained_adapter(PARAMS)
    state, frozen = ppo.init(jax.random.key(0), adapter, PARAMS)
    gradient = jax.grad(lambda x: ppo.logprobs(x, frozen, rollout).sum())(state.params)
    expected = jax.grad(lambda x: jnp.sum(plain(frozen.under(x), rollout)[0], where=rollout.mask))(adapter)
    assert_same_gradient(gradient["model"], expected)
    assert not gradient["value_head"]["kernel"].any()


def test_a_run_gives_a_loss_its_rows_columns_and_refuses_any_that_is_no_number(tiny_model, tmp_path, one_device):
    def loss(batch):
        return -batch.advantages * batch.logprobs, {"rate": batch.columns["pass_rate"][:, None] * batch.mask}

    def run(rates, columns=("pass_rate",)):
        data = [{"prompt": "It", "Pass rate": rate, "answer": "<b>7</b>"} for rate in rates]
        sizes = {"batch_size": 4, "group_size": 2, "max_new_tokens": 4, "ignore_eos": True, "steps": 1}
        options = {"reward": "pattern:never", "loss": loss, "loss_columns": columns, "no_reference": True}
        return training.train_grpo(
            training.GRPOSettings(model=tiny_model, data=data, out=tmp_path / "run", **sizes, **options)
        )

    for arguments, words in [(([0.5, "hard"],), "is 'hard' in prompt 2"), (([0.5], ["level"]), "has no 'level'")]:
        with pytest.raises(UserError, match=words):
            run(*arguments)
    [line] = run(["0.25", True])
    assert (line["rate"], line["equal_groups"], line["ended"]) == (0.625, 1, 0)
    page = (tmp_path / "run/report.html").read_text()
    assert "Reference answer: <bdi>&lt;b&gt;7" in page and page.count("Cut off here by a limit, after 4 tokens") == 4
