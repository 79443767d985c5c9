"""From a decoder-only network to a policy or a classifier.

The network is called as (tokens, layout, token_indices, cache=None), and with experts may get `replay` after those. It
returns `Decoded`. Its config has `windows`, for the layers of its cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import (
    Budget,
    CachedFunction,
    CachedModel,
    Classifier,
    PackedFunction,
    Params,
    Policy,
    Read,
    SharedBudget,
)
from rlhfjax.models.attention import causal_layout, ignores_empty_rows, on_grid, self_attention
from rlhfjax.models.attention.cached import CachedLayer
from rlhfjax.models.attention.softmax import soft_capped
from rlhfjax.models.cache import KeysValues, KVCache, Memory, Recurrence
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.layout import Layout, last_token_indices, shared_columns
from rlhfjax.models.networks.layers import (
    FEW_ROWS,
    INITIAL_WEIGHTS,
    TransformerConfig,
    run_network,
    transposed_product,
)
from rlhfjax.models.networks.prepared import for_decoding, narrowed, projection_dtype
from rlhfjax.parallel.sharding import constrain, platform


class Decoded(NamedTuple):
    hidden: jax.Array
    """At the `token_indices`."""
    memories: Sequence[Memory]
    """For each layer of the cache. Keys and values are `[tokens, heads, head size]`."""
    routing: Any = None
    """`[tokens, layers * chosen]`."""
    usage: RouterUsage | None = None


def causal_attention(
    queries: jax.Array,
    keys_values: KeysValues,
    layout: Layout,
    cache: KVCache | None,
    window: int | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """`[tokens, heads, head size]` to `[tokens, heads * head size]`."""
    queries, keys, values = (constrain(x, "heads", None) for x in (queries, *keys_values))
    if cache is None:
        return self_attention(queries, keys, values, layout, window=window, cap=cap, sinks=sinks)
    return CachedLayer(cache, layout.mask, queries.shape[-1] ** -0.5, cap, window).attend(queries, keys, values, sinks)


def by_row(layers: Sequence[Memory], layout: Layout) -> Sequence[Memory]:
    """Keys and values go from `[tokens, heads, head size]` to `[rows, heads, width, head size]`."""
    return [x if isinstance(x, Recurrence) else (on_grid(x[0], layout), on_grid(x[1], layout)) for x in layers]


def init_head(key: jax.Array, config: TransformerConfig, labels: int | None) -> Params:
    """A classifier's head, or a policy's output projection if it has its own."""
    key = jax.random.fold_in(key, 1)
    if labels is not None:
        return {"score": {"kernel": INITIAL_WEIGHTS(key, (config.hidden_size, labels), jnp.float32)}}
    shape = config.vocab_size, config.hidden_size
    return {} if config.tied else {"output": {"embedding": INITIAL_WEIGHTS(key, shape, jnp.float32)}}


def output_logits(config: TransformerConfig, params: Params, hidden: jax.Array) -> jax.Array:
    """Float32 whatever the compute type. Float32 inputs keep all their bits, which an accelerator must be told."""
    dtype = projection_dtype(config)
    projection = params["output" if "output" in params else "tokens"]["embedding"].astype(dtype)
    hidden = constrain(hidden.astype(dtype))
    if dtype != jnp.float32:
        logits = _narrow_product(hidden, projection)
    elif platform() == "cpu" and len(hidden) <= FEW_ROWS:
        return soft_capped(transposed_product(hidden, projection), config.logit_cap)
    else:
        logits = jnp.einsum("kd,vd->kv", hidden, projection, precision="highest")
    return constrain(soft_capped(logits, config.logit_cap), "vocab")


_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _narrow_product(hidden: jax.Array, projection: jax.Array) -> jax.Array:
    return _product("kd,vd->kv", hidden, projection)


def _narrow_gradients(inputs: tuple[jax.Array, jax.Array], d_logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """JAX would store the logits' gradient in float32, and multiply in that type."""
    (hidden, projection), dtype = inputs, inputs[0].dtype
    d_logits = constrain(d_logits.astype(dtype), "vocab")
    return _product("kv,vd->kd", d_logits, projection).astype(dtype), _product("kv,kd->vd", d_logits, hidden).astype(
        dtype
    )


_narrow_product.defvjp(lambda *inputs: (_narrow_product(*inputs), inputs), _narrow_gradients)


def init_decoder(network: Any, key: jax.Array, labels: int | None) -> Params:
    """Random weights of a policy, or of a classifier with that many `labels`."""
    one = jnp.ones((1, 1), int)
    return {**network.init(key, one, Layout(one > 0), one[0] - 1)["params"], **init_head(key, network.config, labels)}


def transformer_policy(
    config: TransformerConfig, eos_tokens: tuple[int, ...], model: CachedModel, **functions: Any
) -> Policy:
    def decode(params: Params, cache: KVCache, tokens: jax.Array) -> Read:
        return model.extend(params, cache, tokens[:, None], jnp.ones(len(tokens), int))

    return Policy(
        **functions,
        prefill=CachedFunction(model.prefill, model),
        decode=CachedFunction(decode, model),
        for_decoding=partial(for_decoding, config),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        eos_tokens=eos_tokens,
    )


def _packed(network: Any, routed: Callable[..., tuple[jax.Array, Any]], **options: Any) -> PackedFunction:
    def plain(*arguments: Any, **keywords: Any) -> jax.Array:
        return routed(*arguments, **keywords)[0]

    config = network.config
    return PackedFunction(plain, narrowed=partial(narrowed, config), router=config.router, routed=routed, **options)


def _hidden_function(network: Any) -> PackedFunction:
    def hidden(
        params: Params,
        tokens: jax.Array,
        mask: jax.Array,
        token_indices: jax.Array,
        start: Any,
        budget: Budget | SharedBudget | None,
        replay: jax.Array | None = None,
    ) -> tuple[jax.Array, RouterUsage | None]:
        shared = shared_columns(tokens, mask, start) if isinstance(budget, SharedBudget) else None
        layout = causal_layout(mask, budget.tokens if budget else None, shared)
        decoded = run_network(
            network, params, tokens, layout, token_indices, *([] if replay is None else [None, replay])
        )
        return decoded.hidden, decoded.usage

    return _packed(network, hidden, ignores_padding=ignores_empty_rows)


def decoder_policy(network: Any, eos_tokens: tuple[int, ...]) -> Policy:
    config = network.config

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, more_tokens: int) -> Read:
        layout = causal_layout(mask, mask.size)
        last, layers, routing, _ = run_network(network, params, tokens, layout, last_token_indices(mask))
        cache = KVCache.prefilled(by_row(layers, layout), mask, more_tokens, config.windows)
        return Read(last, cache, jax.tree.map(layout.unflatten, routing))

    def extend(params: Params, cache: KVCache, tokens: jax.Array, counts: jax.Array) -> Read:
        layout = Layout(jnp.arange(tokens.shape[1]) < counts[:, None])
        last, layers, routing, _ = run_network(network, params, tokens, layout, last_token_indices(layout.mask), cache)
        # The write must depend on the last layer's read, or XLA copies the whole cache to keep them apart.
        counts = jnp.where(jnp.isnan(last[:, 0]), 0, counts)
        return Read(last, cache.extended(counts, layers), jax.tree.map(layout.unflatten, routing))

    model, logits = CachedModel(prefill, extend), partial(output_logits, config)
    return transformer_policy(config, eos_tokens, model, hidden=_hidden_function(network), logits=logits)


def decoder_classifier(network: Any, labels: tuple[str, ...]) -> Classifier:
    def logits(params: Params, tokens: jax.Array, mask: jax.Array, budget: int | None) -> tuple[jax.Array, Any]:
        decoded = run_network(network, params, tokens, causal_layout(mask, budget), last_token_indices(mask))
        return jnp.matmul(decoded.hidden, params["score"]["kernel"], precision="highest"), decoded.usage

    return Classifier(
        logits=_packed(network, logits),
        labels=labels,
        max_positions=network.config.max_positions,
        hidden=_hidden_function(network),
        hidden_size=network.config.hidden_size,
        vocab_size=network.config.vocab_size,
    )
