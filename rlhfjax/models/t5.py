"""T5 (Raffel et al. 2020) and Flan-T5 as a policy: the encoder reads the prompt, the decoder writes the response."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from rlhfjax.models.attention import KeysValues, KVCache, Sight, attend, remember, split_heads
from rlhfjax.models.decoder import init_head, output_logits, transformer_policy
from rlhfjax.models.layers import ACTIVATIONS, Linear, TransformerConfig, embedding, rms_norm, scanned
from rlhfjax.models.layout import Layout
from rlhfjax.models.policy import Budget, Params, Policy


@dataclass(frozen=True, kw_only=True)
class T5Config(TransformerConfig):
    decoder_layers: int
    head_size: int
    gated: bool = False
    buckets: int = 32
    max_distance: int = 128
    output_scale: float = 1.0
    start_token: int = 0


class Source(NamedTuple):
    """The encoded prompt. In decoding only its mask is needed, since the cache has its keys and values."""

    layout: Layout
    states: jax.Array | None = None


class Cache(NamedTuple):
    response: KVCache
    prompt: KeysValues
    prompt_mask: jax.Array


def _distance_buckets(config: T5Config, sight: Sight, queries: int) -> jax.Array:
    """Near keys have a bucket each, and far ones share them on a log scale. The encoder keeps half for later keys."""
    buckets = config.buckets if sight.causal else config.buckets // 2
    near, distances = buckets // 2, sight.distances(queries)
    # A table made on the host: an accelerator's log could put a boundary on the other side.
    lengths = np.arange(config.max_distance + 1)
    growth = np.log(np.maximum(lengths, near).astype(np.float32) / near) / math.log(config.max_distance / near)
    table = np.where(lengths < near, lengths, np.minimum(near + (growth * (buckets - near)).astype(int), buckets - 1))
    ahead = 0 if sight.causal else buckets * (distances < 0)
    return jnp.asarray(table)[jnp.minimum(jnp.abs(distances), config.max_distance)] + ahead


class Block(nn.Module):
    config: T5Config

    @nn.compact
    def __call__(
        self, x: jax.Array, past: tuple[Any, Any], shared: tuple[Layout, Sight, jax.Array, Source | None]
    ) -> tuple[jax.Array, tuple[KeysValues, KeysValues | None]]:
        c, (own_past, prompt), (layout, sight, bias, source) = self.config, past, shared

        def linear(name: str, features: int, x: jax.Array) -> jax.Array:
            return Linear(features, c.dtype, biased=False, name=name)(x)

        def heads(name: str, x: jax.Array, layout: Layout = layout) -> jax.Array:
            return split_heads(linear(name, c.heads * c.head_size, x), layout, c.heads)

        normed = rms_norm(c.epsilon, "attention_norm")(x)
        new = heads("key", normed), heads("value", normed)
        keys, values = remember(own_past, new, sight)
        attended = attend(heads("query", normed), keys, values, sight, bias, scale=1)
        x += linear("attention_out", c.hidden_size, layout.flatten(attended))
        if source is not None:
            if source.states is not None:
                prompt = tuple(heads(name, source.states, source.layout) for name in ("cross_key", "cross_value"))
            queries = heads("cross_query", rms_norm(c.epsilon, "cross_norm")(x))
            attended = attend(queries, prompt[0], prompt[1], Sight(source.layout.mask, causal=False), scale=1)
            x += linear("cross_out", c.hidden_size, layout.flatten(attended))
        normed = rms_norm(c.epsilon, "mlp_norm")(x)
        inner = ACTIVATIONS[c.activation](linear("gate" if c.gated else "widen", c.inner_size, normed))
        if c.gated:
            inner *= linear("up", c.inner_size, normed)
        return x + linear("down", c.hidden_size, inner), (new, prompt)


class Stack(nn.Module):
    """The decoder if it is given a `source`, and otherwise the encoder."""

    config: T5Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, source: Source | None = None, cache: Cache | None = None
    ) -> tuple[jax.Array, tuple[KeysValues, KeysValues]]:
        c = self.config
        name, layers = ("encoder", c.layers) if source is None else ("decoder", c.decoder_layers)
        sight = Sight(layout.mask, causal=source is not None) if cache is None else cache.response.sight()
        past = (None, None) if cache is None else (cache.response.layers, cache.prompt)
        bias = embedding(c.buckets, c.heads, f"{name}_distances")(_distance_buckets(c, sight, tokens.shape[1]))
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(layout.ids(tokens))
        shared = layout, sight, bias.transpose(2, 0, 1), source
        x, (new, prompt) = scanned(Block, c, layers, f"{name}_blocks")(x, past, shared)
        return rms_norm(c.epsilon, f"{name}_norm")(x), (remember(past[0], new, sight), prompt)


def init_t5(key: jax.Array, config: T5Config) -> Params:
    network, one = Stack(config), jnp.ones((1, 1), int)
    layout, (first, second) = Layout(one > 0), jax.random.split(key)
    decoder = network.init(second, one, layout, Source(layout, jnp.ones((1, config.hidden_size))))
    return {**network.init(first, one, layout)["params"], **decoder["params"], **init_head(key, config, None)}


def t5_policy(config: T5Config, eos_tokens: tuple[int, ...] = ()) -> Policy:
    def run(params: Params, *arguments: Any) -> Any:
        return Stack(config).apply({"params": params}, *arguments)

    def encode(params: Params, tokens: jax.Array, layout: Layout) -> Source:
        return Source(layout, run(params, tokens, layout)[0])

    def hidden(
        params: Params, tokens: jax.Array, mask: jax.Array, cells: jax.Array, start: Any, budget: Budget | None
    ) -> jax.Array:
        # The start token takes the column of the prompt's last token: as in a decoder, it predicts the first answer.
        (rows, width), read, written = tokens.shape, slice(None), slice(None)
        past_start = jnp.arange(width) - jnp.reshape(start, (-1, 1))
        targets = jnp.where(past_start == -1, config.start_token, tokens)
        if isinstance(start, int):  # then each half needs only its own columns
            read, written = slice(start), slice(start - 1, None)
            cells = cells // width * (width - start + 1) + jnp.maximum(cells % width - start + 1, 0)
        prompt = Layout((mask & (past_start < 0))[:, read], budget.tokens if budget else None)
        response = Layout((mask & (past_start >= -1))[:, written], budget.trained + rows if budget else None)
        states, _ = run(params, targets[:, written], response, encode(params, tokens[:, read], prompt))
        return response.select(states, cells)

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, room: int) -> tuple[jax.Array, Cache]:
        one = Layout(jnp.ones((len(tokens), 1), bool))
        starts = jnp.full(one.mask.shape, config.start_token)
        last, (layers, prompt) = run(params, starts, one, encode(params, tokens, Layout(mask)))
        return last, Cache(KVCache.with_room(layers, one.mask, room), prompt, mask)

    def decode(params: Params, cache: Cache, tokens: jax.Array) -> tuple[jax.Array, Cache]:
        one = Layout(jnp.ones((len(tokens), 1), bool))
        last, (layers, _) = run(params, tokens[:, None], one, Source(Layout(cache.prompt_mask)), cache)
        return last, cache._replace(response=cache.response.advanced(layers))

    def logits(params: Params, hidden: jax.Array) -> jax.Array:
        return output_logits(config, params, hidden * config.output_scale)

    return transformer_policy(config, eos_tokens, hidden=hidden, logits=logits, prefill=prefill, decode=decode)
