"""From a decoder-only network to a policy or a classifier.

The network is called as (tokens, layout, token_indices, cache=None), and with experts may get `replay` after those. It
returns `Decoded`. Its config has `head_size`, and `windows` for the stacks of its cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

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
from rlhfjax.models.attention import attends_packed, causal_layout, self_attention
from rlhfjax.models.attention.cached import CachedLayer
from rlhfjax.models.attention.softmax import soft_capped
from rlhfjax.models.cache import KeysValues, KVCache
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.layout import Layout, last_token_indices, shared_columns
from rlhfjax.models.lora import in_blocks
from rlhfjax.models.networks.layers import (
    FEW_ROWS,
    INITIAL_WEIGHTS,
    TRANSPOSED,
    TransformerConfig,
    run_network,
    transposed_product,
)
from rlhfjax.parallel.sharding import EXPERT_MODULES, constrain, platform


class Decoded(NamedTuple):
    hidden: jax.Array
    """At the `token_indices`."""
    keys_values: tuple[KeysValues, ...]
    """For each stack of the cache, `[layers, tokens, heads, head size]`."""
    routing: Any = None
    """`[tokens, layers * chosen]`."""
    usage: RouterUsage | None = None


def causal_attention(
    queries: jax.Array,
    keys_values: KeysValues,
    layout: Layout,
    cached: CachedLayer | None,
    window: int | None = None,
    cap: float | None = None,
) -> jax.Array:
    """`[tokens, heads, head size]` to `[tokens, heads * head size]`."""
    queries, keys, values = (constrain(x, "heads", None) for x in (queries, *keys_values))
    if cached is None:
        return self_attention(queries, keys, values, layout, window=window, cap=cap)
    return cached._replace(cap=cap).attend(queries, keys, values, window)


def by_row(keys_values: KeysValues, layout: Layout) -> KeysValues:
    """From `[layers, tokens, heads, head size]` to `[layers, rows, heads, width, head size]`."""
    return jax.tree.map(lambda x: jax.vmap(layout.unflatten)(x).swapaxes(2, 3), keys_values)


def init_head(key: jax.Array, config: TransformerConfig, labels: int | None) -> Params:
    """A classifier's head, or a policy's output projection if it has its own."""
    key = jax.random.fold_in(key, 1)
    if labels is not None:
        return {"score": {"kernel": INITIAL_WEIGHTS(key, (config.hidden_size, labels), jnp.float32)}}
    shape = config.vocab_size, config.hidden_size
    return {} if config.tied else {"output": {"embedding": INITIAL_WEIGHTS(key, shape, jnp.float32)}}


def _projection_dtype(config: TransformerConfig) -> Any:
    # Near -100, where GPT-2's logits lie, inputs rounded to bfloat16 move a log-probability by 0.04.
    return jnp.float32 if config.large_logits or platform() == "cpu" else config.dtype


def output_logits(config: TransformerConfig, params: Params, hidden: jax.Array) -> jax.Array:
    """Float32 whatever the compute type. Float32 inputs keep all their bits, which an accelerator must be told."""
    dtype = _projection_dtype(config)
    projection, hidden = params["tokens" if config.tied else "output"]["embedding"].astype(dtype), hidden.astype(dtype)
    if platform() == "cpu" and len(hidden) <= FEW_ROWS:
        return soft_capped(transposed_product(hidden, [projection]), config.logit_cap)
    precision = "highest" if dtype == jnp.float32 else None
    logits = jnp.einsum(
        "kd,vd->kv", constrain(hidden), projection, precision=precision, preferred_element_type=jnp.float32
    )
    return constrain(soft_capped(logits, config.logit_cap), "vocab")


def for_decoding(config: TransformerConfig, params: Params) -> Params:
    """Narrowed once, so that the token loop reads no more bytes than it computes with. A CPU wants them transposed."""
    is_on_mesh = bool(jax.sharding.get_abstract_mesh().auto_axes)
    transposes = platform() == "cpu" and config.dtype == jnp.float32 and not is_on_mesh
    weights = {}
    for path, x in flatten_dict(params).items():
        if not (in_blocks(path) and path[-1] == "kernel" and x.dtype == jnp.float32):
            weights[path] = x
        elif transposes and path[-2] not in EXPERT_MODULES:
            weights[TRANSPOSED, *path[:-1], "kernels"] = tuple(kernel.T for kernel in x.reshape(-1, *x.shape[-2:]))
            weights[*path[:-1], "layer"] = jnp.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2])
        else:
            weights[path] = x.astype(config.dtype)
    return unflatten_dict(weights)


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

    return PackedFunction(plain, router=network.config.router, routed=routed, **options)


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

    return _packed(network, hidden, ignores_padding=partial(attends_packed, head_size=network.config.head_size))


def decoder_policy(network: Any, eos_tokens: tuple[int, ...]) -> Policy:
    config = network.config

    def prefill(params: Params, tokens: jax.Array, mask: jax.Array, more_tokens: int) -> Read:
        layout = causal_layout(mask, mask.size)
        last, stacks, routing, _ = run_network(network, params, tokens, layout, last_token_indices(mask))
        cache = KVCache.prefilled([by_row(prompt, layout) for prompt in stacks], mask, more_tokens, config.windows)
        return Read(last, cache, jax.tree.map(layout.unflatten, routing))

    def extend(params: Params, cache: KVCache, tokens: jax.Array, counts: jax.Array) -> Read:
        layout = Layout(jnp.arange(tokens.shape[1]) < counts[:, None])
        last, stacks, routing, _ = run_network(network, params, tokens, layout, last_token_indices(layout.mask), cache)
        # The write must depend on the last layer's read, or XLA copies the whole cache to keep them apart.
        counts = jnp.where(jnp.isnan(last[:, 0]), 0, counts)
        return Read(last, cache.extended(counts, *stacks), jax.tree.map(layout.unflatten, routing))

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
