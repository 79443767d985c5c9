"""T5, the Llama family and PEFT adapters against transformers and peft on torch."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from numpy.testing import assert_allclose

from rlhfjax.hub import export_adapter, export_model, load_classifier, load_policy
from rlhfjax.models import Sampling, generate
from rlhfjax.training import ClassifierReward, decode_rollout, encode_prompts
from tests.hybrids import pack_in_mxfp4
from tests.parity.common import DEBERTA, MODERNBERT, SIZES, TEXTS, classify, open_whole, save_random
from tests.tiny import decoded_hidden, response_hidden, trained_adapter

NEW_TOKENS = 8
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
DECODER = SIZES | {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32}
T5 = {"vocab_size": 320, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3, "eos_token_id": 0}
T5 |= {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = DECODER | {"sliding_window": 5, "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
OTHER_SCALES = {"attn_factor": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [9.0] * 3}
LONGROPE |= {"rope_theta": 100.0, "partial_rotary_factor": 0.75}
GEMMA = MIXED | {"head_dim": 12, "query_pre_attn_scalar": 5}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "layer_types": [SLIDING, SLIDING, FULL] * 2 + [SLIDING]}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = DECODER | {"sliding_window": 5, "head_dim": 4, "global_head_dim": 8, "layer_types": [SLIDING, FULL]}
GEMMA4 |= {"final_logit_softcapping": 5.0}
GEMMA4_31B = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_E2B = GEMMA4 | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
GEMMA4_E2B |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 320, "use_double_wide_mlp": True}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MIXTURE = DECODER | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
DELTA = "linear_attention"
HYBRID = DECODER | {"head_dim": 16, "layer_types": [DELTA, FULL], "linear_key_head_dim": 6, "linear_value_head_dim": 4}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
HYBRID_MIXTURE = MIXTURE | HYBRID | {"shared_expert_intermediate_size": 12}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
GPT_OSS = DECODER | {"head_dim": 12, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 64, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}}
FAMILIES = {
    "gpt2": ("gpt2", SIZES),
    "llama 2": ("llama", DECODER | {"num_key_value_heads": 4}),
    "llama 3": ("llama", DECODER | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "biased llama": (
        "llama",
        DECODER | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", DECODER | {"sliding_window": 5, "head_dim": 6}),
    "qwen2": ("qwen2", MIXED | {"use_sliding_window": True, "rope_parameters": YARN | OTHER_SCALES}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 12, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3 with vision": (
        "gemma3",
        {"text_config": GEMMA, "vision_config": VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", GEMMA4_E2B),
    "gemma4 with vision": (
        "gemma4",
        {"text_config": GEMMA4_31B | {"hidden_size_per_layer_input": 0}, "vision_config": VISION | {"head_dim": 4}},
    ),
    "gemma4 unified": ("gemma4_unified", {"text_config": GEMMA4_31B}),
    "phi3": (
        "phi3",
        DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48, "sliding_window": 5},
    ),
    "olmo2": ("olmo2", DECODER),
    "olmo3": ("olmo3", MIXED | {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 2.0}}),
    "smollm3": ("smollm3", DECODER | {"no_rope_layers": [1, 0]}),
    "pythia": ("gpt_neox", SIZES | {"intermediate_size": 24, "rotary_pct": 0.5}),
    "qwen3 moe": ("qwen3_moe", MIXTURE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5 moe with vision": (
        "qwen3_5_moe",
        {
            "text_config": {name: x for name, x in HYBRID_MIXTURE.items() if name != "intermediate_size"},
            "vision_config": QWEN_VISION,
        },
    ),
    "qwen3 next": ("qwen3_next", HYBRID_MIXTURE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "t5": ("t5", T5 | {"num_decoder_layers": 1}),
    "gated t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}


def auto_class(name):
    if "vision" in name:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM


def sample_ragged_batch(model, params):
    keys, sampling = jax.random.split(jax.random.key(0), 3), Sampling(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    return generate(model.network, params, keys, encode_prompts(model.tokenizer, TEXTS, 40), sampling)


def assert_same_logits(model, params, theirs):
    """Of a ragged batch, from the cache and from the full pass, against each row alone."""
    policy, out = model.network, sample_ragged_batch(model, params)
    again = jax.jit(response_hidden, static_argnums=0)(policy, params, out.prompts, out.tokens, out.lengths)
    for row, text in enumerate(TEXTS):
        prompt, response = model.tokenizer.encode(text), out.tokens[row].tolist()
        if model.config.is_encoder_decoder:
            expected = theirs(input_ids=torch.tensor([prompt]), labels=torch.tensor([response])).logits[0]
        else:
            expected = theirs(input_ids=torch.tensor([prompt + response])).logits[0, -NEW_TOKENS - 1 : -1]
        for hidden in (decoded_hidden(policy, params, out), again):
            assert_allclose(policy.logits(params, hidden[row]), expected, atol=1e-3, rtol=0)
    return out


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_in_and_out(name, tmp_path):
    model, params = load_policy(name, storage="checkpoint")
    out = assert_same_logits(model, params, auto_class(name).from_pretrained(name, dtype=torch.float32).eval())
    prompts, responses = decode_rollout(model.tokenizer, out)
    assert prompts == TEXTS
    assert not model.config.is_encoder_decoder or not any(text.startswith(" ") for text in responses)
    export_model(tmp_path, model, params)
    assert_same_logits(model, params, open_whole(auto_class(name), tmp_path))


def test_real_pythia_is_as_near_to_float64_as_transformers_is():
    """Its logits lie near 1,080, where two float32 results cannot agree as closely as other models' do."""
    name = "EleutherAI/pythia-70m"
    model, params = load_policy(name)
    out = sample_ragged_batch(model, params)
    rows = [model.tokenizer.encode(text) + tokens for text, tokens in zip(TEXTS, out.tokens.tolist(), strict=True)]

    def their_logprobs(dtype):
        theirs = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        return np.stack([theirs(torch.tensor([row])).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(-1) for row in rows])

    ours = np.stack(
        [jax.nn.log_softmax(model.network.logits(params, x)) for x in decoded_hidden(model.network, params, out)]
    )
    exact = their_logprobs(torch.float64)
    our_error, their_error = (np.abs(x - exact).max() for x in (ours, their_logprobs(torch.float32)))
    assert our_error < 2 * their_error < 0.05


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_and_out_with_and_without_an_adapter(name, tmp_path):
    theirs = save_random(auto_class(name), *FAMILIES[name], tmp_path / "base")
    model, params = load_policy(tmp_path / "base")
    assert_same_logits(model, params, theirs)

    params = trained_adapter(params)
    export_adapter(tmp_path / "adapter", model, params)
    export_model(tmp_path / "merged", model, params)
    assert_same_logits(model, params, peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter").eval())
    assert_same_logits(model, params, merged := open_whole(auto_class(name), tmp_path / "merged"))
    assert merged.generate(torch.tensor([[5]]), max_new_tokens=2).shape[0] == 1


def test_peft_does_not_pass_over_an_adapter_when_its_base_has_another_class(tmp_path):
    save_random(hf.AutoModelForImageTextToText, *FAMILIES["qwen3.5 moe with vision"], tmp_path / "base")
    model, params = load_policy(tmp_path / "base")
    export_adapter(tmp_path / "adapter", model, trained_adapter(params))
    with pytest.raises(ValueError, match="target"):
        peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_a_quantised_base_is_merged_as_it_was_dequantised(name, tmp_path):
    save_random(hf.AutoModelForCausalLM, *FAMILIES[name], tmp_path / "base")
    model, params = load_policy(tmp_path / "base", storage="nf4")
    export_model(tmp_path / "merged", model, params := trained_adapter(params))
    assert_same_logits(model, params, open_whole(hf.AutoModelForCausalLM, tmp_path / "merged"))


def test_mxfp4_experts_are_read_as_transformers_unpacks_them_and_exported_plain(tmp_path):
    save_random(hf.AutoModelForCausalLM, *FAMILIES["gpt-oss"], tmp_path / "base")
    pack_in_mxfp4(tmp_path / "base")
    unpacking = hf.Mxfp4Config(dequantize=True)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=unpacking).float()
    export_model(tmp_path / "out", *load_policy(tmp_path / "base", storage="checkpoint"))
    ours = open_whole(hf.AutoModelForCausalLM, tmp_path / "out")
    assert ours.model.layers[0].mlp.experts.down_proj.unique().numel() > 20
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def moved(theirs, **options):
    adapted = peft.get_peft_model(theirs, peft.LoraConfig(r=3, lora_alpha=7, **options))
    for weight in adapted.parameters():
        weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return adapted.eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"fan_in_fan_out": True}),
        ("t5", {"use_rslora": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("llama 3", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_that_peft_wrote(name, options, tmp_path):
    save_random(auto_class(name), *FAMILIES[name], tmp_path / "base")
    theirs = moved(auto_class(name).from_pretrained(tmp_path / "base"), **options)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(*load_policy(tmp_path / "adapter"), theirs)


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("llama", DECODER, {}),
        ("distilbert", SIZES, {"target_modules": ["q_lin"]}),
        ("roberta", SIZES, {}),
        ("bert", SIZES, {}),
        ("deberta-v2", DEBERTA, {"modules_to_save": ["pooler"]}),
        ("modernbert", MODERNBERT, {"target_modules": ["Wqkv"], "modules_to_save": ["head"]}),
    ],
)
def test_a_peft_classifier_in_and_out(kind, sizes, options, tmp_path):
    save_random(hf.AutoModel, kind, sizes, tmp_path / "base")

    def base():
        return hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)

    theirs = moved(base(), task_type="SEQ_CLS", **options)
    theirs.save_pretrained(tmp_path / "in")
    expected = classify(tmp_path / "base", theirs)
    assert np.ptp(expected.numpy()) > 1e-3
    assert_allclose(ClassifierReward(tmp_path / "in").logits(TEXTS), expected, atol=1e-4)
    export_adapter(tmp_path / "out", *load_classifier(tmp_path / "in"))
    ours = peft.PeftModel.from_pretrained(base(), tmp_path / "out").eval()
    assert_allclose(classify(tmp_path / "out", ours), expected, atol=1e-5)
