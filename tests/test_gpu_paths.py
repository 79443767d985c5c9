"""What a GPU would run, on the CPU, against the plain computation. cuDNN is its stand-in."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlhfjax import algorithms as rl
from rlhfjax.check.models import qwen
from rlhfjax.core.sampling import truncate
from rlhfjax.hub import load_policy
from rlhfjax.learning.packing import plan_packs
from rlhfjax.models import Sampling, Sequences, generate, place_weights, scoring
from rlhfjax.models.attention import cudnn, trial
from rlhfjax.models.networks.llama import init_llama, llama_policy
from rlhfjax.parallel import make_mesh, mesh_algorithm
from tests.pretend import pretend
from tests.tiny import edit_json, flat, ragged_prompts, recording, save_tiny_family, trained_adapter

CONFIG = qwen(2, 4, 64, 1100, dtype=jnp.bfloat16, remat="attention")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def trusted_again():
    yield
    trial.DISTRUSTED.clear()


def weights():
    return jax.device_get(jax.jit(init_llama, static_argnums=1)(jax.random.key(0), CONFIG))


def distance(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))


@pytest.mark.parametrize(
    ("family", "storage"),
    [("qwen3_moe", "float32"), ("gemma3_text", "float32"), ("llama", "int8")]
    + [pytest.param(name, "float32", marks=slow) for name in ("t5", "gpt2")],
)
def test_a_family_samples_as_on_the_cpu(family, storage, tiny_family, monkeypatch):
    def sampled():
        model, params = load_policy(tiny_family(family), storage=storage)
        keys, sampling = jax.random.split(jax.random.key(0), 8), Sampling(max_new_tokens=12, top_p=0.9, top_k=50)
        return generate(model.network, params, keys, ragged_prompts(4, 9, 300).repeated(2), sampling, 2, 4)

    expected = sampled()
    pretend(monkeypatch, "gpu")
    found = sampled()
    assert_array_equal(found.tokens, expected.tokens)
    assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        (None, False),
        pytest.param("fsdp=2,tensor=2", False, marks=slow),
        pytest.param("fsdp=4", True, marks=slow),
        pytest.param("tensor=4", False, marks=slow),
    ],
)
def test_a_step_in_bfloat16_has_the_gradient_of_float32_on_the_cpu(layout, lora, monkeypatch):
    settings = rl.GRPOConfig(max_new_tokens=12, group_size=4, microbatch_size=4, stop_tokens=tuple(range(200)))
    params, scores = weights(), np.arange(16.0) % 3
    # At this width a larger adapter saturates attention, and bfloat16 then loses the gradient on any path.
    given = (trained_adapter(params, deviation=0.05), params) if lora else (params,)
    monkeypatch.setattr(scoring, "LONGEST_CHUNK", 8)
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", 1100)
    with monkeypatch.context() as patch:
        pretend(patch, "gpu")
        grpo, placed = rl.make_grpo(llama_policy(CONFIG), recording(optax.sgd(0.1)), settings), given
        if layout:
            mesh = make_mesh(layout)
            grpo, placed = mesh_algorithm(grpo, mesh), [place_weights(x, mesh) for x in given]
        state, frozen = grpo.init(jax.random.key(0), *placed)
        rollout = jax.device_get(grpo.rollout(state, frozen, ragged_prompts(4, 120, 1100).repeated(4)))
        state, metrics = grpo.train_step(state, frozen, rollout, scores)

    exact = llama_policy(dataclasses.replace(CONFIG, dtype=jnp.float32))
    plain = rl.make_grpo(exact, recording(optax.sgd(0.1)), settings)
    expected, against_float32 = plain.train_step(*plain.init(jax.random.key(0), *given), rollout, scores)
    assert 0 < metrics["start_ratio_error"] < 0.03 and against_float32["start_ratio_error"] < 0.03
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(state.opt_state[0]))
    assert distance(state.opt_state[0], expected.opt_state[0]) < 0.02


def test_an_offline_step_sums_its_microbatches_and_a_skipped_one_changes_nothing(monkeypatch):
    tokens = np.random.default_rng(0).integers(1100, size=(4, 130))
    mask = np.arange(130) < np.array([[130], [7], [64], [100]])
    batch, params = rl.Batch(Sequences(tokens, mask, mask)), weights()

    def step(config, params):
        sft = rl.make_sft(llama_policy(config), recording(optax.adam(0.1)), rl.SFTConfig(microbatch_size=2))
        return sft, *sft.train_step(*sft.init(jax.random.key(0), params), batch)

    _, expected, _ = step(dataclasses.replace(CONFIG, dtype=jnp.float32), params)
    pretend(monkeypatch, "gpu")
    sft, state, _ = step(CONFIG, params)
    assert distance(state.opt_state[0], expected.opt_state[0]) < 0.02

    before = jax.device_get(jax.tree.map(jnp.copy, state))
    unknown = rl.Batch(Sequences(np.where(np.arange(130) == 3, 5000, tokens), mask, mask))
    after, metrics = sft.train_step(state, sft.init(jax.random.key(0), params)[1], unknown)
    assert metrics["skipped"] == 1
    jax.tree.map(assert_array_equal, after.replace(step=before.step), before)


@pytest.mark.parametrize(("top_k", "top_p"), [(1, None), (7, None), (0, 0.9), (40, 0.3), (0, 1e-9)])
def test_several_bits_a_pass_find_the_same_threshold(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, (64, 100)).round(1).astype(np.float32)
    logits[::2, ::3] = -np.inf
    logits -= logits.max(-1, keepdims=True)
    assert_array_equal(*(jax.jit(truncate, static_argnums=(1, 2, 3))(logits, top_k, top_p, bits) for bits in (3, 1)))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("response", [64, 1024, 16384])
def test_a_pack_has_rows_enough_for_short_responses_on_an_accelerator(platform, response, monkeypatch):
    pretend(monkeypatch, platform)
    [shape] = plan_packs(llama_policy(CONFIG), 4096, 16, response, 8, None).shapes
    assert shape.rows * (16 / 8 + response / 8) >= shape.tokens


def sees_ahead(*arrays, causal, window, right=cudnn.over_rows):
    return right(*arrays, causal=False, window=None)


def is_refused(*_, **__):
    raise jax.errors.JaxRuntimeError("INTERNAL: No valid execution plans built.")


@pytest.mark.parametrize(("kernel", "note"), [(None, None), (sees_ahead, "is wrong"), (is_refused, "No valid exec")])
def test_loading_a_model_tries_the_kernel_and_leaves_one_that_is_wrong_or_fails(kernel, note, tmp_path, monkeypatch):
    folder = save_tiny_family(tmp_path, "llama")
    edit_json(folder / "config.json", head_dim=64)
    monkeypatch.setattr("rlhfjax.hub.source.Source.read", lambda *_: None)  # its weights are for narrower heads
    pretend(monkeypatch, "gpu")
    monkeypatch.setattr(cudnn, "over_rows", kernel or cudnn.over_rows)
    monkeypatch.setattr(trial, "COMPARISONS", {"one": trial.COMPARISONS["packed attention"]})
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        load_policy(folder, dtype="bfloat16")
    assert [note in str(x.message) for x in notes if "cuDNN" in str(x.message)] == [True] * bool(note)
    assert cudnn.serves(64, jnp.bfloat16) == (note is None)
    assert trial.COMPARISONS["one"](64, jnp.bfloat16) < 0.01
