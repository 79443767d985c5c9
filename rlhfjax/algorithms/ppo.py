"""PPO for language models (Ziegler et al. 2019): a KL penalty per token, and advantages from a value function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhfjax import core
from rlhfjax.algorithms.online import OnlineAlgorithm, make_online
from rlhfjax.core.protocols import Classifier, Policy
from rlhfjax.core.sections import section
from rlhfjax.errors import (
    UserError,
    error_and_place,
    require,
    require_between,
    require_choice_or_function,
    require_not_negative,
    require_positive,
)
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.learner import Advantages, ScoredBatch
from rlhfjax.learning.rollouts import variance
from rlhfjax.learning.values import ValueFunction


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig):
    advantages: str | Callable[..., Any] = "gae"
    """gae, or your own function(rewards, values, mask) that returns advantages and returns, as file.py:name."""
    gamma: float = 1.0
    """The discount factor."""
    lam: float = 0.95
    """GAE's lambda."""
    value_clip: float | None = 0.2
    """The value loss clips each value to within this of the rollout's; none does not clip."""
    value_coef: float = 0.1
    """The coefficient of the value loss."""
    value_rate_multiple: float | None = None
    """The value head's learning rate, as a multiple of the policy's."""

    center_scores: bool = False
    """Subtract the running mean of the scores."""
    scale_scores: bool = False
    """Divide by the running standard deviation of the scores."""
    score_clip: float | None = None
    """Clip scores to plus or minus this, after centring and scaling."""
    whiten_rewards: bool = False
    """Scale the rewards per token to variance 1 about their mean."""
    whiten_advantages: bool = True
    """Shift and scale advantages to mean 0 and variance 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice_or_function(self, "advantages", ("gae",))
        require_positive(self, "value_clip", "score_clip", "value_rate_multiple")
        require_not_negative(self, "value_coef")
        require_between(self, 0, 1, "gamma", "lam")


def make_ppo(
    policy: Policy,
    optimizer: optax.GradientTransformation,
    config: PPOConfig,
    axis_name: str | None = None,
    *,
    reference: Policy | None = None,
    critic: Policy | Classifier | None = None,
) -> OnlineAlgorithm:
    """Proximal policy optimisation (Schulman et al. 2017), with a KL penalty and generalised advantage estimation.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser. It trains the value function too.
        config: a `PPOConfig`. Its `loss` and `advantages` may be functions of your own.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.
        reference: another network with the policy's vocabulary, whose weights go to `init(reference=...)`.
        critic: a separate value network with the policy's vocabulary, whose weights go to `init(critic=...)`.
            It is a language model or a reward model. With None, a value head reads the policy's hidden states.

    Returns:
        The jitted functions `init`, `rollout` and `train_step`; and for episodes, `extend` and `score`.

    Example::

        ppo = make_ppo(model.network, optax.adam(1e-5), PPOConfig(max_new_tokens=16))
        state, frozen = ppo.init(jax.random.key(0), params)
        rollout = ppo.rollout(state, frozen, prompts)
        state, metrics = ppo.train_step(state, frozen, rollout, scores)
    """
    c = section(config, PPOConfig)
    values = ValueFunction(critic=critic, clip=c.value_clip, coef=c.value_coef, rate_multiple=c.value_rate_multiple)
    return make_online(
        policy,
        optimizer,
        c,
        axis_name,
        advantages=partial(_advantages_from_values, c),
        values=values,
        reference=reference,
        keep_score_moments=True,
    )


def _advantages_from_values(c: PPOConfig, batch: ScoredBatch) -> Advantages:
    scores, mask, axis_name = batch.scores, batch.mask, batch.axis_name
    if c.center_scores:
        scores -= core.token_rewards(jnp.full(len(scores), batch.score_moments.mean), batch.kl, mask, kl_coef=0.0)
    if c.scale_scores:
        scores /= batch.score_moments.std
    if c.score_clip is not None:
        scores = jnp.clip(scores, -c.score_clip, c.score_clip)

    whiten = partial(core.masked_whiten, mask=mask, axis_name=axis_name)
    rewards = core.token_rewards(scores, batch.kl, mask, kl_coef=batch.kl_coef)
    if c.whiten_rewards:
        rewards = jnp.where(mask, whiten(rewards) + core.masked_mean(rewards, mask, axis_name=axis_name), 0)
    if c.advantages == "gae":
        advantages, returns = core.gae(rewards, batch.values, mask, gamma=c.gamma, lam=c.lam)
    else:
        advantages, returns = jax.vmap(partial(_of_one_response, c.advantages))(rewards, batch.values, mask)

    unexplained, total = variance(returns - batch.values, mask, axis_name), variance(returns, mask, axis_name)
    explained = jnp.where(total == 0, 0, 1 - unexplained / jnp.where(total == 0, 1, total))
    advantages = whiten(advantages) if c.whiten_advantages else advantages
    return Advantages(advantages, returns, {"explained_variance": explained})


def _of_one_response(estimator: Any, rewards: jax.Array, values: jax.Array, mask: jax.Array) -> list[jax.Array]:
    """As in `audit_advantage_estimator`, the function sees `[1, T]`. So its result cannot depend on the devices."""
    try:
        found = estimator(rewards[None], values[None], mask[None])
    except Exception as error:
        raise UserError(
            f"--advantages, called as fn(rewards, values, mask), raised {error_and_place(error)}"
        ) from error
    shapes = [getattr(x, "shape", None) for x in found] if isinstance(found, tuple | list) else None
    require(
        shapes == [mask[None].shape] * 2, "--advantages must return advantages and returns, each shaped as the mask."
    )
    return [jnp.where(mask, x[0], 0) for x in found]
