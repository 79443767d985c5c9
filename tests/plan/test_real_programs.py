"""A plan's programs take the arguments that those of a real run take."""

import dataclasses
from collections import defaultdict

import jax
import pytest

from rlhfjax import training
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel import mesh as meshes
from rlhfjax.parallel.split import split_devices
from rlhfjax.plan.programs import make_programs
from rlhfjax.sampling import programs
from tests.tiny import write_jsonl


def lengths(prompts, responses):
    return [float(len(x)) for x in responses]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def described(arguments):
    """An empty array may lie anywhere."""
    return {"structure": jax.tree.structure(arguments)} | {
        jax.tree_util.keystr(path): (x.shape, x.dtype, x.size and x.sharding.shard_shape(x.shape))
        for path, x in jax.tree.leaves_with_path(arguments)
    }


@pytest.fixture
def launched(own_programs, monkeypatch):
    """The arguments of every launch, by the program's name."""
    found, jit_on = defaultdict(list), meshes.jit_on

    def recording(function, mesh, **options):
        jitted = jit_on(function, mesh, **options)
        return lambda *arguments: found[function.__name__].append(described(arguments)) or jitted(*arguments)

    def record():
        for module in (meshes, programs):
            monkeypatch.setattr(module, "jit_on", recording)
        return found

    return record


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "family", "options"),
    [
        ("ppo", "llama", {"mesh": "fsdp=2,tensor=2", "rollout_slots": 4, "top_k": 5, "dtype": "bfloat16"}),
        ("grpo", "qwen3_moe", {"mesh": "fsdp=2,expert=2", "group_size": 2}),
        ("grpo", "llama", {"mesh": "fsdp=2", "sampler_devices": 2, "ratio_mask": (0.5, 5), "score_centering": True}),
    ],
)
def test_the_plan_launches_what_a_run_launches(command, family, options, launched, tiny_family, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "The film is " * 9}] * 8)
    sizes = {"batch_size": 8, "max_prompt_tokens": 8, "max_new_tokens": 4, "ignore_eos": True, "steps": 1}
    kind = {"ppo": training.PPOSettings, "grpo": training.GRPOSettings}[command]
    s = kind(model=tiny_family(family), data=data, out=tmp_path / "run", reward=lengths, **sizes, **options)
    meshes = split_devices(s.mesh, jax.devices(), s.sampler_devices) if s.sampler_devices else [make_mesh(s.mesh)]
    planned = make_programs(dataclasses.replace(s, dtype=s.dtype or "float32"), *meshes)
    found = launched()
    getattr(training, f"train_{command}")(s)
    assert found.keys() - {"empty"} == {function.__name__ for function, _ in planned.phases.values()}
    for name, (function, arguments) in planned.phases.items():
        assert len(found[function.__name__]) == planned.calls.get(name, 1), name
        for real in found[function.__name__]:
            assert real == described(arguments), name


def test_sampling_holds_the_narrow_weights_and_the_slots_and_episodes_add_extend(tiny_family):
    sizes = {"batch_size": 8, "group_size": 2, "max_prompt_tokens": 8, "max_new_tokens": 4, "dtype": "bfloat16"}
    s = training.GRPOSettings(model=tiny_family("llama"), data="", out="", reward=lengths, tools=(add,), **sizes)
    planned = make_programs(s, make_mesh("fsdp=4"))
    assert {name for name, count in planned.calls.items() if not count} == {"extend", "extend_long"}
    extend, arguments = planned.phases["extend"]
    assert jax.tree.structure(extend.eval_shape(*arguments)[0]) == jax.tree.structure(arguments[2])
    # A chip has one prompt and two responses. A token has 2 layers of keys and values, each 2 heads of 4.
    cache, matrices = (8 + 2 * 4) * 2 * 2 * 2 * 4 * 2, 2 * (2 * 16 * (2 * 16 + 2 * 8 + 3 * 32) + 2 * 320 * 16)
    assert cache < planned.sampling_bytes["slots"] < cache + 200
    assert matrices <= planned.sampling_bytes["decoding weights"] < 2 * matrices


def test_overlap_is_charged_for_the_weights_and_slots_that_it_holds(tiny_family):
    sizes = {"batch_size": 8, "group_size": 2, "max_prompt_tokens": 8, "max_new_tokens": 4, "dtype": "bfloat16"}
    s = training.GRPOSettings(model=tiny_family("llama"), data="", out="", reward=lengths, max_staleness=2, **sizes)
    assert make_programs(s, make_mesh("fsdp=4")).held_during("step") == 0  # plain prompts are sampled at once

    s = dataclasses.replace(s, tools=(add,))
    shared, apart = make_programs(s, make_mesh("fsdp=4")), make_programs(s, *split_devices(None, jax.devices(), 2))
    for planned, phase, batches in (
        (shared, "step", 2),
        (shared, "rollout", 3),
        (apart, "rollout", 3),
        (apart, "step", 0),
    ):
        held = planned.sampling_bytes
        in_transit = held["caches in transit"] * (phase == "rollout")
        assert planned.held_during(phase) == batches * (held["decoding weights"] + held["slots"]) + in_transit
