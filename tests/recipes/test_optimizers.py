"""Weight decay and Adafactor mean what they mean in transformers; and optimisers of one's own."""

import json
from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose

from rlhfjax import training
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.recipes.optimizer import OptimizerOptions, make_optimizer, make_schedule
from tests.tiny import flat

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


def test_a_warm_up_ratio_counts_updates_and_a_schedule_ends_at_its_floor():
    for schedule, after_a_third in (("cosine", 0.775), ("linear", 0.7)):
        options = OptimizerOptions(learning_rate=1.0, schedule=schedule, min_rate_ratio=0.1, warmup_ratio=0.15)
        rates = make_schedule(options, steps=10, updates_per_step=2)(np.array([0, 1, 2, 3, 3 + 17 / 3, 20]))
        assert_allclose(rates, [0.25, 0.5, 0.75, 1, after_a_third, 0.1], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd", "adam_betas": (0.9, 0.95)}, "sgd has no --adam-betas"),
        ({"optimizer": "lion", "adam_epsilon": 1e-6}, "lion has no --adam-epsilon"),
        ({"adam_betas": (0.9, 1.0)}, "--adam-betas must be two numbers"),
        ({"min_rate_ratio": 0.1}, "needs --schedule linear or cosine"),
        ({"optimizer": optax.sgd(0.1), "warmup_ratio": 0.1}, "warmup_ratio would change nothing"),
        ({"optimizer": lambda: optax.sgd(0.1)}, "learning_rate=schedule. failed"),
        ({"optimizer": lambda learning_rate: None}, "returned None"),
    ],
)
def test_a_setting_that_the_optimiser_would_ignore_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        make_optimizer(OptimizerOptions(**options), RATE)


def test_a_run_takes_an_optax_optimiser_or_a_function_that_makes_one(tiny_model, tmp_path, one_device):
    def weights(out, steps=2, **options):
        rows = [{"text": "It is the"}]
        settings = training.SFTSettings(model=tiny_model, data=rows, out=tmp_path / out, steps=steps, **options)
        return training.train_sft(settings)[-1]["learning_rate"], flat(load_policy(tmp_path / out)[1])

    _, by_name = weights("name", learning_rate=0.01, adam_betas=(0.5, 0.6), adam_epsilon=1e-3)
    rate, by_function = weights("function", learning_rate=0.01, optimizer=partial(optax.adam, b1=0.5, b2=0.6, eps=1e-3))
    weights("made", steps=1, optimizer=optax.adam(0.01, 0.5, 0.6, 1e-3))
    unknown, made = weights("made", optimizer=optax.adam(0.01, 0.5, 0.6, 1e-3))
    assert (rate, unknown) == (pytest.approx(0.01), None)
    assert np.abs(by_name - flat(load_policy(tiny_model)[1])).max() > 0.01
    assert_allclose([by_function, made], [by_name] * 2, atol=1e-6)
    assert json.loads((tmp_path / "made/config.json").read_text())["settings"]["optimizer"] == "<optax>"
