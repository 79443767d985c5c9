"""Prints the table of corrections in docs/estimators.md."""

from statistics import fmean
from typing import Any

from rlhfjax.testing import audit_policy_gradient

STALENESS, SEEDS = (0.1, 0.3, 0.6, 1.0), 5
RECIPE: dict[str, Any] = {"advantages": "rloo", "aggregation": "constant", "group_size": 2}
"""It has no bias of its own, so all that is found comes from staleness."""
CORRECTIONS: dict[str, dict[str, Any]] = {
    "None: PPO's clip, against the sampler": {},
    "`--importance-cap 2`": {"importance_cap": 2.0},
    "`--importance-cap 5`": {"importance_cap": 5.0},
    "Whole weights, with no cap": {"importance_cap": float("inf")},
    "`--ratio-mask 0.5 5`": {"ratio_mask": (0.5, 5.0)},
    "`--importance-cap 2 --score-centering`": {"importance_cap": 2.0, "score_centering": True},
    "`--ratio-mask 0.5 5 --score-centering`": {"ratio_mask": (0.5, 5.0), "score_centering": True},
}


def row(name: str) -> str:
    cells = []
    for staleness in STALENESS:
        audits = [
            audit_policy_gradient(**RECIPE, **CORRECTIONS[name], staleness=staleness, seed=i) for i in range(SEEDS)
        ]
        bias, variance = (fmean(getattr(x, field) for x in audits) for field in ("direction_bias", "relative_variance"))
        cells.append(f"{bias:.3f}, {variance:.1f}")
    return f"| {' | '.join([name, *cells])} |"


if __name__ == "__main__":
    print(f"| Correction | {' | '.join(f'Staleness {x:g}' for x in STALENESS)} |\n{'|---' * (len(STALENESS) + 1)}|")
    print(*map(row, CORRECTIONS), sep="\n")
