"""A plan's estimates of speed: the compiled programs' costs, beside what the model needs."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rlhfjax.plan.chips import Chip
from rlhfjax.plan.costs import Cost, is_underpriced, price, seconds_by_bound, total_seconds
from rlhfjax.plan.counts import product_flops, products_in
from rlhfjax.plan.needs import DecodeNeeds, UpdateNeeds
from rlhfjax.plan.sampling import SAMPLING_PHASES
from rlhfjax.plan.schedule import Program
from rlhfjax.plan.traffic import copied_bytes, hbm_bytes

TPU_NOTE = "Estimated from the compiler's cycles and assumed link speeds, not measured."
GPU_NOTE = (
    "A roofline estimate, not measured. It assumes shares of the card's peaks, a time for each launch and each wait "
    "for the host, and link speeds. Nothing was autotuned, and cuDNN has not seen its calls."
)
NOTE = "Every response is full, and compiling, saving, tools and reward functions take no time."


def require_loops(phase: str, program: Program, decode: DecodeNeeds | None) -> None:
    """Without these loops, an online run's figures would describe nothing and still look good."""
    if decode and phase == "rollout" and decode.steps:
        program.require_loop("decode", "the token loop")
    if decode and phase == "step":
        program.require_loop("epochs", "the loop over minibatches")


def estimate(
    programs: Mapping[str, Program | None], decode: DecodeNeeds | None, update: UpdateNeeds, chip: Chip, chips: int
) -> dict[str, Any]:
    """`decode` is None for an offline run. A program that did not compile is None, as is any figure that needs it."""
    costs = {}
    for name, program in programs.items():
        if program:
            require_loops(name, program, decode)
            costs[name] = price(program, chip)
    found: dict[str, Any] = {"note": f"{GPU_NOTE if chip.is_gpu else TPU_NOTE} {NOTE}", "chip": chip.name}
    found |= dict.fromkeys(("decode", "update", "rollout_seconds", "reference_seconds", "step_seconds"))

    stages: dict[str, list[str]] = {"sampling": [], "scoring": [], "update": []} if decode else {"update": []}
    for name in programs:
        stages["sampling" if name in SAMPLING_PHASES else "update" if name == "step" else "scoring"].append(name)
    phases = found["phases"] = {
        stage: _phase([costs[name] for name in names]) for stage, names in stages.items() if costs.keys() >= {*names}
    }
    if len(phases) == len(stages):
        found["step_seconds"] = sum(phase["seconds"] for phase in phases.values())
    if "sampling" in phases:
        found["rollout_seconds"] = phases["sampling"]["seconds"]
    if decode and ("reference" in costs or "reference" not in programs):
        found["reference_seconds"] = total_seconds(costs.get("reference", []))
    if decode and decode.steps and (rollout := programs.get("rollout")):
        in_loop = [x for x in costs["rollout"] if x.execution.is_in("decode")]
        found["decode"] = _decode_step(rollout, in_loop, decode) | _of_the_host(in_loop, chip, decode.steps)
    if "step" in costs:
        found["update"] = _update(costs["step"], update, chips * chip.flops) | _of_the_host(costs["step"], chip)
    underpriced = {f"{phase}: {x.execution.op.name}" for phase in costs for x in costs[phase] if is_underpriced(x)}
    return found | {"underpriced_ops": sorted(underpriced)}


def of_the_run(step_seconds: float | None, tokens: int, peak_seconds: float, steps: int | None) -> dict[str, Any]:
    """`peak_seconds` is how long a step's needed FLOPs would take at the chips' peak."""
    return {
        "tokens_per_second": step_seconds and tokens / step_seconds,
        "mfu": step_seconds and peak_seconds / step_seconds,
        "steps": steps,
        "run_seconds": step_seconds and steps and steps * step_seconds,
    }


def _phase(parts: list[list[Cost]]) -> dict[str, Any]:
    seconds: Counter[str] = sum(map(seconds_by_bound, parts), Counter())
    bound = seconds.most_common(1)[0][0] if seconds else "nothing"
    return {"seconds": sum(seconds.values()), "bound": bound, "seconds_by_bound": dict(seconds)}


def _of_the_host(costs: list[Cost], chip: Chip, steps: int = 1) -> dict[str, float | None]:
    counts = {"launches": sum(x.launches for x in costs), "host_waits": sum(x.host_waits for x in costs)}
    return {name: count / steps if chip.is_gpu else None for name, count in counts.items()}


def _update(costs: list[Cost], needs: UpdateNeeds, peak_flops: float) -> dict[str, Any]:
    """Its bytes and its products' FLOPs are those of one chip."""
    seconds = total_seconds(costs)
    flops = [x.execution.times * sum(map(product_flops, products_in(x.execution.op))) for x in costs]
    others = [x for x, own in zip(costs, flops, strict=True) if not own and x.basis != "attention"]
    return {
        "seconds": seconds,
        "mfu": needs.flops / (seconds * peak_flops),
        "mfu_shared_prompts": needs.shared_flops / (seconds * peak_flops),
        "product_flops": round(sum(flops)),
        "hbm_bytes": round(sum(x.hbm_bytes for x in costs)),
        "other_bytes": round(sum(x.hbm_bytes for x in others)),
    }


def _decode_step(rollout: Program, costs: list[Cost], needs: DecodeNeeds) -> dict[str, Any]:
    moved, needed = sum(x.hbm_bytes for x in costs) / needs.steps, needs.weight_bytes + needs.live_cache_bytes
    # Every branch is searched, so that neither a copy nor a sort can hide in the one that is priced lower.
    ops = [x.op for x in rollout.executions() if x.is_in("decode")]
    copy = max(ops, key=copied_bytes, default=None)
    copied = copied_bytes(copy) if copy else 0
    sorts = (inner for op in ops for inner in op.with_fused() if inner.opcode == "sort")
    return {
        "seconds": total_seconds(costs) / needs.steps,
        "hbm_bytes": round(moved),
        "whole_operand_bytes": round(sum(x.execution.times * hbm_bytes(x.execution.op) for x in costs) / needs.steps),
        "weight_bytes": round(needs.weight_bytes),
        "live_cache_bytes": round(needs.live_cache_bytes),
        "needed_bytes": round(needed),
        "bytes_ratio": moved / needed,
        "bytes_ratio_unshared": moved / (needs.weight_bytes + needs.unshared_live_cache_bytes),
        "largest_copy_bytes": copied,
        "largest_copy_op": copy.name if copy and copied else None,
        "cache_bytes": round(needs.cache_bytes),
        "layer_cache_bytes": round(needs.cache_bytes / needs.layers),
        "widest_sort": max((op.shape[int(op.attribute("dimensions"))] for op in sorts), default=0),
    }
