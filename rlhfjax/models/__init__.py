"""Flax Linen networks behind a small protocol of pure functions, and generation."""

from rlhfjax.models.generation import Prompts, Responses, Sampling, generate
from rlhfjax.models.policy import Classifier, Policy

__all__ = ["Classifier", "Policy", "Prompts", "Responses", "Sampling", "generate"]
