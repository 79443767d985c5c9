"""GPT-2 (Radford et al. 2019), as a policy and as a classifier."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.core.protocols import Classifier, Params, Policy
from rlhfjax.models.cache import KeysValues, KVCache
from rlhfjax.models.layout import Layout
from rlhfjax.models.networks.decoder import Decoded, causal_attention, decoder_classifier, decoder_policy, init_decoder
from rlhfjax.models.networks.layers import ACTIVATIONS, Linear, TransformerConfig, embedding, layer_norm, rematerialised


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TransformerConfig):
    activation: str = "gelu_new"
    large_logits: bool = True

    @property
    def windows(self) -> tuple[None, ...]:
        return (None,) * self.layers

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads


class Block(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self, x: jax.Array, layout: Layout, cache: KVCache | None, token_indices: jax.Array | None
    ) -> tuple[jax.Array, KeysValues]:
        c = self.config
        mixed = Linear(3 * c.hidden_size, c.dtype, name="qkv")(layer_norm(c.epsilon, "attention_norm")(x))
        queries, keys, values = (part.reshape(len(x), c.heads, -1) for part in jnp.split(mixed, 3, -1))
        attended = causal_attention(queries, (keys, values), layout, cache)
        # Nothing attends to the last block's output, so its rest runs only where it is read.
        if token_indices is not None:
            x, attended = layout.select(x, token_indices), layout.select(attended, token_indices)
        x += Linear(c.hidden_size, c.dtype, name="attention_out")(attended)
        inner = Linear(c.inner_size, c.dtype, name="up")(layer_norm(c.epsilon, "mlp_norm")(x))
        return x + Linear(c.hidden_size, c.dtype, name="down")(ACTIVATIONS[c.activation](inner)), (keys, values)


class GPT2(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, token_indices: jax.Array, cache: KVCache | None = None
    ) -> Decoded:
        c = self.config
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(layout.ids(tokens))
        x += embedding(c.max_positions, c.hidden_size, "positions")(
            layout.positions() if cache is None else cache.positions(layout.mask)
        )
        layers = []
        for i in range(c.layers):
            block = rematerialised(Block, c)(c, name=f"block_{i}")
            x, keys_values = block(x, layout, cache and cache.of_layer(i), token_indices if i == c.layers - 1 else None)
            layers.append(keys_values)
        return Decoded(layer_norm(c.epsilon, "final_norm")(x), layers)


def init_gpt2(key: jax.Array, config: GPT2Config, labels: int | None = None) -> Params:
    return init_decoder(GPT2(config), key, labels)


def gpt2_policy(config: GPT2Config, eos_tokens: tuple[int, ...] = ()) -> Policy:
    return decoder_policy(GPT2(config), eos_tokens)


def gpt2_classifier(config: GPT2Config, labels: tuple[str, ...]) -> Classifier:
    return decoder_classifier(GPT2(config), labels)
