"""What a reward reads, and chat templates as recent models have them."""

from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.reward_text import RewardFormat
from rlhfjax.tasks.text import token_texts
from rlhfjax.training import decode_rollout, encode_batch, encode_prompts
from tests.tiny import tiny_tokenizer

ASKED, ANSWERED = [{"role": "user", "content": "hi"}], [{"role": "assistant", "content": "<think>add</think>4"}]


def chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{{ m.content.replace('</think>', '</think>\n') }}{{ eos_token }}{% endfor %}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )
    return tokenizer


def decoded(tokenizer, prompt, response):
    prompts, tokens = encode_prompts(tokenizer, [prompt], 64), np.array([tokenizer.encode(response)])
    rollout = SimpleNamespace(prompts=prompts, tokens=tokens, lengths=np.array([tokens.size]))
    return [texts[0] for texts in decode_rollout(tokenizer, rollout)]


def test_a_chat_reward_model_trains_on_the_text_that_ppo_will_give_it():
    tokenizer = chat_tokenizer()
    in_ppo = "".join(decoded(tokenizer, Renderer(tokenizer).prompt("", ASKED), "yo<|endoftext|>"))
    assert in_ppo == RewardFormat(tokenizer, "stripped").text("", ASKED, "yo")
    assert in_ppo == "2024user\nhiassistant\nyo"


def test_a_template_may_rewrite_a_replys_reasoning():
    found = encode_batch("sft", tokenizer := chat_tokenizer(), [{"messages": ASKED + ANSWERED}], 64).sequences
    assert tokenizer.decode(found.tokens[found.trained].tolist()) == "<think>add</think>\n4<|endoftext|>"


def test_unknown_text_reaches_the_reward_as_such():
    tokenizer = tiny_tokenizer(for_encoder=True)
    tokenizer.add_special_tokens({"unk_token": "<unk>"})
    assert decoded(tokenizer, "a", "b<unk>") == ["a", "b<unk>"]


def test_an_encoders_long_prompt_keeps_its_task_and_its_eos():
    tokenizer = tiny_tokenizer(for_encoder=True)
    found = encode_batch("sft", tokenizer, [{"prompt": "sum:" + " it" * 50, "completion": "a"}], 12).sequences
    source = tokenizer.decode(found.tokens[found.mask & ~found.trained].tolist())
    assert source.startswith("sum: it")
    assert source.endswith("<|endoftext|>")


def test_a_stray_byte_does_not_stop_the_logging_of_tokens():
    backend = Tokenizer(models.BPE({"a": 0, "<0x0A>": 1, "<0xF0>": 2}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert token_texts(PreTrainedTokenizerFast(tokenizer_object=backend), [0], [1, 2, 0, 0]) == ["\n", "", "a", "a"]
