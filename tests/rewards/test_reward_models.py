"""A reward model reads in a rollout what it read in training."""

import json
import shutil

import jax
import jax.numpy as jnp
import pytest

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.scored_pairs import ScoredPairEncoder
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.hub import export_model, load_classifier, load_policy
from rlhfjax.tasks.text import as_sampled
from rlhfjax.training import ClassifierReward, encode_prompts
from tests.tiny import write_jsonl

JUDGES_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<answer>{% endfor %}"
JUDGES_TEMPLATE += "{{ '[assistant]' * add_generation_prompt }}"
REPLY = "<answer>42"


@pytest.fixture
def tagged_model(tiny_model, tmp_path):
    """Its last token is the special tag <answer>."""
    folder = shutil.copytree(tiny_model, tmp_path / "tagged")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    del vocabulary["".join(tokenizer["model"]["merges"].pop())]
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": len(vocabulary), "content": "<answer>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def tokens_in_a_rollout(policy_folder, judge_folder, prompt, monkeypatch):
    policy, _ = load_policy(policy_folder)
    ids = [*policy.tokenizer.encode(REPLY), policy.tokenizer.eos_token_id]
    prompts = encode_prompts(policy.tokenizer, [Renderer(policy.tokenizer).prompt("", prompt)], 40)
    rollout = [(prompts.tokens[prompts.mask].tolist(), ids)]
    source = PromptSource(None if isinstance(prompt, str) else prompt, {})
    seen = []
    monkeypatch.setattr(ClassifierReward, "_packed_logits", lambda _, rows: seen.extend(rows) or jnp.zeros((1, 1)))
    ClassifierReward(judge_folder).of_sampled(as_sampled(policy, rollout, [source], columns={}), "")
    return seen[0]


@pytest.mark.parametrize("template", [None, JUDGES_TEMPLATE])
@pytest.mark.parametrize("prompt", ["6 x 7? ", [{"role": "user", "content": "6 x 7?"}]])
def test_the_same_tokens_in_training_as_in_a_rollout(tagged_model, tmp_path, monkeypatch, prompt, template):
    judge, params = load_classifier(tagged_model, new_head_key=jax.random.key(0))
    judge.tokenizer.chat_template = template
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": prompt, "chosen": REPLY, "rejected": "42"}])
    encoder = ScoredPairEncoder(judge.tokenizer, Renderer(judge.tokenizer), 64)
    chosen, rejected = prepare(data, encoder, DataOptions()).rows.data.to_pylist()[0]["tokens"]
    export_model(tmp_path / "judge", judge, params)
    assert tokens_in_a_rollout(tagged_model, tmp_path / "judge", prompt, monkeypatch) == chosen != rejected
    assert judge.tokenizer.convert_tokens_to_ids("<answer>") in chosen


def test_an_outside_model_reads_its_own_template(tagged_model, tmp_path, monkeypatch):
    judge, params = load_classifier(tagged_model, new_head_key=jax.random.key(0))
    judge.config.id2label, judge.tokenizer.chat_template = {0: "LABEL_0"}, JUDGES_TEMPLATE
    judge.tokenizer.truncation_side = "right"
    export_model(tmp_path / "judge", judge, params)
    messages = [{"role": "user", "content": "6 x 7?"}, {"role": "assistant", "content": REPLY}]
    expected = judge.tokenizer.apply_chat_template(messages)["input_ids"]
    for prompt in (messages[:1], "6 x 7?"):
        assert tokens_in_a_rollout(tagged_model, tmp_path / "judge", prompt, monkeypatch) == expected


def test_what_a_reward_model_would_not_read_is_counted(tiny_model, tmp_path):
    reply = {"role": "assistant", "content": "42"}
    row = {"prompt": [{"role": "user", "content": "6 x 7? " * 9}], "chosen": [reply | {"content": "41"}]}
    data = write_jsonl(tmp_path / "pairs.jsonl", [row | {"rejected": [reply | {"content": "<think>Hm</think>42"}]}])
    tokenizer = load_policy(tiny_model)[0].tokenizer
    tokenizer.chat_template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    summary = prepare(data, ScoredPairEncoder(tokenizer, Renderer(tokenizer), 16), DataOptions()).summary
    assert "1 with reasoning that the template drops" in summary and "would fit them all" in summary
