"""A plan's programs take the arguments that those of a real run take."""

from collections import defaultdict

import jax
import pytest

from rlhfjax import training
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel import mesh as meshes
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
    ],
)
def test_the_plan_launches_what_a_run_launches(command, family, options, launched, tiny_family, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "The film is " * 9}] * 8)
    sizes = {"batch_size": 8, "max_prompt_tokens": 8, "max_new_tokens": 4, "ignore_eos": True, "steps": 1}
    kind = {"ppo": training.PPOSettings, "grpo": training.GRPOSettings}[command]
    s = kind(model=tiny_family(family), data=data, out=tmp_path / "run", reward=lengths, **sizes, **options)
    planned = make_programs(s, make_mesh(s.mesh))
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
