"""Small models and inputs that several test files share."""

import dataclasses
import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.learning import packing
from rlhfjax.models import Prompts, attention, init_lora, scoring
from rlhfjax.models import cache as kv_cache
from rlhfjax.models.attention import blockwise
from rlhfjax.models.lora import overlay
from rlhfjax.models.networks.gpt2 import GPT2Config, gpt2_policy, init_gpt2
from rlhfjax.models.networks.llama import LlamaConfig, init_llama, llama_policy
from rlhfjax.models.networks.rope import Rope
from rlhfjax.models.networks.stacks import LayerKind
from rlhfjax.recipes import RECIPES
from rlhfjax.runs import batches
from rlhfjax.sampling import slots
from scripts.pods.kill_and_resume import is_of_the_machine

DISTILGPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EOS = 0


@cache
def tiny_gpt2(vocab_size=11, layers=1, max_positions=32, spread=8, **settings):
    """A policy and its weights, which are scaled by `spread` so that its choices depend on their context."""
    sizes = {"vocab_size": vocab_size, "max_positions": max_positions, "hidden_size": 16, "inner_size": 32, "heads": 2}
    config = GPT2Config(**sizes, layers=layers, **settings)
    params = jax.jit(init_gpt2, static_argnums=1)(jax.random.key(0), config)
    return gpt2_policy(config, (EOS,)), jax.tree.map(lambda x: scaled(x, spread) if x.ndim == 2 else x, params)


def scaled(params, factor):
    """In numpy, since JAX would compile a product for each shape."""
    return jax.device_put(jax.tree.map(lambda x: factor * np.asarray(x), params))


@cache
def loaded(folder):
    """A saved model's policy and weights. Each load makes new functions, which JAX would trace anew."""
    from rlhfjax.hub import load_policy

    model, params = load_policy(folder)
    return model.network, params


def tiny_tokenizer(for_encoder=False):
    from tokenizers import ByteLevelBPETokenizer
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    from rlhfjax.cli.demo import OPENERS

    bpe = ByteLevelBPETokenizer()
    bpe.train([str(OPENERS / "train.txt")], vocab_size=320, special_tokens=["<|endoftext|>"], show_progress=False)
    if for_encoder:
        bpe.post_processor = TemplateProcessing(single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", EOS)])
        return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<|endoftext|>")
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token="<|endoftext|>", eos_token="<|endoftext|>"
    )


def save_tiny_model(folder):
    import transformers

    from rlhfjax.hub import Pretrained, export_model

    tokenizer = tiny_tokenizer()
    policy, params = tiny_gpt2(len(tokenizer), layers=1, max_positions=64, spread=4)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=64,
        n_embd=16,
        n_inner=32,
        n_layer=1,
        n_head=2,
        bos_token_id=EOS,
        eos_token_id=EOS,
    )
    export_model(folder, Pretrained(policy, tokenizer, config), params)
    return folder


def save_tiny_family(folder, family, layers=2):
    """A random model of that `model_type`. As in T5 itself, the tiny one's start token is its padding."""
    import transformers

    from rlhfjax.hub import Pretrained, export_model
    from rlhfjax.hub.architectures import ARCHITECTURES

    tokenizer = tiny_tokenizer(for_encoder=family == "t5")
    llama = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": layers, "num_attention_heads": 4}
    llama |= {"num_key_value_heads": 2}
    sizes = {
        "gpt2": {"n_embd": 16, "n_layer": layers, "n_head": 2, "n_positions": 64},
        "llama": llama,
        "gemma3_text": llama | {"head_dim": 4, "sliding_window": 4, "sliding_window_pattern": 2},
        "qwen3_moe": llama | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        "t5": {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": layers, "num_heads": 2, "pad_token_id": 0},
    }[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), eos_token_id=EOS, **sizes)
    architecture = ARCHITECTURES[family]
    ours, random = architecture.config(config), np.random.default_rng(0)
    params = jax.tree.map_with_path(
        lambda path, x: random.normal(path[-1].key == "scale", 0.25, x.shape).astype(np.float32),
        jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours)),
    )
    export_model(folder, Pretrained(architecture.policy(ours, (EOS,)), tokenizer, config), params)
    return folder


def make_encoder(command, tokenizer, max_length, template, unpair):
    settings, renderer = SimpleNamespace(unpair=unpair, reward_text=None), Renderer(tokenizer, template)
    return batches.make_encoder(RECIPES[command], settings, tokenizer, renderer, max_length)


def trained_adapter(params, rank=2, deviation=0.3):
    """`params` under an adapter that is far from 0."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_lora(jax.random.key(0), params, rank))
    return overlay(params, jax.tree.map(lambda x: random.normal(0, deviation, x.shape).astype(np.float32), shapes))


def save_tiny_judge(folder):
    """A DistilBERT classifier whose vocabulary is far smaller than the tiny policy's."""
    import transformers

    from rlhfjax.hub import Pretrained, export_model
    from rlhfjax.hub.architectures import ARCHITECTURES

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "is"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    labels = ("NEGATIVE", "POSITIVE")
    sizes = {"vocab_size": len(words), "max_position_embeddings": 32, "dim": 8, "hidden_dim": 8, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, n_layers=1, id2label=dict(enumerate(labels)))
    distilbert = ARCHITECTURES["distilbert"]
    ours = distilbert.config(config)
    params = jax.jit(lambda key: distilbert.init(key, ours, 2))(jax.random.key(0))
    # Or its scores would differ by little more than rounding, which whitening would then magnify.
    params = jax.tree.map(lambda x: 25 * x if x.ndim == 2 else x, params)
    export_model(folder, Pretrained(distilbert.classifier(ours, labels), tokenizer, config), params)
    return folder


def ragged_prompts(rows=8, width=5, vocab_size=11):
    """Right-padded, with ids under the mask that must never be read."""
    random = np.random.default_rng(0)
    mask = np.arange(width) < random.integers(1, width + 1, rows)[:, None]
    return Prompts(np.where(mask, random.integers(vocab_size, size=mask.shape), 10**6).astype(np.int32), mask)


def full_logits(policy, params, tokens, prompt_length=1, width=24):
    """`[L, V]` for one unpadded sequence: the plain pass that cached and packed ones are compared with.

    An encoder-decoder's rows mean something only from its prompt's last token on.
    """
    padded = np.zeros((1, width), np.int32)  # one shape compiles once, and later tokens cannot be seen
    padded[0, : len(tokens)] = tokens
    return np.asarray(_logits_everywhere(policy, params, padded, prompt_length), np.float64)[: len(tokens)]


@jax.jit(static_argnums=0)
def _logits_everywhere(policy, params, tokens, start):
    return policy.logits(params, policy.hidden(params, tokens, tokens >= 0, jnp.arange(tokens.size), start, None))


def recording(optimizer):
    """`optimizer`, with the last gradient in `opt_state[0]`. Tests compare gradients, since Adam hides their scale."""
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, state, params=None: (grads, grads))
    return optax.chain(keep, optimizer)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def assert_same_gradient(one, other):
    one, other = flat(one), flat(other)
    assert np.abs(one).max() > 1e-4
    assert np.abs(one - other).max() < 2e-5 * np.abs(one).max()


def assert_replicas_agree(tree):
    for leaf in jax.tree.leaves(tree):
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        assert len(others) == 3
        for other in others:
            np.testing.assert_array_equal(first, other)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def timeless(line):
    """A line of metrics.jsonl without its times."""
    return {name: value for name, value in line.items() if not is_of_the_machine(name)}


@cache
def plain_policy(policy):
    """The same network as a model of one's own would be: no packing, no shared prompt, and a cache of unknown form."""

    def prefill(*arguments):
        hidden, cache = policy.prefill(*arguments)
        return hidden, [cache]

    def decode(params, cache, tokens):
        hidden, cache = policy.decode(params, cache[0], tokens)
        return hidden, [cache]

    return dataclasses.replace(
        policy,
        hidden=lambda *arguments: policy.hidden(*arguments[:5], None),
        prefill=prefill,
        decode=decode,
        for_decoding=lambda params: params,
    )


@contextmanager
def as_for_long_rows(halvings=2):
    """Short rows take the paths that long ones do: blocks, compaction, several sizes of pack and chunks of logits.

    The token loop is compiled once more for each of the `halvings` of its slots.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache, "SMALLEST_BLOCK", 4)
        patch.setattr(attention, "NARROWEST_BLOCKWISE", 1)
        patch.setattr(blockwise, "BLOCK", 8)
        patch.setattr(slots, "SHORTEST_COMPACTED", 1)
        patch.setattr(slots, "MOST_HALVINGS", halvings)
        patch.setattr(packing, "SHORTEST_SIZED", 1)
        patch.setattr(packing, "CPU_SIZES", (0.5, 1.0))
        patch.setattr(scoring, "LOGITS_PER_CHUNK", 320 * 8)
        yield


@jax.jit(static_argnums=0)
def response_hidden(policy, params, prompts, tokens, lengths):
    """`[B, T, D]`: in one plain pass, the states that `generate` drew these responses from."""
    rows, longest = tokens.shape
    mask = jnp.concatenate([prompts.mask, jnp.arange(longest) < lengths[:, None]], 1)
    token_indices = jnp.arange(mask.size).reshape(mask.shape)[:, -longest:]
    joined = jnp.concatenate([prompts.tokens, tokens], 1)
    hidden, _ = scoring.hidden_before(policy, params, joined, mask, token_indices.ravel(), prompts.tokens.shape[1])
    return hidden.reshape(rows, longest, -1)


@cache
def windowed_llama():
    sizes = {"hidden_size": 16, "inner_size": 32, "layers": 2, "heads": 4}
    kind = LayerKind(head_size=4, key_heads=2, inner_size=32, rope=Rope((1.0, 0.1)), window=6)
    config = LlamaConfig(vocab_size=320, max_positions=64, kinds=(kind, kind), **sizes)
    params = jax.device_get(jax.jit(init_llama, static_argnums=1)(jax.random.key(0), config))
    return llama_policy(config), jax.tree.map(lambda x: 12 * x if x.shape[-2:] != (2, 16) and x.ndim > 1 else x, params)


@jax.jit(static_argnums=0)
def decoded_hidden(policy, params, responses):
    """`[B, T, D]`: those states again, by the cache and one token at a time."""

    def next_token(before, tokens):
        return policy.decode(params, before[1], tokens), before[0]

    prefilled = policy.prefill(params, responses.prompts.tokens, responses.prompts.mask, responses.tokens.shape[1])
    return jax.lax.scan(next_token, prefilled, responses.tokens.T)[1].swapaxes(0, 1)
