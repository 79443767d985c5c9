"""The settings of SFT, reward-model, DPO and KTO runs."""

from dataclasses import dataclass
from typing import ClassVar

from rlhfjax.algorithms import DPOConfig, KTOConfig, RewardConfig, SFTConfig
from rlhfjax.algorithms.offline import OfflineConfig
from rlhfjax.errors import require
from rlhfjax.training.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(OfflineConfig, RunSettings):
    max_length: int | None = None
    """The most tokens of prompt and completion together; none is the model's limit, up to 1024."""


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings(OfflineSettings):
    precompute_reference: bool = False
    """Score every batch with the reference first, and then free its memory."""


@dataclass(frozen=True, kw_only=True)
class SFTSettings(SFTConfig, OfflineSettings):
    """Fine-tune on completions, on the assistant's turns of conversations, or on plain text."""

    command: ClassVar[str] = "sft"
    usual_rate: ClassVar[float] = 2e-5


@dataclass(frozen=True, kw_only=True)
class RewardSettings(RewardConfig, OfflineSettings):
    """Train a reward model on preference pairs."""

    command: ClassVar[str] = "reward"
    usual_rate: ClassVar[float] = 2e-5


@dataclass(frozen=True, kw_only=True)
class DPOSettings(DPOConfig, ReferenceSettings):
    """Train a policy on preference pairs with DPO."""

    command: ClassVar[str] = "dpo"
    usual_rate: ClassVar[float] = 5e-6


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
