"""Each way of attending against the plain one: splash in interpret mode, and cuDNN's arguments through XLA."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax.models.attention import blockwise, fused, off_grid, on_grid, splash
from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.layout import Layout
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.mesh import on_mesh
from rlhfjax.parallel.shards import by_shard

SPLASH, CUDNN = partial(splash.grid_splash, interpret=True), partial(fused.cudnn, implementation="xla")
packed_layout = jax.jit(Layout.packed, static_argnums=1)
WIDTH = 135
COLUMNS = np.arange(WIDTH)
MASK = (np.array([[0], [30], [0], [134]]) <= COLUMNS) & (np.array([[135], [120], [9], [135]]) > COLUMNS)
ARRAYS = [
    np.random.default_rng(i).normal(size=(4, heads, WIDTH, 64)).astype(np.float32) for i, heads in enumerate((4, 2, 2))
]


def results(attention, arrays=ARRAYS, real=MASK[:, None, :, None], jit=jax.jit):
    """The output at real tokens, and the gradients. The arrays are arguments, or XLA would fold them as it compiles."""

    def with_gradients(*arrays):
        output, backward = jax.vjp(lambda *x: attention(*x) * real, *arrays)
        return output, *backward(jax.numpy.cos(output))

    return jit(with_gradients)(*arrays)


@cache
def plain_results(causal=True, window=None, cap=None):
    return results(partial(plain_attention, mask=AttentionMask(MASK, causal=causal, window=window), cap=cap))


def check(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, atol=3e-5)


@pytest.mark.parametrize("kernel", [SPLASH, CUDNN], ids=["splash", "cudnn"])
@pytest.mark.parametrize(("causal", "window"), [(True, 20), (False, None)])
def test_values_and_gradients_with_padding_on_either_side_and_grouped_queries(kernel, causal, window):
    check(results(lambda *x: kernel(*x, MASK, causal=causal, window=window)), plain_results(causal, window))


def test_splash_on_a_mesh():
    def attention(*arrays):
        def on_shard(_, rows):
            return fused.on_own_heads(SPLASH, 2)(*rows, causal=True, window=None)

        return by_shard(on_shard, None, (*arrays, MASK))

    check(results(attention, jit=partial(on_mesh, mesh=make_mesh("fsdp=2,tensor=2"))), plain_results())


def test_splash_with_a_soft_cap_and_a_window_to_both_sides():
    check(results(lambda *x: SPLASH(*x, MASK, causal=False, window=20, cap=2.0)), plain_results(False, 20, 2.0))


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, 2.0)])
@pytest.mark.parametrize(
    "kernel",
    [blockwise.blockwise_attention, partial(splash.packed_splash, interpret=True)],
    ids=["blockwise", "splash"],
)
def test_a_packed_list_with_shared_prompts_attends_as_its_rows_would_apart(kernel, window, cap):
    mask = (np.array([[5], [5], [5], [60], [60], [0]]) <= COLUMNS) & (
        np.array([[135], [71], [100], [70], [130], [0]]) > COLUMNS
    )
    layout, tokens = packed_layout(mask, 250, np.array([0, 70, 70, 0, 70, 0])), 130 + 1 + 30 + 10 + 60
    arrays = [np.random.default_rng(i).normal(size=(250, n, 64)).astype(np.float32) for i, n in enumerate((4, 2, 2))]
    real = np.arange(250)[:, None] < tokens

    def packed(*x):
        return kernel(*x, layout, window=window, cap=cap).reshape(250, -1)

    def apart(*x):
        grids = (on_grid(y, layout) for y in x)
        return off_grid(plain_attention(*grids, AttentionMask(mask, window=window), cap=cap), layout)

    check(results(packed, arrays, real), results(apart, arrays, real))


def test_a_packed_list_holds_a_shared_prompt_once():
    tokens = np.array([[1, 2, 3, 0], [1, 2, 4, 5], [6, 7, 0, 0]])
    layout = packed_layout(tokens > 0, 8, np.array([0, 2, 0]))
    assert layout.ids(tokens)[:7].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert layout.positions()[:7].tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert layout.packing.ends.tolist() == [5, 5, 3, 5, 5, 7, 7, 8]
    assert_array_equal(layout.unflatten(layout.ids(tokens).astype(float)) * (tokens > 0), tokens)


@given(st.integers(0, 2**31), st.sampled_from([None, 5]))
def test_a_packs_blocks_are_classed_rightly_and_few_are_seen(seed, window):
    random, width = np.random.default_rng(seed), 24
    repeats = np.append(False, random.random(9) < 0.7)
    prompts = random.integers(1, 13, 10)[np.cumsum(~repeats) - 1]
    mask = (np.arange(width) >= 12 - prompts[:, None]) & (np.arange(width) < 12 + random.integers(0, 13, (10, 1)))
    blocks, partly, wholly = jax.device_get(classed_blocks(mask, 12 * repeats, window))
    assert not (blocks.any((2, 3)) & ~partly).any()
    assert blocks[wholly].all()
    assert partly.sum(-1).max() <= splash.most_blocks_seen(width, 4)


@jax.jit(static_argnums=2)
def classed_blocks(mask, shared, window):
    blocks = BlockMask.of(Layout.packed(mask, mask.size, shared), 4, window)
    every = jax.vmap(jax.vmap(blocks.visible))(*np.indices((len(blocks.ends),) * 2))
    return every, blocks.partly_visible(), blocks.wholly_visible()
