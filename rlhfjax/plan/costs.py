"""The time that a compiled program would take on a chip, op by op. Nothing here is measured."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlhfjax.errors import require
from rlhfjax.plan.chips import GPUS_PER_HOST, Chip
from rlhfjax.plan.counts import (
    collective_bytes,
    collective_kind,
    collectives_in,
    first_group,
    product_flops,
    products_in,
)
from rlhfjax.plan.hlo import Op
from rlhfjax.plan.kernels import attention_flops, is_attention, unread_bytes
from rlhfjax.plan.schedule import Execution, Program
from rlhfjax.plan.traffic import hbm_bytes

# All of these are assumptions.
HOP_LATENCY = 1e-6
ATTENTION_SHARE_OF_PEAK = 0.4
GPU_PRODUCT_SHARE_OF_PEAK = 0.7
GPU_SHARE_OF_BANDWIDTH = 0.85
LAUNCH_SECONDS = 2e-6
"""What a kernel costs beyond its work, inside a CUDA graph."""
HOST_WAIT_SECONDS = 20e-6
"""The GPU is idle while the host reads a condition and launches what follows."""
NETWORK_BANDWIDTH = 50e9
"""Bytes per second that each GPU can send to other hosts."""


class Cost(NamedTuple):
    """That of all the times that one op runs."""

    execution: Execution
    basis: str
    """What its time comes from: "cycles", "ring", "attention", "products", "bytes" or "decision"."""
    hbm_bytes: float
    core_seconds: float
    hbm_seconds: float
    link_seconds: float
    launches: float
    host_waits: float
    """These two are 0 on a TPU, which runs a whole program by itself."""


def price(program: Program, chip: Chip) -> list[Cost]:
    """The cost of each op on one chip, taking the slower branch of every conditional."""
    executions = program.executions(lambda branch: total_seconds(_cost(x, chip, program) for x in branch))
    return [_cost(x, chip, program) for x in executions]


def total_seconds(costs: Iterable[Cost]) -> float:
    return sum(seconds_by_bound(costs).values())


def seconds_by_bound(costs: Iterable[Cost]) -> Counter[str]:
    """The core, HBM and the links work at once, so each loop's body takes as long as the busiest of the three."""
    bodies: dict[tuple[Op, ...], list[Cost]] = {}
    for x in costs:
        bodies.setdefault(x.execution.loops, []).append(x)
    found: Any = Counter()
    for body in bodies.values():
        core: Any = Counter()
        for x in body:  # the core waits for a blocking collective, and for an op that mostly moves bytes
            bound = "links" if x.basis == "ring" else "HBM" if 2 * x.hbm_seconds >= x.core_seconds else "compute"
            core[bound] += x.core_seconds
            core["launches"] += x.launches * LAUNCH_SECONDS
            core["host waits"] += x.host_waits * HOST_WAIT_SECONDS
        others = {"HBM": sum(x.hbm_seconds for x in body)}, {"links": sum(x.link_seconds for x in body)}
        found.update(max(core, *others, key=lambda seconds: sum(seconds.values())))
    return +found


def require_cycles(phase: str, program: Program) -> None:
    """Without them, every op would be priced by its bytes alone, and the run would look several times too fast."""
    require(
        any(_estimated_cycles(x.op) for x in program.executions()),
        f"The plan cannot time the {phase}: no op of its HLO has estimated_cycles, as this libtpu writes it. "
        "See it with --save-hlo.",
    )


def is_underpriced(cost: Cost) -> bool:
    """Whether it is a kernel, a top-k or a large sort that is priced by its bytes alone, and so far too low."""
    op = cost.execution.op
    is_top_k = "topk" in op.target.lower()
    return cost.basis == "bytes" and (op.is_kernel or is_top_k or (op.opcode == "sort" and op.bytes > 10**6))


def _cost(execution: Execution, chip: Chip, program: Program) -> Cost:
    op, times = execution.op, execution.times
    moved, links = hbm_bytes(op) - unread_bytes(execution, program), 0.0
    moving = moved / chip.hbm_bandwidth / (GPU_SHARE_OF_BANDWIDTH if chip.is_gpu else 1)
    if op.is_decision:
        basis, core = "decision", 0.0
    elif collectives := collectives_in(op):
        # The compiler writes some reduce-scatters as an all-reduce that is fused with a slice.
        is_scattered = "all-reduce-scatter" in op.attribute("calls")
        links = sum(_ring_seconds(x, chip, is_scattered) for x in collectives)
        basis, core = "ring", 0 if op.is_start and '"is_sync":true' not in op.text else links
    elif is_attention(op):
        basis, core = "attention", attention_flops(execution, program) / (ATTENTION_SHARE_OF_PEAK * chip.flops)
    elif chip.clock and (cycles := _estimated_cycles(op)):
        basis, core = "cycles", cycles / chip.clock
    elif chip.is_gpu and (products := list(products_in(op))):
        flops = sum(product_flops(x) * _slowdown(x) for x in products)
        basis, core = "products", flops / (GPU_PRODUCT_SHARE_OF_PEAK * chip.flops)
    else:
        basis, core = "bytes", 0 if op.is_start else moving
    launches = waits = 0.0
    if chip.is_gpu:  # it runs one kernel at a time, and fetches nothing ahead for the next
        is_launched = not (op.is_decision or op.is_done or (op.target and not op.is_kernel))
        core, launches, waits = max(core, moving), times * is_launched, times * op.is_decision
    return Cost(execution, basis, times * moved, times * core, times * moving, times * links, launches, waits)


def _slowdown(product: Op) -> int:
    """Against bfloat16, on an H100: TF32 has half its rate, and true float32 has no tensor cores."""
    if max(x.arrays[0].bits for x in product.operands[:2]) <= 16:
        return 1
    return 15 if re.search(r'operand_precision(=\{highest|": ?\["HIGHEST)', product.text) else 2


def _estimated_cycles(op: Op) -> int:
    found = re.search(r'"estimated_cycles":"(\d+)"', op.text)
    cycles = int(found[1]) if found and not op.is_done else 0
    return cycles if cycles < 2**62 else 0  # the largest integer stands for no estimate


def _ring_seconds(collective: Op, chip: Chip, is_scattered: bool) -> float:
    """The compiler gives no time for a collective, so it is taken to be a ring that sends in both directions."""
    kind, size = collective_kind(collective), collective_bytes(collective)
    if kind == "collective-permute":
        directions = 2 if collective.is_start else 1  # asynchronous ones are issued in opposite pairs
        return HOP_LATENCY + size / (directions * chip.link_bandwidth)
    group, bandwidth = first_group(collective), 2 * chip.link_bandwidth
    devices, hosts = len(group), len({device // GPUS_PER_HOST for device in group})
    if chip.is_gpu and hosts > 1:  # each of the group's cards in a host has a network port of its own
        bandwidth = min(bandwidth, NETWORK_BANDWIDTH * devices / hosts)
    whole = size * devices if kind == "reduce-scatter" else size
    lap = HOP_LATENCY * devices / 2 + (whole - whole / devices) / bandwidth
    return 2 * lap if kind == "all-reduce" and not is_scattered else lap
