"""The sampler: pure functions on slots, and a scheduler that does continuous batching. It knows no loss."""

from rlhfjax.sampling.lanes import Request
from rlhfjax.sampling.sampler import Sampler
from rlhfjax.sampling.settings import Sampling, check_fits, check_positions
from rlhfjax.sampling.slots import Weights
from rlhfjax.sampling.trajectories import Observation, Prompts, Responses, Trajectory

__all__ = [
    "Observation",
    "Prompts",
    "Request",
    "Responses",
    "Sampler",
    "Sampling",
    "Trajectory",
    "Weights",
    "check_fits",
    "check_positions",
]
