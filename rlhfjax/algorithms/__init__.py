"""Each algorithm is a bundle of pure functions, as an optax optimiser is."""

from rlhfjax.algorithms.dpo import DPOConfig, make_dpo
from rlhfjax.algorithms.grpo import GRPOConfig, make_grpo
from rlhfjax.algorithms.kto import KTOConfig, make_kto
from rlhfjax.algorithms.offline import Batch
from rlhfjax.algorithms.ppo import PPOConfig, PPOState, make_ppo
from rlhfjax.algorithms.reward import RewardConfig, make_reward
from rlhfjax.algorithms.rollouts import Rollout
from rlhfjax.algorithms.sft import SFTConfig, make_sft
from rlhfjax.algorithms.state import Frozen, TrainState

__all__ = [
    "Batch",
    "DPOConfig",
    "Frozen",
    "GRPOConfig",
    "KTOConfig",
    "PPOConfig",
    "PPOState",
    "RewardConfig",
    "Rollout",
    "SFTConfig",
    "TrainState",
    "make_dpo",
    "make_grpo",
    "make_kto",
    "make_ppo",
    "make_reward",
    "make_sft",
]
