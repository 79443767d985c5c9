"""What published checkpoints of Qwen 3.5 and gpt-oss have, beyond what transformers writes."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from rlhfjax.errors import UserError
from rlhfjax.hub import export_model, load_policy
from rlhfjax.hub.adapters import target_modules
from rlhfjax.hub.source import Source
from rlhfjax.models import init_lora
from rlhfjax.parallel import make_mesh
from rlhfjax.plan.needs import ModelCounts, Rows
from tests.hybrids import harmony_tokenizer, pack_in_mxfp4, save_random_model
from tests.tiny import edit_json, flat

SHAPES = Path(__file__).parents[2] / "scripts/pods/shapes"


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_an_export_has_the_sources_tensors_and_changes_only_those_of_the_text_model(family, tmp_path):
    folder = save_random_model(tmp_path / "source", family)
    names = "mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight", "model.visual.blocks.0.norm1.bias"
    others = {name: np.arange(i, i + 4).astype(jnp.bfloat16) for i, name in enumerate(names)}
    add_tensors(folder, others)
    model, params = load_policy(folder)
    export_model(tmp_path / "out", model, jax.tree.map(lambda x: np.asarray(x) + 1, params))
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    assert before.keys() == after.keys()
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in after) == (family == "qwen3_5_moe")
    for name, tensor in before.items():
        assert_array_equal(after[name], tensor if name in others else tensor + 1, strict=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"linear_num_value_heads": 3}, "does not divide linear_num_value_heads=3"),
        ({"attn_output_gate": False}, "attn_output_gate=False is not supported"),
        ({"layer_types": ["full_attention"] * 2}, "lacks the weight .*layers.0.self_attn"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantised checkpoints are not supported"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, cause, tmp_path):
    edit_json(save_random_model(tmp_path, "qwen3_5_text") / "config.json", **change)
    with pytest.raises(UserError, match=cause):
        load_policy(tmp_path)


def test_a_lora_target_chooses_attentions_output_or_the_delta_nets(tmp_path):
    params, architecture = load_policy(save_random_model(tmp_path, "qwen3_5_text"))[1], Source(tmp_path).architecture
    for target, stack in (("out_proj", "blocks"), ("o_proj", "blocks_1")):
        modules = target_modules(architecture, params, [target])
        assert init_lora(jax.random.key(0), params, 2, modules=modules).keys() == {stack}


def test_mxfp4_by_its_definition_and_in_parts_on_a_mesh(tmp_path):
    pack_in_mxfp4(folder := save_random_model(tmp_path / "source", "gpt_oss"))
    name, tensors = "model.layers.0.mlp.experts.down_proj", load_file(folder / "model.safetensors")
    tensors[f"{name}_blocks"][3, 5, 0, :2], tensors[f"{name}_scales"][3, 5] = [0xF1, 0x5A], 125
    add_tensors(folder, tensors)
    model, params = load_policy(folder)
    assert params["blocks"]["experts_down"]["kernel"][0, 3, :4, 5].tolist() == [0.5 / 4, -6 / 4, -1 / 4, 3 / 4]
    assert_array_equal(flat(load_policy(folder, mesh=make_mesh("fsdp=2,expert=2"))[1]), flat(params))
    export_model(tmp_path / "out", model, params)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())

    add_tensors(folder, {f"{name}_scales": tensors[f"{name}_scales"].astype(np.float32)})
    with pytest.raises(UserError, match="down_proj are not bytes"):
        load_policy(folder)


def test_a_call_ends_a_turn_of_gpt_oss_though_its_config_does_not_say_so(tmp_path):
    edit_json(save_random_model(tmp_path, "gpt_oss") / "config.json", vocab_size=330)
    tokenizer = harmony_tokenizer()
    assert tokenizer.convert_tokens_to_ids("<|call|>") in Source(tmp_path).eos_tokens(tokenizer)


def counted(shape):
    source = Source(SHAPES / shape)
    config = source.architecture.config(source.config, dtype=jnp.bfloat16)
    assert source.stored_dtype == jnp.bfloat16
    return ModelCounts(config, jax.eval_shape(lambda: source.architecture.init(jax.random.key(0), config)))


def test_the_shapes_have_their_published_sizes_and_a_plan_counts_states_in_the_place_of_keys():
    assert counted("gpt-oss-20b").parameters == pytest.approx(20.91e9, rel=1e-3)
    qwen = counted("qwen-3.5-4b")
    assert qwen.parameters == pytest.approx(4.206e9, rel=1e-3)
    needs = qwen.decode(Rows(8, 100, 50, group=8), make_mesh("fsdp=1", jax.devices()[:1]))
    states, token = 8 * 24 * 32 * 128 * 128 * 4, 8 * 2 * 4 * 256 * 2
    assert needs.cache_bytes == states + token * (100 + 8 * 50)
    assert needs.live_cache_bytes == 2 * states + token * (100 + 8 * 25)
