"""Attention sinks: one more score for each head, of a key whose value is 0. It lets a head attend to nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def with_sinks(attend: Any, option: Any, sinks: jax.Array | None, *arguments: Any) -> jax.Array:
    """`attend(option, *arguments)`, where `sinks` has a score for each query, in the shape of the queries' logsumexps.

    `attend` is a `jax.custom_vjp` whose backward pass, like FlashAttention's, works from its result and those
    logsumexps, which it saves last. Given the two with the sinks included, that same pass is exact.
    """
    return attend(option, *arguments) if sinks is None else _with_sinks(attend, option, sinks, arguments)


def _forward(attend: Any, option: Any, sinks: jax.Array, arguments: tuple[Any, ...]) -> Any:
    *saved, mixed, without = attend.fwd(option, *arguments)[1]
    log_totals = jnp.logaddexp(without, sinks)
    mixed = (mixed * jnp.exp(without - log_totals).reshape(*mixed.shape[:-1], 1)).astype(mixed.dtype)
    return mixed, (sinks, (*saved, mixed, log_totals))


def _backward(attend: Any, option: Any, kept: Any, d_mixed: jax.Array) -> Any:
    sinks, saved = kept
    *_, mixed, log_totals = saved
    mean_gradient = (d_mixed.astype(jnp.float32) * mixed).sum(-1).reshape(sinks.shape)
    return -jnp.exp(sinks - log_totals) * mean_gradient, attend.bwd(option, saved, d_mixed)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_sinks(attend: Any, option: Any, sinks: jax.Array, arguments: tuple[Any, ...]) -> jax.Array:
    return _forward(attend, option, sinks, arguments)[0]


_with_sinks.defvjp(_forward, _backward)
