"""Updates of a whole model against those of the optimisers that transformers' Trainer makes."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from rlhfjax.hub import export_model, load_policy
from rlhfjax.recipes.optimizer import OptimizerOptions, make_optimizer


@pytest.mark.parametrize(("ours", "theirs", "decay"), [("adafactor", "adafactor", 0.0), ("adamw", "adamw_torch", 0.5)])
def test_three_updates_of_a_llama(tiny_family, tmp_path, ours, theirs, decay):
    folder, random = tiny_family("llama"), np.random.default_rng(0)
    model, params = load_policy(folder)

    def in_torch(weights):
        """With a value head beside them, which transformers must pass over."""
        export_model(tmp_path / "weights", model, weights, {"kernel": np.zeros(16, "f"), "bias": np.float32(0)})
        return dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "weights").named_parameters())

    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = transformers.TrainingArguments(
        tmp_path, optim=theirs, learning_rate=0.01, weight_decay=decay, report_to=[]
    )
    expected = transformers.Trainer(network, options).create_optimizer()
    optimizer = make_optimizer(OptimizerOptions(optimizer=ours, weight_decay=decay), optax.constant_schedule(0.01))
    state = optimizer.init(params)
    for size in (1, 5, 0.1):
        grads = jax.tree.map(lambda x, size=size: random.normal(0, size, x.shape).astype("f"), params)
        changes, state = jax.jit(optimizer.update)(grads, state, params)
        params = optax.apply_updates(params, changes)
        for name, gradient in in_torch(grads).items():
            network.get_parameter(name).grad = gradient.detach().clone()
        expected.step()
    with torch.no_grad():
        for name, weight in in_torch(params).items():
            assert_allclose(weight.numpy(), network.get_parameter(name).numpy(), atol=1e-6, err_msg=name)
