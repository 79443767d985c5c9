"""From an encoder, which is made as (config, labels) and called as (tokens, layout), to a classifier."""

from typing import Any

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Classifier, PackedFunction, Params
from rlhfjax.models.layout import Layout, fitted_layout
from rlhfjax.models.networks.layers import TransformerConfig


def init_encoder(encoder: Any, key: jax.Array, config: TransformerConfig, labels: int) -> Params:
    one = jnp.ones((1, 1), int)
    return encoder(config, labels).init(key, one, Layout(one > 0))["params"]


def encoder_classifier(encoder: Any, config: TransformerConfig, labels: tuple[str, ...]) -> Classifier:
    network = encoder(config, len(labels))

    def logits(params: Params, tokens: jax.Array, mask: jax.Array, budget: int | None) -> jax.Array:
        return jnp.asarray(network.apply({"params": params}, tokens, fitted_layout(mask, budget)))

    return Classifier(logits=PackedFunction(logits), labels=labels, max_positions=config.max_positions)
