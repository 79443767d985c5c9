"""Each loss has TRL 1.20's value and gradient where its clips bind: in `core`, and through the step on any split.

scripts/trl_losses.py made the figures.
"""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rlhfjax as rl
from rlhfjax import algorithms
from rlhfjax.models import Prompts, Sequences
from rlhfjax.parallel import pmap_algorithm
from tests.tabular import GIVEN_LOGPROBS
from tests.tiny import recording

TRL = json.loads((Path(__file__).parents[1] / "core/trl_1.20.json").read_text())
LOGPROBS, OLD, REF, ADVANTAGES = (
    np.float32(TRL[name]) for name in ("logprobs", "old_logprobs", "ref_logprobs", "advantages")
)
LENGTHS, ROW_IDS = np.array(TRL["lengths"]), np.arange(8)[:, None]
MASK = np.arange(6) < LENGTHS[:, None]
KL = {"kl_coef": 0.3, "kl_as": "loss", "kl_penalty": "k3"}
POLICY_CASES = {
    "clip-higher": (partial(rl.ppo_policy_loss, clip_high=0.28), {"clip_high": 0.28}),
    "dual-clip": (partial(rl.ppo_policy_loss, dual_clip=1.5), {"dual_clip": 1.5}),
    "sequence": (partial(rl.ppo_policy_loss, aggregation="sequence"), {"loss_aggregation": "sequence"}),
    "constant": (partial(rl.ppo_policy_loss, aggregation="constant", max_length=6), {"loss_aggregation": "constant"}),
    "gspo": (partial(rl.gspo_loss, clip=0.1, clip_high=0.15), {"loss": "gspo", "clip": 0.1, "clip_high": 0.15}),
    "cispo": (partial(rl.cispo_loss, clip_high=0.3), {"loss": "cispo", "clip_high": 0.3}),
    "sapo": (partial(rl.sapo_loss, negative_temperature=2.0), {"loss": "sapo", "sapo_temperatures": (1.0, 2.0)}),
    "kl": (None, KL | {"loss_aggregation": "sequence"}),
    "weighted-kl": (None, KL | {"importance_weighted_kl": True}),
    "truncated-importance": (None, {"importance_cap": 1.2}),
}
PAIR_CASES = {
    "sigmoid": {},
    "ipo": {"loss": "ipo"},
    "with-sft": {"sft_coef": 0.5},
    "smoothed": {"label_smoothing": 0.1},
    "simpo": {"loss": "simpo", "simpo_margin": 0.4, "label_smoothing": 0.1},
    "orpo": {"loss": "orpo"},
}
SPLITS = [pytest.param(None, None, marks=pytest.mark.slow), ("d", None), pytest.param(None, 2, marks=pytest.mark.slow)]


def assert_as_trl(name, loss, gradient):
    assert_allclose(loss, TRL[name]["loss"], rtol=1e-5, atol=1e-6)
    assert_allclose(gradient, TRL[name]["gradient"], rtol=1e-4, atol=1e-6)


def stepped(make, config, axis_name, *rows):
    algorithm = make(GIVEN_LOGPROBS, recording(optax.sgd(0.0)), config, axis_name)
    algorithm = pmap_algorithm(algorithm) if axis_name else algorithm
    state, frozen = algorithm.init(jax.random.key(0), {"logprobs": LOGPROBS})
    frozen = frozen.replace(reference=frozen.reference and {"logprobs": REF})
    state, metrics = algorithm.train_step(state, frozen, *rows)
    return metrics, state.opt_state[0]["model"]["logprobs"], frozen


@pytest.mark.parametrize("name", [name for name, (loss, _) in POLICY_CASES.items() if loss])
def test_policy_losses_in_core(name):
    loss = partial(POLICY_CASES[name][0], old_logprobs=OLD, advantages=ADVANTAGES[:, None] * MASK, mask=MASK)
    (value, aux), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(LOGPROBS)
    assert_as_trl(name, value, gradient)
    assert name == "sapo" or 0.1 < aux.clipfrac < 0.9


@pytest.mark.parametrize(("axis_name", "microbatch"), SPLITS)
@pytest.mark.parametrize("name", POLICY_CASES)
def test_policy_losses_through_the_step(name, axis_name, microbatch):
    settings = {"advantages": lambda scores, mask: scores} | POLICY_CASES[name][1]
    settings["no_reference"] = "kl_coef" not in settings  # its pass is a third of what there is to compile
    config = algorithms.GRPOConfig(max_new_tokens=6, group_size=4, microbatch_size=microbatch, **settings)
    sampled = MASK.astype(int), LENGTHS, LENGTHS < 6, MASK, OLD * MASK
    rollout = algorithms.Rollout(Prompts(ROW_IDS, ROW_IDS >= 0), *sampled)
    metrics, gradient, _ = stepped(algorithms.make_grpo, config, axis_name, rollout, ADVANTAGES)
    assert_as_trl(name, metrics["loss"], gradient)


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "smoothed", "simpo", "orpo"])
def test_pair_losses_in_core(name):
    def loss(logprobs):
        totals, logratios = ((x * MASK).sum(1) for x in (logprobs, logprobs - REF))
        means, mean_logratios = totals / LENGTHS, logratios / LENGTHS
        function, per_row = {
            "sigmoid": (rl.dpo_loss, logratios),
            "ipo": (rl.ipo_loss, mean_logratios),
            "smoothed": (partial(rl.dpo_loss, label_smoothing=0.1), logratios),
            "simpo": (partial(rl.simpo_loss, margin=0.4, label_smoothing=0.1), means),
            "orpo": (rl.odds_ratio_loss, means),
        }[name]
        sft = -totals[:4].sum() / LENGTHS[:4].sum() if name == "orpo" else 0
        return function(per_row[:4], per_row[4:], beta=0.3)[0] + sft

    assert_as_trl(name, *jax.jit(jax.value_and_grad(loss))(LOGPROBS))


def pairs():
    trained = np.pad(MASK, ((0, 0), (1, 0)))
    rows = Sequences(np.concatenate([ROW_IDS, MASK], 1), trained | (np.arange(7) == 0), trained)
    return algorithms.Batch(jax.tree.map(lambda x: np.stack(np.split(x, 2), 1), rows))


@pytest.mark.parametrize(("axis_name", "microbatch"), SPLITS)
@pytest.mark.parametrize("name", PAIR_CASES)
def test_pair_losses_through_the_step(name, axis_name, microbatch):
    config = algorithms.DPOConfig(beta=0.3, max_grad_norm=None, microbatch_size=microbatch, **PAIR_CASES[name])
    metrics, gradient, frozen = stepped(algorithms.make_dpo, config, axis_name, pairs())
    assert_as_trl(name, metrics["loss"], gradient)
    assert (frozen.reference is None) == (name in ("simpo", "orpo"))


def test_a_pair_loss_of_ones_own():
    def ipo(b):
        chosen = (b.chosen_logprobs - b.ref_chosen_logprobs) / b.chosen_lengths
        lead = chosen - (b.rejected_logprobs - b.ref_rejected_logprobs) / b.rejected_lengths
        return (lead - 1 / 0.6) ** 2, {"margin": b.chosen_lengths}

    metrics, gradient, _ = stepped(
        algorithms.make_dpo, algorithms.DPOConfig(loss=ipo, max_grad_norm=None), "d", pairs()
    )
    assert_as_trl("ipo", metrics["loss"], gradient)
    assert metrics["loss/margin"] == LENGTHS[:4].mean()


def test_the_soft_length_penalty():
    assert_allclose(rl.soft_length_penalty(LENGTHS, max_length=6, buffer=3), TRL["length-penalty"], atol=1e-6)
