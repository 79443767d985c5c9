"""From a decoder-only network to a policy or a classifier.

The network is called as (tokens, layout, cells, cache=None), and returns the hidden states at `cells` and its layers'
keys and values: those of `tokens`, or the cache's with them added.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.models.attention import KVCache, Sight, repeat_cache
from rlhfjax.models.layers import INITIAL_WEIGHTS, TransformerConfig
from rlhfjax.models.layout import Layout, last_cells, positions
from rlhfjax.models.policy import Budget, Classifier, Params, Policy
from rlhfjax.models.sharding import constrain, for_decoding, platform

FEW_ROWS = 64


def sight_and_positions(layout: Layout, cache: KVCache | None) -> tuple[Sight, jax.Array]:
    """What the tokens see, and their flat positions."""
    if cache is None:
        return Sight(layout.mask), layout.flatten(positions(layout.mask))
    return cache.sight(), cache.mask.sum(-1)


def init_head(key: jax.Array, config: TransformerConfig, labels: int | None) -> Params:
    """A classifier's head, or a policy's output projection if it has its own."""
    key = jax.random.fold_in(key, 1)
    if labels is not None:
        return {"score": {"kernel": INITIAL_WEIGHTS(key, (config.hidden_size, labels), jnp.float32)}}
    shape = config.vocab_size, config.hidden_size
    return {} if config.tied else {"output": {"embedding": INITIAL_WEIGHTS(key, shape, jnp.float32)}}


def output_logits(config: TransformerConfig, params: Params, hidden: jax.Array) -> jax.Array:
    # Float32 whatever the compute type: near -100, where GPT-2's logits lie, bfloat16 has steps of 0.5.
    projection = params["tokens" if config.tied else "output"]["embedding"]
    if platform() == "cpu" and len(hidden) <= FEW_ROWS:
        # A CPU repacks a product's right side, so that should be the small one. Barriers keep XLA from swapping back.
        return jax.lax.optimization_barrier(projection @ jax.lax.optimization_barrier(hidden.T)).T
    return constrain(jnp.einsum("kd,vd->kv", constrain(hidden), projection), "vocab")


def init_decoder(network: Any, key: jax.Array, labels: int | None) -> Params:
    """Random weights of a policy, or of a classifier with that many `labels`."""
    one = jnp.ones((1, 1), int)
    return {**network.init(key, one, Layout(one > 0), one[0] - 1)["params"], **init_head(key, network.config, labels)}


def transformer_policy(config: TransformerConfig, eos_tokens: tuple[int, ...], **functions: Any) -> Policy:
    return Policy(
        **functions,
        repeat_cache=repeat_cache,
        for_decoding=partial(for_decoding, dtype=config.dtype),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        eos_tokens=eos_tokens,
    )


def decoder_policy(network: Any, eos_tokens: tuple[int, ...]) -> Policy:
    config = network.config

    def hidden(
        params: Params, tokens: jax.Array, mask: jax.Array, cells: jax.Array, start: Any, budget: Budget | None
    ) -> jax.Array:
        return network.apply({"params": params}, tokens, Layout(mask, budget.tokens if budget else None), cells)[0]

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, room: int) -> tuple[jax.Array, KVCache]:
        last, layers = network.apply({"params": params}, tokens, Layout(mask), last_cells(mask))
        return last, KVCache.with_room(layers, mask, room)

    def decode(params: Params, cache: KVCache, tokens: jax.Array) -> tuple[jax.Array, KVCache]:
        layout = Layout(jnp.ones((len(tokens), 1), bool))
        last, layers = network.apply({"params": params}, tokens[:, None], layout, jnp.arange(len(tokens)), cache)
        return last, cache.advanced(layers)

    logits = partial(output_logits, config)
    return transformer_policy(config, eos_tokens, hidden=hidden, logits=logits, prefill=prefill, decode=decode)


def decoder_classifier(network: Any, labels: tuple[str, ...]) -> Classifier:
    def logits(params: Params, tokens: jax.Array, mask: jax.Array, budget: int | None) -> jax.Array:
        last, _ = network.apply({"params": params}, tokens, Layout(mask, budget), last_cells(mask))
        return last @ params["score"]["kernel"]

    return Classifier(logits=logits, labels=labels, max_positions=network.config.max_positions)
