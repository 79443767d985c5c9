"""Whole sequences with a trained part, as the offline algorithms take them."""

from typing import cast

import chex
import jax
import jax.numpy as jnp
from flax import struct

from rlhfjax.core import token_logprobs
from rlhfjax.core.protocols import Budget, Classifier, PackedFunction, Params, Policy, SharedBudget, router_of
from rlhfjax.errors import require
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.scoring import hidden_before, map_chunks


class Sequences(struct.PyTreeNode):
    tokens: jax.Array
    """`[..., L]`, right-padded."""
    mask: jax.Array
    """`[..., L]`, true at real tokens."""
    trained: jax.Array
    """`[..., L]`, true at the tokens whose log-probability counts. A sequence's first token never does."""
    budget: Budget | SharedBudget | None = struct.field(pytree_node=False, default=None)
    """If given, no time goes on padding. Too small a one gives NaN, so the update is skipped."""

    @property
    def scored(self) -> jax.Array:
        mask = self.mask.astype(bool)
        return self.trained.astype(bool) & mask & (jnp.cumsum(mask, -1) > 1)

    def rows(self) -> "Sequences":
        chex.assert_equal_shape([self.tokens, self.mask, self.trained])
        flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), self)
        return flat.replace(mask=flat.mask.astype(bool))


def sequence_logprobs(policy: Policy, params: Params, sequences: Sequences) -> jax.Array:
    """`[...]`: the summed log-probability of each sequence's trained tokens."""
    return routed_logprobs(policy, params, sequences)[0]


def routed_logprobs(policy: Policy, params: Params, sequences: Sequences) -> tuple[jax.Array, RouterUsage | None]:
    """`sequence_logprobs`, and how a mixture of experts used its router."""
    rows = sequences.rows()
    scored, read = rows.scored, rows.mask
    _check_width(scored.shape[1], policy.max_positions)
    token_indices = jnp.flatnonzero(
        scored, size=min(max(rows.budget.trained, 1), scored.size) if rows.budget else scored.size
    )
    real = jnp.arange(len(token_indices)) < scored.sum()
    start = (jnp.cumsum(scored, -1) == 0).sum(-1)
    if router_of(policy.hidden):  # or a row's last token would count in the load unless it stood in the last column
        read &= jnp.cumsum(read, -1) < read.sum(-1, keepdims=True)
    hidden, usage = hidden_before(policy, params, rows.tokens, read, token_indices, start, rows.budget)

    def on_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        hidden, tokens, real = chunk
        return token_logprobs(policy.logits(params, hidden), tokens, mask=real)

    logprobs = map_chunks(
        on_chunk,
        (hidden, rows.tokens.ravel()[token_indices], real),
        policy.vocab_size,
        scored.sum().clip(max=len(token_indices)),
    )
    # Back onto the grid first: a row's sum then has the same order, and rounding, in any batch.
    grid = jnp.zeros(scored.size, logprobs.dtype).at[token_indices].add(logprobs).reshape(sequences.tokens.shape)
    return jnp.where(scored.sum() > len(token_indices), jnp.nan, grid.sum(-1)), usage


def routed_scores(classifier: Classifier, params: Params, sequences: Sequences) -> tuple[jax.Array, RouterUsage | None]:
    """`[...]`: the first logit of each sequence; and how a mixture of experts used its router."""
    rows, function = sequences.rows(), cast(PackedFunction, classifier.logits)
    _check_width(rows.tokens.shape[1], classifier.max_positions)
    arguments = params, rows.tokens, rows.mask, None if rows.budget is None else rows.budget.tokens
    logits, usage = function.routed(*arguments) if router_of(function) else (function(*arguments), None)
    return logits[:, 0].reshape(sequences.tokens.shape[:-1]), usage


def _check_width(width: int, positions: int) -> None:
    require(width <= positions, f"Sequences of {width} tokens pass the model's {positions} positions.")
