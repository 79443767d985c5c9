"""Flax Linen networks behind a small protocol of pure functions, generation and adapters."""

from rlhfjax.models.generation import Prompts, Responses, Sampling, generate
from rlhfjax.models.lora import init_lora
from rlhfjax.models.policy import Budget, Classifier, Policy
from rlhfjax.models.sequences import Sequences
from rlhfjax.models.sharding import place_weights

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
