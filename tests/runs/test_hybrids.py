"""Whole runs of Qwen 3.5 and gpt-oss."""

import pytest

from rlhfjax import training
from rlhfjax.hub import load_policy
from tests.agents.users_agents import forking
from tests.hybrids import harmony_tokenizer, save_random_model
from tests.tasks.chat import chat_tokenizer
from tests.tiny import flat

pytestmark = pytest.mark.slow


class Again:
    def step(self, reply):
        return None if len(reply) % 5 == 0 else " is" * (1 + len(reply) % 3), len(reply)


def test_episodes_that_outnumber_their_slots_are_trained_as_they_were_sampled(tmp_path):
    """Each of the two shards has two slots, so states are swapped out and in while their episodes wait."""
    options = {"model": save_random_model(tmp_path / "model", "qwen3_5_moe"), "out": tmp_path / "run", "lora_rank": 2}
    options |= {"data": [{"prompt": "It" + " is" * i} for i in range(4)], "environment": Again, "learning_rate": 0.01}
    options |= {"max_new_tokens": 20, "max_turn_tokens": 3, "batch_size": 16, "group_size": 4, "rollout_slots": 4}
    lines = training.train_grpo(training.GRPOSettings(steps=2, mesh="fsdp=2,tensor=2", **options))
    assert lines[0]["kl"] == 0 and lines[1]["kl"] != 0 and lines[0]["turns"] > 2
    assert all(line["start_ratio_error"] < 1e-5 and line["router_disagreement"] == 0 for line in lines)
    before, after = (load_policy(tmp_path / name)[1]["blocks"] for name in ("model", "run"))
    changed = {name for name in before if (flat(before[name]) != flat(after[name])).any()}
    assert changed == {name for name in before if "kernel" in before[name]}
    assert changed > {"qkv", "delta_gate", "write", "decay", "delta_out"}


@pytest.mark.parametrize(("family", "tokenizer"), [("qwen3_5_text", chat_tokenizer), ("gpt_oss", harmony_tokenizer)])
def test_an_agent_that_forks_is_trained_as_it_was_sampled(family, tokenizer, tmp_path, one_device):
    options = {"model": save_random_model(tmp_path / "model", family, tokenizer()), "out": tmp_path / "run"}
    options |= {"data": [{"question": " the film"}], "agent": forking, "max_prompt_tokens": 64, "max_new_tokens": 64}
    [line] = training.train_grpo(training.GRPOSettings(steps=1, batch_size=4, group_size=4, rollout_slots=2, **options))
    assert (line["calls"], line["sequences"], line["continued"], line["failed"]) == (6, 5, 1, 0)
    assert line["start_ratio_error"] < 1e-5 and line["grad_norm"] > 0
