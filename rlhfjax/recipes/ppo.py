"""`rlhfjax ppo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import optax

from rlhfjax.algorithms import PPOConfig, make_ppo
from rlhfjax.algorithms.online import OnlineAlgorithm
from rlhfjax.core.sections import section
from rlhfjax.hub.source import Source
from rlhfjax.recipes.loading import Loader, Models, network_of
from rlhfjax.recipes.online import OnlineRecipe, OnlineSettings, policy_and_reference


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PPOConfig, OnlineSettings):
    """Train a policy with PPO, against a classifier or a Python function."""

    command: ClassVar[str] = "ppo"

    critic: str | Path | None = None
    """A separate value network with the policy's vocabulary: a language model, or a reward model with its head."""
    max_new_tokens: int | None = None  # type: ignore[assignment]
    """The most tokens in a response, or in a whole episode."""
    token_kl: bool = True
    """Log the KL of each token of the samples."""

    @classmethod
    def automatic_defaults(cls) -> dict[str, str]:
        return super().automatic_defaults() | {
            "critic": "a value head on the policy",
            "value_rate_multiple": "10, or less above a rate of 1e-4",
        }


def _load(s: PPOSettings, loader: Loader) -> Models:
    models = policy_and_reference(s, loader)
    if s.critic:
        load = loader.classifier if Source(s.critic).architecture.classifier else loader.policy
        models["critic"] = load(s.critic, s.storage)
    return models


def _algorithm(
    s: PPOSettings, models: Models, optimizer: optax.GradientTransformation, axis_name: str | None
) -> OnlineAlgorithm:
    multiple = s.value_rate_multiple or max(1e-3 / max(s.peak_rate, 1e-4), 1.0)
    policy, reference, critic = (network_of(models, role) for role in ("model", "reference", "critic"))
    config = section(s, PPOConfig, value_rate_multiple=multiple, importance_cap=s.correction.importance_cap)
    return make_ppo(policy, optimizer, config, axis_name, reference=reference, critic=critic)


RECIPE = OnlineRecipe(settings=PPOSettings, load=_load, algorithm=_algorithm)
