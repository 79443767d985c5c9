"""The Llama decoder (Touvron et al. 2023). Mistral, Qwen and SmolLM2 are the same network with other settings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.models.attention import KeysValues, KVCache, Sight, attend, remember, split_heads
from rlhfjax.models.decoder import decoder_classifier, decoder_policy, init_decoder, sight_and_positions
from rlhfjax.models.layers import ACTIVATIONS, Linear, TransformerConfig, embedding, rms_norm, scanned
from rlhfjax.models.layout import Layout
from rlhfjax.models.policy import Classifier, Params, Policy

Rotation = tuple[jax.Array, jax.Array]
"""The cosines and sines of each token's angles, `[tokens, 1, head size / 2]`."""


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(TransformerConfig):
    key_heads: int
    frequencies: tuple[float, ...]
    """The angle that a position adds to each pair of a head's features."""
    activation: str = "silu"
    biased: tuple[str, ...] = ()
    """The matrices that have a bias."""
    head_norms: bool = False
    """Normalise each head's queries and keys, as Qwen 3 does."""
    window: int | None = None
    """A token sees only this many of the latest, itself included."""

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


def _rotated(x: jax.Array, rotation: Rotation) -> jax.Array:
    (first, second), (cos, sin) = jnp.split(x, 2, -1), rotation
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, past: KeysValues | None, shared: tuple[Layout, Sight, Rotation]
    ) -> tuple[jax.Array, KeysValues]:
        c, (layout, sight, rotation) = self.config, shared

        def linear(name: str, features: int, x: jax.Array) -> jax.Array:
            return Linear(features, c.dtype, name in c.biased, name=name)(x)

        def heads(name: str, count: int, x: jax.Array) -> jax.Array:
            x = linear(name, count * c.head_size, x).reshape(len(x), count, c.head_size)
            if name != "value":
                x = _rotated(rms_norm(c.epsilon, f"{name}_norm")(x) if c.head_norms else x, rotation)
            return split_heads(x.astype(c.dtype), layout, count)

        normed = rms_norm(c.epsilon, "attention_norm")(x)
        new = heads("key", c.key_heads, normed), heads("value", c.key_heads, normed)
        keys, values = remember(past, new, sight)
        attended = attend(heads("query", c.heads, normed), keys, values, sight)
        x += linear("attention_out", c.hidden_size, layout.flatten(attended))
        normed = rms_norm(c.epsilon, "mlp_norm")(x)
        inner = ACTIVATIONS[c.activation](linear("gate", c.inner_size, normed)) * linear("up", c.inner_size, normed)
        return x + linear("down", c.hidden_size, inner), new


class Llama(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, cells: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, KeysValues]:
        c, past = self.config, None if cache is None else cache.layers
        sight, positions = sight_and_positions(layout, cache)
        angles = positions[:, None, None] * jnp.array(c.frequencies, jnp.float32)
        shared = layout, sight.replace(window=c.window), (jnp.cos(angles), jnp.sin(angles))
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(layout.ids(tokens))
        x, new = scanned(Block, c, c.layers, "blocks")(x, past, shared)
        return rms_norm(c.epsilon, "final_norm")(layout.select(x, cells)), remember(past, new, sight)


def init_llama(key: jax.Array, config: LlamaConfig, labels: int | None = None) -> Params:
    return init_decoder(Llama(config), key, labels)


def llama_policy(config: LlamaConfig, eos_tokens: tuple[int, ...] = ()) -> Policy:
    return decoder_policy(Llama(config), eos_tokens)


def llama_classifier(config: LlamaConfig, labels: tuple[str, ...]) -> Classifier:
    return decoder_classifier(Llama(config), labels)
