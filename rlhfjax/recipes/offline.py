"""What the recipes of SFT, reward models, DPO and KTO share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import require, require_positive
from rlhfjax.learning.offline import OfflineConfig
from rlhfjax.recipes.loading import policy_alone
from rlhfjax.recipes.recipe import Recipe
from rlhfjax.recipes.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(OfflineConfig, RunSettings):
    max_length: int | None = None
    """The most tokens of prompt and completion together, within the model's context."""

    def __post_init__(self) -> None:
        OfflineConfig.__post_init__(self)
        RunSettings.__post_init__(self)
        require_positive(self, "max_length")

    @classmethod
    def automatic_defaults(cls) -> dict[str, str]:
        return super().automatic_defaults() | {"max_length": "the model's context"}

    @property
    def parts_of_a_batch(self) -> dict[str, int | None]:
        return {"microbatch": self.microbatch_size}

    def longest_sequence(self, positions: int) -> int:
        return min(self.max_length or positions, positions)


def check_max_length(asked: int | None, positions: int) -> None:
    """For a limit that is given now. One that a run recorded may lie past the context, which then applies."""
    require((asked or 0) <= positions, f"--max-length {asked} passes the model's {positions} positions.")


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings(OfflineSettings):
    precompute_reference: bool = False
    """Score every batch with the reference first, and then free its memory."""


@dataclass(frozen=True, kw_only=True)
class OfflineRecipe(Recipe):
    load: Any = policy_alone
    encoder: Callable[[Any, Any, Renderer, int], Any]
    """(settings, or None for the defaults; tokenizer, renderer, the most tokens) -> the rows' encoder."""
    has_pairs: bool = False
    """Whether a row is a chosen and a rejected sequence."""
    has_mismatched: bool = False
    """Whether a batch also pairs each prompt with another row's completion."""
    fit_to_data: Callable[[Any, Table], Any] = lambda settings, table: settings
    """The settings that the algorithm is made with, given the training data."""
    constant_passes: Callable[[Any], int] = lambda settings: 0
    """The forward passes of a step that take no gradient."""
