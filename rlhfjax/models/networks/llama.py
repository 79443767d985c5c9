"""The Llama decoder (Touvron et al. 2023). Every other decoder but GPT-2 is the same network with other settings."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.core.protocols import Classifier, Params, Policy
from rlhfjax.models.attention.cached import CachedLayer
from rlhfjax.models.cache import KVCache
from rlhfjax.models.layout import Layout
from rlhfjax.models.networks.decoder import Decoded, decoder_classifier, decoder_policy, init_decoder
from rlhfjax.models.networks.layers import TRANSPOSED, Linear, embedding, scanned_remat_policy
from rlhfjax.models.networks.llama_block import Block, LayerInputs, LayerOutputs, LlamaConfig, normalized
from rlhfjax.models.networks.stacks import Stack, scan_section
from rlhfjax.parallel.sharding import EXPERT_MODULES


class Llama(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        layout: Layout,
        token_indices: jax.Array,
        cache: KVCache | None = None,
        replay: jax.Array | None = None,
    ) -> Decoded:
        c, ids = self.config, layout.ids(tokens)
        positions = layout.positions() if cache is None else cache.positions(layout.mask)
        x = embedding(c.vocab_size, c.hidden_size, "tokens")(ids) * c.embedding_scale
        embeddings, replays = self._layer_embeddings(ids, x), _by_stack(c, replay, layout)
        copies = layout.copies() if c.router else None
        outputs: dict[str, LayerOutputs] = {}
        for section in c.sections:
            shared, stacked, inputs = {}, {}, {}
            for stack in section.stacks:
                name, rope = stack.name, stack.kind.rope
                shared[name] = LayerInputs(
                    layout, rope and rope.at(positions), None, _borrowed(c, stack, outputs), copies
                )
                own = {"replay": replays.get(name), "embedding": embeddings.get(name)}
                weights = self._weights(stack, x, shared[name]._replace(**jax.tree.map(lambda y: y[0], own)))
                # A second loop would copy its part of a stack, so decoding reads those weights where they lie.
                in_place = () if cache is None else weights if section.repeats > 1 else EXPERT_MODULES
                stacked[name] = {module: w for module, w in weights.items() if module in in_place}
                inputs[name] = {module: w for module, w in weights.items() if module not in in_place}, own
            layer = partial(_layer, c, shared, stacked, self.variables.get(TRANSPOSED, {}), cache)
            x, found = scan_section(section, layer, x, inputs)
            outputs |= found
        hidden = normalized(c, "final_norm", layout.select(x, token_indices))
        keys_values: Any = tuple(outputs[stack.name].keys_values for stack in c.cached_stacks)
        if c.router is None:
            return Decoded(hidden, keys_values)
        routed = [outputs[stack.name][1:] for stack in c.stacks if stack.kind.has_experts]
        experts, usage = jax.tree.map(lambda *parts: jnp.concatenate(parts), *routed)
        return Decoded(hidden, keys_values, experts.swapaxes(0, 1).reshape(len(x), -1).astype(c.router.dtype), usage)

    @nn.nowrap
    def _weights(self, stack: Stack, x: jax.Array, given: LayerInputs) -> Params:
        if self.is_initializing():
            one = partial(Block(self.config, stack.kind, parent=None).init, x=x, given=given)
            self.param(stack.name, lambda key: jax.vmap(one)(jax.random.split(key, len(stack.layers)))["params"])
        return self.get_variable("params", stack.name)

    @nn.nowrap
    def _layer_embeddings(self, ids: jax.Array, x: jax.Array) -> dict[str, jax.Array]:
        """Gemma 4's: for each stack, `[layers, tokens, size]`."""
        c, size = self.config, self.config.layer_embedding_size
        if not size:
            return {}
        own = embedding(c.vocab_size, c.layers * size, "layer_tokens")(ids).reshape(len(x), -1, size) * size**0.5
        projected = Linear(c.layers * size, c.dtype, False, name="layer_projection")(x) * c.hidden_size**-0.5
        both = (own + normalized(c, "layer_projection_norm", projected.reshape(own.shape))) * 0.5**0.5
        return {stack.name: both[:, stack.layers, :].swapaxes(0, 1) for stack in c.stacks}


def _by_stack(config: LlamaConfig, replay: jax.Array | None, layout: Layout) -> dict[str, jax.Array]:
    """From `[rows, width, layers * chosen]` to each stack's `[layers, tokens, chosen]`."""
    if replay is None or config.router is None:
        return {}
    rest, found = layout.flatten(replay).reshape(-1, config.router.layers, config.router.chosen).swapaxes(0, 1), {}
    for stack in config.stacks:
        if stack.kind.has_experts:
            found[stack.name], rest = jnp.split(rest, [len(stack.layers)])
    return found


def _place_in_cache(config: LlamaConfig, layer: int) -> tuple[int, int]:
    """The number of its stack, and its place there."""
    return next((i, x.layers.index(layer)) for i, x in enumerate(config.cached_stacks) if layer in x.layers)


def _borrowed(config: LlamaConfig, stack: Stack, outputs: dict[str, LayerOutputs]) -> Any:
    if stack.kind.reads_layer is None:
        return None
    number, place = _place_in_cache(config, stack.kind.reads_layer)
    return jax.tree.map(lambda y: y[place], outputs[config.cached_stacks[number].name].keys_values)


def _layer(
    config: LlamaConfig,
    shared: dict[str, LayerInputs],
    stacked: Params,
    transposed: Params,
    cache: KVCache | None,
    stack: Stack,
    x: jax.Array,
    place: jax.Array,
    inputs: tuple[Params, dict[str, Any]],
) -> Any:
    def block(weights: Params, x: jax.Array, given: LayerInputs) -> Any:
        variables = {"params": weights, TRANSPOSED: transposed.get(stack.name, {})}
        return Block(config, stack.kind, parent=None).apply(variables, x, given)

    given = shared[stack.name]._replace(**inputs[1])
    if cache is None:
        return jax.checkpoint(block, prevent_cse=False, policy=scanned_remat_policy(config))(inputs[0], x, given)
    own = partial(jax.lax.dynamic_index_in_dim, index=place, keepdims=False, allow_negative_indices=False)
    weights = {name: w if name in EXPERT_MODULES else jax.tree.map(own, w) for name, w in stacked[stack.name].items()}
    source = stack.kind.reads_layer
    number, layer = (config.cached_stacks.index(stack), place) if source is None else _place_in_cache(config, source)
    cached = CachedLayer(cache, given.layout.mask, layer, config.heads * stack.kind.head_size, number)
    return block(inputs[0] | weights, x, given._replace(cached=cached, place=place))


def init_llama(key: jax.Array, config: LlamaConfig, labels: int | None = None) -> Params:
    return init_decoder(Llama(config), key, labels)


def llama_policy(config: LlamaConfig, eos_tokens: tuple[int, ...] = ()) -> Policy:
    return decoder_policy(Llama(config), eos_tokens)


def llama_classifier(config: LlamaConfig, labels: tuple[str, ...]) -> Classifier:
    return decoder_classifier(Llama(config), labels)
