"""Each algorithm is a bundle of pure functions, as an optax optimiser is."""

from rlhfjax.algorithms.dpo import DPOConfig, make_dpo
from rlhfjax.algorithms.grpo import GRPOConfig, make_grpo
from rlhfjax.algorithms.kto import KTOConfig, make_kto
from rlhfjax.algorithms.online import make_online
from rlhfjax.algorithms.ppo import PPOConfig, make_ppo
from rlhfjax.algorithms.reward import RewardConfig, make_reward
from rlhfjax.algorithms.sft import SFTConfig, make_sft
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.learner import Advantages, ScoredBatch
from rlhfjax.learning.offline import Batch
from rlhfjax.learning.rollouts import Rollout
from rlhfjax.learning.state import Frozen, PPOState, TrainState
from rlhfjax.learning.values import ValueFunction

__all__ = [
    "Advantages",
    "Batch",
    "DPOConfig",
    "Frozen",
    "GRPOConfig",
    "KTOConfig",
    "OnlineConfig",
    "PPOConfig",
    "PPOState",
    "RewardConfig",
    "Rollout",
    "SFTConfig",
    "ScoredBatch",
    "TrainState",
    "ValueFunction",
    "make_dpo",
    "make_grpo",
    "make_kto",
    "make_online",
    "make_ppo",
    "make_reward",
    "make_sft",
]
