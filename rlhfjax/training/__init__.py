"""Whole runs from Python, and the pieces that a loop of your own needs to work with text.

Each `train_` function runs its command in `settings.out`, or resumes it there, and returns the lines of its
metrics.jsonl. Each field of the settings is one of the command's flags.
"""

from typing import Any

from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.dpo import DPOSettings
from rlhfjax.recipes.grpo import GRPOSettings
from rlhfjax.recipes.kto import KTOSettings
from rlhfjax.recipes.ppo import PPOSettings
from rlhfjax.recipes.reward import RewardSettings
from rlhfjax.recipes.sft import SFTSettings
from rlhfjax.reports.report import write_report
from rlhfjax.rewards.classifier import ClassifierReward
from rlhfjax.runs.batches import encode_batch
from rlhfjax.runs.evaluation.compare import evaluate
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.runs.generate import GenerateSettings, generate_text
from rlhfjax.runs.loop import run
from rlhfjax.runs.machine import enable_compilation_cache
from rlhfjax.runs.saved_batches import load_batch
from rlhfjax.tasks.text import decode_rollout, encode_prompts

__all__ = [
    "ClassifierReward",
    "DPOSettings",
    "EvalSettings",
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
    "evaluate",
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


def train_sft(settings: SFTSettings) -> list[dict[str, Any]]:
    """Runs or resumes supervised fine-tuning in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["sft"], settings)


def train_reward(settings: RewardSettings) -> list[dict[str, Any]]:
    """Runs or resumes the training of a reward model in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["reward"], settings)


def train_ppo(settings: PPOSettings) -> list[dict[str, Any]]:
    """Runs or resumes PPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["ppo"], settings)


def train_grpo(settings: GRPOSettings) -> list[dict[str, Any]]:
    """Runs or resumes GRPO or one of its kin in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["grpo"], settings)


def train_kto(settings: KTOSettings) -> list[dict[str, Any]]:
    """Runs or resumes KTO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["kto"], settings)


def train_dpo(settings: DPOSettings) -> list[dict[str, Any]]:
    """Runs or resumes DPO or one of its kin in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(RECIPES["dpo"], settings)
