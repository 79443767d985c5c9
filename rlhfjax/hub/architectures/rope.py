"""From a config's `rope_parameters` to RoPE's frequencies and scale."""

import math
from typing import Any

import numpy as np

from rlhfjax.errors import require
from rlhfjax.models.networks.rope import Rope

ORIGINAL_LENGTH = "original_max_position_embeddings"
OPTIONS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor"},
}
"""What transformers reads for each type. It warns of any other key, such as `attn_factor`, and ignores it."""


def rope_of(options: dict[str, Any], head_size: int, positions: int, may_be_partial: bool = False) -> Rope:
    """`positions` is the config's `max_position_embeddings`."""
    kind, share = options.get("rope_type", "default"), options.get("partial_rotary_factor", 1)
    require(kind in OPTIONS, f"rope_type={kind!r} is not supported, only {', '.join(OPTIONS)}.")
    is_known = may_be_partial or share == 1 or kind == "proportional"
    require(is_known, f"RoPE with partial_rotary_factor={share!r} is not supported.")
    options = {name: x for name, x in options.items() if name in {*OPTIONS[kind], "rope_theta", ORIGINAL_LENGTH}}
    size, base = head_size if kind == "proportional" else int(head_size * share), float(options["rope_theta"])
    frequencies, original = base ** -(np.arange(0, size, 2) / size), options.get(ORIGINAL_LENGTH, positions)
    factor, scale = options.get("factor") or (positions / original if kind in ("yarn", "longrope") else 1), 1.0

    kept: Any = 0.0  # fast features keep their speed, slow ones are slowed by the factor, and those between are blended
    if kind == "llama3":
        turns = frequencies * original / (2 * np.pi)
        kept = np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        kept, scale = _kept_by_yarn(options, size, base, original), _scale_of_yarn(options, factor)
    elif kind == "longrope":
        frequencies, kept = frequencies / options["short_factor"], 1.0
        scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    elif kind == "proportional":
        frequencies[int(share * head_size // 2) :] = 0
    return Rope(tuple(frequencies * (kept + (1 - kept) / factor)), options.get("attention_factor") or scale)


def _scale_of_yarn(options: dict[str, Any], factor: float) -> float:
    """DeepSeek's two weights count only together."""
    growth, above, below = 0.1 * math.log(max(factor, 1)), options.get("mscale"), options.get("mscale_all_dim")
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _kept_by_yarn(options: dict[str, Any], size: int, base: float, original: int) -> np.ndarray:
    """Peng et al. 2023. Its ramp lies between the pairs that turn beta_fast and beta_slow times in the context."""
    betas = options.get("beta_fast") or 32, options.get("beta_slow") or 1
    first, last = (size / 2 * math.log(original / (2 * math.pi * turns), base) for turns in betas)
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)


def usable_positions(options: dict[str, Any], positions: int) -> int:
    """Past its original length LongRoPE changes the angles of earlier tokens too, so no rollout could be scored."""
    if options.get("rope_type") == "yarn":  # Qwen's recipe for it leaves max_position_embeddings as it was
        return max(positions, int((options.get("factor") or 1) * options.get(ORIGINAL_LENGTH, positions)))
    return options.get(ORIGINAL_LENGTH, positions) if options.get("rope_type") == "longrope" else positions
