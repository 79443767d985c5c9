"""The accelerator's attention kernel on a tiny input, against plain attention in float32."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import first_line
from rlhfjax.models.attention import cudnn, off_grid, on_grid, self_attention, splash
from rlhfjax.models.attention.cached import CachedLayer
from rlhfjax.models.attention.plain import AttentionMask, plain_attention
from rlhfjax.models.attention.softmax import DISTRUSTED
from rlhfjax.models.cache import KVCache
from rlhfjax.models.layout import Layout
from rlhfjax.parallel.hosts import all_gather_hosts

MOST_ERROR = 0.04
"""Relative to the largest number. Rounding to bfloat16 gives about a quarter of it."""
WIDTH, PROMPT = 255, 72
HEADS = 4, 2, 2
WITH_SINKS = "packed attention with sinks"


def kernel_for(head_size: int, dtype: Any) -> str | None:
    return "cuDNN" if cudnn.serves(head_size, dtype) else "splash" if splash.serves(head_size) else None


def try_kernel(head_size: int, dtype: Any, *, has_sinks: bool = False, on_all_hosts: bool = False) -> None:
    """From then on, the process attends in plain JAX if the kernel for such heads fails or is wrong."""
    if (kernel := kernel_for(head_size, dtype)) is None:
        return
    fault = _fault(head_size, dtype, has_sinks)
    if on_all_hosts and all_gather_hosts(np.array([fault is not None])).any():
        fault = fault or "fails on another host"
    if fault:
        DISTRUSTED.add(kernel)
        warnings.warn(
            f"Attention runs in plain JAX, which is slower and takes more memory, because {kernel} {fault}. "
            "`rlhfjax check` tells more.",
            stacklevel=2,
        )


@cache
def _fault(head_size: int, dtype: Any, has_sinks: bool) -> str | None:
    try:
        error = np.max([f(head_size, dtype) for name, f in COMPARISONS.items() if has_sinks or name != WITH_SINKS])
    except Exception as failure:  # JAX, XLA and the libraries under them each raise their own
        return f"fails on this device ({first_line(failure)[:200]})"
    return None if error <= MOST_ERROR else f"is wrong on this device, by {error:.2g} of the largest value"


def full_pass_error(
    head_size: int, dtype: Any, *, causal: bool, window: int | None = None, has_sinks: bool = False
) -> float:
    """Of values and gradients. A causal model's rows are packed, share prompts, and outnumber the kernel's grid."""
    columns = np.arange(WIDTH)
    mask = (columns >= np.array([[0], [0], [60], [60], [60], [71]])) & (
        columns < np.array([[255], [80], [100], [73], [150], [90]])
    )
    layout = (
        Layout.packed(jnp.asarray(mask), 416, PROMPT * jnp.array([0, 1, 0, 1, 1, 0]))
        if causal
        else Layout(jnp.asarray(mask))
    )
    is_real = (layout.copies() > 0)[:, None]

    def fast(queries: jax.Array, keys: jax.Array, values: jax.Array, sinks: Any = None) -> jax.Array:
        return self_attention(queries, keys, values, layout, causal=causal, window=window, sinks=sinks)

    def plain(queries: jax.Array, keys: jax.Array, values: jax.Array, sinks: Any = None) -> jax.Array:
        q, k, v = (on_grid(x.astype(jnp.float32), layout) for x in (queries, keys, values))
        sinks = None if sinks is None else jnp.tile(sinks, (len(mask), 1))
        return off_grid(plain_attention(q, k, v, AttentionMask(layout.mask, causal, window), sinks=sinks), layout)

    def with_gradients(attention: Callable[..., jax.Array], *arrays: jax.Array) -> Any:
        mixed, backward = jax.vjp(lambda *x: jnp.where(is_real, attention(*x), 0).astype(jnp.float32), *arrays)
        return mixed, *backward(jnp.cos(jnp.arange(mixed.size)).reshape(mixed.shape))

    arrays = _random(dtype, *((len(is_real), heads, head_size) for heads in HEADS))
    arrays += [jnp.linspace(1.0, 4.0, HEADS[0])] if has_sinks else []
    return _error(partial(with_gradients, fast), partial(with_gradients, plain), arrays)


def cache_error(head_size: int, dtype: Any, new_tokens: int = 1) -> float:
    """Of the new tokens in each of four rows, which share two prompts and have responses of 0 to 130 tokens."""
    prompt_lengths, lengths, longest = np.array([PROMPT, 5]), np.array([0, 1, 64, 130]), 130
    prompt_mask, ones = np.arange(PROMPT) >= PROMPT - prompt_lengths[:, None], jnp.ones((4, new_tokens), bool)

    def fast(queries: jax.Array, *stored: jax.Array) -> jax.Array:
        prompt, response, new = stored[:2], stored[2:4], stored[4:]
        prefilled = KVCache.prefilled([(prompt[0], prompt[1])], jnp.asarray(prompt_mask), longest, [None])
        seats = jnp.arange(4).reshape(2, 2)
        written: Any = tuple(x.swapaxes(1, 2).reshape(-1, HEADS[1], head_size) for x in response)
        filled = prefilled.emptied(4, 2, 2).put(prefilled, seats, seats).extended(jnp.asarray(lengths), [written])
        return CachedLayer(filled, ones, head_size**-0.5).attend(queries, *new)

    def plain(queries: jax.Array, *stored: jax.Array) -> jax.Array:
        def by_row(x: jax.Array) -> jax.Array:
            return x.reshape(4, new_tokens, *x.shape[1:]).swapaxes(1, 2).astype(jnp.float32)

        keys, values = (
            jnp.concatenate([prompt.repeat(2, 0), response, by_row(new)], 2)
            for prompt, response, new in (stored[::2], stored[1::2])
        )
        mask = jnp.concatenate([prompt_mask.repeat(2, 0), np.arange(longest) < lengths[:, None], ones], 1)
        asking = jnp.pad(by_row(queries), [(0, 0), (0, 0), (PROMPT + longest, 0), (0, 0)])
        mixed = plain_attention(asking, keys, values, AttentionMask(mask, causal=True))[:, :, -new_tokens:]
        return mixed.swapaxes(1, 2).reshape(len(queries), -1)

    shapes = [(2, HEADS[1], PROMPT), (4, HEADS[1], longest), (4 * new_tokens, HEADS[1])]
    return _error(
        fast,
        plain,
        _random(dtype, (4 * new_tokens, HEADS[0], head_size), *((*x, head_size) for x in shapes for _ in "kv")),
    )


COMPARISONS: dict[str, Callable[[int, Any], float]] = {
    "packed attention": partial(full_pass_error, causal=True),
    "packed attention with a window": partial(full_pass_error, causal=True, window=40),
    WITH_SINKS: partial(full_pass_error, causal=True, has_sinks=True),
    "an encoder's attention": partial(full_pass_error, causal=False),
    "attention to the cache": cache_error,
    "an observation's attention": partial(cache_error, new_tokens=32),
}


def _random(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]


def _error(fast: Callable[..., Any], plain: Callable[..., Any], arrays: list[jax.Array]) -> float:
    found = jax.jit(fast)(*arrays)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(plain)(*arrays)
    pairs = zip(*([np.asarray(x, np.float32) for x in jax.tree.leaves(y)] for y in (found, expected)), strict=True)
    return float(np.max([abs(one - other).max() / abs(other).max() for one, other in pairs]))
