"""`rlhfjax grpo`."""

import inspect
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rlhfjax.algorithms import GRPOConfig, make_grpo
from rlhfjax.core.sections import section
from rlhfjax.errors import require, require_positive
from rlhfjax.recipes.loading import network_of
from rlhfjax.recipes.online import OnlineRecipe, OnlineSettings
from rlhfjax.recipes.presets import Preset, preset_settings


class _Applied(str):
    """The name of a preset whose settings are in place."""


class _AppliesPreset(type):
    """Only the call can tell a setting that was given from one that stands at its default."""

    def __call__(cls: Any, **given: Any) -> Any:
        preset = given.get("preset")
        is_copy = sys._getframe(1).f_globals.get("__name__") == "dataclasses"
        require(
            not (is_copy and preset) or isinstance(preset, _Applied),
            f"dataclasses.replace gives every setting, so the preset {preset!r} would change nothing. "
            f"Make new settings with GRPOSettings(preset={preset!r}, ...).",
        )
        label = {"preset": _Applied(preset)} if preset else {}
        return type.__call__(cls, **cls.defaults_given(given) | given | label)

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """So that `help` shows the settings, and not `**given`."""
        return inspect.signature(partial(cls.__init__, None))


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GRPOConfig, OnlineSettings, metaclass=_AppliesPreset):
    """Train a policy with GRPO or its kin, against a classifier or a Python function."""

    command: ClassVar[str] = "grpo"

    preset: Preset | None = None
    """A published recipe's settings, with lengths fit for reasoning. Flags override them, and --help shows them."""
    dynamic_sampling: bool = False
    """As in DAPO, replace the groups whose scores are all equal with groups of further prompts."""
    max_sampling_rounds: int = 4
    """With --dynamic-sampling, the most batches that one step samples."""
    max_new_tokens: int | None = None  # type: ignore[assignment]
    """The most tokens in a response, or in a whole episode."""
    token_kl: bool = True
    """Log the KL of each token of the samples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_sampling_rounds")
        require(not (self.distils and self.dynamic_sampling), "--dynamic-sampling needs a --reward.")

    @classmethod
    def defaults_given(cls, given: dict[str, Any]) -> dict[str, Any]:
        return preset_settings(given, given.get("batch_size", cls.batch_size)) if given.get("preset") else {}

    @property
    def rollouts_per_step(self) -> int:
        return self.max_sampling_rounds if self.dynamic_sampling else 1


RECIPE = OnlineRecipe(
    settings=GRPOSettings,
    algorithm=lambda s, models, optimizer, axis_name: make_grpo(
        network_of(models, "model"),
        optimizer,
        section(s, GRPOConfig, importance_cap=s.correction.importance_cap),
        axis_name,
        reference=network_of(models, "reference"),
        skip_equal_groups=s.dynamic_sampling,
    ),
)
