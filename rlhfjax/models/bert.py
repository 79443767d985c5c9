"""BERT (Devlin et al. 2019) as a classifier. DistilBERT and RoBERTa are the same network with other settings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.models.attention import Sight, attend, split_heads
from rlhfjax.models.layers import ACTIVATIONS, Linear, TransformerConfig, embedding, layer_norm, wanted_tokens
from rlhfjax.models.layout import Layout, positions
from rlhfjax.models.policy import Classifier, Params


@dataclass(frozen=True, kw_only=True)
class BertConfig(TransformerConfig):
    epsilon: float = 1e-12
    segments: int = 0
    """Token types. One text is all of type 0; DistilBERT has none."""
    first_position: int = 0
    """RoBERTa's positions start after its padding id."""
    pooler_activation: str = "tanh"


class Block(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, x: jax.Array, layout: Layout, cells: jax.Array | None) -> jax.Array:
        c = self.config
        queries, keys, values = (
            split_heads(Linear(c.hidden_size, c.dtype, name=name)(x), layout, c.heads)
            for name in ("query", "key", "value")
        )
        x, attended = wanted_tokens(x, attend(queries, keys, values, Sight(layout.mask, causal=False)), layout, cells)
        x = layer_norm(c.epsilon, "attention_norm")(x + Linear(c.hidden_size, c.dtype, name="attention_out")(attended))
        inner = ACTIVATIONS[c.activation](Linear(c.inner_size, c.dtype, name="up")(x))
        return layer_norm(c.epsilon, "mlp_norm")(x + Linear(c.hidden_size, c.dtype, name="down")(inner))


class Bert(nn.Module):
    config: BertConfig
    labels: int

    @nn.compact
    def __call__(self, tokens: jax.Array, layout: Layout) -> jax.Array:
        c = self.config

        def embed(name: str, size: int, ids: jax.Array) -> jax.Array:
            return embedding(size, c.hidden_size, name)(layout.ids(ids))

        x = embed("tokens", c.vocab_size, tokens)
        x += embed("positions", c.first_position + c.max_positions, c.first_position + positions(layout.mask))
        if c.segments:
            x += embed("segments", c.segments, jnp.zeros_like(tokens))
        x = layer_norm(c.epsilon, "embedding_norm")(x)

        first_cells = jnp.arange(len(tokens)) * tokens.shape[1] + layout.mask.argmax(-1)
        for i in range(c.layers):
            block = (nn.remat(Block) if c.remat else Block)(c, name=f"block_{i}")
            x = block(x, layout, first_cells if i == c.layers - 1 else None)
        pooled = ACTIVATIONS[c.pooler_activation](Linear(c.hidden_size, name="pooler")(x))
        return Linear(self.labels, name="score")(pooled)


def init_bert(key: jax.Array, config: BertConfig, labels: int) -> Params:
    one = jnp.ones((1, 1), int)
    return Bert(config, labels).init(key, one, Layout(one > 0))["params"]


def bert_classifier(config: BertConfig, labels: tuple[str, ...]) -> Classifier:
    network = Bert(config, len(labels))

    def logits(params: Params, tokens: jax.Array, mask: jax.Array, budget: int | None) -> jax.Array:
        return jnp.asarray(network.apply({"params": params}, tokens, Layout(mask, budget)))

    return Classifier(logits=logits, labels=labels, max_positions=config.max_positions)
