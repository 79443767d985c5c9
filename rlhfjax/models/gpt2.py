"""GPT-2 (Radford et al. 2019), as a policy and as a classifier."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.models.layers import (
    ACTIVATIONS,
    INITIAL_WEIGHTS,
    Linear,
    TransformerConfig,
    attend,
    layer_norm,
    split_heads,
    wanted_tokens,
)
from rlhfjax.models.layout import Layout, last_cells, positions
from rlhfjax.models.policy import Classifier, Params, Policy

KeysValues = tuple[jax.Array, jax.Array]


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TransformerConfig):
    activation: str = "gelu_new"
    epsilon: float = 1e-5
    tied: bool = True


class KVCache(NamedTuple):
    layers: list[KeysValues]
    """Each `[rows, heads, slots, D / heads]`."""
    mask: jax.Array
    """`[rows, slots]`, true where a real token is stored."""
    slot: jax.Array
    """Where the next token goes. Prompts are left-padded, so it is the same for every row."""


class Block(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        layout: Layout,
        visible: jax.Array,
        cells: jax.Array | None,
        past: KeysValues | None,
        slot: jax.Array | None,
    ) -> tuple[jax.Array, KeysValues]:
        c = self.config
        mixed = Linear(3 * c.hidden_size, c.dtype, name="qkv")(layer_norm(c.epsilon, "attention_norm")(x))
        queries, keys, values = (split_heads(part, layout, c.heads) for part in jnp.split(mixed, 3, -1))
        if past is not None and slot is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(past[0], keys, slot, 2)
            values = jax.lax.dynamic_update_slice_in_dim(past[1], values, slot, 2)
        x, attended = wanted_tokens(x, attend(queries, keys, values, visible), layout, cells)
        x += Linear(c.hidden_size, c.dtype, name="attention_out")(attended)
        inner = Linear(c.inner_size, c.dtype, name="up")(layer_norm(c.epsilon, "mlp_norm")(x))
        return x + Linear(c.hidden_size, c.dtype, name="down")(ACTIVATIONS[c.activation](inner)), (keys, values)


class GPT2(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: Layout, cells: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, list[KeysValues]]:
        """Hidden states at `cells`, and each layer's keys and values. A `cache` has the new token in its mask."""
        c = self.config
        if cache is None:
            places = positions(layout.mask)
            visible = layout.mask[:, None] & jnp.tri(tokens.shape[1], dtype=bool)
        else:
            places = cache.mask.sum(-1, keepdims=True) - 1
            visible = cache.mask[:, None]
        tokens = jnp.where(layout.mask, tokens, 0)
        x = nn.Embed(c.vocab_size, c.hidden_size, embedding_init=INITIAL_WEIGHTS, name="tokens")(layout.flatten(tokens))
        x += nn.Embed(c.max_positions, c.hidden_size, embedding_init=INITIAL_WEIGHTS, name="positions")(
            layout.flatten(places)
        )
        layers = []
        for i in range(c.layers):
            block = (nn.remat(Block) if c.remat else Block)(c, name=f"block_{i}")
            past, slot = (None, None) if cache is None else (cache.layers[i], cache.slot)
            x, keys_values = block(x, layout, visible, cells if i == c.layers - 1 else None, past, slot)
            layers.append(keys_values)
        return layer_norm(c.epsilon, "final_norm")(x), layers


def init_gpt2(key: jax.Array, config: GPT2Config, labels: int | None = None) -> Params:
    """Random weights of a policy, or of a classifier with that many `labels`."""
    one = jnp.ones((1, 1), int)
    params = dict(GPT2(config).init(key, one, Layout(one > 0), one[0] - 1)["params"])
    head_key = jax.random.fold_in(key, 1)
    if labels is not None:
        params["score"] = {"kernel": INITIAL_WEIGHTS(head_key, (config.hidden_size, labels), jnp.float32)}
    elif not config.tied:
        params["output"] = {
            "embedding": INITIAL_WEIGHTS(head_key, (config.vocab_size, config.hidden_size), jnp.float32)
        }
    return params


def gpt2_policy(config: GPT2Config, eos_tokens: tuple[int, ...] = ()) -> Policy:
    network = GPT2(config)

    def hidden(params: Params, tokens: jax.Array, mask: jax.Array, cells: jax.Array, budget: int | None) -> jax.Array:
        return network.apply({"params": params}, tokens, Layout(mask, budget), cells)[0]

    def logits(params: Params, hidden: jax.Array) -> jax.Array:
        # Float32 whatever the compute type: near -100, where these logits lie, bfloat16 has steps of 0.5.
        return jnp.einsum("kd,vd->kv", hidden, params["tokens" if config.tied else "output"]["embedding"])

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, room: int) -> tuple[jax.Array, KVCache]:
        last, layers = network.apply({"params": params}, tokens, Layout(mask), last_cells(mask))
        roomy = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, room), (0, 0))), layers)
        return last, KVCache(roomy, jnp.pad(mask, ((0, 0), (0, room))), jnp.asarray(tokens.shape[1]))

    def decode(params: Params, cache: KVCache, tokens: jax.Array) -> tuple[jax.Array, KVCache]:
        cache = cache._replace(mask=cache.mask.at[:, cache.slot].set(True))
        layout = Layout(jnp.ones((len(tokens), 1), bool))
        last, layers = network.apply({"params": params}, tokens[:, None], layout, jnp.arange(len(tokens)), cache)
        return last, cache._replace(layers=layers, slot=cache.slot + 1)  # type: ignore[arg-type]

    return Policy(
        hidden=hidden,
        logits=logits,
        prefill=prefill,
        decode=decode,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        eos_tokens=eos_tokens,
    )


def gpt2_classifier(config: GPT2Config, labels: tuple[str, ...]) -> Classifier:
    hidden = gpt2_policy(config).hidden

    def logits(params: Params, tokens: jax.Array, mask: jax.Array, budget: int | None) -> jax.Array:
        return hidden(params, tokens, mask, last_cells(mask), budget) @ params["score"]["kernel"]

    return Classifier(logits=logits, labels=labels, max_positions=config.max_positions)
