"""The settings that PPO and GRPO share. Defaults are those of TRL 0.11.4."""

from dataclasses import dataclass
from typing import Literal, get_args

from rlhfjax.algorithms.update import UpdateConfig
from rlhfjax.errors import require, require_between, require_not_negative, require_positive
from rlhfjax.models import Sampling

KLPenalty = Literal["k1", "k2", "k3", "abs", "exact", "kl", "mse", "full"]
TRL_SPELLINGS = {"kl": "k1", "mse": "k2", "full": "exact"}


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(Sampling, UpdateConfig):
    minibatch_size: int | None = None
    """Rows an update, over all devices; none takes the whole batch."""
    rollout_slots: int | None = None
    """The most responses that decode at once, over all devices. Others wait for a slot. Changes memory, not samples."""
    ppo_epochs: int = 4
    """Passes over each rollout."""

    kl_penalty: KLPenalty = "k1"
    """The per-token penalty. Only k1 optimises reward minus KL. kl, mse and full are TRL's k1, k2 and exact."""
    kl_coef: float = 0.2
    """The penalty's weight at the start."""
    kl_target: float | None = 6.0
    """The KL a response that the weight is steered towards; none fixes the weight."""
    kl_horizon: float = 10_000.0
    """The rows over which the weight can change by about a fifth."""

    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    dual_clip: float | None = None
    """Caps the ratio where the advantage is negative."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    missing_eos_penalty: float = 0.0
    """Taken from the score of a response that reached its limit without ending."""
    early_stop_kl: float | None = None
    """Drop a rollout's remaining updates once a minibatch's approx_kl passes this."""
    ratio_threshold: float | None = 10.0
    """Skip an update whose mean probability ratio passes this."""

    token_kl: bool = False
    """Also return each token's penalised KL, `[B, T]`, among the metrics."""

    @property
    def responses_a_prompt(self) -> int:
        return 1

    def __post_init__(self) -> None:
        Sampling.__post_init__(self)
        UpdateConfig.__post_init__(self)
        require(self.temperature > 0, "--temperature must be above 0 in training: greedy choices have no gradient.")
        require_positive(self, "minibatch_size", "ppo_epochs", "kl_target", "kl_horizon", "clip")
        require_positive(self, "early_stop_kl", "rollout_slots")
        require_not_negative(self, "kl_coef", "entropy_coef", "missing_eos_penalty")
        require_between(self, 1, float("inf"), "dual_clip", "ratio_threshold")
        known = get_args(KLPenalty)
        require(self.kl_penalty in known, f"--kl-penalty must be one of {', '.join(known)}, not {self.kl_penalty!r}.")
        object.__setattr__(self, "kl_penalty", TRL_SPELLINGS.get(self.kl_penalty, self.kl_penalty))


def check_slots(slots: int | None, shards: int) -> None:
    require(
        slots is None or slots % shards == 0,
        f"--rollout-slots {slots} cannot be shared among {shards} devices. Use a multiple of {shards}.",
    )
