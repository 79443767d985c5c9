import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from rlhfjax.errors import UserError
from rlhfjax.hub import export, export_model, files, load_classifier, load_policy
from rlhfjax.hub.architectures.rope import rope_of
from rlhfjax.models.quantization import dequantize
from tests.tiny import edit_json, flat


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_an_export_loads_again_with_its_value_head_beside_it(tiny_model, tmp_path):
    model, params = load_policy(tiny_model)
    export_model(tmp_path, model, params, {"kernel": jnp.arange(16.0), "bias": jnp.float32(2)})
    assert_array_equal(flat(load_policy(tmp_path)[1]), flat(params))
    head = load_file(tmp_path / "value_head.safetensors")
    assert (head["weight"].tolist(), head["bias"].tolist()) == ([list(range(16))], [2])


def test_shards_in_bfloat16_without_the_prefix(tiny_model, folder):
    tensors = {
        k.removeprefix("transformer."): v.astype(jnp.bfloat16) for k, v in load_file(folder / files.WEIGHTS).items()
    }
    (folder / files.WEIGHTS).unlink()
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == file}, folder / file)
    (folder / files.WEIGHTS_INDEX).write_text(json.dumps({"weight_map": homes}))
    loaded = flat(load_policy(folder)[1])
    assert loaded.dtype == np.float32
    narrow = load_policy(folder, storage="checkpoint")[1]["block_0"]["up"]
    assert narrow["codes"].dtype.itemsize == 2
    assert_array_equal(dequantize(narrow), load_policy(folder)[1]["block_0"]["up"]["kernel"])
    assert_array_equal(loaded, flat(load_policy(tiny_model)[1]).astype(jnp.bfloat16).astype(np.float32))


def test_every_eos_of_the_generation_config_ends_a_response(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[0, 7], top_k=1)
    assert load_policy(folder)[0].network.eos_tokens == (0, 7)


def test_a_base_model_is_refused_as_a_reward(tiny_model):
    with pytest.raises(UserError, match="no trained classification head"):
        load_classifier(tiny_model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "config.json", model_type="mamba"), "architecture 'mamba'. Supported: gpt2"),
        (lambda f: edit_json(f / "config.json", model_type="bert"), "cannot generate text"),
        (lambda f: edit_json(f / "config.json", n_layer=2), "lacks the weight transformer.h.1"),
        (lambda f: edit_json(f / "config.json", n_layer=0), "gives the model 0 layers"),
        (lambda f: edit_json(f / "config.json", n_head=3), "3 heads do not divide"),
        (lambda f: edit_json(f / "config.json", n_embd="16"), "Cannot read .*config.json"),
        (lambda f: edit_json(f / "config.json", architectures=["GPT2ForSequenceClassification"]), "is a classifier"),
        (lambda f: edit_json(f / "tokenizer.json", model={"type": "New"}), "Cannot read the tokenizer"),
        (lambda f: edit_json(f / "config.json", n_inner=8), "config.json implies"),
        (lambda f: edit_json(f / "config.json", scale_attn_by_inverse_layer_idx=True), "not supported"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda f: (f / files.WEIGHTS).write_bytes(b"cut short"), "Cannot read .*safetensors"),
        (lambda f: (f / files.WEIGHTS).unlink(), "safetensors only"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        (shutil.rmtree, "holds no config.json"),
    ],
)
def test_a_damaged_or_unknown_model_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        load_policy(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "xielu"}, "activation 'xielu'"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block=True"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ({"model_type": "deberta-v2"}, "relative_attention=False"),
        ({"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "3 key heads"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tiny_family, tmp_path, changes, message):
    folder = shutil.copytree(tiny_family("llama"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_policy(folder)


def test_more_layers_than_the_config_says_are_refused(tiny_family, tmp_path):
    folder = shutil.copytree(tiny_family("llama"), tmp_path / "model")
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(UserError, match=r"more layers than config\.json says"):
        load_policy(folder)


def test_a_tensor_that_the_config_does_not_explain_is_refused(tiny_family, tmp_path):
    weights = shutil.copytree(tiny_family("llama"), tmp_path / "model") / files.WEIGHTS
    save_file(load_file(weights) | {"model.layers.0.self_attn.sinks": np.zeros(4, np.float32)}, weights)
    with pytest.raises(UserError, match=r"holds layers\.0\.self_attn\.sinks"):
        load_policy(weights.parent)


def test_a_tied_embedding_may_stand_under_another_of_its_names(tiny_family, tmp_path):
    weights = shutil.copytree(tiny_family("t5"), tmp_path / "model") / files.WEIGHTS
    save_file({name.replace("shared", "decoder.embed_tokens"): x for name, x in load_file(weights).items()}, weights)
    assert_array_equal(flat(load_policy(weights.parent)[1]), flat(load_policy(tiny_family("t5"))[1]))


def test_a_large_model_is_exported_in_shards(tiny_model, folder, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 4000)
    model, params = load_policy(tiny_model)
    export_model(folder, model, doubled := jax.tree.map(lambda x: 2 * x, params))
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_array_equal(flat(load_policy(folder)[1]), flat(doubled))


def test_a_name_that_the_hub_does_not_know(monkeypatch):
    def not_found(*_, **__):
        raise OSError("404 Client Error\nThe line that matters")

    monkeypatch.setattr(files, "snapshot_download", not_found)
    with pytest.raises(UserError, match=r"someone/nothing is not a folder.*404 Client Error The line that matters$"):
        load_policy("someone/nothing")


def test_gemmas_image_token_stays_text_where_the_model_does_not_embed_it(tiny_family, tmp_path):
    folder = shutil.copytree(tiny_family("llama"), tmp_path / "model")
    tokenizer = load_policy(folder)[0].tokenizer
    as_text = tokenizer.encode("a<image_soft_token>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(folder)
    model, params = load_policy(folder)
    assert model.tokenizer.encode("a<image_soft_token>") == as_text
    export_model(tmp_path / "out", model, params)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_yarn_lengthens_the_context(tiny_family, tmp_path):
    folder = shutil.copytree(tiny_family("llama"), tmp_path / "model")
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    edit_json(folder / "config.json", max_position_embeddings=32, rope_parameters=yarn)
    assert load_policy(folder)[0].network.max_positions == 128


@pytest.mark.parametrize(
    ("given", "scale"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.138629),  # as in DeepSeek-R1-0528-Qwen3-8B
        ({"finetuned": True, "extrapolation_factor": 2}, 1.138629),
        ({"mscale": 2.0}, 1.138629),
        ({"mscale": 2.0, "mscale_all_dim": 1.0}, 1.121751),
        ({"mscale": 2.0, "mscale_all_dim": 1.0, "attention_factor": 1.3}, 1.3),
    ],
)
def test_yarn_is_scaled_as_in_transformers(given, scale):
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
    assert rope_of(yarn | given, 128, 131072) == (rope_of(yarn, 128, 131072).frequencies, pytest.approx(scale))


def test_an_option_of_another_type_of_rope_changes_nothing():
    plain = {"rope_type": "default", "rope_theta": 1e4}
    assert rope_of(plain | {"factor": 8.0, "attention_factor": 2.0}, 8, 64) == rope_of(plain, 8, 64)
