"""What a run compiles, pads and overlaps, counted and never timed."""

import logging
import re

import datasets
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rlhfjax import algorithms as rl
from rlhfjax.data.batching.buckets import prompt_widths
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.models import Sequences
from rlhfjax.parallel import make_mesh, mesh_algorithm, pmap_algorithm
from rlhfjax.runs import journal, online
from rlhfjax.runs.batches import Batches
from rlhfjax.training import GRPOSettings, train_grpo
from tests.tiny import as_for_long_rows, assert_same_gradient, flat, make_encoder, plain_policy, read_jsonl, recording


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=60), st.integers(1, 64), st.integers(1, 500))
def test_a_few_widths_hold_every_prompt(lengths, prompts, response):
    widths = prompt_widths(np.array(lengths), prompts, response)
    assert widths == sorted(set(widths)) and widths[-1] == max(lengths)
    assert len(widths) <= 2 + np.log2((max(lengths) + response) / (min(lengths) + response))


def grpo_settings(model, out, **changes):
    prompts = ["The film" + " is" * (i % 3) for i in range(15)] + ["It" + " is" * 40]
    sizes = {"steps": 16, "batch_size": 8, "group_size": 4, "max_new_tokens": 6, "shortest_limit": 1} | changes
    data = datasets.Dataset.from_dict({"prompt": prompts})
    return GRPOSettings(model=model, data=data, out=out, reward=lambda _, texts: list(map(len, texts)), **sizes)


@pytest.mark.usefixtures("own_programs")
def test_one_long_prompt_widens_only_its_steps_and_drifting_lengths_compile_nothing(
    tiny_model, tmp_path, caplog, one_device
):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        lines = train_grpo(grpo_settings(tiny_model, tmp_path / "run", microbatch_size=4, rollout_slots=4))
    widths = sorted(line["bucket"] for line in lines)
    assert widths[0] == widths[-3] < 8 and widths[-2] > 40  # each of two epochs draws it once
    assert len({line["response_length"] for line in lines}) > 4
    names = "empty", "prefill", "admit", "decode", "reference_pass", "train_step"
    assert [caplog.text.count(f"Compiling jit({name})") for name in names] == [2] * 6


@pytest.mark.usefixtures("own_programs")
def test_a_resumed_run_finds_every_program_in_the_cache(tiny_model, tmp_path, caplog, one_device):
    """It traces its programs again, after other ones, and gives them a state that was read from a checkpoint."""

    def cache_keys(steps):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "jax._src.compiler"):
            train_grpo(grpo_settings(tiny_model, tmp_path / "run", steps=steps, max_prompt_tokens=2))
        return set(re.findall(r"with key '(jit_[\w-]+)'", caplog.text))

    first, resumed = cache_keys(1), cache_keys(2)
    assert {key.partition("-")[0] for key in resumed} >= {"jit_prefill", "jit_decode", "jit_train_step"}
    assert resumed <= first


def test_the_next_batch_is_made_and_the_last_step_logged_once_the_devices_have_work(
    tiny_model, tmp_path, monkeypatch, one_device
):
    events = []

    def noted(owner, method, name):
        plain = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments: events.append(name) or plain(*arguments))

    for method, name in (("step", "sample"), ("prepare", "prepare")):
        noted(online.OnlineJob, method, name)
    noted(online.Scored, "of", "wait")
    noted(journal.Journal, "record", "log")
    lines = train_grpo(grpo_settings(tiny_model, tmp_path / "run", steps=4, max_prompt_tokens=4))
    assert " ".join(events).split(" sample ")[3:] == ["prepare log wait", "log wait log"]
    assert [line["step"] for line in lines] == [0, 1, 2, 3]


def test_a_step_that_waits_to_be_logged_is_kept_when_the_next_cannot_start(
    tiny_model, tmp_path, monkeypatch, one_device
):
    step = online.OnlineJob.step
    monkeypatch.setattr(
        online.OnlineJob, "step", lambda job, state, *a: step(job, state, *a) if state.step < 2 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        train_grpo(grpo_settings(tiny_model, tmp_path / "run", steps=4, max_prompt_tokens=4))
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 2
    assert (tmp_path / "run/checkpoints/2").is_dir()


def test_slots_that_the_devices_cannot_share_are_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match="--rollout-slots 6 cannot be shared among 4 devices"):
        train_grpo(grpo_settings(tiny_model, tmp_path / "run", rollout_slots=6))


@pytest.mark.parametrize(
    ("name", "family", "layout"),
    [
        pytest.param("dpo", "gpt2", "one", marks=pytest.mark.slow),
        ("kto", "gpt2", "one"),
        pytest.param("dpo", "llama", "fsdp=2,tensor=2", marks=pytest.mark.slow),
        pytest.param("dpo", "t5", "pmap", marks=pytest.mark.slow),
        pytest.param("kto", "llama", "pmap", marks=pytest.mark.slow),
        pytest.param("kto", "t5", "fsdp=4", marks=pytest.mark.slow),
    ],
)
def test_pairs_read_their_prompt_once_for_the_plain_loss_and_gradient(name, family, layout, tiny_family):
    mesh = make_mesh(layout) if "=" in layout else None
    model, params = load_policy(tiny_family(family))
    rows = [
        {"prompt": f"{i}" + " is" * (8 + i % 5), "chosen": " the" * (1 + i % 3), "rejected": " a"} for i in range(16)
    ]
    encoder = make_encoder(name, model.tokenizer, 40, None, name == "kto")
    table = prepare(datasets.Dataset.from_list(rows), encoder, DataOptions())
    groups = {"one": 2, "fsdp=2,tensor=2": 4}.get(layout, 8)
    batch = Batches(table, encoder, 16, groups, 0, mismatch=name == "kto").at(0)
    unshared = batch.sequences.mask.sum() + (batch.mismatched.mask.sum() if name == "kto" else 0)
    assert groups * (batch.joint_budget or batch.sequences.budget).tokens < 0.85 * unshared

    def step(policy, layout, batch):
        make, config = {"dpo": (rl.make_dpo, rl.DPOConfig), "kto": (rl.make_kto, rl.KTOConfig)}[name]
        steps = make(policy, recording(optax.sgd(0.1)), config(microbatch_size=8), "d" if layout == "pmap" else None)
        steps = mesh_algorithm(steps, mesh) if "=" in layout else pmap_algorithm(steps) if layout == "pmap" else steps
        state, _ = steps.init(jax.random.key(0), params)
        state, metrics = steps.train_step(state, rl.Frozen(reference=jax.tree.map(lambda x: 0.9 * x, params)), batch)
        return state.opt_state[0], flat(metrics)

    sides = {name: x.replace(budget=None) for name, x in vars(batch).items() if isinstance(x, Sequences)}
    expected_gradient, expected_metrics = step(
        plain_policy(model.network), "one", batch.replace(**sides, joint_budget=None)
    )
    with as_for_long_rows():
        gradient, metrics = step(model.network, layout, batch)
    assert_same_gradient(expected_gradient, gradient)
    assert_allclose(metrics, expected_metrics, rtol=1e-4, atol=1e-5)
