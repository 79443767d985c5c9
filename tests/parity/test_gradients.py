"""Logits and gradients against transformers, for the families whose layers have backward passes of their own."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rlhfjax.core.protocols import SharedBudget
from rlhfjax.hub import export_model, load_policy
from tests.parity.common import open_whole, save_random
from tests.parity.test_families import FAMILIES, auto_class

WIDTH, START = 200, 77
COLUMNS = np.arange(WIDTH)
# Three rows share a prompt. No length is a multiple of a chunk, and one is shorter than the convolution.
MASK = (np.array([[6], [6], [6], [75]]) <= COLUMNS) & (np.array([[200], [78], [147], [77]]) > COLUMNS)
TOKENS = np.random.default_rng(0).integers(1, 320, MASK.shape)
TOKENS[1:3, :START] = TOKENS[0, :START]
PACKED = SharedBudget(270, 0)


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("qwen3.5", None),
        ("qwen3.5 moe with vision", PACKED),
        ("qwen3 next", PACKED),
        ("gpt-oss", None),
        ("gpt-oss", PACKED),
    ],
    ids=lambda x: x if isinstance(x, str) else "packed" if x else "padded",
)
def test_a_batch_with_padding_on_both_sides_has_the_gradient_of_its_rows_alone(name, budget, tmp_path):
    theirs = save_random(auto_class(name), *FAMILIES[name], tmp_path / "base")
    model, params = load_policy(tmp_path / "base")
    pulls = np.random.default_rng(1).normal(size=(MASK.sum(), 320)).astype(np.float32)

    def loss(params):
        hidden = model.network.hidden(params, TOKENS, MASK, np.flatnonzero(MASK), START, budget)
        logits = model.network.logits(params, hidden)
        return (logits * pulls).sum(), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    with torch.enable_grad():
        rows = (torch.tensor(row[real][None]) for row, real in zip(TOKENS, MASK, strict=True))
        expected = torch.cat([theirs(input_ids=row, use_cache=False).logits[0] for row in rows])
        (expected * torch.tensor(pulls)).sum().backward()
    assert_allclose(logits, expected.detach(), atol=1e-3, rtol=0)

    export_model(tmp_path / "gradient", model, gradient)  # which gives it transformers' names and shapes
    ours = dict(open_whole(auto_class(name), tmp_path / "gradient").named_parameters())
    for weight_name, weight in theirs.named_parameters():
        if "visual" not in weight_name:
            error = (ours[weight_name] - weight.grad).abs().max() / weight.grad.abs().max()
            assert error < 1e-3, weight_name


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_in_bfloat16_the_logits_stray_no_further_than_transformers_own(name, tmp_path):
    tokens, exact = TOKENS[:1], save_random(auto_class(name), *FAMILIES[name], tmp_path)
    narrow = auto_class(name).from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected, theirs = (x(input_ids=torch.tensor(tokens)).logits[0].float().numpy() for x in (exact, narrow))
    model, params = load_policy(tmp_path, dtype="bfloat16")
    hidden = jax.jit(model.network.hidden)(params, tokens, tokens > 0, COLUMNS, 0, None)
    our_error, their_error = (np.abs(x - expected).mean() for x in (model.network.logits(params, hidden), theirs))
    assert 1e-4 < our_error < their_error
