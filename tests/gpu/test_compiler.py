"""Every family and every kind of layout compiles for H100s. Heads and rows are just wide enough to get kernels."""

import json

import jax
import pytest

from rlhfjax.cli import main
from rlhfjax.cli.plan_table import plan_table
from rlhfjax.hub.architectures import ARCHITECTURES
from rlhfjax.plan.counts import collectives_in
from rlhfjax.training import SFTSettings

LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512, "pad_token_id": 0}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 512}
SLIDING = LLAMA | {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = SLIDING | {"global_head_dim": 128, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
T5 = {"d_model": 128, "d_kv": 64, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
FAMILIES = {
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 512},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 64},
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 128},
    "smollm3": LLAMA | {"no_rope_layers": [1, 0]},
    "olmo2": LLAMA,
    "olmo3": SLIDING,
    "phi3": LLAMA,
    "gpt_neox": {name: x for name, x in LLAMA.items() if name not in ("head_dim", "num_key_value_heads")},
    "gemma2": SLIDING,
    "gemma3_text": SLIDING,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": SLIDING
    | {"global_head_dim": 128, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen3_moe": LLAMA | EXPERTS,
    "mixtral": LLAMA | {"num_local_experts": 4},
    "t5": T5 | {"vocab_size": 512},
}
WITHOUT_CUDNN = {"gemma2", "t5"}  # it takes no soft cap, and T5's scores have a learnt bias
SIZES = {"batch_size": 8, "group_size": 2, "max_prompt_tokens": 128, "max_new_tokens": 32, "remat": True}
WIDE = LLAMA | {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
SMALLEST_MATRIX = 512 * 4 * 64


def kernels(program):
    return {x.op.target.removesuffix("$standIn") for x in program.executions()}


def test_no_family_is_left_out():
    """A model with a vision tower runs as its text model does. `test_hybrids.py` has the layers of the last four."""
    policies = {name for name, x in ARCHITECTURES.items() if x.policy and f"{name}_text" not in ARCHITECTURES}
    assert policies == {*FAMILIES, "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_decodes_and_trains(run, family):
    config = FAMILIES[family] | {"model_type": family}
    assert any(x.is_in("decode") for x in run(config, **SIZES).compiled("rollout").executions())
    step = run(config, kind=SFTSettings, batch_size=2, max_length=129, remat=True).compiled("step")
    assert ("__cudnn$fmhaSoftmaxBackward" in kernels(step)) == (family not in WITHOUT_CUDNN)


@pytest.mark.parametrize(
    "mesh", ["data=8", "fsdp=8", "tensor=8", "data=2,fsdp=2,tensor=2", "expert=8", "fsdp=2,expert=2,tensor=2"]
)
def test_a_layout_of_eight_cards_moves_no_weight_for_a_token(run, mesh):
    config = WIDE | (EXPERTS | {"model_type": "qwen3_moe"} if "expert" in mesh else {"model_type": "llama"})
    own = run(config, 8, **SIZES | {"batch_size": 16, "mesh": mesh})
    sent = [op for x in own.compiled("rollout").executions() if x.is_in("decode") for op in collectives_in(x.op)]
    assert bool(sent) == ("tensor" in mesh or "expert" in mesh)
    # The activations of 16 rows are far smaller than any matrix.
    assert [op.result for op in sent if max(x.size for x in op.arrays) >= SMALLEST_MATRIX] == []
    assert "__cudnn$fmhaSoftmaxBackward" in kernels(own.compiled("step"))


@pytest.mark.parametrize("mesh", ["fsdp=8", "fsdp=4,tensor=2"])
def test_the_weights_for_decoding_are_gathered_once_as_the_plan_takes_them_to_be(run, mesh):
    prepare, weights = run(
        WIDE | {"model_type": "llama"}, 8, **SIZES | {"batch_size": 16, "mesh": mesh}
    ).programs.phases["for_decoding"]
    shardings = jax.tree.leaves(prepare.lower(*weights).compile().output_shardings)
    assert shardings and [x.spec for x in shardings if "fsdp" in x.spec] == []


def test_the_command_plans_two_hosts_and_saves_every_program(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": "llama"}))
    flags = f"--model {tmp_path} --topology h100:16 --batch-size 32 --max-prompt-tokens 128 --max-new-tokens 32"
    flags += " --group-size 2 --dtype bfloat16"
    assert main(f"plan grpo {flags} --propose --json --save-hlo {tmp_path}/saved".split()) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["chips"], plan["hosts"]["count"], plan["estimates"]["chip"]) == (16, 2, "h100")
    saved = {path.name.split(".")[1] for path in tmp_path.glob("saved.*.hlo")}
    assert saved == {"for_decoding", "prefill", "admit", "rollout", "reference", "step"}
    assert 1 <= plan["flops"] / plan["needed_flops"] < 2
    assert all(words in plan_table(plan) for words in ("not measured", "launches in a token", plan["proposal"]))
