"""Two views of a batch: the padded grid of rows, and the flat list of tokens that the networks run on."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct


class Packing(NamedTuple):
    """How a flat list without padding lies on the grid. Token indices number the grid row by row."""

    token_indices: jax.Array
    """`[tokens]`, the token index that each entry comes from."""
    entries: jax.Array
    """`[rows * width]`, the entry that each token index reads."""
    ends: jax.Array
    """`[tokens]`. In a causal model, entry k is seen by the entries from k up to, but not including, `ends[k]`."""


class Layout(struct.PyTreeNode):
    """Moves arrays between `[rows, width, ...]` and `[tokens, ...]`. Unless packed, the list has the padding too."""

    mask: jax.Array
    packing: Packing | None = None

    @classmethod
    def packed(cls, mask: jax.Array, budget: int, shared: jax.Array | None = None) -> Self:
        """A list of `budget` entries that holds only the real tokens of `mask`.

        The first `shared` `[rows]` columns of a row repeat the row above, and are stored once. If the tokens outnumber
        the budget, those left out read back as NaN rather than as plausible numbers.
        """
        columns = jnp.arange(mask.shape[1])
        is_new = jnp.ones(mask.shape, bool) if shared is None else columns >= shared[:, None]
        stored = mask & is_new
        counts = jnp.cumsum(stored.ravel()).reshape(mask.shape)
        entries = jax.lax.cummax(jnp.where(stored, counts - 1, 0), 0)
        # A token is seen to the end of the last row that repeats its column.
        is_last = jnp.concatenate([is_new[1:], jnp.ones_like(is_new[:1])])
        ends = jax.lax.cummin(jnp.where(is_last, counts[:, -1:], mask.size), 0, reverse=True)
        token_indices, places = jnp.flatnonzero(stored, size=budget), jnp.arange(budget)
        ends = jnp.where(places < counts[-1, -1], ends.ravel()[token_indices], places + 1)
        return cls(mask, Packing(token_indices, entries.ravel(), ends))

    def flatten(self, grid: jax.Array) -> jax.Array:
        flat = grid.reshape(self.mask.size, *grid.shape[self.mask.ndim :])
        return flat if self.packing is None else flat[self.packing.token_indices]

    def ids(self, tokens: jax.Array) -> jax.Array:
        """The flat tokens, with 0 for padding, which may hold any number."""
        return self.flatten(jnp.where(self.mask, tokens, 0))

    def positions(self) -> jax.Array:
        """Each flat token's place among the real tokens of its row, whatever padding surrounds it."""
        return self.flatten(jnp.maximum(jnp.cumsum(self.mask, -1) - 1, 0))

    def parents(self) -> jax.Array:
        """`[tokens]` of a packed list: the entry before each in its row, or -1 where a sequence begins."""
        assert self.packing is not None
        has_parent = self.flatten(jnp.pad(self.mask[:, :-1], ((0, 0), (1, 0))))
        return jnp.where(has_parent, self.packing.entries[self.packing.token_indices - 1], -1)

    def copies(self) -> jax.Array:
        """The number of rows that each flat token stands in: 0 for padding, and more than 1 in a shared prompt."""
        if self.packing is None:
            return self.mask.ravel().astype(int)
        return jnp.zeros_like(self.packing.ends).at[self.packing.entries].add(self.mask.ravel(), mode="drop")

    def select(self, flat: jax.Array, token_indices: jax.Array, missing: int | None = None) -> jax.Array:
        """The entries at `token_indices`. Padding reads as some other entry.

        One past the budget reads as `missing`, which for floats is NaN by default.
        """
        if self.packing is None:
            return flat[token_indices]
        return flat.at[self.packing.entries[token_indices]].get(mode="fill", fill_value=missing)

    def unflatten(self, flat: jax.Array) -> jax.Array:
        if self.packing is not None:
            flat = self.select(flat, jnp.arange(self.mask.size))
        return flat.reshape(*self.mask.shape, *flat.shape[1:])


def fitted_layout(mask: jax.Array, budget: int | None, shared: jax.Array | None = None) -> Layout:
    """Packed, if the `budget` saves anything."""
    return Layout(mask) if budget is None or budget >= mask.size else Layout.packed(mask, budget, shared)


def shared_columns(tokens: jax.Array, mask: jax.Array, start: Any) -> jax.Array:
    """`[rows]`: `start` where a row has the prompt of the row above, and otherwise 0. Prompts lie before `start`."""
    start = jnp.broadcast_to(start, len(tokens))
    prompts = jnp.where(mask & (jnp.arange(tokens.shape[1]) < start[:, None]), tokens, -1)
    repeats = (prompts[1:] == prompts[:-1]).all(-1) & (start[1:] == start[:-1])
    return jnp.where(jnp.pad(repeats, (1, 0)), start, 0)


def first_token_indices(mask: jax.Array) -> jax.Array:
    return jnp.arange(len(mask)) * mask.shape[1] + mask.argmax(-1)


def last_token_indices(mask: jax.Array) -> jax.Array:
    """The token index of each row's last real token."""
    rows, width = mask.shape
    return jnp.arange(rows) * width + jnp.where(mask, jnp.arange(width), 0).max(-1)
