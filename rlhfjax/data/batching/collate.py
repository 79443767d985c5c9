"""From a batch's rows to arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhfjax.data.batching.buckets import Extent
from rlhfjax.data.batching.mismatch import mismatched
from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.sequences import Sequence
from rlhfjax.data.tokenizing.tokens import pad


@dataclass(frozen=True)
class Collated:
    """A batch's rows, in an order that gives each microbatch on each device about as many tokens."""

    order: np.ndarray
    """Where each row stood in the batch."""
    sides: list[list[list[Sequence]]]
    """By pass of the model (the rows, then KTO's mismatched rows), by row, and by side of a pair."""
    extent: Extent

    def arrays(self, side: int, width: int) -> tuple[np.ndarray, ...]:
        """Tokens, mask and trained: `[B, width]`, or `[B, 2, width]` for pairs."""
        rows = self.sides[side]
        sequences = [sequence for row in rows for sequence in row]
        tokens, mask = pad([sequence.tokens for sequence in sequences], width)
        trained, _ = pad([sequence.trained for sequence in sequences], width, bool)
        shape = (len(rows), width) if len(rows[0]) == 1 else (len(rows), 2, width)
        return tuple(array.reshape(shape) for array in (tokens, mask, trained))


def _repeated_tokens(first: Sequence, second: Sequence) -> int:
    """The length of their prompt, if they have the same."""
    length = first.prompt_length
    return length if first.tokens[:length] == second.tokens[: second.prompt_length] else 0


def collate(columns: dict[str, list[Any]], groups: int, mismatch: Cutter | None, share: bool = False) -> Collated:
    """`groups` is devices times microbatches.

    With `mismatch`, adds KTO's mismatched pairs, cut by it. With `share`, the prompt of a preference pair counts once.
    """
    rows = [list(map(Sequence, *row)) for row in zip(columns["tokens"], columns["trained"], strict=True)]
    sides = [rows]
    if mismatch is not None:
        sides.append([[sequence] for sequence in mismatched([row[0] for row in rows], mismatch)])
    tokens = np.array([[sum(len(s.tokens) for s in row) for row in side] for side in sides])
    trained = np.array([[sum(sum(s.trained) for s in row) for row in side] for side in sides])
    if share:
        tokens -= np.array([_repeated_tokens(*pair) for pair in rows])
    joint = np.zeros(len(rows), int)
    if mismatch is not None:
        joint = tokens.sum(0) - [_repeated_tokens(own[0], other[0]) for own, other in zip(*sides, strict=True)]

    # Dealt longest first, forwards and backwards in turn.
    dealt = np.argsort(-tokens.sum(0), kind="stable").reshape(-1, groups)
    dealt[1::2] = dealt[1::2, ::-1].copy()
    members = np.sort(dealt.T)
    extent = Extent(
        width=max(len(sequence.tokens) for side in sides for row in side for sequence in row),
        tokens=int(tokens[:, members].sum(-1).max()),
        trained=int(trained[:, members].sum(-1).max()),
        joint=int(joint[members].sum(-1).max()),
    )
    order = members.ravel()
    return Collated(order, [[side[i] for i in order] for side in sides], extent)
