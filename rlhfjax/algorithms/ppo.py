"""PPO for language models (Ziegler et al. 2019): a per-token KL penalty, and advantages from a value head."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.algorithms.moments import Moments
from rlhfjax.algorithms.online import Experience, OnlineAlgorithm, OnlineState, Steps
from rlhfjax.algorithms.online_config import OnlineConfig
from rlhfjax.algorithms.rollouts import PerToken, Rollout, variance
from rlhfjax.algorithms.state import Metrics
from rlhfjax.errors import require_between, require_not_negative, require_positive
from rlhfjax.models import Policy
from rlhfjax.models.policy import Params


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig):
    gamma: float = 1.0
    """The discount."""
    lam: float = 0.95
    """GAE's lambda."""
    value_clip: float | None = 0.2
    """How far a value may move from the rollout's."""
    value_coef: float = 0.1
    """The weight of the value loss."""

    center_scores: bool = False
    """Subtract the running mean of the scores."""
    scale_scores: bool = False
    """Divide by the running standard deviation of the scores."""
    score_clip: float | None = None
    """Clip scores to plus or minus this, after centring and scaling."""
    whiten_rewards: bool = False
    """Scale per-token rewards to variance 1 about their mean."""
    whiten_advantages: bool = True
    """Shift and scale advantages to mean 0 and variance 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "value_clip", "score_clip")
        require_not_negative(self, "value_coef")
        require_between(self, 0, 1, "gamma", "lam")


class PPOState(OnlineState):
    score_moments: Moments


def make_ppo(
    policy: Policy, optimizer: optax.GradientTransformation, config: PPOConfig, axis_name: str | None = None
) -> OnlineAlgorithm:
    """PPO as jitted functions. With an `axis_name` they take one device's rows: see `parallel.pmap_algorithm`."""
    return _PPO(policy, optimizer, config, axis_name).bundle()


class _PPO(Steps[PPOConfig]):
    other_metrics = ("value_loss", "value_clipfrac")

    def first_state(self, key: jax.Array, params: Params) -> PPOState:
        head = {"kernel": jnp.zeros(self.policy.hidden_size, jnp.float32), "bias": jnp.zeros((), jnp.float32)}
        return PPOState(**vars(super().first_state(key, params | {"value_head": head})), score_moments=Moments.empty())

    def values(self, params: Params, hidden: jax.Array) -> jax.Array:
        return jnp.matmul(hidden, params["value_head"]["kernel"], precision="highest") + params["value_head"]["bias"]

    def experience(
        self, state: PPOState, rollout: Rollout, scores: jax.Array, measured: PerToken
    ) -> tuple[PPOState, Experience, Metrics]:
        c, mask, axis_name = self.config, rollout.mask, self.axis_name
        moments = state.score_moments.including(scores.sum(-1), mask.any(-1), axis_name)
        if c.center_scores:
            scores -= rollout.on_tokens(jnp.full(len(scores), moments.mean))
        if c.scale_scores:
            scores /= moments.std
        if c.score_clip is not None:
            scores = jnp.clip(scores, -c.score_clip, c.score_clip)

        whiten = partial(core.masked_whiten, mask=mask, axis_name=axis_name)
        rewards = core.token_rewards(scores, measured["kl"], mask, kl_coef=state.kl_coef)
        if c.whiten_rewards:
            rewards = whiten(rewards) + core.masked_mean(rewards, mask, axis_name=axis_name)
        advantages, returns = core.gae(rewards, rollout.values, mask, gamma=c.gamma, lam=c.lam)
        experience = Experience(
            rollout, whiten(advantages) if c.whiten_advantages else advantages, {"returns": returns}
        )

        unexplained, total = variance(advantages, mask, axis_name), variance(returns, mask, axis_name)
        explained = jnp.where(total == 0, 0, 1 - unexplained / jnp.where(total == 0, 1, total))
        return state.replace(score_moments=moments), experience, {"explained_variance": explained}

    def other_losses(self, new: PerToken, experience: Experience, axis_name: str | None) -> tuple[jax.Array, Metrics]:
        old, returns, clip = experience.rollout, experience.targets["returns"], self.config.value_clip
        loss, aux = core.ppo_value_loss(new["values"], old.values, returns, old.mask, clip=clip, axis_name=axis_name)
        return self.config.value_coef * loss, {"value_loss": loss, "value_clipfrac": aux.clipfrac}
