"""Stops a run in which the machinery fails for most responses. The rest would be no fair sample to train on."""

import numpy as np

from rlhfjax.errors import UserError
from rlhfjax.parallel.hosts import all_gather_texts

REMEMBERED = 64
FEWEST_JUDGED = 16
"""Most of a smaller number may fail by chance."""


class Failures:
    def __init__(self) -> None:
        self._latest = np.zeros(0, bool)

    def check(self, failed: np.ndarray, reason: str) -> None:
        """`failed` is of the global batch, so all hosts stop together. `reason` is one of this host's, if any."""
        self._latest = np.append(self._latest, failed)[-max(REMEMBERED, len(failed)) :]
        count, total = self._latest.sum(), len(self._latest)
        if failed.any() and (count == total or 2 * count > max(total, FEWEST_JUDGED)):
            reason = next(filter(None, all_gather_texts(reason)))
            raise UserError(
                f"{count} of the latest {total} responses failed, and have no score. {reason}. Mend it and run again."
            )
