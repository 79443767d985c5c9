"""A run's held-out metrics before its first update, and at its latest evaluation."""

import math
from typing import NamedTuple

from rlhfjax.reports.logs import Lines
from rlhfjax.reports.noise import FLOAT32_ROUNDING

BASELINE, SET_ASIDE = "baseline_", "earlier_baseline_"
"""The evaluation before the first update lies on the line of step 0, under these prefixes."""


class Change(NamedTuple):
    name: str
    before: float | None
    after: float | None

    @property
    def difference(self) -> float | None:
        if self.before is None or self.after is None:
            return None
        return 0.0 if math.isclose(self.before, self.after, rel_tol=FLOAT32_ROUNDING) else self.after - self.before


class BeforeAndAfter(NamedTuple):
    changes: list[Change]
    step: int | None
    """Of the latest evaluation, if there has been one."""


def baselines(lines: Lines) -> dict[str, float | None]:
    first = lines[0] if lines else {}
    return {name.removeprefix(BASELINE): value for name, value in first.items() if name.startswith(BASELINE)}


def before_and_after(lines: Lines) -> BeforeAndAfter:
    before = baselines(lines)
    latest = next((line for line in reversed(lines) if any(f"eval_{name}" in line for name in before)), {})
    changes = [Change(name, value, latest.get(f"eval_{name}")) for name, value in before.items()]
    return BeforeAndAfter(changes, latest.get("step"))


def from_baseline(lines: Lines) -> Lines:
    """For the curves. An evaluation follows its line's step, so the one before any update belongs at step -1."""
    return [{"step": -1} | {f"eval_{name}": value for name, value in baselines(lines).items()}, *lines]


def summary(lines: Lines, headline: tuple[str, ...]) -> str | None:
    """One sentence on the held-out figures that say the most, or None if the log lacks either side."""
    first, last = (lines[0], lines[-1]) if lines else ({}, {})
    rewards = [name.removeprefix("eval_") for name in last if name.startswith("eval_reward/") and name.count("/") == 1]
    names = (*headline, "auc", "kl_exact", *(rewards if rewards[1:] else ()))
    pairs = {name: (first.get(BASELINE + name), last.get(f"eval_{name}")) for name in names}
    changes = [f"{name} {pair[0]:.3f} -> {pair[1]:.3f}" for name, pair in pairs.items() if None not in pair]
    return f"Held out, before and after training: {', '.join(changes)}." if changes else None
