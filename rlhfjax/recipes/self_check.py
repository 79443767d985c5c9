"""What must hold at a run's first step, whatever the model and the data."""

import math
from typing import Any

import jax

from rlhfjax.errors import require
from rlhfjax.models import Sampling

# The rounding allowed in a token's log-probability at temperature 1, as a root mean square.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 2e-3, 0.5
OUTLIER_FACTOR = 50
"""How much further the worst of a batch's tokens may be off. A sound run of millions of tokens must not be stopped."""
REWARD_METRICS = ("chosen_reward", "rejected_reward", "desirable_reward", "undesirable_reward")


def tolerance(dtype: str | None) -> float:
    """Unless told otherwise, accelerators multiply float32 matrices in fewer bits."""
    exact = jax.default_backend() == "cpu" or jax.config.values["jax_default_matmul_precision"] in (
        "highest",
        "float32",
    )
    return FLOAT32_TOLERANCE if dtype == "float32" and exact else BFLOAT16_TOLERANCE


def _verdict(facts: list[str], faults: list[str], allowed: float) -> str:
    remedy = (
        "Rounding does not explain that. Please report it, with the run's config.json."
        if allowed == FLOAT32_TOLERANCE
        else "To rule out rounding, use --dtype float32 with JAX_DEFAULT_MATMUL_PRECISION=highest."
    )
    require(not faults, f"Self-check FAILED: {'; and '.join(faults)}. The run stops, and saves nothing. {remedy}")
    return f"Self-check passed: {', and '.join(facts)}."


def check_rollout(line: dict[str, Any], sampling: Sampling, dtype: str | None, starts_as_reference: bool) -> str | None:
    """None if this step cannot tell, as when no response was scored or the loss is not finite."""
    allowed, faults = tolerance(dtype) / min(sampling.temperature, 1), []
    # With a correction, the update is compared with a pass before it. Only fresh tokens can then test the sampler.
    compared = "sampler" if "sampler_ratio_error" in line and not line.get("staleness") else "start"
    largest, usual = line[f"{compared}_ratio_error"], math.sqrt(2 * line[f"{compared}_approx_kl"])
    if not math.isfinite(line["loss"]) or largest == line["grad_norm"] == 0:
        return None
    agreement = "as the pass before it does" if line.get("staleness") else "as they were sampled"
    facts = [f"the update scores tokens {agreement} (to {largest:.0e})"]
    if usual > allowed or largest > OUTLIER_FACTOR * allowed:
        faults.append(
            f"the update's log-probabilities are {usual:.3g} away from the sampler's, and one is {largest:.3g} away "
            f"(rounding gives at most {allowed:.3g} and {OUTLIER_FACTOR * allowed:.3g}), so cached decoding and the "
            "full pass disagree"
        )
    if line["step"] == 0 and starts_as_reference and not sampling.is_truncated:
        kl = abs(line["kl_exact"]) / line["response_length"]
        facts.append(f"the policy starts as the reference (KL {kl:.0e} per token)")
        if kl > max(allowed**2 / 10, 1e-5):
            faults.append(
                f"before any update the KL is {kl:.3g} per token and not 0, so the reference is another model"
            )
    return _verdict(facts, faults, tolerance(dtype))


def check_reference(line: dict[str, Any], beta: float, dtype: str | None) -> str | None:
    """For KTO and DPO, whose rewards are beta times a sequence's log-ratio."""
    if line["step"] > 0 or not math.isfinite(line["loss"]):
        return None
    gap = max(abs(value) for name, value in line.items() if name in REWARD_METRICS) / beta
    fault = f"before any update a completion's log-ratio is {gap:.3g} and not 0, so the reference is another model"
    faults = [] if gap <= 10 * tolerance(dtype) else [fault]
    return _verdict([f"the policy starts as the reference (log-ratio {gap:.0e})"], faults, tolerance(dtype))
