"""Each way of attending against the plain one: splash in interpret mode, and cuDNN through its stand-in."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax.models.attention import blockwise, cudnn, off_grid, on_grid, self_attention, splash, trial
from rlhfjax.models.attention.blocks import BlockMask
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.layout import Layout
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.mesh import on_mesh
from rlhfjax.parallel.sharding import on_own_heads
from rlhfjax.parallel.shards import by_shard
from tests.pretend import pretend

SPLASH = partial(splash.grid_splash, interpret=True)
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


@pytest.mark.parametrize(("causal", "window"), [(True, 20), (False, None)])
def test_splash_with_padding_on_either_side_and_grouped_queries(causal, window):
    check(results(lambda *x: SPLASH(*x, MASK, causal=causal, window=window)), plain_results(causal, window))


@pytest.mark.parametrize("layout", ["fsdp=2,tensor=2", "tensor=4"])
def test_splash_on_a_mesh(layout):
    def attention(*arrays):
        def on_shard(_, rows):
            return on_own_heads(partial(SPLASH, causal=True, window=None), 2)(*rows)

        return by_shard(on_shard, None, (*arrays, MASK))

    check(results(attention, jit=partial(on_mesh, mesh=make_mesh(layout))), plain_results())


def test_splash_with_a_soft_cap_and_a_window_to_both_sides():
    check(results(lambda *x: SPLASH(*x, MASK, causal=False, window=20, cap=2.0)), plain_results(False, 20, 2.0))


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, 2.0)])
@pytest.mark.parametrize(
    "kernel",
    [blockwise.blockwise_attention, partial(splash.packed_splash, interpret=True), self_attention],
    ids=["blockwise", "splash", "by rows"],
)
def test_a_packed_list_with_shared_prompts_attends_as_its_rows_would_apart(kernel, window, cap, monkeypatch):
    pretend(monkeypatch, "gpu")  # in float32 it has no kernel, and takes three turns of two rows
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


@pytest.mark.parametrize("name", trial.COMPARISONS)
def test_cudnn_gets_what_it_needs_and_none_of_its_padding_is_read(name, monkeypatch):
    pretend(monkeypatch, "gpu")
    assert 0 < trial.COMPARISONS[name](64, jnp.bfloat16) < 0.01


def test_the_backward_pass_takes_cudnns_statistics_from_the_forward_pass(monkeypatch):
    pretend(monkeypatch, "gpu")
    layout, arrays = Layout(MASK), [jnp.ones((MASK.size, 2, 64), jnp.bfloat16)] * 3

    def calls(policy):
        attend = jax.checkpoint(lambda *x: self_attention(*x, layout).sum(), policy=policy)
        traced = jax.jit(jax.value_and_grad(attend, (0, 1, 2))).trace(*arrays)
        return len(re.findall(r"cudnn\$fmhaSoftmax\b", traced.lower(lowering_platforms=("cuda",)).as_text()))

    assert calls(jax.checkpoint_policies.save_only_these_names("attention")) == 1


@pytest.mark.parametrize(
    ("kind", "widest"),
    [
        ("NVIDIA H100 80GB HBM3", 256),
        ("NVIDIA GH200 480GB", 256),
        ("NVIDIA B200", 128),
        ("NVIDIA A100-SXM4-80GB", 128),
        ("NVIDIA GeForce RTX 4090", 128),
        ("NVIDIA RTX 2000 Ada Generation", 128),
        ("NVIDIA GeForce RTX 2080 Ti", 0),
        ("NVIDIA T4G", 0),
        ("Tesla V100-SXM2-16GB", 0),
        ("AMD Instinct MI300X", 0),
    ],
)
def test_each_card_gets_the_heads_that_cudnn_takes_there(kind, widest, monkeypatch):
    pretend(monkeypatch, "gpu", kind)
    assert max(size * cudnn.serves(size, jnp.bfloat16) for size in (64, 128, 256, 512)) == widest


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
