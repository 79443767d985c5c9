"""Slots, compaction and shared prompts against plain passes, and what they save."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from rlhfjax.models import Sampling, generate
from rlhfjax.models.networks.llama import LlamaConfig, init_llama, llama_policy
from rlhfjax.models.networks.rope import Rope
from rlhfjax.models.networks.stacks import LayerKind
from tests.tiny import as_for_long_rows, full_logits, loaded, plain_policy, ragged_prompts, tiny_gpt2

ROWS, T = 24, 12
KEYS = jax.random.split(jax.random.key(0), ROWS)
SAMPLING = Sampling(max_new_tokens=T, stop_tokens=tuple(range(30)))


@functools.cache
def windowed_llama():
    sizes = {"hidden_size": 16, "inner_size": 32, "layers": 2, "heads": 4}
    kind = LayerKind(head_size=4, key_heads=2, inner_size=32, rope=Rope((1.0, 0.1)), window=6)
    config = LlamaConfig(vocab_size=320, max_positions=64, kinds=(kind, kind), **sizes)
    params = jax.device_get(jax.jit(init_llama, static_argnums=1)(jax.random.key(0), config))
    return llama_policy(config), jax.tree.map(lambda x: 12 * x if x.shape[-2:] != (2, 16) and x.ndim > 1 else x, params)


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
    assert_allclose(out.hidden, plain.hidden, atol=2e-5)
    for row, length in enumerate(out.lengths):
        prompt, response = np.asarray(prompts.tokens)[row][prompts.mask[row]].tolist(), out.tokens[row, :length]
        logits = full_logits(policy, params, [*prompt, *response], len(prompt))[len(prompt) - 1 : -1]
        assert_allclose(out.logprobs[row, :length], log_softmax(logits, -1)[np.arange(length), response], atol=2e-5)


def decoded_rows(limits, slots=None, hide_cache=False):
    """The rows of each call of the model in the token loop, and the tokens."""
    (policy, params), calls = tiny_gpt2(), []
    policy = plain_policy(policy) if hide_cache else policy

    def counted(params, cache, tokens):
        jax.debug.callback(lambda: calls.append(len(tokens)))
        return policy.decode(params, cache, tokens)

    prompts, sampling = (
        ragged_prompts(len(limits)).replace(limits=np.array(limits)),
        Sampling(max_new_tokens=T, ignore_eos=True),
    )
    with as_for_long_rows():
        out = generate(
            dataclasses.replace(policy, decode=counted), params, KEYS[: len(limits)], prompts, sampling, 1, slots
        )
    tokens = np.asarray(out.tokens)
    jax.effects_barrier()
    return sorted(calls, reverse=True), tokens


def test_finished_rows_leave_the_loop_or_give_their_slots_to_waiting_ones():
    limits = [12, 2, 2, 2, 6, 2, 6, 2]
    calls, tokens = decoded_rows(limits)
    assert calls == [8] + [4] * 4 + [2] * 6
    # While the first row decodes its 11 steps, the others pass through the second slot in 16.
    calls, refilled = decoded_rows(limits, slots=2)
    assert max(calls) == 2 and sum(calls) == sum(limits) - len(limits)
    calls, in_waves = decoded_rows(limits, slots=2, hide_cache=True)
    assert calls == [2] * (11 + 1 + 5 + 5)
    assert_array_equal(refilled, tokens)
    assert_array_equal(in_waves, tokens)


def test_the_cache_holds_a_groups_prompt_once_and_no_more_than_the_window():
    policy, params = windowed_llama()
    prompts = np.ones((2, 9), int)
    cache = jax.eval_shape(lambda: policy.repeat_cache(policy.prefill(params, prompts, prompts > 0, 40)[1], 4))
    assert cache.stacks[0].prompt[0].shape == (2, 2, 2, 6, 4)
    assert cache.stacks[0].response[0].shape == (2, 8, 2, 6, 4)


def test_a_row_can_wait_while_another_takes_given_tokens():
    policy, params = windowed_llama()
    decode, given = jax.jit(policy.decode), np.arange(20, 29)
    prompts = np.array([[1, 2, 3], [4, 5, 6]])
    _, cache = jax.jit(policy.prefill, static_argnums=3)(params, prompts, prompts > 0, 12)
    for token in given:
        cache = decode(params, cache, np.array([token, 99]))[1].rewound(np.array([False, True]))
    logits = policy.logits(params, decode(params, cache, np.array([7, 8]))[0])
    assert_allclose(logits[0], full_logits(policy, params, [1, 2, 3, *given, 7])[-1], atol=2e-5)
    assert_allclose(logits[1], full_logits(policy, params, [4, 5, 6, 8])[-1], atol=2e-5)
