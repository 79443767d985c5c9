"""Whole runs from Python, and the pieces that a loop of your own needs to work with text."""

from rlhfjax.training.classifier_reward import ClassifierReward
from rlhfjax.training.ppo import PPOSettings, train_ppo
from rlhfjax.training.report import write_report
from rlhfjax.training.runtime import enable_compilation_cache
from rlhfjax.training.sampling import GenerateSettings, generate_text
from rlhfjax.training.text import decode_rollout, encode_prompts

__all__ = [
    "ClassifierReward",
    "GenerateSettings",
    "PPOSettings",
    "decode_rollout",
    "enable_compilation_cache",
    "encode_prompts",
    "generate_text",
    "train_ppo",
    "write_report",
]
