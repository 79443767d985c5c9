"""Whole runs from Python, and the pieces that a loop of your own needs to work with text."""

from rlhfjax.training.batches import encode_batch
from rlhfjax.training.classifier_reward import ClassifierReward
from rlhfjax.training.offline import train_dpo, train_kto, train_reward, train_sft
from rlhfjax.training.offline_settings import DPOSettings, KTOSettings, RewardSettings, SFTSettings
from rlhfjax.training.online import train_grpo, train_ppo
from rlhfjax.training.online_settings import GRPOSettings, PPOSettings
from rlhfjax.training.report import write_report
from rlhfjax.training.runtime import enable_compilation_cache
from rlhfjax.training.sampling import GenerateSettings, generate_text
from rlhfjax.training.saved_batches import load_batch
from rlhfjax.training.text import decode_rollout, encode_prompts

__all__ = [
    "ClassifierReward",
    "DPOSettings",
    "GRPOSettings",
    "GenerateSettings",
    "KTOSettings",
    "PPOSettings",
    "RewardSettings",
    "SFTSettings",
    "decode_rollout",
    "enable_compilation_cache",
    "encode_batch",
    "encode_prompts",
    "generate_text",
    "load_batch",
    "train_dpo",
    "train_grpo",
    "train_kto",
    "train_ppo",
    "train_reward",
    "train_sft",
    "write_report",
]
