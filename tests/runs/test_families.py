"""Whole runs of the families whose layers differ, or have experts."""

import datasets
import pytest
from numpy.testing import assert_array_equal

from rlhfjax import training
from rlhfjax.hub import load_policy
from rlhfjax.parallel import make_mesh
from rlhfjax.plan.measure import make_plan
from tests.tiny import flat

pytestmark = pytest.mark.slow
PAIRS = datasets.Dataset.from_list(
    [{"prompt": "It" + " is" * i, "chosen": " good", "rejected": " a"} for i in range(8)]
)


class Again:
    def step(self, reply):
        return None if len(reply) % 4 == 0 else " is", len(reply)


@pytest.mark.parametrize(("family", "mesh"), [("qwen3_moe", "fsdp=2,expert=2"), ("gemma3_text", "fsdp=4")])
def test_ppo_plays_episodes_on_a_mesh_and_resumes_exactly(family, mesh, tiny_family, tmp_path):
    def train(out, steps):
        options = {"environment": Again, "max_new_tokens": 12, "max_turn_tokens": 3, "batch_size": 8, "ppo_epochs": 1}
        options |= {"model": tiny_family(family), "data": PAIRS.select_columns("prompt"), "learning_rate": 0.01}
        return training.train_ppo(training.PPOSettings(out=tmp_path / out, steps=steps, mesh=mesh, **options))

    lines = train("whole", 2)
    assert lines[0]["kl"] == 0 and lines[0]["turns"] > 1
    assert all(line["start_ratio_error"] < 1e-4 and not line.get("router_disagreement") for line in lines)
    if family == "qwen3_moe":
        train("halves", 1), train("halves", 2)
        assert_array_equal(*(flat(load_policy(tmp_path / name)[1]) for name in ("whole", "halves")))


@pytest.mark.parametrize(
    ("command", "kind", "options"),
    [
        ("dpo", training.DPOSettings, {"lora_rank": 2, "quantize": "nf4", "mesh": "expert=2,tensor=2"}),
        ("reward", training.RewardSettings, {}),
    ],
)
def test_the_offline_commands_train_a_mixture_and_log_its_load(command, kind, options, tiny_family, tmp_path):
    options = options | {"steps": 3, "batch_size": 8, "learning_rate": 0.01, "router_aux_coef": 0.01}
    lines = getattr(training, f"train_{command}")(
        kind(model=tiny_family("qwen3_moe"), data=PAIRS, out=tmp_path, **options)
    )
    assert lines[0]["loss"] == pytest.approx(0.693147 + 0.01 * lines[0]["router_aux_loss"], abs=1e-5)
    assert lines[-1]["loss"] < lines[0]["loss"] and 1 <= lines[0]["expert_load_max"] <= 4


def test_a_plan_counts_a_mixtures_loops_and_only_its_chosen_experts(tiny_family):
    options = {"batch_size": 16, "group_size": 4, "max_prompt_tokens": 16, "max_new_tokens": 16, "reward": len}
    settings = training.GRPOSettings(model=tiny_family("qwen3_moe"), data="", out="", dtype="float32", **options)
    plan = make_plan(settings, make_mesh("expert=2,fsdp=2"), 2**30)
    attention, experts = 2 * 16 * (16 + 8), 2 * 3 * 16 * 8
    assert plan["needed_flops"] == 5 * 2 * 16 * (2 * (attention + experts) * (16 / 4 + 16) + 320 * 16 * 16)
    assert 1 <= plan["flops"] / plan["needed_flops"] < 2
    assert "all-gather while decoding" in plan["phases"]["rollout"]["collectives"]
