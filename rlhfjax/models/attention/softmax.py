"""Attention taken over one block of keys after another (Milakov and Gimelshein 2018)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

HIDDEN_SCORE = float(np.finfo(np.float32).min)
"""Not -inf: a padding query sees nothing, and must still come out finite."""
KEPT_BY_REMAT = "attention"
"""The name under which a remat policy finds attention's results."""
DISTRUSTED: set[str] = set()
"""The kernels that failed their trial on this process's devices: see `trial.try_kernel`."""


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def attention_scores(queries: jax.Array, keys: jax.Array, cap: float | None = None) -> jax.Array:
    return soft_capped(jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32), cap)


class RunningSoftmax(NamedTuple):
    """Of the keys so far. Arrays are float32, `[..., queries, 1]` and `[..., queries, head size]`."""

    top: jax.Array
    """The largest score."""
    total: jax.Array
    """The sum of exp(score - top)."""
    mixed: jax.Array
    """The sum of exp(score - top) * value."""

    @classmethod
    def empty(cls, queries: jax.Array) -> "RunningSoftmax":
        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        return cls(zeros + HIDDEN_SCORE, zeros, jnp.zeros(queries.shape, jnp.float32))

    def including(self, scores: jax.Array, visible: jax.Array, values: jax.Array) -> "RunningSoftmax":
        """A block in which a query sees nothing counts only until it sees a key."""
        scores = jnp.where(visible, scores, HIDDEN_SCORE)
        top = jnp.maximum(self.top, scores.max(-1, keepdims=True))
        weights, earlier = jnp.exp(scores - top), jnp.exp(self.top - top)
        mixed = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return RunningSoftmax(top, earlier * self.total + weights.sum(-1, keepdims=True), earlier * self.mixed + mixed)

    def merged(self, other: "RunningSoftmax") -> "RunningSoftmax":
        top = jnp.maximum(self.top, other.top)
        own, others = jnp.exp(self.top - top), jnp.exp(other.top - top)
        return RunningSoftmax(top, own * self.total + others * other.total, own * self.mixed + others * other.mixed)

    def result(self) -> jax.Array:
        return self.mixed / self.total
