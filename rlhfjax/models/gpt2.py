"""GPT-2 (Radford et al. 2019), as a policy and as a classifier."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.models.attention import KeysValues, KVCache, Sight, attend, remember, split_heads
from rlhfjax.models.decoder import decoder_classifier, decoder_policy, init_decoder, sight_and_positions
from rlhfjax.models.layers import ACTIVATIONS, Linear, TransformerConfig, embedding, layer_norm, wanted_tokens
from rlhfjax.models.layout import Layout
from rlhfjax.models.policy import Classifier, Params, Policy


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TransformerConfig):
    activation: str = "gelu_new"


class Block(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self, x: jax.Array, past: KeysValues | None, layout: Layout, sight: Sight, cells: jax.Array | None
    ) -> tuple[jax.Array, KeysValues]:
        c = self.config
        mixed = Linear(3 * c.hidden_size, c.dtype, name="qkv")(layer_norm(c.epsilon, "attention_norm")(x))
        queries, keys, values = (split_heads(part, layout, c.heads) for part in jnp.split(mixed, 3, -1))
        keys, values = remember(past, (keys, values), sight)
        x, attended = wanted_tokens(x, attend(queries, keys, values, sight), layout, cells)
        x += Linear(c.hidden_size, c.dtype, name="attention_out")(attended)
        inner = Linear(c.inner_size, c.dtype, name="up")(layer_norm(c.epsilon, "mlp_norm")(x))
        return x + Linear(c.hidden_size, c.dtype, name="down")(ACTIVATIONS[c.activation](inner)), (keys, values)


class GPT2(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, cells: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, list[KeysValues]]:
        c = self.config
        sight, positions = sight_and_positions(layout, cache)
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(layout.ids(tokens))
        x += embedding(c.max_positions, c.hidden_size, "positions")(positions)
        layers = []
        for i in range(c.layers):
            block = (nn.remat(Block) if c.remat else Block)(c, name=f"block_{i}")
            past = None if cache is None else cache.layers[i]
            x, keys_values = block(x, past, layout, sight, cells if i == c.layers - 1 else None)
            layers.append(keys_values)
        return layer_norm(c.epsilon, "final_norm")(x), layers


def init_gpt2(key: jax.Array, config: GPT2Config, labels: int | None = None) -> Params:
    return init_decoder(GPT2(config), key, labels)


def gpt2_policy(config: GPT2Config, eos_tokens: tuple[int, ...] = ()) -> Policy:
    return decoder_policy(GPT2(config), eos_tokens)


def gpt2_classifier(config: GPT2Config, labels: tuple[str, ...]) -> Classifier:
    return decoder_classifier(GPT2(config), labels)
