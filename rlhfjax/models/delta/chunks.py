"""How a recurrent state passes through a list of tokens, a chunk at a time."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from rlhfjax.models.layout import Layout
from rlhfjax.parallel.sharding import platform

LONGEST_CHUNK = {"cpu": 64, "tpu": 128, "gpu": 128}
"""Chunks take turns, and an accelerator pays more for a turn than for its products."""
MOST_IN_SPAN = {"cpu": 1, "tpu": 16, "gpu": 16}
"""The chunks of a span do together all that needs no state. A CPU is fastest with what fits in its cache."""


def _shape(tokens: int) -> tuple[int, int, int]:
    """The spans, the chunks in each, and the size of those, which is a power of two."""
    size = min(LONGEST_CHUNK[platform()], 1 << (tokens - 1).bit_length())
    spans = -(-tokens // (size * MOST_IN_SPAN[platform()]))
    return spans, -(-tokens // (size * spans)), size


class Chunks(NamedTuple):
    """The third axis has the chunk's tokens, and then the states that it hands on."""

    sees: jax.Array
    """`[spans, chunks, size + states, size]`: the tokens of the chunk that lead up to each, a token itself included."""
    continues: jax.Array
    """`[spans, chunks, size + states, states]`: the incoming state that each goes on from, if any."""

    @classmethod
    def of_sequence(cls, tokens: int) -> Self:
        spans, chunks, size = _shape(tokens)
        sees = jnp.tile(jnp.tri(size + 1, size, dtype=bool), (spans, chunks, 1, 1))
        return cls(sees, jnp.ones_like(sees[..., :1]))

    @classmethod
    def of_pack(cls, layout: Layout) -> "Chunks":
        """Sequences begin anywhere within a chunk, so none is padded.

        Two states are enough: that of the latest token, and that of the latest fork, where a shared prompt ends.
        """
        assert layout.packing is not None
        spans, chunks, size = _shape(len(layout.packing.ends))
        places = jnp.arange(spans * chunks * size)
        filling = 0, len(places) - len(layout.packing.ends)
        ends = jnp.maximum(jnp.pad(layout.packing.ends, filling), places + 1)
        parents = jnp.pad(layout.parents(), filling, constant_values=-1)
        forks = jnp.where(parents < places - 1, parents, -1)
        is_fork = jnp.zeros(len(places), bool).at[forks].set(True, mode="drop", wrap_negative_indices=False)

        def of_chunk(places: jax.Array, ends: jax.Array, parents: jax.Array, is_fork: jax.Array) -> "Chunks":
            sees = (places <= places[:, None]) & (places[:, None] < ends)
            origins = parents[sees.argmax(-1)]
            continues = (origins >= 0)[:, None] & jnp.stack([origins == places[0] - 1, origins < places[0] - 1], -1)
            handed = jnp.array([size - 1, size - 1 - is_fork[::-1].argmax()])
            is_renewed = jnp.array([True, is_fork.any()])[:, None]
            return cls(
                jnp.concatenate([sees, sees[handed] & is_renewed]),
                jnp.concatenate([continues, jnp.where(is_renewed, continues[handed], jnp.eye(2, dtype=bool))]),
            )

        return jax.vmap(jax.vmap(of_chunk))(*(x.reshape(spans, chunks, size) for x in (places, ends, parents, is_fork)))
