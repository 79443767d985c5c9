"""T5 (Raffel et al. 2020) and Flan-T5 as a policy: the encoder reads the prompt, the decoder writes the response."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from rlhfjax.core.protocols import Budget, CachedModel, PackedFunction, Params, Policy, Read, SharedBudget
from rlhfjax.models.attention import off_grid, on_grid
from rlhfjax.models.attention.cached import CachedLayer
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.cache import KeysValues, KVCache
from rlhfjax.models.layout import Layout, fitted_layout, last_token_indices, shared_columns
from rlhfjax.models.networks.decoder import by_row, init_head, output_logits, transformer_policy
from rlhfjax.models.networks.layers import (
    ACTIVATIONS,
    Linear,
    TransformerConfig,
    embedding,
    rms_norm,
    run_network,
    scanned_remat_policy,
)
from rlhfjax.models.networks.prepared import narrowed
from rlhfjax.models.networks.stacks import LayerKind, Section, Stack, run_section, stack_weights


@dataclass(frozen=True, kw_only=True)
class T5Config(TransformerConfig):
    decoder_layers: int
    head_size: int
    gated: bool = False
    buckets: int = 32
    max_distance: int = 128
    output_scale: float = 1.0
    start_token: int = 0


class Encoded(NamedTuple):
    """The encoder's flat states."""

    layout: Layout
    states: jax.Array


def _distance_buckets(config: T5Config, distances: jax.Array, causal: bool) -> jax.Array:
    """Near keys have a bucket each, and far ones share them on a log scale. The encoder keeps half for later keys."""
    buckets = config.buckets if causal else config.buckets // 2
    near = buckets // 2
    # A table made on the host: an accelerator's log could put a boundary on the other side.
    lengths = np.arange(config.max_distance + 1)
    growth = np.log(np.maximum(lengths, near).astype(np.float32) / near) / math.log(config.max_distance / near)
    table = np.where(lengths < near, lengths, np.minimum(near + (growth * (buckets - near)).astype(int), buckets - 1))
    ahead = 0 if causal else buckets * (distances < 0)
    return jnp.asarray(table)[jnp.minimum(jnp.abs(distances), config.max_distance)] + ahead


class Block(nn.Module):
    """Its `bias` is `[heads, queries, keys]`; or in decoding `[distances, heads]`, for the distances from 0."""

    config: T5Config

    @nn.compact
    def __call__(
        self, x: jax.Array, layout: Layout, bias: jax.Array, prompt: Encoded | KVCache | None
    ) -> tuple[jax.Array, tuple[KeysValues, KeysValues | None]]:
        c = self.config

        def linear(name: str, features: int, x: jax.Array) -> jax.Array:
            return Linear(features, c.dtype, biased=False, name=name)(x)

        def heads(name: str, x: jax.Array) -> jax.Array:
            return linear(name, c.heads * c.head_size, x).reshape(len(x), c.heads, c.head_size)

        def attend(queries: jax.Array, seen: KeysValues, of: Layout, causal: bool, bias: Any = None) -> jax.Array:
            keys, values = (on_grid(array, of) for array in seen)
            mask = AttentionMask(of.mask, causal=causal)
            return off_grid(plain_attention(on_grid(queries, layout), keys, values, mask, bias, scale=1), layout)

        normed = rms_norm(c.epsilon, "attention_norm")(x)
        queries, new, of_prompt = heads("query", normed), (heads("key", normed), heads("value", normed)), None
        if isinstance(prompt, KVCache):
            attended = CachedLayer(prompt, layout.mask).attend_to_response(queries, *new, bias)
        else:
            attended = attend(queries, new, layout, prompt is not None, bias)
        x += linear("attention_out", c.hidden_size, attended)
        if prompt is not None:
            queries = heads("cross_query", rms_norm(c.epsilon, "cross_norm")(x))
            if isinstance(prompt, KVCache):
                attended = CachedLayer(prompt, layout.mask).attend_to_prompt(queries)
            else:
                of_prompt = heads("cross_key", prompt.states), heads("cross_value", prompt.states)
                attended = attend(queries, of_prompt, prompt.layout, False)
            x += linear("cross_out", c.hidden_size, attended)
        normed = rms_norm(c.epsilon, "mlp_norm")(x)
        inner = ACTIVATIONS[c.activation](linear("gate" if c.gated else "widen", c.inner_size, normed))
        if c.gated:
            inner *= linear("up", c.inner_size, normed)
        return x + linear("down", c.hidden_size, inner), (new, of_prompt)


class Half(nn.Module):
    """The decoder if it is given a `prompt`, encoded or cached, and otherwise the encoder."""

    config: T5Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, prompt: Encoded | KVCache | None = None
    ) -> tuple[jax.Array, Any]:
        """Also the keys and values of each layer: those of the tokens, and those of the prompt."""
        c, causal = self.config, prompt is not None
        name, layers = ("decoder", c.decoder_layers) if causal else ("encoder", c.layers)
        caches = [prompt.of_layer(n) for n in range(layers)] if isinstance(prompt, KVCache) else None
        distances = jnp.arange(c.max_distance + 1) if caches else AttentionMask(layout.mask).distances(tokens.shape[1])
        bias = embedding(c.buckets, c.heads, f"{name}_distances")(_distance_buckets(c, distances, causal))
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(layout.ids(tokens))
        block, bias = Block(c, parent=None), bias if caches else bias.transpose(2, 0, 1)
        stack = Stack(f"{name}_blocks", LayerKind(c.head_size, c.heads, c.inner_size), tuple(range(layers)))

        def layer(_: Stack, x: jax.Array, inputs: Any) -> Any:
            weights, cache = inputs
            return block.apply({"params": weights}, x, layout, bias, cache or prompt)

        inputs = {stack.name: (stack_weights(self, stack, block, x, layout, bias, prompt), caches)}
        x, outputs = run_section(Section((stack,), 1), layer, x, inputs, scanned_remat_policy(c))
        return rms_norm(c.epsilon, f"{name}_norm")(x), tuple(zip(*outputs.values(), strict=True))


def init_t5(key: jax.Array, config: T5Config) -> Params:
    network, one = Half(config), jnp.ones((1, 1), int)
    layout, (first, second) = Layout(one > 0), jax.random.split(key)
    decoder = network.init(second, one, layout, Encoded(layout, jnp.ones((1, config.hidden_size))))
    return {**network.init(first, one, layout)["params"], **decoder["params"], **init_head(key, config, None)}


def t5_policy(config: T5Config, eos_tokens: tuple[int, ...] = ()) -> Policy:
    run = partial(run_network, Half(config))

    def encode(params: Params, tokens: jax.Array, layout: Layout) -> Encoded:
        return Encoded(layout, run(params, tokens, layout)[0])

    def hidden(
        params: Params,
        tokens: jax.Array,
        mask: jax.Array,
        token_indices: jax.Array,
        start: Any,
        budget: Budget | SharedBudget | None,
    ) -> jax.Array:
        # The start token takes the column of the prompt's last token: as in a decoder, it predicts the first answer.
        (rows, width), read, written = tokens.shape, slice(None), slice(None)
        past_start = jnp.arange(width) - jnp.reshape(start, (-1, 1))
        targets = jnp.where(past_start == -1, config.start_token, tokens)
        if isinstance(start, int):  # then each half needs only its own columns
            read, written = slice(start), slice(start - 1, None)
            token_indices = token_indices // width * (width - start + 1) + jnp.maximum(
                token_indices % width - start + 1, 0
            )
        shared = shared_columns(tokens, mask, start) if isinstance(budget, SharedBudget) else None
        prompt = fitted_layout((mask & (past_start < 0))[:, read], budget.tokens if budget else None, shared)
        response = fitted_layout((mask & (past_start >= -1))[:, written], budget.trained + rows if budget else None)
        states, _ = run(params, targets[:, written], response, encode(params, tokens[:, read], prompt))
        return response.select(states, token_indices)

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, more_tokens: int) -> Read:
        one = Layout(jnp.ones((len(tokens), 1), bool))
        starts = jnp.full(one.mask.shape, config.start_token)
        last, (first, prompt) = run(params, starts, one, encode(params, tokens, Layout(mask)))
        return Read(
            last,
            KVCache.prefilled(
                by_row(prompt, Layout(mask)), mask, more_tokens, [None] * len(prompt), by_row(first, one)
            ),
        )

    def extend(params: Params, cache: KVCache, tokens: jax.Array, counts: jax.Array) -> Read:
        layout = Layout(jnp.arange(tokens.shape[1]) < counts[:, None])
        states, (new, _) = run(params, tokens, layout, cache)
        return Read(layout.select(states, last_token_indices(layout.mask)), cache.extended(counts, new))

    def logits(params: Params, hidden: jax.Array) -> jax.Array:
        return output_logits(config, params, hidden * config.output_scale)

    model = CachedModel(prefill, extend)
    return transformer_policy(
        config, eos_tokens, model, hidden=PackedFunction(hidden, narrowed=partial(narrowed, config)), logits=logits
    )
