"""A handful of compiled shapes, fitted to the data, that batches are packed into."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# For each bucket, the share of batches whose tokens fit it, and of those whose width and trained tokens do.
# Tokens cost the most, so they are fitted the closest.
COVERAGE = ((0.55, 0.85), (0.88, 0.97), (1.0, 1.0))
LEAST_SAVING = 0.1
GROWTH = 2


class Extent(NamedTuple):
    """The size of a batch, or the capacity of a bucket. Tokens are those of one microbatch on one device."""

    width: int
    tokens: int
    trained: int
    joint: int = 0
    """KTO: the tokens of the matched and mismatched rows together, with each prompt once."""

    def holds(self, other: "Extent") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Buckets:
    """The choice depends on the batch and the sample alone, so a resumed run rounds as an unbroken one does."""

    def __init__(self, sample: Iterable[Extent], max_length: int) -> None:
        self._max_length = max_length
        widths, tokens, trained, joint = np.array(list(sample)).T
        self._ladder: list[Extent] = []
        for tight, loose in reversed(COVERAGE):
            bucket = self._rounded(*map(np.quantile, (widths, tokens, trained, joint), (loose, tight, loose, loose)))
            if not self._ladder or bucket.tokens <= (1 - LEAST_SAVING) * self._ladder[0].tokens:
                self._ladder.insert(0, bucket)

    def fit(self, extent: Extent) -> Extent:
        """The smallest bucket that holds `extent`. Failing any, the largest grows where it falls short."""
        bucket = next((bucket for bucket in self._ladder if bucket.holds(extent)), self._ladder[-1])
        while not bucket.holds(extent):
            bucket = self._rounded(
                *(has if has >= needs else GROWTH * has or 1 for has, needs in zip(bucket, extent, strict=True))
            )
        return bucket

    def _rounded(self, *sizes: float) -> Extent:
        width, *others = (8 * int(np.ceil(size / 8)) for size in sizes)
        return Extent(min(width, self._max_length), *others)


def prompt_widths(lengths: np.ndarray, prompts_per_batch: int, response: int) -> list[int]:
    """The widths that batches of such prompts are padded to, narrowest first. Each compiles a rollout and a step.

    The first serves the usual batch. Each later one serves rows up to twice as long as the shortest that needs it.
    """
    shortest = np.quantile(lengths, 0.1 ** (1 / prompts_per_batch))  # nine batches in ten have a prompt this long
    widths = [int(lengths[lengths + response <= 1.5 * (shortest + response)].max())]
    while len(longer := lengths[lengths > widths[-1]]):
        widths.append(int(longer[longer + response <= GROWTH * (longer.min() + response)].max()))
    return widths
