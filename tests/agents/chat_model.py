"""A tiny chat model that has learnt to hand over to an adder, to call `add`, and then to answer in a few words."""

import json
import random

import jax
import transformers

from rlhfjax import training
from rlhfjax.hub import Pretrained, export_model
from rlhfjax.hub.architectures import ARCHITECTURES
from tests.tasks.chat import chat_tokenizer

PIECES = [
    '{"name": "',
    '", "arguments":',
    ' {"a": 2, "b": 3}}',
    " {}}",
    "add",
    "transfer_to_adder",
    "<think>",
    "</think>",
]
WORDS = [" the", " film", " is", " a"]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
TRANSFER = {"type": "function", "function": {"name": "transfer_to_adder"}}


def called(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def lessons():
    chance = random.Random(0)

    def words():
        return "".join(chance.choices(WORDS, k=chance.randint(2, 5)))

    for _ in range(64):
        asked, answer = [{"role": "user", "content": words()}], [{"role": "assistant", "content": words()}]
        handed = [called("transfer_to_adder"), {"role": "tool", "content": json.dumps({"assistant": "Adder"})}]
        added = [called("add", a=2, b=3), {"role": "tool", "content": "5"}]
        yield {"messages": asked + handed[:1], "tools": [TRANSFER]}
        yield {"messages": [*asked, handed[0] | {"train": False}, handed[1], *added, *answer], "tools": [ADD]}
        yield {"messages": asked + added + answer, "tools": [ADD]}
        yield {"messages": asked + answer + asked + answer}


def save_chat_model(folder):
    tokenizer, llama = chat_tokenizer(), ARCHITECTURES["llama"]
    tokenizer.add_tokens(PIECES)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=0, max_position_embeddings=256, **sizes)
    ours = llama.config(config)
    params = jax.jit(llama.init, static_argnums=1)(jax.random.key(0), ours)
    export_model(folder / "random", Pretrained(llama.policy(ours, (0,)), tokenizer, config), params)
    options = {"steps": 500, "batch_size": 8, "learning_rate": 0.01, "schedule": "linear", "checkpoint_every": 1000}
    training.train_sft(training.SFTSettings(model=folder / "random", data=[*lessons()], out=folder / "sft", **options))
    return folder / "sft/model"
