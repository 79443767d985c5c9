"""The flags that name a run's rewards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhfjax.data.tokenizing.reward_text import RewardText, check_reward_text
from rlhfjax.errors import names_function, require, require_positive
from rlhfjax.rewards.built_in import is_built_in

RewardSource = str | Path | Callable[..., Any]


def is_function(source: RewardSource) -> bool:
    return callable(source) or is_built_in(source) or names_function(source)


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    reward: RewardSource | tuple[RewardSource, ...] | list[RewardSource] | None = None
    """A classifier (a hub name, a folder or a reward run); file.py:function; or math, exact-match, reasoning-gym or
    pattern:REGEX. Give it several times for several rewards."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each reward; by default all are 1. A response's score is the weighted sum."""
    reward_label: str | None = None
    """The classifier's label whose logit is the score."""
    reward_text: RewardText | None = None
    """The form of text that a classifier reads. By default, the one that it was trained on."""
    reward_timeout: float | None = None
    """Save and stop if the reward functions take more than this many seconds for one batch."""
    keep_special_tokens: bool = False
    """Give reward functions the tags that the tokenizer calls special, such as <answer>. BOS and EOS stay out."""

    def __post_init__(self) -> None:
        require_positive(self, "reward_timeout")
        check_reward_text(self.reward_text)
        weights, count = self.reward_weights, len(self.reward_sources)
        require(
            len(weights) in (0, count),
            f"--reward-weights has {len(weights)} weights for {count} rewards. Give one for each --reward.",
        )
        require(all(map(math.isfinite, weights)), f"--reward-weights must be finite, not {weights}.")

    @property
    def reward_sources(self) -> tuple[RewardSource, ...]:
        if isinstance(self.reward, list | tuple):
            return tuple(self.reward)
        return (self.reward,) if self.reward else ()
