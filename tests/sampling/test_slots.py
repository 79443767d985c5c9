"""Slots, compaction and shared prompts against plain passes, and what they save."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from rlhfjax.models import Prompts, Sampling, generate
from rlhfjax.sampling.slots import Capacity, SlotFunctions, Weights
from tests.tiny import as_for_long_rows, full_logits, loaded, plain_policy, ragged_prompts, tiny_gpt2, windowed_llama

ROWS, T = 24, 12
KEYS = jax.random.split(jax.random.key(0), ROWS)
SAMPLING = Sampling(max_new_tokens=T, stop_tokens=tuple(range(30)))


@pytest.mark.parametrize(
    ("family", "group", "slots", "halvings"),
    [
        pytest.param("gpt2", 4, None, 1, marks=pytest.mark.slow),
        ("gpt2", 1, 5, 1),
        ("llama", 4, 9, 2),
        pytest.param("t5", 4, 8, 1, marks=pytest.mark.slow),
        pytest.param("window", 4, 3, 1, marks=pytest.mark.slow),
        ("window", 4, None, 1),
    ],
)
def test_any_schedule_draws_the_tokens_of_a_plain_pass_over_each_row_alone(family, group, slots, halvings, tiny_family):
    policy, params = windowed_llama() if family == "window" else loaded(tiny_family(family))
    prompts = ragged_prompts(ROWS // group, 9, 320).repeated(group).replace(limits=(np.arange(ROWS) * 5) % 17)
    plain = generate(plain_policy(policy), params, KEYS, prompts, SAMPLING)
    with as_for_long_rows(halvings):
        out = jax.device_get(generate(policy, params, KEYS, prompts, SAMPLING, group, slots))
    assert {0, 1, T} < set(out.lengths.tolist())
    for name in ("tokens", "lengths", "ended", "mask"):
        assert_array_equal(getattr(out, name), getattr(plain, name))
    assert_allclose(out.entropy, plain.entropy, atol=2e-5)
    for row, length in enumerate(out.lengths):
        prompt, response = np.asarray(prompts.tokens)[row][prompts.mask[row]].tolist(), out.tokens[row, :length]
        logits = full_logits(policy, params, [*prompt, *response], len(prompt))[len(prompt) - 1 : -1]
        assert_allclose(out.logprobs[row, :length], log_softmax(logits, -1)[np.arange(length), response], atol=2e-5)


def decoded_rows(limits, slots=None):
    """The rows of each call of the model in the token loop, and the tokens."""
    (policy, params), calls = tiny_gpt2(), []

    def counted(params, hidden):
        jax.debug.callback(lambda: calls.append(len(hidden)))
        return policy.logits(params, hidden)

    prompts = ragged_prompts(len(limits)).replace(limits=np.array(limits))
    sampling, keys = Sampling(max_new_tokens=T, ignore_eos=True), KEYS[: len(limits)]
    with as_for_long_rows():
        out = generate(dataclasses.replace(policy, logits=counted), params, keys, prompts, sampling, 1, slots)
    tokens = np.asarray(out.tokens)
    jax.effects_barrier()
    return sorted(calls, reverse=True), tokens


def test_finished_rows_leave_the_loop_or_give_their_slots_to_waiting_ones():
    limits = [12, 2, 2, 2, 6, 2, 6, 2]
    calls, tokens = decoded_rows(limits)
    assert calls == [8] * 2 + [4] * 4 + [2] * 6
    calls, refilled = decoded_rows(limits, slots=2)
    assert max(calls) == 2 and sum(calls) == sum(limits)
    assert_array_equal(refilled, tokens)


def test_the_cache_holds_a_groups_prompt_once_and_no_more_than_the_window():
    policy, params = windowed_llama()
    functions = SlotFunctions(policy, Sampling(max_new_tokens=40))
    cache = jax.eval_shape(lambda: functions.empty(Weights(params), Capacity.of(8, 4, None, 9), 9)).cache
    assert cache.layers[0].prompt[0].shape == (2, 2, 6, 4)
    assert cache.layers[0].response[0].shape == (8, 2, 6, 4)


@pytest.mark.parametrize("family", ["window", "gpt2", "t5", "own cache", "qwen3_moe", "gemma3_text"])
def test_each_row_reads_any_number_of_tokens_as_a_plain_pass_would(family, tiny_family):
    """The widest pass is longer than a sliding layer's whole cache."""
    policy, params = windowed_llama() if family in ("window", "own cache") else loaded(tiny_family(family))
    functions = SlotFunctions(plain_policy(policy) if family == "own cache" else policy, Sampling(max_new_tokens=20))
    prompts, weights, random = np.array([[1, 2, 3], [4, 5, 6], [0, 7, 8]]), Weights(params), np.random.default_rng(0)
    rows, extend = [[1, 2, 3], [4, 5, 6], [7, 8]], jax.jit(functions.extend)
    with as_for_long_rows():
        slots, _ = jax.jit(functions.prefill, static_argnums=2)(weights, Prompts(prompts, prompts > 0), 20)
        for counts in np.array([[11, 0, 3], [1, 2, 0], [5, 11, 9]]):
            tokens = random.integers(1, 300, (3, 11))
            slots, _ = extend(weights, slots, tokens, counts)
            rows = [[*row, *new[:count]] for row, new, count in zip(rows, tokens, counts, strict=True)]
            expected = [full_logits(policy, params, row, start)[-1] for row, start in zip(rows, (3, 3, 2), strict=True)]
            assert_allclose(policy.logits(params, slots.hidden), expected, atol=2e-5)
