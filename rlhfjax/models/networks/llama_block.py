"""One layer of the Llama decoder, with the options in which its descendants differ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from rlhfjax.core.protocols import Params
from rlhfjax.models.cache import KeysValues, KVCache
from rlhfjax.models.experts.dispatch import Experts, mixture
from rlhfjax.models.experts.router import RouterUsage, route
from rlhfjax.models.layout import Layout
from rlhfjax.models.networks.decoder import causal_attention
from rlhfjax.models.networks.layers import (
    ACTIVATIONS,
    INITIAL_WEIGHTS,
    Linear,
    TransformerConfig,
    embedding,
    layer_norm,
)
from rlhfjax.models.networks.prepared import joined_name
from rlhfjax.models.networks.rope import Rotation
from rlhfjax.models.networks.stacks import LayerKind, Section, Stack, sections_of
from rlhfjax.parallel.sharding import EXPERT_MODULES, constrain, platform


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(TransformerConfig):
    kinds: tuple[LayerKind, ...]
    """One for each layer."""
    activation: str = "silu"
    biased: tuple[str, ...] = ()
    """The matrices that have a bias."""
    norm: Literal["rms", "offset rms", "layer"] = "rms"
    """An offset norm multiplies by 1 + its weight."""
    norm_places: tuple[Literal["input", "output"], ...] = ("input",)
    """Of attention and of the MLP."""
    query_key_norm: Literal["head", "projection"] | None = None
    value_norm: bool = False
    qkv: Literal["apart", "joined", "joined by head"] = "apart"
    mlp: Literal["gated", "joined", "plain"] = "gated"
    parallel: bool = False
    """The MLP reads the layer's input, as attention does."""
    attention_scale: float | None = None
    """By default, head size ** -0.5."""
    attention_cap: float | None = None
    embedding_scale: float = 1.0
    layer_embedding_size: int = 0
    """Each layer gets an embedding of the token of its own."""
    scales_layers: bool = False
    """A constant multiplies each layer's output."""

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        return sections_of(self.kinds)

    @property
    def stacks(self) -> list[Stack]:
        return [stack for section in self.sections for stack in section.stacks]

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(kind.window for kind in self.kinds if kind.reads_layer is None)

    @property
    def head_size(self) -> int:
        return min((kind.head_size for kind in self.kinds), default=0)


class LayerInputs(NamedTuple):
    layout: Layout
    rotation: Rotation | None
    cache: KVCache | None = None
    """In decoding, of this layer alone."""
    borrowed: KeysValues | None = None
    """Those of `LayerKind.reads_layer`."""
    copies: Any = None
    """`Layout.copies`, for a router."""
    replay: jax.Array | None = None
    embedding: jax.Array | None = None


class LayerOutputs(NamedTuple):
    keys_values: KeysValues | None
    experts: jax.Array | None = None
    usage: RouterUsage | None = None


class Scale(nn.Module):
    size: int
    initial: float

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("scale", nn.initializers.constant(self.initial), (self.size,), jnp.float32)


class ExpertMatrices(nn.Module):
    """Its weights, in any of the forms that a `Linear`'s may have."""

    shape: tuple[int, int, int]

    @nn.compact
    def __call__(self) -> Params:
        if self.is_initializing():
            self.param("kernel", INITIAL_WEIGHTS, self.shape, jnp.float32)
        return dict(self.variables["params"])


def unscaled_rms(config: LlamaConfig, x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.epsilon)


def normalized(config: LlamaConfig, name: str, x: jax.Array) -> jax.Array:
    if config.norm == "layer":
        return layer_norm(config.epsilon, name)(x)
    # In this order, and not in Flax's, a GPU gets one kernel.
    offset = int(config.norm == "offset rms")
    return unscaled_rms(config, x) * (offset + Scale(x.shape[-1], 1 - offset, name=name)())


def gated(activation: Callable[[jax.Array], jax.Array], gate: jax.Array, up: jax.Array) -> jax.Array:
    if platform() == "gpu":  # only behind a barrier does XLA read them once for the result and both gradients
        gate, up = jax.lax.optimization_barrier((gate, up))
    return (activation(gate.astype(jnp.float32)) * up).astype(up.dtype)


class Block(nn.Module):
    config: LlamaConfig
    kind: LayerKind

    @nn.compact
    def __call__(self, x: jax.Array, given: LayerInputs) -> tuple[jax.Array, LayerOutputs]:
        c = self.config

        def residual(x: jax.Array) -> jax.Array:
            """In a full pass, the tensor axis shares the norms' work and the stored activations by token.

            In decoding it must not: the compiler would split the product before it, and read its weights twice.
            """
            return constrain(x, "tokens" if given.cache is None else None, None)

        def read(name: str, x: jax.Array) -> jax.Array:
            """Narrowed once for all its products, so that their gradients need one sum over the tensor axis."""
            x = normalized(c, f"{name}_norm", x) if "input" in c.norm_places else x
            return constrain(residual(x.astype(c.dtype)))

        def added(x: jax.Array, name: str, y: jax.Array) -> jax.Array:
            return residual(x + (normalized(c, f"{name}_out_norm", residual(y)) if "output" in c.norm_places else y))

        start = residual(x)
        attended, keys_values = self._attention(read("attention", start), given)
        x, outputs = added(x, "attention", attended), LayerOutputs(keys_values)
        normed = read("mlp", start if c.parallel else x)
        if self.kind.has_experts:
            mixed, outputs = self._mixture(normed, given, keys_values)
        x = added(x, "mlp", mixed if self.kind.has_experts else self._mlp(normed))
        if given.embedding is not None:
            gated = ACTIVATIONS[c.activation](self._linear("layer_gate", c.layer_embedding_size, x)) * given.embedding
            x = added(x, "layer", self._linear("layer_out", c.hidden_size, gated))
        if c.scales_layers:
            x *= jax.lax.stop_gradient(Scale(1, 1, name="layer_scale")())
        return x, outputs

    @nn.nowrap
    def _linear(self, name: str, features: int, x: jax.Array) -> jax.Array:
        return Linear(features, self.config.dtype, name in self.config.biased, name=name)(x)

    @nn.nowrap
    def _linears(self, x: jax.Array, **features: int) -> list[jax.Array]:
        """Several of one input. For decoding, their kernels may have been joined into one product."""
        products: Any = [None] * len(features)
        joined: Any = self.get_variable("params", joined_name(features))
        if joined is not None:
            # The barriers keep XLA from joining an adapter to it for each token, and from finishing it for each reader.
            whole = jax.lax.optimization_barrier(jax.lax.optimization_barrier(x) @ joined["kernel"])
            products = jnp.split(whole, np.cumsum([*features.values()])[:-1], -1)
        return [
            Linear(size, self.config.dtype, name in self.config.biased, name=name)(x, product)
            for (name, size), product in zip(features.items(), products, strict=True)
        ]

    @nn.nowrap
    def _projections(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, `[tokens, heads * head size]`; or the queries of a layer that has no others."""
        c, kind = self.config, self.kind
        query_size, key_size = c.heads * kind.head_size, kind.key_heads * kind.head_size
        if c.qkv != "apart":
            joined = self._linear("qkv", query_size + 2 * key_size, x)
            if c.qkv == "joined":
                return jnp.split(joined, [query_size, query_size + key_size], -1)
            return [part.reshape(len(x), -1) for part in jnp.split(joined.reshape(len(x), c.heads, -1), 3, -1)]
        if kind.reads_layer is not None:
            return self._linears(x, query=query_size)
        if kind.keys_as_values:
            queries, keys = self._linears(x, query=query_size, key=key_size)
            return [queries, keys, keys]
        return self._linears(x, query=query_size, key=key_size, value=key_size)

    @nn.nowrap
    def _attention(self, x: jax.Array, given: LayerInputs) -> tuple[jax.Array, KeysValues | None]:
        c, size = self.config, self.kind.head_size

        def heads(name: str, y: jax.Array) -> jax.Array:
            y = normalized(c, f"{name}_norm", y) if c.query_key_norm == "projection" else y
            y = y.reshape(len(y), -1, size)
            y = normalized(c, f"{name}_norm", y) if c.query_key_norm == "head" else y
            return y if given.rotation is None else given.rotation.applied(y)

        queries, *others = self._projections(x)
        queries, new = heads("query", queries), None
        if c.attention_scale is not None:
            queries *= c.attention_scale * size**0.5
        if others:
            values = others[1].reshape(len(x), -1, size)
            values = unscaled_rms(c, values) if c.value_norm else values
            new = heads("key", others[0]).astype(c.dtype), values.astype(c.dtype)
        keys_values: Any = new or given.borrowed
        attended = causal_attention(
            queries.astype(c.dtype), keys_values, given.layout, given.cache, self.kind.window, c.attention_cap
        )
        return self._linear("attention_out", c.hidden_size, attended), new

    @nn.nowrap
    def _mlp(self, x: jax.Array) -> jax.Array:
        c, size, activation = self.config, self.kind.inner_size, ACTIVATIONS[self.config.activation]
        if c.mlp == "plain":
            inner = activation(self._linear("up", size, x))
        elif c.mlp == "joined":
            gate, up = jnp.split(self._linear("gate_up", 2 * size, x), 2, -1)
            inner = gated(activation, gate, up)
        else:
            inner = gated(activation, *self._linears(x, gate=size, up=size))
        return self._linear("down", c.hidden_size, inner)

    @nn.nowrap
    def _mixture(self, x: jax.Array, given: LayerInputs, new: KeysValues | None) -> tuple[jax.Array, LayerOutputs]:
        c, router, size = self.config, self.config.router, self.kind.inner_size
        assert router is not None
        shapes = (router.experts, c.hidden_size, 2 * size), (router.experts, size, c.hidden_size)
        weights = {name: ExpertMatrices(shape, name=name)() for name, shape in zip(EXPERT_MODULES, shapes, strict=True)}
        matrix = embedding(router.experts, c.hidden_size, "router").embedding
        choices = route(router, matrix, x, given.copies, given.replay)
        mixed = mixture(
            Experts(router.experts, ACTIVATIONS[c.activation], given.cache is not None), weights, x, choices
        )
        return mixed, LayerOutputs(new, choices.experts, choices.usage)
