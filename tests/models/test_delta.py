"""The gated delta net in each of its forms, against a plain loop over one row's tokens in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax.models.delta import DeltaInputs, DeltaSizes, chunks, delta_net
from rlhfjax.models.layout import Layout

SIZES = DeltaSizes(key_heads=2, group=2, key_size=3, value_size=2, taps=4)
TAPS = np.random.default_rng(0).normal(size=(4, 2, 10)).astype(np.float32)
ROWS, WIDTH, START = 6, 21, 10
of_layout = jax.jit(partial(delta_net, SIZES))


@pytest.fixture(autouse=True, scope="module")
def short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(chunks.LONGEST_CHUNK, "cpu", 8)
        patch.setitem(chunks.MOST_IN_SPAN, "cpu", 3)
        yield


def random_inputs(random, *shape):
    channels, write, decay = random.normal(size=(*shape, 2, 10)), *random.random((2, *shape, 2, 2))
    return DeltaInputs(*(x.astype(np.float32) for x in (channels, write, -(decay**4))))


def plain_loop(inputs):
    """The outputs of one unpadded row, and its last state."""
    state, outputs = np.zeros((2, 2, 3, 2)), []
    padded = np.pad(np.float64(inputs.channels), ((3, 0), (0, 0), (0, 0)))
    for t, (write, log_decay) in enumerate(zip(inputs.write, inputs.log_decay, strict=True)):
        mixed = (TAPS * padded[t : t + 4]).sum(0)
        query, key, values = np.split(mixed / (1 + np.exp(-mixed)), [3, 6], -1)
        query, key = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
        state *= np.exp(log_decay)[..., None, None]
        error = values.reshape(2, 2, 2) - np.einsum("hk,hgkv->hgv", key, state)
        state += np.einsum("hk,hg,hgv->hgkv", key, write, error)
        outputs.append(np.einsum("hk,hgkv->hgv", query, state) / np.sqrt(3))
    return np.reshape(outputs, (-1, 2, 2, 2)), state.reshape(4, 3, 2)


def of_row(inputs, row, real):
    return jax.tree.map(lambda x: x[row][real], inputs)


@jax.jit
def packed(inputs, mask, shared):
    layout = Layout.packed(mask, mask.size - 1, shared)
    return layout.unflatten(delta_net(SIZES, jax.tree.map(layout.flatten, inputs), TAPS, layout, None)[0])


@given(st.integers(0, 2**31))
def test_in_a_pack_each_sequence_starts_anew_or_from_its_shared_prompt(seed):
    random, columns = np.random.default_rng(seed), np.arange(WIDTH)
    repeats = np.append(False, random.random(ROWS - 1) < 0.6)
    first_of_group = np.maximum.accumulate(np.arange(ROWS) * ~repeats)
    starts, ends = random.integers(START + 1, size=ROWS)[first_of_group], random.integers(START, WIDTH, ROWS)
    mask = (columns >= starts[:, None]) & (columns < ends[:, None])
    inputs = random_inputs(random, ROWS, WIDTH)
    for x in inputs:
        x[:, :START] = x[first_of_group, :START]
    outputs = np.asarray(packed(inputs, mask, START * repeats))
    for row, real in enumerate(mask):
        assert_allclose(outputs[row, real], plain_loop(of_row(inputs, row, real))[0], atol=1e-5)


def test_a_prefill_an_observation_and_single_tokens_continue_each_other_and_padding_touches_nothing():
    random, recurrence = np.random.default_rng(0), None
    prompts = np.arange(11) >= np.array([[0], [9], [4]])
    masks = [prompts, np.arange(10) < np.array([[2], [10], [0]]), *np.array([[[1], [0], [1]], [[1], [1], [0]]], bool)]
    pieces, outputs = [random_inputs(random, *mask.shape) for mask in masks], []
    for mask, piece in zip(masks, pieces, strict=True):
        flat = jax.tree.map(
            lambda x, mask=mask: np.where(mask[..., None, None], x, np.nan).reshape(-1, *x.shape[2:]), piece
        )
        output, after = jax.device_get(of_layout(flat, TAPS, Layout(mask), recurrence))
        for old, new in zip(recurrence or (), after, strict=False):
            assert_array_equal(new[~mask.any(-1)], old[~mask.any(-1)])
        recurrence = after
        outputs.append(output.reshape(*mask.shape, 2, 2, 2))
    inputs = jax.tree.map(lambda *x: np.concatenate(x, 1), *pieces)
    for row, real in enumerate(np.concatenate(masks, 1)):
        expected, state = plain_loop(of_row(inputs, row, real))
        assert_allclose(np.concatenate(outputs, 1)[row, real], expected, atol=1e-5)
        assert_allclose(recurrence.state[row], state, atol=1e-5)


@pytest.mark.parametrize("log_decay", [0, -200])
def test_a_long_chunk_of_one_token_stays_exact_with_no_decay_or_a_steep_one(log_decay, monkeypatch):
    monkeypatch.setitem(chunks.LONGEST_CHUNK, "cpu", 128)
    same = np.tile(random_inputs(np.random.default_rng(0), 1).channels, (130, 1, 1))
    inputs = DeltaInputs(same, np.ones((130, 2, 2), np.float32), np.full((130, 2, 2), log_decay, np.float32))
    outputs, _ = of_layout(inputs, TAPS, Layout(np.ones((1, 130), bool)), None)
    assert_allclose(outputs, plain_loop(inputs)[0], atol=1e-5)


def test_the_state_is_float32_in_a_model_of_bfloat16():
    inputs = random_inputs(np.random.default_rng(0), 5)
    narrow = inputs._replace(channels=inputs.channels.astype(jnp.bfloat16))
    _, recurrence = jax.eval_shape(of_layout, narrow, TAPS, Layout(np.ones((1, 5), bool)), None)
    assert (recurrence.state.dtype, recurrence.recent.dtype) == (jnp.float32, jnp.bfloat16)
