"""Flax Linen networks behind a small protocol of pure functions, generation and adapters."""

from rlhfjax.core.protocols import Budget, Classifier, Policy
from rlhfjax.models.lora import init_lora
from rlhfjax.models.sequences import Sequences
from rlhfjax.parallel.sharding import place_weights
from rlhfjax.sampling.generate import generate
from rlhfjax.sampling.settings import Sampling
from rlhfjax.sampling.trajectories import Prompts, Responses

__all__ = [
    "Budget",
    "Classifier",
    "Policy",
    "Prompts",
    "Responses",
    "Sampling",
    "Sequences",
    "generate",
    "init_lora",
    "place_weights",
]
