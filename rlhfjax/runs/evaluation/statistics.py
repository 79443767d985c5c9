"""Means, standard errors, paired intervals and pass@k. NaN marks a value that is missing, and is left out."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # type: ignore[import-untyped]

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    stderr: float
    units: int
    """How many independent values are behind it."""

    @property
    def interval(self) -> tuple[float, float]:
        """Student's t interval."""
        reach = float(stdtrit(self.units - 1, (1 + CONFIDENCE) / 2)) * self.stderr if self.units > 1 else math.nan
        return self.mean - reach, self.mean + reach


def sample_mean(values: np.ndarray) -> Estimate:
    """The mean of independent values. For a paired comparison, give it their differences."""
    known = values[~np.isnan(values)].astype(np.float64)
    count = len(known)
    stderr = float(known.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan
    return Estimate(float(known.mean()) if count else math.nan, stderr, count)


def jackknife(whole: float, left_out: np.ndarray) -> Estimate:
    """Any statistic, from its value on all the data and its values with each unit left out in turn.

    For a mean, the standard error is that of `sample_mean`.
    """
    count = len(left_out)
    stderr = math.sqrt((count - 1) * left_out.astype(np.float64).var()) if count > 1 else math.nan
    return Estimate(whole, stderr, count)


def prompt_means(values: np.ndarray) -> np.ndarray:
    """`[prompts, samples]` to `[prompts]`. A prompt's samples are not independent, so each prompt counts once."""
    counts = (~np.isnan(values)).sum(1)
    return np.where(counts > 0, np.nansum(values, 1, np.float64) / np.maximum(counts, 1), np.nan)


def is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def reaches(scores: np.ndarray, threshold: float) -> np.ndarray:
    """1 where a score passes, and NaN where there is none. Scores are float32, in which 0.7 lies below 0.7."""
    return np.where(np.isnan(scores), np.nan, scores.astype(np.float32) >= np.float32(threshold))


def pass_at_k(passed: np.ndarray, k: int) -> np.ndarray:
    """For each prompt, the unbiased estimate 1 - C(n - c, k) / C(n, k) of Chen et al. (2021).

    `passed` is `[prompts, samples]`, with c ones among a prompt's n scored samples. Where n < k the result is NaN.
    """
    counts = zip((~np.isnan(passed)).sum(1).tolist(), (passed == 1).sum(1).tolist(), strict=True)
    return np.array([1 - math.comb(n - c, k) / math.comb(n, k) if n >= k else math.nan for n, c in counts])


def pass_sizes(samples: int) -> list[int]:
    """The powers of two below `samples`, and `samples` itself."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})
