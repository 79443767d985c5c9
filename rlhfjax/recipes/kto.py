"""`rlhfjax kto`."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from rlhfjax.algorithms import KTOConfig, make_kto
from rlhfjax.data.tokenizing.completions import CompletionEncoder
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import require
from rlhfjax.recipes.loading import network_of
from rlhfjax.recipes.offline import OfflineRecipe, ReferenceSettings
from rlhfjax.recipes.self_check import check_reference
from rlhfjax.reports.console import say

LOW, HIGH = 1.0, 4 / 3
"""KTO's authors advise that good rows outweigh bad ones, in total, by a factor between these."""


@dataclass(frozen=True, kw_only=True)
class KTOSettings(KTOConfig, ReferenceSettings):
    """Train a policy on completions labelled good or bad with KTO."""

    command: ClassVar[str] = "kto"
    usual_rate: ClassVar[float] = 2e-5

    unpair: bool = False
    """Read preference pairs, each as one good row and one bad."""
    balance_classes: bool = False
    """Raise the lighter class's weight until good rows outweigh bad ones by 1 to 4/3."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.batch_size > 1, "KTO needs a --batch-size of 2 or more, to pair each prompt with another's answer."
        )


def balanced(good: int, bad: int, desirable: float, undesirable: float) -> tuple[float, float]:
    """The two weights, with the lighter class's raised just enough to come into range."""
    if not good or not bad:
        return desirable, undesirable
    return max(desirable, LOW * undesirable * bad / good), max(undesirable, desirable * good / (HIGH * bad))


def advice(good: int, bad: int, desirable: float, undesirable: float) -> str:
    counts = f"{good:,} good and {bad:,} bad rows, weighted {desirable:.3g} and {undesirable:.3g}."
    if not good or not bad:
        return f"{counts} KTO can learn from one class, but does better with both."
    for_good, for_bad = undesirable * bad / good, desirable * good / bad
    if desirable < LOW * for_good * (1 - 1e-9):
        change = f"--desirable-weight {LOW * for_good:.3g} to {HIGH * for_good:.3g}"
    elif desirable > HIGH * for_good * (1 + 1e-9):
        change = f"--undesirable-weight {for_bad / HIGH:.3g} to {for_bad / LOW:.3g}"
    else:
        return counts
    return f"{counts} Good rows should outweigh bad ones by 1 to 4/3: try {change}, or --balance-classes."


def _with_class_weights(s: KTOSettings, table: Table) -> KTOSettings:
    labels = table.column("label")
    counts, weights = (int(labels.sum()), int((~labels).sum())), (s.desirable_weight, s.undesirable_weight)
    if s.balance_classes:
        weights = balanced(*counts, *weights)
    say(advice(*counts, *weights))
    return dataclasses.replace(s, desirable_weight=weights[0], undesirable_weight=weights[1])


RECIPE = OfflineRecipe(
    settings=KTOSettings,
    encoder=lambda s, *arguments: CompletionEncoder("labelled", *arguments, unpair=bool(s and s.unpair)),  # type: ignore[misc]
    algorithm=lambda s, models, optimizer, axis_name: make_kto(network_of(models, "model"), optimizer, s, axis_name),
    has_mismatched=True,
    fit_to_data=_with_class_weights,
    constant_passes=lambda s: 3,
    headline=("loss", "margin", "z0"),
    self_check=lambda s, line: check_reference(line, s.beta, s.dtype),
)
