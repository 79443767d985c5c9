"""GRPO and RLOO: a response's advantage comes from the other responses to its prompt."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.algorithms.online import KL_ESTIMATORS, Experience, OnlineAlgorithm, OnlineState, Steps
from rlhfjax.algorithms.online_config import OnlineConfig
from rlhfjax.algorithms.rollouts import PerToken, Rollout, variance
from rlhfjax.algorithms.state import Metrics
from rlhfjax.algorithms.update import gathered, own_part
from rlhfjax.errors import require
from rlhfjax.models import Policy

ADVANTAGES: dict[str, Any] = {
    "normalized": core.group_advantages,
    "unscaled": partial(core.group_advantages, normalize=False),
    "rloo": core.leave_one_out_advantages,
}


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(OnlineConfig):
    group_size: int = 8
    """Responses to each prompt. They are adjacent rows of a batch."""
    advantages: Literal["normalized", "unscaled", "rloo"] = "normalized"
    """A score less its group's mean, over the group's deviation; or not divided; or less the mean of the others."""
    kl_as: Literal["reward", "loss"] = "reward"
    """Take each response's KL from its score; or add each token's to the loss, with a --kl-penalty such as k3."""
    kl_coef: float = 0.05
    """The penalty's weight."""
    kl_target: float | None = None
    """The KL a response that the weight is steered towards; none fixes the weight."""
    ppo_epochs: int = 1
    """Passes over each rollout."""

    @property
    def responses_a_prompt(self) -> int:
        return self.group_size

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size > 1, f"--group-size must be 2 or more, not {self.group_size}.")
        require(self.advantages in ADVANTAGES, f"--advantages must be one of {', '.join(ADVANTAGES)}.")
        require(self.kl_as in ("reward", "loss"), f"--kl-as must be reward or loss, not {self.kl_as!r}.")
        require(
            self.kl_as == "reward" or self.kl_penalty not in ("k1", "exact"),
            "--kl-as loss needs --kl-penalty k3, k2 or abs. As a loss k1 has no expected gradient, and exact would "
            "need the reference in every update.",
        )


def make_grpo(
    policy: Policy, optimizer: optax.GradientTransformation, config: GRPOConfig, axis_name: str | None = None
) -> OnlineAlgorithm:
    """As `make_ppo`. Give `rollout` each prompt `group_size` times in a row: `prompts.repeated(group_size)`."""
    return _GRPO(policy, optimizer, config, axis_name).bundle()


class _GRPO(Steps[GRPOConfig]):
    def experience(
        self, state: OnlineState, rollout: Rollout, scores: jax.Array, measured: PerToken
    ) -> tuple[OnlineState, Experience, Metrics]:
        c, mask = self.config, rollout.mask
        # A group may lie on several devices.
        rows = gathered((scores.sum(-1), measured["kl"].sum(-1), mask.any(-1)), self.axis_name)
        raw, kl, real = (x.reshape(-1, c.group_size) for x in rows)
        advantages = ADVANTAGES[c.advantages](raw, mask=real)
        if c.kl_as == "reward":
            # Never normalised: where scores are equal, that would blow the KL up to full size whatever its weight.
            advantages -= state.kl_coef * ADVANTAGES["rloo" if c.advantages == "rloo" else "unscaled"](kl, mask=real)
        advantages = own_part(advantages.ravel(), self.axis_name)
        targets = {"ref_logprobs": measured["ref_logprob"], "kl_coef": jnp.full(len(mask), state.kl_coef)}
        within_groups = jnp.sqrt(variance(core.group_advantages(raw, mask=real, normalize=False), real, None))
        experience = Experience(rollout, jnp.where(mask, advantages[:, None], 0), targets)
        return state, experience, {"group_reward_std": within_groups}

    def has_other_losses(self, experience: Experience) -> jax.Array | bool:
        return self.config.kl_as == "loss" and experience.targets["kl_coef"] != 0

    def other_losses(self, new: PerToken, experience: Experience, axis_name: str | None) -> tuple[Any, Metrics]:
        if self.config.kl_as == "reward":
            return 0.0, {}
        mask, targets = experience.rollout.mask, experience.targets
        kl = KL_ESTIMATORS[self.config.kl_penalty](new["logprobs"], targets["ref_logprobs"], mask=mask)
        return core.masked_mean(targets["kl_coef"][:, None] * kl, mask, axis_name=axis_name), {}
