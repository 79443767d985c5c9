"""A layer of each kind that Qwen3.5-4B and gpt-oss-20b have, at its real size."""

import json
from pathlib import Path

import pytest

from rlhfjax.plan.chips import CHIPS
from rlhfjax.plan.estimates import estimate
from rlhfjax.plan.measure import compile_phase
from rlhfjax.training import SFTSettings

SHAPES = Path(__file__).parents[2] / "scripts/pods/shapes"
SIZES = {"batch_size": 256, "microbatch_size": 32, "max_prompt_tokens": 512, "max_new_tokens": 1024, "remat": True}


def two_layers(shape):
    """With few logits, which would otherwise outweigh the layers."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    config.get("text_config", config).update(num_hidden_layers=2, full_attention_interval=2, vocab_size=1024)
    return config


@pytest.mark.parametrize(
    ("shape", "options"), [("qwen-3.5-4b", {"mesh": "fsdp=8"}), ("gpt-oss-20b", {"mesh": "expert=8", "lora_rank": 16})]
)
def test_on_eight_cards_a_token_never_waits_for_the_host_and_moves_little_more_than_it_needs(run, shape, options):
    own = run(two_layers(shape), 8, **options, **SIZES)
    needs = own.programs.decode, own.programs.update
    token = estimate({"rollout": own.compiled("rollout")}, *needs, CHIPS["h100"], 8)["decode"]
    assert token["host_waits"] == 0
    assert 0.95 < token["hbm_bytes"] / token["needed_bytes"] < 1.6


def test_prefill_holds_the_experts_buffers_of_one_layer_at_a_time(run):
    def working_bytes(layers):
        config = two_layers("gpt-oss-20b") | {"num_hidden_layers": layers}
        programs = run(config, 8, mesh="expert=8", lora_rank=16, **SIZES).programs
        return compile_phase(*programs.phases["prefill"])[1]

    assert working_bytes(4) < 1.3 * working_bytes(2)


def test_a_step_with_sinks_compiles_with_cudnns_attention(run):
    step = run(two_layers("gpt-oss-20b"), kind=SFTSettings, batch_size=2, max_length=129, remat=True).compiled("step")
    assert any(x.op.target.startswith("__cudnn$fmhaSoftmaxBackward") for x in step.executions())
