"""From compiled programs to a plan: memory on each chip, FLOPs, collectives and advice."""

import math
import re
from collections import defaultdict
from typing import Any

import jax
from jax.sharding import Mesh

from rlhfjax.errors import UserError, first_line
from rlhfjax.training.offline_settings import KTOSettings
from rlhfjax.training.online_settings import PPOSettings
from rlhfjax.training.plan.hlo import Program
from rlhfjax.training.plan.programs import kto_programs, ppo_programs
from rlhfjax.training.runtime import check_batch

Plan = dict[str, Any]


def make_plan(s: PPOSettings | KTOSettings, mesh: Mesh, capacity: int) -> Plan:
    shards = mesh.size // mesh.shape["tensor"]
    minibatch = getattr(s, "minibatch_size", None)
    check_batch(mesh.size, shards, s.batch_size, minibatch=minibatch, microbatch=s.microbatch_size)
    programs = ppo_programs(s, mesh) if isinstance(s, PPOSettings) else kto_programs(s, mesh)
    resident = {name: _bytes_a_chip(tree) for name, tree in programs.resident.items()}
    phases = {name: _phase(*call, programs.open_loops, mesh.size) for name, call in programs.phases.items()}
    peak = sum(resident.values()) + max(phase["working_bytes"] for phase in phases.values())
    fits = peak <= capacity and all(phase["compiled"] for phase in phases.values())
    of_policy = [phase["flops"] for name, phase in phases.items() if name != "reward"]
    plan = {
        "fits": fits,
        "chips": mesh.size,
        "mesh": dict(mesh.shape),
        "capacity_bytes": capacity,
        "peak_bytes": peak,
        "resident_bytes": resident,
        "phases": phases,
        "flops": None if None in of_policy else sum(of_policy),
        "needed_flops": programs.needed_flops,
    }
    return plan | {"advice": [] if fits else _advice(s, plan, shards)}


def _bytes_a_chip(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _phase(function: Any, arguments: tuple[Any, ...], open_loops: dict[str, int], chips: int) -> dict[str, Any]:
    lowered = function.lower(*arguments)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # The compiler gives no program that it knows cannot fit, but says how much it would have used.
        used = re.search(r"(temporaries \(|Used |Allocation \(size=)([\d.]+)([KMGT]?)", str(error))
        if used is None or "hbm" not in first_line(error).lower():
            raise UserError(f"The TPU compiler refused this run: {first_line(error)[:400]}") from error
        working = int(float(used[2]) * 1024 ** ["", *"KMGT"].index(used[3]))
        working -= _bytes_a_chip(arguments) if used[1] == "Used " else 0
        return {"compiled": False, "working_bytes": working, "flops": None, "collectives": {}}
    memory, program = compiled.memory_analysis(), Program(compiled.as_text(), open_loops)
    collectives: dict[str, dict[str, int]] = defaultdict(lambda: {"calls": 0, "bytes": 0})
    for collective in program.collectives():
        total = collectives[collective.kind + " while decoding" * ("decode" in collective.loops)]
        total["calls"] += collective.calls
        total["bytes"] += collective.calls * collective.bytes
    return {
        "compiled": True,
        "working_bytes": memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "flops": program.flops() * chips,
        "collectives": dict(sorted(collectives.items())),
    }


def _advice(s: PPOSettings | KTOSettings, plan: Plan, shards: int) -> list[str]:
    room = plan["capacity_bytes"] - sum(plan["resident_bytes"].values())
    crowded = {name for name, phase in plan["phases"].items() if phase["working_bytes"] > room or not phase["compiled"]}
    is_heavy = room < plan["capacity_bytes"] / 2
    rows = s.microbatch_size or getattr(s, "minibatch_size", None) or s.batch_size
    advice = {
        "Shard the state further: in --mesh, give data's devices to fsdp.": is_heavy and plan["mesh"]["data"] > 1,
        "Train adapters, which need no optimiser state or second copy: --lora-rank 16.": is_heavy and not s.lora_rank,
        "Hold the base in 4 bits: --quantize nf4.": is_heavy and s.lora_rank and not s.quantize,
        "Keep fewer activations: --remat.": "step" in crowded and not s.remat,
        f"Hold fewer rows at once: --microbatch-size {shards}.": "step" in crowded and rows > shards,
        "Halve activations and the KV cache: --dtype bfloat16.": s.dtype == "float32",
        "Generation splits the weights only over tensor: raise it in --mesh.": "rollout" in crowded,
        "Shrink the KV cache: lower --batch-size or --max-new-tokens.": "rollout" in crowded,
        "Or take a larger pod.": True,
    }
    return [text for text, applies in advice.items() if applies]
