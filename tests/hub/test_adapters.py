import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from rlhfjax.errors import UserError
from rlhfjax.hub import export_adapter, export_model, load_policy
from rlhfjax.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tests.tiny import edit_json, flat, full_logits, trained_adapter


@pytest.fixture
def adapter(tiny_family, tmp_path):
    model, params = load_policy(tiny_family("llama"))
    export_adapter(tmp_path, model, trained_adapter(params))
    return tmp_path


@pytest.mark.parametrize(("family", "storage"), [("gpt2", "int8"), ("llama", "nf4"), ("t5", "checkpoint")])
def test_an_adapter_loads_again_and_merges_into_the_base_that_it_was_trained_on(family, storage, tiny_family, tmp_path):
    model, base = load_policy(tiny_family(family), storage=storage)
    params = trained_adapter(base)
    export_adapter(tmp_path / "adapter", model, params)
    export_model(tmp_path / "merged", model, params)
    assert_array_equal(flat(load_policy(tmp_path / "adapter")[1]), flat(params))
    export_adapter(tmp_path / "both", model, params)
    export_model(tmp_path / "both", model, params)
    assert_array_equal(flat(load_policy(tmp_path / "both")[1]), flat(params))
    plain, adapted, merged = (
        full_logits(model.network, weights, [5, 6, 7])
        for weights in (base, params, load_policy(tmp_path / "merged")[1])
    )
    assert np.abs(adapted - plain).max() > 0.1
    assert_allclose(merged, adapted, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True, which is not supported"),
        ({"alpha_pattern": {"q_proj": 4}}, "alpha_pattern"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"bias": "all"}, "bias='all'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 3}, "does not fit its base"),
        ({"r": None}, "Cannot read .*adapter_config.json"),
        ({"base_model_name_or_path": "./gone"}, "needs its base model, but ./gone .* Set base_model_name_or_path"),
    ],
)
def test_what_an_adapter_cannot_mean_here_is_refused_by_name(adapter, changes, message):
    edit_json(adapter / ADAPTER_CONFIG, **changes)
    with pytest.raises(UserError, match=message):
        load_policy(adapter)


def test_an_adapted_embedding_is_not_ignored(adapter):
    extra = {"base_model.model.model.embed_tokens.lora_embedding_A": np.zeros((2, 320), np.float32)}
    save_file(load_file(adapter / ADAPTER_WEIGHTS) | extra, adapter / ADAPTER_WEIGHTS)
    with pytest.raises(UserError, match=r"holds embed_tokens\.lora_embedding_A"):
        load_policy(adapter)


def test_an_adapters_own_template_and_stop_tokens_win(adapter):
    (adapter / "tokenizer.json").unlink()
    (adapter / "chat_template.jinja").write_text("mine")
    (adapter / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    model, _ = load_policy(adapter)
    assert (model.tokenizer.chat_template, model.network.eos_tokens) == ("mine", (0, 7))
