"""Each way of attending with sinks, against a softmax that has them as one more column."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlhfjax.models import attention
from rlhfjax.models.attention import off_grid, on_grid, self_attention, splash
from rlhfjax.models.layout import Layout
from tests.pretend import pretend

COLUMNS, WINDOW = np.arange(135), 20
MASK = (np.array([[5], [5], [5], [60], [60], [0]]) <= COLUMNS) & (
    np.array([[135], [71], [100], [70], [130], [0]]) > COLUMNS
)
RANDOM = np.random.default_rng(0)
ARRAYS = [RANDOM.normal(size=(250, heads, 64)).astype(jnp.bfloat16).astype(np.float32) for heads in (4, 2, 2)]
SINKS = np.array([-2, 1.5, 3, 5], np.float32)


def with_a_further_column(queries, keys, values, layout, sinks):
    queries, keys, values = (on_grid(x, layout).repeat(4 // x.shape[1], 1) for x in (queries, keys, values))
    distances = COLUMNS[:, None] - COLUMNS
    scores = jnp.where(MASK[:, None, None] & (distances >= 0) & (distances < WINDOW), queries @ keys.mT / 8, -jnp.inf)
    scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1)
    return off_grid(jax.nn.softmax(scores)[..., :-1] @ values, layout)


def results(attend, dtype=jnp.float32):
    def with_gradients(mask, *arrays):
        layout = Layout.packed(mask, 250, jnp.array([0, 70, 70, 0, 70, 0]))

        def at_real_tokens(*x):
            mixed = attend(*(y.astype(dtype) for y in x[:3]), layout, sinks=x[3])
            return jnp.where(layout.copies()[:, None] > 0, mixed, 0).astype(jnp.float32)

        mixed, backward = jax.vjp(at_real_tokens, *arrays)
        return mixed, *backward(jnp.cos(jnp.arange(mixed.size)).reshape(mixed.shape))

    return jax.jit(with_gradients)(MASK, *ARRAYS, SINKS)


expected = cache(partial(results, with_a_further_column))


@pytest.mark.parametrize("way", ["plain", "blockwise", "small grids", "cuDNN", "packed splash", "splash by rows"])
def test_the_result_and_all_four_gradients(way, monkeypatch):
    dtype, tolerance = (jnp.bfloat16, 0.02) if way == "cuDNN" else (jnp.float32, 2e-5)
    if way == "blockwise":
        monkeypatch.setattr(attention, "NARROWEST_BLOCKWISE", 1)
    elif way != "plain":
        pretend(monkeypatch, "tpu" if "splash" in way else "gpu")
        monkeypatch.setattr(splash, "WIDEST_PACKED", 0 if way == "splash by rows" else 256)
        for name in ("packed_splash", "grid_splash"):
            monkeypatch.setattr(splash, name, partial(getattr(splash, name), interpret=True))
    for found, right in zip(results(partial(self_attention, window=WINDOW), dtype), expected(), strict=True):
        assert np.abs(found - right).max() < tolerance * np.abs(right).max()
