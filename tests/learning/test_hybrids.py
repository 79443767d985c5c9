"""Qwen 3.5 and gpt-oss get the plain computation's tokens and gradient from packs, slots, meshes and a GPU's paths."""

import dataclasses
from functools import cache

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax import algorithms as rl
from rlhfjax.models import place_weights
from rlhfjax.models.delta import chunks
from rlhfjax.parallel import make_mesh, mesh_algorithm
from tests.hybrids import random_model
from tests.pretend import pretend
from tests.tiny import as_for_long_rows, assert_same_gradient, ragged_prompts, recording

GRPO = rl.GRPOConfig(max_new_tokens=10, group_size=4, stop_tokens=tuple(range(40)), no_reference=True)
SCORES = np.random.default_rng(1).normal(size=16).astype(np.float32)
PROMPTS = ragged_prompts(4, 9, 320).repeated(4)


def step(policy, params, layout=None, **changes):
    grpo = rl.make_grpo(policy, recording(optax.sgd(0.1)), dataclasses.replace(GRPO, **changes))
    if layout:
        mesh = make_mesh(layout)
        grpo, params = mesh_algorithm(grpo, mesh), place_weights(params, mesh)
    state, frozen = grpo.init(jax.random.key(0), params)
    rollout = jax.device_get(grpo.rollout(state, frozen, PROMPTS))
    state, metrics = grpo.train_step(state, frozen, rollout, SCORES)
    return rollout, *jax.device_get((state.opt_state[0], metrics))


def on_padded_rows(policy):
    """With no pack and no shared prompt."""
    return dataclasses.replace(policy, hidden=lambda *arguments: policy.hidden(*arguments[:5], None))


@cache
def plain_step(family):
    _, policy, params = random_model(family)
    return step(on_padded_rows(policy), params)


@pytest.mark.parametrize(
    ("family", "platform", "layout"),
    [
        ("qwen3_5_text", "cpu", None),
        ("qwen3_5_text", "gpu", None),
        pytest.param("gpt_oss", "gpu", "expert=2,tensor=2", marks=pytest.mark.slow),
    ],
)
def test_only_rounding_changes(family, platform, layout, monkeypatch):
    expected_rollout, expected_gradient, expected_metrics = plain_step(family)
    pretend(monkeypatch, platform)
    monkeypatch.setitem(chunks.LONGEST_CHUNK, platform, 4)
    _, policy, params = random_model(family)
    with as_for_long_rows(halvings=0):
        rollout, gradient, metrics = step(policy, params, layout, microbatch_size=8, rollout_slots=12)
    assert_array_equal(rollout.tokens, expected_rollout.tokens)
    assert_same_gradient(expected_gradient, gradient)
    assert_allclose(metrics["loss"], expected_metrics["loss"], atol=1e-6)
    assert metrics["start_ratio_error"] < 1e-5 and not metrics.get("router_disagreement")
