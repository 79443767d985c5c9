"""The Llama decoder (Touvron et al. 2023). Every other decoder but GPT-2 is the same network with other settings."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhfjax.core.protocols import Classifier, Params, Policy
from rlhfjax.models.cache import KVCache
from rlhfjax.models.layout import Layout
from rlhfjax.models.networks.decoder import Decoded, decoder_classifier, decoder_policy, init_decoder
from rlhfjax.models.networks.layers import Linear, embedding, scanned_remat_policy
from rlhfjax.models.networks.llama_block import Block, LayerInputs, LayerOutputs, LlamaConfig, normalized
from rlhfjax.models.networks.stacks import Stack, run_section, stack_weights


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
        outputs: dict[int, LayerOutputs] = {}
        for section in c.sections:
            shared, inputs = {}, {}
            for stack in section.stacks:
                name, rope, source = stack.name, stack.kind.rope, stack.kind.reads_layer
                borrowed = None if source is None else outputs[source].memory
                shared[name] = LayerInputs(layout, rope and rope.at(positions), borrowed=borrowed, copies=copies)
                own: Any = {"replay": replays.get(name), "embedding": embeddings.get(name)}
                first = shared[name]._replace(**jax.tree.map(lambda y: y[0], own))
                if cache is not None:  # the layers that borrow keys and values come last, so the others' numbers hold
                    own["cache"] = [cache.of_layer(n if source is None else source) for n in stack.layers]
                inputs[name] = stack_weights(self, stack, Block(c, stack.kind, parent=None), x, first), own
            x, found = run_section(section, partial(_layer, c, shared), x, inputs, scanned_remat_policy(c))
            outputs |= found
        hidden = normalized(c, "final_norm", layout.select(x, token_indices))
        memories: Any = [outputs[n].memory for n in range(len(c.windows))]
        if c.router is None:
            return Decoded(hidden, memories)
        routed = [outputs[n][1:] for stack in c.stacks if stack.kind.has_experts for n in stack.layers]
        experts, usage = jax.tree.map(lambda *parts: jnp.stack(parts), *routed)
        return Decoded(hidden, memories, experts.swapaxes(0, 1).reshape(len(x), -1).astype(c.router.dtype), usage)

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


def _layer(config: LlamaConfig, shared: dict[str, LayerInputs], stack: Stack, x: jax.Array, inputs: Any) -> Any:
    weights, own = inputs
    return Block(config, stack.kind, parent=None).apply({"params": weights}, x, shared[stack.name]._replace(**own))


def init_llama(key: jax.Array, config: LlamaConfig, labels: int | None = None) -> Params:
    return init_decoder(Llama(config), key, labels)


def llama_policy(config: LlamaConfig, eos_tokens: tuple[int, ...] = ()) -> Policy:
    return decoder_policy(Llama(config), eos_tokens)


def llama_classifier(config: LlamaConfig, labels: tuple[str, ...]) -> Classifier:
    return decoder_classifier(Llama(config), labels)
