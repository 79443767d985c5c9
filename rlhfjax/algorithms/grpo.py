"""GRPO and RLOO: a response's advantage comes from the other responses to its prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.algorithms.online import OnlineAlgorithm, make_online
from rlhfjax.core.groups import GROUP_ADVANTAGES, apply_group_advantages
from rlhfjax.core.protocols import Policy
from rlhfjax.core.sections import section
from rlhfjax.errors import require, require_choice_or_function
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.learner import Advantages, ScoredBatch
from rlhfjax.learning.rollouts import variance
from rlhfjax.parallel.batch_axis import all_gather_rows, own_part


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(OnlineConfig):
    group_size: int = 8
    """Responses per prompt. They are adjacent rows of a batch."""
    advantages: str | Callable[..., Any] = "normalized"
    """normalized: the score minus its group's mean, over the group's standard deviation. unscaled: not divided.
    rloo: minus the mean of the other responses. Or your own function(scores, *, mask), as file.py:name."""
    kl_as: Literal["reward", "loss"] = "reward"
    """Subtract each response's KL from its score; or add each token's KL to the loss, with --kl-penalty k3, say."""
    importance_weighted_kl: bool = False
    """Multiply the KL term of the loss by the probability ratio, which gives k3 the gradient of the KL per token."""
    kl_coef: float = 0.05
    """The KL penalty's coefficient."""
    kl_target: float | None = None
    """Target KL per response for the adaptive controller; none keeps the coefficient fixed."""
    ppo_epochs: int = 1
    """Passes over each rollout."""

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size

    @property
    def kl_in_loss(self) -> bool:
        return self.kl_as == "loss"

    @property
    def kl_times_ratio(self) -> bool:
        return self.importance_weighted_kl

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size > 1, f"--group-size must be 2 or more, not {self.group_size}.")
        require_choice_or_function(self, "advantages", GROUP_ADVANTAGES)
        require(self.kl_as in ("reward", "loss"), f"--kl-as must be reward or loss, not {self.kl_as!r}.")
        require(self.kl_in_loss or not self.importance_weighted_kl, "--importance-weighted-kl needs --kl-as loss.")
        require(
            self.kl_as == "reward" or self.kl_penalty not in ("k1", "exact"),
            "--kl-as loss needs --kl-penalty k3, k2 or abs. As a loss k1 has no expected gradient, and exact would "
            "need the reference in every update.",
        )


def make_grpo(
    policy: Policy,
    optimizer: optax.GradientTransformation,
    config: GRPOConfig,
    axis_name: str | None = None,
    *,
    reference: Policy | None = None,
    skip_equal_groups: bool = False,
) -> OnlineAlgorithm:
    """Group relative policy optimisation (Shao et al. 2024), and its kin RLOO, Dr. GRPO, DAPO, GSPO and CISPO.

    Several responses to one prompt are compared with each other, so there is no value function to train.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser.
        config: a `GRPOConfig`. Its `loss` and `advantages` may be functions of your own.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.
        reference: another network with the policy's vocabulary, whose weights go to `init(reference=...)`.
        skip_equal_groups: a group whose scores are all equal gets no advantage from its lengths or its KL either.

    Returns:
        The jitted functions `init`, `rollout` and `train_step`; and for episodes, `extend` and `score`.

    Example::

        grpo = make_grpo(model.network, optax.adam(1e-6), GRPOConfig(group_size=8))
        state, frozen = grpo.init(jax.random.key(0), params)
        rollout = grpo.rollout(state, frozen, prompts.repeated(8))
        state, metrics = grpo.train_step(state, frozen, rollout, scores)
    """
    config = section(config, GRPOConfig)
    advantages = partial(_compare_within_groups, config, skip_equal_groups)
    return make_online(policy, optimizer, config, axis_name, advantages=advantages, reference=reference)


def _compare_within_groups(config: GRPOConfig, skip_equal_groups: bool, batch: ScoredBatch) -> Advantages:
    # A group may lie on several devices.
    own = batch.rewards, batch.length_penalties, batch.kl.sum(-1), batch.has_response, batch.mask.any(-1)
    rewards, penalties, kl, real, trained = (
        x.reshape(-1, config.group_size) for x in all_gather_rows(own, batch.axis_name)
    )
    scores = rewards + penalties
    advantages = apply_group_advantages(config.advantages, scores, real)
    # Never normalised: where scores are equal, that would blow the KL up to full size whatever its coefficient.
    advantages -= batch.kl_coef * apply_group_advantages(
        "rloo" if config.advantages == "rloo" else "unscaled", kl, trained
    )
    is_equal = ~core.group_advantages(rewards, mask=real, normalize=False).any(-1)
    if skip_equal_groups:
        advantages *= ~is_equal[:, None]
    within_groups = jnp.sqrt(variance(core.group_advantages(scores, mask=real, normalize=False), real, None))
    per_token = own_part(advantages.ravel(), batch.axis_name)[:, None].repeat(batch.mask.shape[1], 1)
    return Advantages(
        per_token, metrics={"group_reward_std": within_groups, "equal_groups": core.masked_mean(is_equal, real.any(-1))}
    )
