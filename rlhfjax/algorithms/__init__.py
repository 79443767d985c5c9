"""Each algorithm is a bundle of pure functions, as an optax optimiser is."""

from rlhfjax.algorithms.ppo import PPO, PPOState, Rollout, make_ppo
from rlhfjax.algorithms.ppo_config import PPOConfig
from rlhfjax.algorithms.state import Frozen, TrainState

__all__ = ["PPO", "Frozen", "PPOConfig", "PPOState", "Rollout", "TrainState", "make_ppo"]
