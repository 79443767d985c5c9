"""From a batch's rows to arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhfjax.data.batching.buckets import Extent
from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.sequences import Sequence
from rlhfjax.data.tokenizing.tokens import pad

SWAPS_TRIED = 64  # bounds the search where most rows share one prompt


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


def mismatched(sequences: list[Sequence], cutter: Cutter) -> list[Sequence]:
    """KTO's mismatched pairs: each prompt of a batch with the completion of another of its rows.

    Every completion is used once, and as far as the batch allows never after a prompt that it answers there.
    """
    prompts = [tuple(s.tokens[: s.prompt_length]) for s in sequences]
    completions = [tuple(s.tokens[s.prompt_length :]) for s in sequences]
    matched = set(zip(prompts, completions, strict=True))
    count = len(sequences)

    def clashes(row: int, donor: int) -> int:
        # A row's own completion is worse than a twin's, so that no swap ever brings it back.
        return 3 if row == donor else (prompts[row], completions[donor]) in matched

    donors = [(row + 1) % count for row in range(count)]
    for row in range(count):
        for other in ((row + ahead) % count for ahead in range(1, min(count, SWAPS_TRIED))):
            if not clashes(row, donors[row]):
                break
            mine, theirs = donors[row], donors[other]
            if clashes(row, theirs) + clashes(other, mine) < clashes(row, mine) + clashes(other, theirs):
                donors[row], donors[other] = theirs, mine

    def joined(own: Sequence, donor: Sequence) -> Sequence:
        prompt, completion = slice(own.prompt_length), slice(donor.prompt_length, None)
        whole = Sequence(own.tokens[prompt] + donor.tokens[completion], own.trained[prompt] + donor.trained[completion])
        return cutter(whole, donor.completion_length)

    return [joined(sequence, sequences[donor]) for sequence, donor in zip(sequences, donors, strict=True)]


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
