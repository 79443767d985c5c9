"""The accelerators' attention against the plain one: splash in interpret mode, and cuDNN's arguments through XLA."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rlhfjax.models import fused_attention
from rlhfjax.models.attention import Sight, attend
from rlhfjax.models.sharding import by_shard
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.mesh import on_mesh

SPLASH, CUDNN = partial(fused_attention.splash, interpret=True), partial(fused_attention.cudnn, implementation="xla")
WIDTH = 135
MASK = (np.arange(WIDTH) >= np.array([[0], [30], [0], [134]])) & (
    np.arange(WIDTH) < np.array([[135], [120], [9], [135]])
)
ARRAYS = [
    np.random.default_rng(i).normal(size=(4, heads, WIDTH, 64)).astype(np.float32) for i, heads in enumerate((4, 2, 2))
]


def results(attention):
    """The output at real tokens, and the gradients."""

    def at_real_tokens(*arrays):
        return attention(*arrays).reshape(4, WIDTH, -1) * MASK[..., None]

    output, backward = jax.vjp(at_real_tokens, *ARRAYS)
    return output, *backward(jax.numpy.cos(output))


def check(fused, sight):
    for found, expected in zip(fused, jax.jit(lambda: results(partial(attend, sight=sight)))(), strict=True):
        assert_allclose(found, expected, atol=3e-5)


@pytest.mark.parametrize("kernel", [SPLASH, CUDNN], ids=["splash", "cudnn"])
@pytest.mark.parametrize(("causal", "window"), [(True, 20), (False, None)])
def test_values_and_gradients_with_padding_on_either_side_and_grouped_queries(kernel, causal, window):
    fused = jax.jit(lambda: results(lambda *x: kernel(*x, MASK, causal=causal, window=window).swapaxes(1, 2)))()
    check(fused, Sight(MASK, causal=causal, window=window))


def test_splash_on_a_mesh():
    def attention(*arrays):
        kernel = fused_attention.on_own_heads(partial(SPLASH, causal=True, window=None), 2)
        return by_shard(lambda rows: kernel(*rows), (*arrays, MASK)).swapaxes(1, 2)

    check(on_mesh(lambda: results(attention), make_mesh("fsdp=2,tensor=2"))(), Sight(MASK))
