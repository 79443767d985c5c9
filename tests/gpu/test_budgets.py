"""What GRPO may cost on one H100 at Qwen2.5-1.5B's shape.

Each figure is compiled with two layers and with three, and carried on in a line to the model's 28. With two alone,
the logits would outweigh the layers.
"""

import json
from pathlib import Path

import pytest

from rlhfjax.plan.chips import CHIPS
from rlhfjax.plan.estimates import estimate

QWEN = json.loads((Path(__file__).parents[2] / "scripts/pods/shapes/qwen-2.5-1.5b/config.json").read_text())
SIZES = {"batch_size": 256, "microbatch_size": 32, "max_prompt_tokens": 512, "max_new_tokens": 1024, "remat": True}
LAYERS = QWEN["num_hidden_layers"]
LOGIT_BYTES = 4 * SIZES["batch_size"] * QWEN["vocab_size"]
OUTPUT_BYTES = 2 * SIZES["batch_size"] * LAYERS * (3 * 1536 + 2 * 256 + 2 * 8960)


def at_full_depth(run, phase, figures, **options):
    def with_layers(layers):
        own = run(QWEN | {"num_hidden_layers": layers}, **SIZES, **options)
        needs = own.programs.decode, own.programs.update
        return estimate({phase: own.compiled(phase)}, *needs, CHIPS["h100"], 1)[figures]

    two, three = with_layers(2), with_layers(3)
    return {name: x + (LAYERS - 2) * (three[name] - x) for name, x in two.items() if isinstance(x, int | float)}


@pytest.mark.parametrize(
    ("options", "own_launches", "own_bytes"),
    [
        pytest.param({}, 0, 0, id="plain"),
        # Its threshold takes a search, with a few kernels and one pass over the logits at each turn.
        pytest.param({"top_p": 0.95}, 100, 32 * LOGIT_BYTES, id="top-p"),
        # Each of a layer's seven matrices has two thin products beside it, whose result is written and then added.
        pytest.param({"lora_rank": 16}, 2 * 7 * LAYERS, 4 * OUTPUT_BYTES, id="lora"),
    ],
)
def test_a_decoded_token(run, options, own_launches, own_bytes):
    token = at_full_depth(run, "rollout", "decode", **options)
    assert token["needed_bytes"] == pytest.approx(7.3e9, rel=0.01)  # 1.54e9 weights, and 147,000 tokens of 28 KiB
    most = {"host_waits": 0, "launches": 25 * LAYERS + 100 + own_launches, "hbm_bytes": 1.6 * 7.3e9 + own_bytes}
    assert {name: token[name] for name in most if token[name] > most[name]} == {}, f"The budgets are {most}."
    assert token["hbm_bytes"] > 0.95 * token["needed_bytes"] and token["launches"] > 5 * LAYERS


def test_the_update(run):
    update = at_full_depth(run, "step", "update")
    # A group's prompt passes the layers once, and logits are made only for responses.
    in_layers, tokens = LAYERS * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960), 32 * 512 + 256 * 1024
    needed = 6 * (in_layers * tokens + 1536 * QWEN["vocab_size"] * 256 * 1024)
    assert 1 < update["product_flops"] / needed < 1.5  # remat adds a third
    assert 0 < update["other_bytes"] <= 5e12
