"""`--keep-best`: which way each metric is better."""

from collections.abc import Sequence
from typing import NamedTuple

LOWER_IS_BETTER = {"loss", "policy_loss", "value_loss", "sft_loss", "router_aux_loss", "kl", "kl_exact"}
LOWER_IS_BETTER |= {"tool_errors", "tool_timeouts", "failed", "unscored", "out_of_turns", "out_of_tokens"}
HIGHER_IS_BETTER = {"reward", "unfiltered_reward", "chosen_reward", "desirable_reward", "margin", "accuracy", "auc"}
HIGHER_IS_BETTER |= {"ended", "explained_variance"}


class Best(NamedTuple):
    metric: str
    sign: int
    """1 if higher is better, -1 if lower is, and 0 if that is not known."""

    @classmethod
    def of(cls, keep_best: str, reward_weights: Sequence[float] = ()) -> "Best":
        """From METRIC, METRIC:min or METRIC:max."""
        metric, _, direction = keep_best.rpartition(":")
        if metric and direction in ("min", "max"):
            return cls(metric, 1 if direction == "max" else -1)
        name = keep_best.removeprefix("eval_")
        is_a_reward = name.startswith("reward/") and name.count("/") == 1 and min(reward_weights, default=0) >= 0
        return cls(keep_best, 1 if name in HIGHER_IS_BETTER or is_a_reward else -(name in LOWER_IS_BETTER))
