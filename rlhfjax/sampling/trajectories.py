"""What the sampler is given and returns: padded batches on the devices, and flat trajectories on the host."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Prompts(struct.PyTreeNode):
    tokens: jax.Array
    """`[B, P]`, padded on either side."""
    mask: jax.Array
    """`[B, P]`, true at real tokens. Every row needs one."""
    limits: jax.Array | None = None
    """`[B]`, each row's longest response, up to `max_new_tokens`."""

    def repeated(self, times: int) -> Self:
        return jax.tree.map(lambda x: jnp.repeat(x, times, 0), self)

    def left_padded(self) -> Self:
        chex.assert_rank(self.tokens, 2)
        chex.assert_equal_shape([self.tokens, self.mask])
        mask = self.mask.astype(bool)
        order = jnp.argsort(mask, stable=True)
        return self.replace(tokens=jnp.take_along_axis(self.tokens, order, 1), mask=jnp.sort(mask))


class TokenRecord(NamedTuple):
    """What is kept of each token. The arrays have the same leading axes, and 0 where a token was not sampled."""

    tokens: Any
    mask: Any
    """True if it was sampled, and false in an observation."""
    logprobs: Any
    """Under the distribution that it was drawn from."""
    entropy: Any
    values: Any
    """A value head's, before the token was drawn; None without one."""
    kept: Any
    """`[..., V / 8]`, the tokens that top-k and top-p allowed, one bit each; None without them."""
    routing: Any
    """`[..., layers * chosen]`, its experts, even in an observation; None without experts."""
    top_tokens: Any = None
    """`[..., K]`, the likeliest ones where it was drawn; None unless they were asked for."""
    top_logprobs: Any = None


class Observation(NamedTuple):
    tokens: list[int]
    turn_end: int
    """The length of the response, with these tokens, at which the next turn is cut."""


class Trajectory(NamedTuple):
    """One response or episode, in numpy arrays with no padding."""

    prompt: list[int]
    prompt_routing: np.ndarray | None
    response: TokenRecord
    """Its `kept` is as `sparse_kept` gives it."""
    ended: bool
    """By itself, and not at a limit."""
    limit: int | None = None
    """Its own, if not `max_new_tokens`."""
    versions: Any = None
    """For each token, that of the weights which sampled or first read it."""
    paused: Observation | None = None
    """If it is not finished: what it has yet to read, before it samples on."""

    def emptied(self) -> Self:
        """With no response, and the shortest prompt."""
        response, versions = jax.tree.map(lambda x: x[:0], (self.response, self.versions))
        routing = None if self.prompt_routing is None else self.prompt_routing[:1]
        return self._replace(prompt=self.prompt[:1], prompt_routing=routing, response=response, versions=versions)

    def saved(self) -> dict[str, Any]:
        """For msgpack."""
        return {
            name: x._asdict() if isinstance(x, TokenRecord | Observation) else x for name, x in self._asdict().items()
        }

    @classmethod
    def from_saved(cls, fields: dict[str, Any]) -> Self:
        paused = fields["paused"] and Observation(**fields["paused"])
        return cls(**fields)._replace(response=TokenRecord(**fields["response"]), paused=paused)


class Responses(struct.PyTreeNode):
    """A batch of trajectories, padded. The fields from `logprobs` on are those of a `TokenRecord`, `[B, T, ...]`."""

    prompts: Prompts
    """Left-padded."""
    tokens: jax.Array
    """`[B, T]`, with the EOS or stop token that ended the row, and 0 after it."""
    lengths: jax.Array
    ended: jax.Array
    """`[B]`, true if the row ended by itself and not at its limit."""
    mask: jax.Array
    """`[B, T]`, the tokens to train on: at first, all that were sampled."""
    logprobs: jax.Array
    entropy: Any = None
    values: Any = None
    kept: Any = None
    routing: Any = None
    """Of the prompt too, so `[B, P + T, layers * chosen]`."""
    top_tokens: Any = None
    top_logprobs: Any = None


def sparse_kept(kept: np.ndarray, first_token: int) -> np.ndarray:
    """`[entries, 2]`: the place in its response, and the bits, of each 32 ids among which one was in play."""
    words = np.ascontiguousarray(kept).view(np.uint32)
    places = np.flatnonzero(words != 0)
    return np.stack([first_token * words.shape[1] + places, words.ravel()[places]], 1).astype(np.uint32)


@partial(jax.jit, static_argnums=(1, 2))
def dense_kept(entries: jax.Array, max_new_tokens: int, vocab_size: int) -> jax.Array:
    """`Responses.kept`, from each row's `sparse_kept` with any padding. So only those cross to the devices."""
    empty = jnp.zeros(max_new_tokens * -(-vocab_size // 32), jnp.uint32)
    words = jax.vmap(lambda own: empty.at[own[:, 0]].add(own[:, 1]))(entries)
    return jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(len(entries), max_new_tokens, -1)


def padded(rows: Sequence[Any], width: int, *, left: bool = False) -> np.ndarray:
    """`[len(rows), width, ...]` from arrays that differ in length, with 0 beside them."""
    batch = np.zeros((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(batch, rows, strict=True):
        target[slice(width - len(row), None) if left else slice(len(row))] = row
    return batch


def padded_prompts(prompts: list[list[int]], width: int) -> Prompts:
    """On the left, in numpy arrays."""
    arrays: Any = (
        padded([np.asarray(x, np.int32) for x in prompts], width, left=True),
        padded([np.ones(len(x), bool) for x in prompts], width, left=True),
    )
    return Prompts(*arrays)
