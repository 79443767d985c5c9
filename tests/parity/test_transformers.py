"""Live comparisons with transformers on torch: `make parity`."""

import datasets
import jax
import numpy as np
import pytest
import torch
import transformers as hf
from numpy.testing import assert_allclose

from rlhfjax.hub import export_model, load_classifier, load_policy
from rlhfjax.models import Sampling, generate
from rlhfjax.training import ClassifierReward, PPOSettings, RewardSettings, encode_prompts, train_ppo, train_reward
from tests.parity.common import DEBERTA, MODERNBERT, SIZES, TEXTS, classify, open_whole, save_random
from tests.tiny import DISTILGPT2, SST2, decoded_hidden, full_logits, tiny_tokenizer


@pytest.mark.parametrize("name", [DISTILGPT2, "openai-community/gpt2"])
def test_logits_and_cached_decoding(name):
    model, params = load_policy(name)
    theirs = hf.AutoModelForCausalLM.from_pretrained(name).eval()
    keys = jax.random.split(jax.random.key(0), 3)
    sampling = Sampling(max_new_tokens=8, ignore_eos=True)
    out = generate(model.network, params, keys, encode_prompts(model.tokenizer, TEXTS, 16), sampling)
    for row, text in enumerate(TEXTS):
        ids = model.tokenizer.encode(text) + out.tokens[row].tolist()
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
        assert_allclose(full_logits(model.network, params, ids), expected, atol=1e-3, rtol=0)
        assert_allclose(
            model.network.logits(params, decoded_hidden(model.network, params, out)[row]),
            expected[-9:-1],
            atol=1e-3,
            rtol=0,
        )


def test_the_sst2_classifier():
    assert_allclose(ClassifierReward(SST2).logits(TEXTS), classify(SST2), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, SIZES) for kind in ("bert", "roberta", "distilbert", "gpt2")),
        ("deberta-v2", DEBERTA),
        ("modernbert", MODERNBERT | {"classifier_pooling": "cls", "norm_bias": True, "attention_bias": True}),
        ("gemma2", SIZES | {"intermediate_size": 8, "head_dim": 8, "num_key_value_heads": 1, "sliding_window": 5}),
    ],
)
def test_each_classifier_in_from_shards_and_out_again(kind, sizes, tmp_path):
    save_random(hf.AutoModelForSequenceClassification, kind, sizes, tmp_path / "in")
    expected = classify(tmp_path / "in")
    assert_allclose(ClassifierReward(tmp_path / "in", "LABEL_0").logits(TEXTS), expected, atol=1e-4)
    export_model(tmp_path / "out", *load_classifier(tmp_path / "in"))
    assert_allclose(classify(tmp_path / "out"), expected, atol=1e-6)


def test_an_untied_output_layer(tmp_path):
    theirs = hf.AutoModelForCausalLM.from_config(hf.GPT2Config(**SIZES, tie_word_embeddings=False)).eval()
    theirs.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, params = load_policy(tmp_path)
    assert_allclose(
        full_logits(model.network, params, [5, 6, 7]), theirs(torch.tensor([[5, 6, 7]])).logits[0], atol=1e-4
    )


def test_a_trained_policy_exports_to_transformers(tiny_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    train_ppo(
        PPOSettings(
            model=tiny_model,
            data=tmp_path / "prompts.txt",
            reward=lambda prompts, responses: [len(text) for text in responses],
            out=tmp_path / "run",
            steps=2,
            batch_size=4,
            max_new_tokens=4,
            learning_rate=0.01,
        )
    )
    theirs = open_whole(hf.AutoModelForCausalLM, tmp_path / "run/model")
    expected = theirs(torch.tensor([[5, 6, 7]])).logits[0].numpy()
    (model, after), (_, before) = load_policy(tmp_path / "run"), load_policy(tiny_model)
    assert_allclose(full_logits(model.network, after, [5, 6, 7]), expected, atol=1e-4)
    assert np.abs(full_logits(model.network, before, [5, 6, 7]) - expected).max() > 0.01
    assert theirs.generate(torch.tensor([[5]]), max_new_tokens=2).shape[0] == 1


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "gpt2"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_reward_model_from_a_bare_backbone_scores_the_same_everywhere(kind, lora_rank, tmp_path):
    """With LoRA, the square attention matrices would also show a merge that is transposed."""
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 1, "pad_token_id": None if kind == "gpt2" else 0}
    hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    pairs = datasets.Dataset.from_dict({"prompt": [""] * 3, "chosen": TEXTS, "rejected": [*TEXTS[1:], "No."]})
    settings = RewardSettings(
        model=tmp_path / "base",
        data=pairs,
        eval_data=pairs,
        out=tmp_path / "run",
        steps=4,
        batch_size=12,
        learning_rate=0.03,
        lora_rank=lora_rank,
    )
    in_training = train_reward(settings)[-1]["eval_chosen_reward"]
    theirs = classify(tmp_path / "run/model")[:, 0].numpy()
    assert np.ptp(theirs) > 0.01
    assert_allclose(ClassifierReward(tmp_path / "run")([""] * 3, TEXTS), theirs, atol=1e-4)
    assert_allclose(in_training, theirs.mean(), atol=1e-4)
