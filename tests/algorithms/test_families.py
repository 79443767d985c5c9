"""No negative KL in any set-up: each family, kind of training and way of sampling, covered pairwise."""

from itertools import combinations

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import log_softmax

from rlhfjax.algorithms import PPOConfig, make_ppo
from rlhfjax.hub import export_adapter, load_policy
from rlhfjax.models import Budget, Prompts, Sequences, generate, init_lora
from rlhfjax.models.sequences import sequence_logprobs
from tests.tiny import EOS, flat, full_logits, ragged_prompts, trained_adapter

FAMILIES, WEIGHTS = ("gpt2", "t5", "llama"), ("full", "lora", "adapter", "nf4")
SAMPLING = {
    "temperature": {"temperature": 0.7},
    "top-k": {"top_k": 20},
    "top-p": {"top_p": 0.6},
    "minimum": {"min_new_tokens": 3},
}
CASES = [(FAMILIES[(i + j) % 3], w, s) for i, w in enumerate(WEIGHTS) for j, s in enumerate(SAMPLING)]
PROMPTS = ragged_prompts(8, width=9, vocab_size=320)


def test_the_cases_cover_every_pair():
    assert len({pair for case in CASES for pair in combinations(case, 2)}) == 3 * 4 + 3 * 4 + 4 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("family", "weights", "sampling"), CASES)
def test_ratio_kl_and_rows_are_right(family, weights, sampling, tiny_family, tmp_path):
    model, params = load_policy(tiny_family(family), storage="nf4" if weights == "nf4" else "float32")
    if weights == "adapter":
        export_adapter(tmp_path, model, trained_adapter(params))
        model, params = load_policy(tmp_path)
    stops = tuple(range(1, 60))  # so that rows end at different lengths
    config = PPOConfig(max_new_tokens=6, ppo_epochs=1, stop_tokens=stops, **SAMPLING[sampling])
    ppo, key = make_ppo(model.network, optax.adam(0.02), config), jax.random.key(0)
    state, frozen = ppo.init(key, params) if weights == "full" else ppo.init(key, init_lora(key, params, 2), params)

    for step in range(3):
        rollout = ppo.rollout(state, frozen, PROMPTS)
        check_rows_alone(model.network, frozen.under(state.params["model"]), rollout, config)
        others = Prompts(*(np.concatenate([x[:2], x[:1:-1]]) for x in (PROMPTS.tokens, PROMPTS.mask)))
        assert_array_equal(ppo.rollout(state, frozen, others).tokens[:2], rollout.tokens[:2])
        state, metrics = ppo.train_step(state, frozen, rollout, np.arange(8))
        assert metrics["start_ratio_error"] < 1e-4
        if step == 0 and sampling == "temperature":
            assert (metrics["kl"], metrics["kl_exact"]) == approx((0, 0), abs=1e-5)
        else:
            assert metrics["kl_exact"] > 1e-3
    if weights != "full":
        assert {path[-1].key for path, _ in jax.tree.leaves_with_path(state.params["model"])} == {
            "lora_down",
            "lora_up",
        }
        assert flat(state.opt_state).size == 2 * flat(state.params).size + 1
        assert all(a is b for a, b in zip(jax.tree.leaves(frozen.base), jax.tree.leaves(params), strict=True))


def check_rows_alone(policy, params, rollout, config):
    """Each row's logprobs are those of a plain pass over that row alone, truncated in numpy."""
    for row, length in enumerate(rollout.lengths.tolist()):
        prompt, response = PROMPTS.tokens[row][PROMPTS.mask[row]].tolist(), np.asarray(rollout.tokens)[row, :length]
        logits = full_logits(policy, params, [*prompt, *response], len(prompt))[len(prompt) - 1 : -1]
        logits[: config.min_new_tokens, [EOS, *config.stop_tokens]] = -np.inf
        probs = np.exp(log_softmax(logits / config.temperature, -1))
        likelier = probs[:, None, :] > probs[:, :, None]
        kept = (likelier.sum(-1) < (config.top_k or np.inf)) & (
            config.top_p == 1 or (likelier @ probs[..., None])[..., 0] < config.top_p
        )
        expected = np.log(probs[np.arange(length), response] / (probs * kept).sum(-1))
        assert_allclose(np.asarray(rollout.logprobs)[row, :length], expected, atol=1e-4)


def test_t5_gives_prompts_of_2_and_9_tokens_the_same_logprobs_together_and_alone(tiny_family):
    model, params = load_policy(tiny_family("t5"))
    keys, tokens = jax.random.split(jax.random.key(0)), np.arange(5, 23).reshape(2, 9)
    mask, sampling = np.arange(9) < np.array([[2], [9]]), PPOConfig(max_new_tokens=5)
    together = generate(model.network, params, keys, Prompts(tokens, mask), sampling)
    alone = generate(model.network, params, keys[:1], Prompts(tokens[:1, :2], mask[:1, :2]), sampling)
    assert_array_equal(alone.tokens[0], together.tokens[0])
    assert_allclose(alone.logprobs[0], together.logprobs[0], atol=1e-5)


@pytest.mark.parametrize("budget", [None, Budget(9, 4)])
def test_t5_trains_its_first_token_though_its_start_token_is_its_padding(tiny_family, budget):
    model, params = load_policy(tiny_family("t5"))
    rows = [([7, EOS], [5, 6, EOS]), ([8, 9, EOS], [EOS])]
    tokens = np.array([[7, EOS, 5, 6, EOS], [8, 9, EOS, EOS, 0]])
    mask = np.arange(5) < np.array([[5], [4]])
    sequences = Sequences(tokens, mask, mask & (np.arange(5) >= np.array([[2], [3]])), budget)
    assert sequences.scored.sum(-1).tolist() == [3, 1]
    expected = [
        log_softmax(full_logits(model.network, params, p + r, len(p))[len(p) - 1 : -1], -1)[np.arange(len(r)), r].sum()
        for p, r in rows
    ]
    assert_allclose(jax.jit(sequence_logprobs, static_argnums=0)(model.network, params, sequences), expected, atol=1e-5)
