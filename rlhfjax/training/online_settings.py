"""The settings of PPO and GRPO runs."""

from dataclasses import dataclass
from typing import ClassVar

from rlhfjax.algorithms import GRPOConfig, PPOConfig
from rlhfjax.algorithms.online_config import OnlineConfig
from rlhfjax.data.prompts import KeepPrompt
from rlhfjax.errors import require_between, require_positive
from rlhfjax.training.rewards import RewardSource
from rlhfjax.training.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(OnlineConfig, RunSettings):
    usual_rate: ClassVar[float] = 1.41e-5

    reward: RewardSource
    """A classifier (hub name, folder or reward run), or file.py:function."""
    reward_label: str | None = None
    """The classifier's label whose logit is the score."""
    batch_size: int = 128
    """Responses a rollout, over all devices."""
    max_prompt_tokens: int = 128
    """Longer prompts are cut."""
    keep_prompt: KeepPrompt = "auto"
    """Which end of a long prompt stays. auto keeps the start for T5 or a column named text, and otherwise the end."""
    chat: bool = False
    """Send each plain prompt as a user's message, through the chat template."""
    shortest_limit: int | None = None
    """Give each prompt its own length limit, drawn evenly from this up to --max-new-tokens."""

    def __post_init__(self) -> None:
        OnlineConfig.__post_init__(self)
        RunSettings.__post_init__(self)
        require_positive(self, "max_prompt_tokens")
        require_between(self, 1, self.max_new_tokens, "shortest_limit")

    def total_steps(self, rows: int) -> int:
        return super().total_steps(rows * self.responses_a_prompt)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PPOConfig, OnlineSettings):
    """Train a policy with PPO, against a classifier or a Python function."""

    command: ClassVar[str] = "ppo"

    token_kl: bool = True
    """Log the KL of each token of the samples."""
    value_rate_multiple: float | None = None
    """The value head's learning rate, as a multiple of the policy's; none takes 10, or less above a rate of 1e-4."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "value_rate_multiple")


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GRPOConfig, OnlineSettings):
    """Train a policy with GRPO or RLOO, against a classifier or a Python function."""

    command: ClassVar[str] = "grpo"

    token_kl: bool = True
    """Log the KL of each token of the samples."""
