"""Stops a run in which the machinery fails for most prompts. The rest would be no fair sample to train on."""

import numpy as np

from rlhfjax.errors import UserError
from rlhfjax.parallel.hosts import all_gather_texts

REMEMBERED = 64
FEWEST_JUDGED = 16
"""Most of a smaller number may fail by chance."""


class Failures:
    def __init__(self) -> None:
        self._latest = np.zeros(0)
        """For each prompt, the share of its responses that failed. So one bad row of the data counts once."""

    def check(self, failed: np.ndarray, prompts: np.ndarray, step: int, reason: str) -> None:
        """The arrays are of the global batch, so all hosts stop together. `reason` is one of this host's, if any."""
        numbers = np.unique(prompts, return_inverse=True)[1]
        shares = np.bincount(numbers, failed) / np.bincount(numbers)
        self._latest = np.append(self._latest, shares)[-max(REMEMBERED, len(shares)) :]
        count, total = self._latest.sum(), len(self._latest)
        has_never_worked = step == 0 and count == total > 1
        if failed.any() and (has_never_worked or 2 * count > max(total, FEWEST_JUDGED)):
            reason = next(filter(None, all_gather_texts(reason)))
            raise UserError(
                f"{count / total:.0%} of the responses to the latest {total} prompts failed, and have no score. "
                f"{reason}. Mend it and run again."
            )
