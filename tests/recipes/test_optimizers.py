"""Weight decay and Adafactor mean what they mean in transformers."""

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose

from rlhfjax.hub import load_policy
from rlhfjax.recipes.optimizer import OptimizerOptions, make_optimizer

RATE = optax.constant_schedule(0.1)


@pytest.mark.parametrize(("family", "optimizer"), [("gpt2", "adamw"), ("llama", "lion"), ("t5", "adamw")])
def test_weight_decay_shrinks_matrices_only(tiny_family, family, optimizer):
    params = jax.device_get(load_policy(tiny_family(family))[1])
    decay = make_optimizer(OptimizerOptions(optimizer=optimizer, weight_decay=0.5), RATE)
    changes = jax.jit(lambda x: decay.update(optax.tree.zeros_like(x), decay.init(x), x)[0])(params)
    for path, weight in flatten_dict(params).items():
        is_matrix = path[-1] == "kernel" or path[0] in ("tokens", "positions", "output")
        assert_allclose(flatten_dict(changes)[path], -0.05 * weight * is_matrix, rtol=1e-6)


def adafactor_changes(gradients):
    """Shazeer and Stern's algorithms 4 and 5 for one tensor, at a fixed rate."""
    rows = columns = squares = 0
    for step, gradient in enumerate(gradients, 1):
        new = step**-0.8
        if gradient.ndim == 2:
            rows = (1 - new) * rows + new * (gradient**2).mean(1)
            columns = (1 - new) * columns + new * (gradient**2).mean(0)
            squares = np.outer(rows, columns) / rows.mean()
        else:
            squares = (1 - new) * squares + new * gradient**2
        change = gradient / np.sqrt(squares)
        yield -0.1 * change / max(1, np.sqrt((change**2).mean()))


def test_adafactor_takes_steps_of_the_rates_size_on_each_layer_apart():
    random = np.random.default_rng(0)
    shapes = {"tokens": (5, 3), "norm": (3,), "blocks": {"kernel": (4, 3, 2), "scale": (4, 3)}}
    params, *gradients = (
        jax.tree.map(
            lambda x, size=size: random.normal(0, size, x).astype("f"), shapes, is_leaf=lambda x: type(x) is tuple
        )
        for size in (0.02, 1, 5, 0.1)
    )
    adafactor = make_optimizer(OptimizerOptions(optimizer="adafactor"), RATE)
    state, found, update = jax.jit(adafactor.init)(params), [], jax.jit(adafactor.update)
    for gradient in gradients:
        changes, state = update(gradient, state, params)
        found.append(flatten_dict(changes))
    for path in found[0]:
        for layer in range(4) if path[0] == "blocks" else [...]:
            expected = adafactor_changes([flatten_dict(x)[path][layer] for x in gradients])
            assert_allclose([np.asarray(x[path])[layer] for x in found], list(expected), rtol=1e-4)
