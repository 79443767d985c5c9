"""Which experts a token goes to, and the auxiliary loss that spreads the tokens (Fedus et al. 2022)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Router


class RouterUsage(NamedTuple):
    """Sums over tokens. The last axes are `[layers, experts]`."""

    counts: jax.Array
    """Of the tokens that went to each expert."""
    probabilities: jax.Array
    rerouted: jax.Array
    """Of the replayed choices that the router would not have made now."""

    @classmethod
    def zeros(cls, router: Router) -> Self:
        return cls(*jnp.zeros((3, router.layers, router.experts), jnp.float32))


class Choices(NamedTuple):
    experts: jax.Array
    """`[tokens, chosen]`. Padding gets the index past the last expert, so that nothing is computed for it."""
    gates: jax.Array
    usage: RouterUsage


def route(
    router: Router,
    matrix: jax.Array,
    x: jax.Array,
    copies: jax.Array,
    replay: jax.Array | None,
    bias: jax.Array | None = None,
) -> Choices:
    """One layer's. `copies` counts the rows that each token stands in. The experts of `replay` get today's gates."""
    logits = jnp.einsum("td,ed->te", x.astype(jnp.float32), matrix, precision="highest")
    logits = logits if bias is None else logits + bias
    probabilities, own = jax.nn.softmax(logits), jax.lax.top_k(logits, router.chosen)[1]
    experts = own if replay is None else replay.astype(own.dtype)
    is_chosen = experts[..., None] == jnp.arange(router.experts)
    # Renormalised from the logits, since the probabilities of replayed experts may all round to 0.
    gates = jnp.where(is_chosen, (logits if router.renormalizes else probabilities)[:, None], 0).sum(-1)
    taken, preferred = is_chosen.any(1), (own[..., None] == jnp.arange(router.experts)).any(1)
    is_real, copies = copies[:, None] > 0, copies[:, None].astype(jnp.float32)
    sums = (jnp.where(is_real, copies * y, 0).sum(0) for y in (taken, probabilities, taken & ~preferred))
    gates = jax.nn.softmax(gates) if router.renormalizes else gates
    return Choices(jnp.where(is_real, experts, router.experts), gates, RouterUsage(*sums))


def count_choices(router: Router, routing: jax.Array, mask: jax.Array) -> jax.Array:
    """`[layers, experts]`, from a record `[rows, width, layers * chosen]` and the mask of its real tokens."""
    is_chosen = (routing[..., None] == jnp.arange(router.experts, dtype=routing.dtype)) & mask[..., None, None]
    return is_chosen.sum((0, 1), jnp.float32).reshape(router.layers, router.chosen, -1).sum(1)


def balance_slopes(router: Router, counts: jax.Array) -> jax.Array:
    """The auxiliary loss is the sum of these times `RouterUsage.probabilities`, so any part can be summed alone.

    In each layer it is experts * sum(share of tokens * mean probability), and it is averaged over the layers. As in
    transformers, an even load gives the number of experts per token.
    """
    tokens = jnp.maximum(counts.sum(-1, keepdims=True) / router.chosen, 1)
    return router.experts * counts / tokens**2 / router.layers


def load_metrics(counts: jax.Array) -> dict[str, jax.Array]:
    busiest = counts.shape[-1] * counts.max(-1) / jnp.maximum(counts.sum(-1), 1)
    return {"expert_load_max": busiest.mean(), "experts_unused": (counts == 0).mean()}
