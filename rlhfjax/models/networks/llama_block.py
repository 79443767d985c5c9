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
from rlhfjax.models.cache import KeysValues, KVCache, Memory
from rlhfjax.models.delta import DeltaInputs, DeltaSizes, delta_net
from rlhfjax.models.experts.dispatch import Clamp, Experts, mixture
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
    """The matrices that have a bias, which may include the "router" and the "experts"."""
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
    has_sinks: bool = False
    gates_attention: bool = False
    """Beside each head's query, its projection gives a gate for the head's result."""
    joins_delta_projections: bool = False
    """A delta net has two where it would have four, and both are ordered by key head."""
    shared_expert_size: int = 0
    """Beside its chosen experts, every token passes a gated MLP of this inner size."""
    expert_clamp: Clamp | None = None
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
    memory: Memory | None
    experts: jax.Array | None = None
    usage: RouterUsage | None = None


class SmallWeight(nn.Module):
    """A small weight that is no `Linear`'s. It stays float32, and is never sharded, adapted or decayed."""

    shape: tuple[int, ...]
    initial: float = 0
    role: Literal["scale", "bias"] = "scale"

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param(self.role, nn.initializers.constant(self.initial), self.shape, jnp.float32)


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
    return unscaled_rms(config, x) * (offset + SmallWeight(x.shape[-1:], 1 - offset, name=name)())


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
        attended, memory = (self._delta_net if self.kind.delta else self._attention)(read("attention", start), given)
        x, outputs = added(x, "attention", attended), LayerOutputs(memory)
        normed = read("mlp", start if c.parallel else x)
        if self.kind.has_experts:
            mixed, outputs = self._mixture(normed, given, memory)
        x = added(x, "mlp", mixed if self.kind.has_experts else self._mlp(normed, self.kind.inner_size))
        if given.embedding is not None:
            gated = ACTIVATIONS[c.activation](self._linear("layer_gate", c.layer_embedding_size, x)) * given.embedding
            x = added(x, "layer", self._linear("layer_out", c.hidden_size, gated))
        if c.scales_layers:
            x *= jax.lax.stop_gradient(SmallWeight((1,), 1, name="layer_scale")())
        return x, outputs

    @nn.nowrap
    def _linear(self, name: str, features: int, x: jax.Array) -> jax.Array:
        return Linear(features, self.config.dtype, name in self.config.biased, name=name)(x)

    @nn.nowrap
    def _bias(self, name: str, *shape: int) -> jax.Array:
        return SmallWeight(shape, role="bias", name=name)()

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
        query_size, key_size = c.heads * kind.head_size * (1 + c.gates_attention), kind.key_heads * kind.head_size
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
    def _attention(self, x: jax.Array, given: LayerInputs) -> tuple[jax.Array, Memory | None]:
        c, size = self.config, self.kind.head_size

        def heads(name: str, y: jax.Array) -> jax.Array:
            y = normalized(c, f"{name}_norm", y) if c.query_key_norm == "projection" else y
            y = y.reshape(len(y), -1, size)
            y = normalized(c, f"{name}_norm", y) if c.query_key_norm == "head" else y
            return y if given.rotation is None else given.rotation.applied(y)

        queries, *others = self._projections(x)
        if c.gates_attention:
            queries, gate = (y.reshape(len(x), -1) for y in jnp.split(queries.reshape(len(x), c.heads, -1), 2, -1))
        queries, new = heads("query", queries), None
        if c.attention_scale is not None:
            queries *= c.attention_scale * size**0.5
        if others:
            values = others[1].reshape(len(x), -1, size)
            values = unscaled_rms(c, values) if c.value_norm else values
            new = heads("key", others[0]).astype(c.dtype), values.astype(c.dtype)
        keys_values: Any = new or given.borrowed
        sinks = self._bias("sinks", c.heads) if c.has_sinks else None
        attended = causal_attention(
            queries.astype(c.dtype), keys_values, given.layout, given.cache, self.kind.window, c.attention_cap, sinks
        )
        attended = gated(jax.nn.sigmoid, gate, attended) if c.gates_attention else attended
        return self._linear("attention_out", c.hidden_size, attended), new

    @nn.nowrap
    def _delta_projections(self, x: jax.Array, sizes: DeltaSizes) -> list[jax.Array]:
        """The channels, the output's gate, and the logits of writing and decay: each `[tokens, key heads, ...]`."""
        heads, channels, values = sizes.key_heads, sum(sizes.parts), sizes.parts[-1]

        def by_head(y: jax.Array) -> jax.Array:
            return y.reshape(len(x), heads, -1)

        if self.config.joins_delta_projections:
            wide, narrow = self._linears(x, qkv=heads * (channels + values), write_decay=2 * heads * sizes.group)
            return [*jnp.split(by_head(wide), [channels], -1), *jnp.split(by_head(narrow), 2, -1)]
        rates = dict.fromkeys(("write", "decay"), heads * sizes.group)
        joined, *others = self._linears(x, qkv=heads * channels, delta_gate=heads * values, **rates)
        return [sizes.by_head(joined), *map(by_head, others)]

    @nn.nowrap
    def _delta_net(self, x: jax.Array, given: LayerInputs) -> tuple[jax.Array, Memory | None]:
        sizes = self.kind.delta
        assert sizes is not None
        channels, gate, write, decay = self._delta_projections(x, sizes)
        log_rate, bias = (
            self._bias(name, sizes.key_heads * sizes.group).reshape(decay.shape[1:])
            for name in ("decay_log_rate", "decay_bias")
        )
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(decay + bias)
        inputs = DeltaInputs(channels, jax.nn.sigmoid(write.astype(jnp.float32)), log_decay)
        taps = SmallWeight((channels[0].size, 1, sizes.taps), 1 / sizes.taps, name="convolution")()
        before: Any = given.cache and given.cache.layers[0].response
        read, after = delta_net(sizes, inputs, sizes.by_head(taps[:, 0].T), given.layout, before)
        read = unscaled_rms(self.config, read) * SmallWeight((sizes.value_size,), 1, name="delta_norm")()
        read = gated(jax.nn.silu, gate.reshape(len(x), -1), read.reshape(len(x), -1).astype(gate.dtype))
        return self._linear("delta_out", self.config.hidden_size, read), after

    @nn.nowrap
    def _mlp(self, x: jax.Array, size: int) -> jax.Array:
        c, activation = self.config, ACTIVATIONS[self.config.activation]
        if c.mlp == "plain":
            inner = activation(self._linear("up", size, x))
        elif c.mlp == "joined":
            gate, up = jnp.split(self._linear("gate_up", 2 * size, x), 2, -1)
            inner = gated(activation, gate, up)
        else:
            inner = gated(activation, *self._linears(x, gate=size, up=size))
        return self._linear("down", c.hidden_size, inner)

    @nn.nowrap
    def _mixture(self, x: jax.Array, given: LayerInputs, new: Memory | None) -> tuple[jax.Array, LayerOutputs]:
        c, router, size = self.config, self.config.router, self.kind.inner_size
        assert router is not None
        shapes = (router.experts, c.hidden_size, 2 * size), (router.experts, size, c.hidden_size)
        weights = {name: ExpertMatrices(shape, name=name)() for name, shape in zip(EXPERT_MODULES, shapes, strict=True)}
        if "experts" in c.biased:
            for name, shape in zip(EXPERT_MODULES, shapes, strict=True):
                weights[name]["bias"] = self._bias(f"{name}_bias", router.experts, shape[-1])
        matrix = embedding(router.experts, c.hidden_size, "router").embedding
        bias = self._bias("router_bias", router.experts) if "router" in c.biased else None
        choices = route(router, matrix, x, given.copies, given.replay, bias)
        experts = Experts(router.experts, ACTIVATIONS[c.activation], given.cache is not None, c.expert_clamp)
        mixed = mixture(experts, weights, x, choices)
        if c.shared_expert_size:
            share = jax.nn.sigmoid((x * SmallWeight((1, c.hidden_size), name="shared_gate")()).sum(-1, keepdims=True))
            mixed += share * self._mlp(x, c.shared_expert_size)
        return mixed, LayerOutputs(new, choices.experts, choices.usage)
