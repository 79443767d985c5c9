import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from rlhfjax.errors import UserError
from rlhfjax.models import Budget, Sampling, generate, scoring
from tests.tiny import EOS, full_logits, ragged_prompts, tiny_gpt2

ROWS = 16
PROMPTS = ragged_prompts(ROWS)


def sample(prompts=PROMPTS, policy=None, **settings):
    keys = jax.random.split(jax.random.key(0), ROWS)[: len(prompts.tokens)]
    sampling = Sampling(max_new_tokens=10, **settings)
    return jax.device_get(generate(policy or tiny_gpt2(layers=2)[0], tiny_gpt2(layers=2)[1], keys, prompts, sampling))


def rows(responses):
    return [tokens[:length].tolist() for tokens, length in zip(responses.tokens, responses.lengths, strict=True)]


def plain_logits(row, response):
    prompt = PROMPTS.tokens[row][PROMPTS.mask[row]].tolist()
    return full_logits(*tiny_gpt2(layers=2), prompt + response)[len(prompt) - 1 : -1]


def test_cached_decoding_of_ragged_rows_matches_a_full_pass_of_each_alone():
    out = sample(temperature=0.7)
    for row, response in enumerate(rows(out)):
        logits = plain_logits(row, response) / 0.7
        expected = log_softmax(logits, -1)[np.arange(len(response)), response]
        assert_allclose(out.logprobs[row, : len(response)], expected, atol=1e-5)
        assert_allclose(out.entropy[row, : len(response)], entropy(softmax(logits, -1), axis=-1), atol=1e-5)


def test_greedy_takes_the_likeliest_token():
    for row, response in enumerate(rows(sample(temperature=0))):
        assert response == plain_logits(row, response).argmax(-1).tolist()


def test_the_mask_holds_the_eos_and_nothing_after_it_though_padding_has_the_same_id():
    out = sample(temperature=0.7)
    assert (PROMPTS.tokens[PROMPTS.mask] == EOS).any()
    assert 0 < out.ended.sum() < ROWS
    for row, response in enumerate(rows(out)):
        assert EOS not in response[:-1]
        assert out.ended[row] == (response[-1] == EOS)
        assert out.mask[row].tolist() == [True] * len(response) + [False] * (10 - len(response))
    assert (out.tokens[~out.mask] == EOS).all()


def test_stop_tokens_and_limits_only_shorten_the_same_samples():
    limits = np.arange(ROWS) % 12 + 1
    endless = rows(sample(ignore_eos=True))
    assert all(len(row) == 10 for row in endless)
    assert any(EOS in row[:-1] for row in endless)
    for whole, cut, limit in zip(
        endless, rows(sample(PROMPTS.replace(limits=limits), stop_tokens=[3])), limits, strict=True
    ):
        stop = next((i + 1 for i, token in enumerate(whole) if token in (EOS, 3)), 10)
        assert cut == whole[: min(stop, limit)]


def test_a_minimum_length_takes_eos_out_of_the_distribution():
    out = sample(min_new_tokens=4)
    assert out.lengths.min() >= 5
    for row, response in enumerate(rows(out)):
        logits = plain_logits(row, response)
        logits[:4, EOS] = -np.inf
        assert_allclose(out.logprobs[row, :5], log_softmax(logits, -1)[np.arange(5), response[:5]], atol=1e-5)


def test_decoding_stops_once_every_row_has_ended():
    calls = []
    policy = tiny_gpt2(layers=2)[0]

    def counted(*arguments):
        jax.debug.callback(lambda: calls.append(1))
        return policy.decode(*arguments)

    sample(PROMPTS.replace(limits=np.full(ROWS, 3)), dataclasses.replace(policy, decode=counted), ignore_eos=True)
    jax.effects_barrier()
    assert len(calls) == 3


def test_lengths_past_the_models_positions_are_refused():
    with pytest.raises(UserError, match="32 positions"):
        sample(ragged_prompts(ROWS, width=23))


def test_chunks_give_the_same_values_and_gradients(monkeypatch):
    x = np.linspace(0, 1, 22, dtype=np.float32).reshape(11, 2)

    def run():
        def total(w):
            return scoring.map_chunks(lambda x: jnp.exp(w * x).sum(-1), x, 10) @ x[:, 0]

        return jax.jit(jax.value_and_grad(total))(2.0)

    whole = run()
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", 30)
    assert_allclose(run(), whole, rtol=1e-6)


def test_packing_changes_no_hidden_state_and_too_small_a_budget_gives_nan():
    policy, params = tiny_gpt2(layers=2)
    token_indices = np.flatnonzero(PROMPTS.mask)
    hidden = jax.jit(policy.hidden, static_argnums=5)
    padded, packed, short = (
        hidden(params, PROMPTS.tokens, PROMPTS.mask, token_indices, 1, n and Budget(n, 0))
        for n in (None, len(token_indices) + 3, len(token_indices) - 1)
    )
    assert_allclose(packed, padded, atol=1e-5)
    assert_array_equal(np.isnan(short[-1]), True)
