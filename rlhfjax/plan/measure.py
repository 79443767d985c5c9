"""From compiled programs to a plan: memory on each chip, FLOPs, collectives, estimates of speed and advice."""

import re
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from rlhfjax.errors import UserError, first_line
from rlhfjax.parallel.split import Split
from rlhfjax.plan.chips import Chip, chip_of
from rlhfjax.plan.costs import require_cycles
from rlhfjax.plan.counts import count_collectives, count_flops
from rlhfjax.plan.estimates import estimate, of_the_run, require_loops
from rlhfjax.plan.hlo_files import check_writable, write_hlo
from rlhfjax.plan.hosts import host_needs
from rlhfjax.plan.lengths import Lengths
from rlhfjax.plan.programs import Programs, make_programs
from rlhfjax.plan.sampling import OTHER_BATCHES, SAMPLING_PHASES
from rlhfjax.plan.schedule import Program
from rlhfjax.plan.shapes import bytes_per_chip
from rlhfjax.plan.turns import row_shards
from rlhfjax.recipes.settings import RunSettings

Plan = dict[str, Any]


def make_plan(
    s: RunSettings, devices: Mesh | Split, capacity: int, save_hlo: str | Path = "", lengths: Lengths | None = None
) -> Plan:
    """Compiles the run for those `devices`, which hold `capacity` bytes each. A CPU has no "estimates"."""
    mesh, apart = devices if isinstance(devices, Split) else (devices, None)
    chips = mesh.size + (apart.size if apart else 0)
    shards = row_shards(mesh)
    s.check_devices(mesh.size, shards)
    programs = make_programs(s, mesh, apart)
    if save_hlo:
        check_writable(save_hlo, programs.phases)
    resident = {name: bytes_per_chip(tree) for name, tree in programs.resident.items()}
    phases: dict[str, dict[str, Any]] = {}
    compiled: dict[str, Program | None] = {}
    for name in programs.phases:
        text, working = compile_within(programs, name)
        if save_hlo:  # before it is read, so that a program that the plan refuses can be inspected
            write_hlo(save_hlo, name, text)
        calls = programs.calls.get(name, 1)
        phases[name] = {"compiled": text is not None, "calls": calls, "working_bytes": working}
        phases[name]["is_apart"], own = programs.is_apart(name), apart if apart and programs.is_apart(name) else mesh
        phases[name] |= {"flops": None if calls else 0, "collectives": {}}
        if calls:
            program = compiled[name] = None if text is None else read_program(programs, name, text)
            if program:
                phases[name] |= {"flops": count_flops(program) * own.size, "collectives": count_collectives(program)}
    chip = chip_of(mesh.devices.flat[0])
    peak = max(_peak(phase, resident) for phase in phases.values())
    fits = peak <= capacity and all(phase["compiled"] for phase in phases.values())
    of_policy = [phase["flops"] for name, phase in phases.items() if not name.startswith("reward")]
    plan = {
        "fits": fits,
        "chips": chips,
        "sampler_chips": apart and apart.size,
        "mesh": dict(mesh.shape),
        "capacity_bytes": capacity,
        "peak_bytes": peak,
        "resident_bytes": resident,
        "sampling_bytes": programs.sampling_bytes,
        "phases": phases,
        "flops": None if None in of_policy else sum(of_policy),
        "needed_flops": programs.needed_flops,
        "estimates": chip and _estimates(s, programs, compiled, chip, mesh.size, chips, lengths),
        "data": lengths and lengths._asdict(),
        "hosts": host_needs(s, programs, chip.name if chip else "", chips, lengths.table_bytes if lengths else 0),
    }
    return plan | {"advice": [] if fits else _advice(s, plan, shards)}


def _peak(phase: dict[str, Any], resident: dict[str, int]) -> int:
    return int(phase["working_bytes"] + (0 if phase["is_apart"] else sum(resident.values())))


def read_program(programs: Programs, name: str, text: str) -> Program:
    calls = programs.calls.get(name, 1)
    program = Program(text, programs.open_loops, programs.packed_keys, programs.response_tokens, calls)
    require_loops(name, program, programs.decode)
    return program


def with_mean_times(plan: Plan, s: RunSettings, devices: Mesh | Split, lengths: Lengths) -> Plan:
    """Cost follows real tokens, so the estimates come from programs that are compiled again for the mean length."""
    if not plan["fits"] or (usual := lengths.at_mean(s)) == s:
        return plan
    return plan | {"estimates": make_plan(usual, devices, plan["capacity_bytes"], lengths=lengths)["estimates"]}


def _estimates(
    s: RunSettings,
    programs: Programs,
    compiled: dict[str, Program | None],
    chip: Chip,
    learner_chips: int,
    chips: int,
    lengths: Lengths | None,
) -> dict[str, Any]:
    for name, program in compiled.items():
        if program and not chip.is_gpu and name not in ("for_decoding", "admit"):  # those may be nothing but copies
            require_cycles(name, program)
    found = estimate(compiled, programs.decode, programs.update, chip, learner_chips)
    if (
        found["step_seconds"] and chips > learner_chips and getattr(s, "max_staleness", 0)
    ):  # the slower side sets the pace
        found["step_seconds"] = max(found["rollout_seconds"], found["step_seconds"] - found["rollout_seconds"])
    steps = s.total_steps(lengths.rows) if lengths else s.steps
    peak_seconds = programs.needed_flops / (chips * chip.flops)
    return found | of_the_run(found["step_seconds"], programs.tokens, peak_seconds, steps)


def crowded_phases(plan: Plan) -> set[str]:
    capacity, resident = plan["capacity_bytes"], plan["resident_bytes"]
    crowded = (name for name, x in plan["phases"].items() if _peak(x, resident) > capacity or not x["compiled"])
    return set(map(sized_with, crowded))


def sized_with(phase: str) -> str:
    """The slots size all of the sampler's programs, as "rollout", and the microbatch the learner's, as "step"."""
    return "rollout" if phase in SAMPLING_PHASES else "step" if phase == "reference" else phase


def compile_within(programs: Programs, phase: str) -> tuple[str | None, int]:
    """As `compile_phase`, with all that a chip then holds beside what is resident."""
    text, working = compile_phase(*programs.phases[phase])
    return text, working + programs.held_during(phase)


def compile_phase(function: Any, arguments: tuple[Any, ...]) -> tuple[str | None, int]:
    """Its optimised HLO, or None if it cannot fit, and the bytes that it works in."""
    lowered = function.lower(*arguments)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # The compiler gives no program that it knows cannot fit, but says how much it would have used.
        used = re.search(r"(temporaries \(|Used |Allocation \(size=)([\d.]+)([KMGT]?)", str(error))
        if used is None or "hbm" not in first_line(error).lower():
            if "RESOURCE_EXHAUSTED" in first_line(error) and jax.default_backend() == "gpu":  # as it tries kernels
                return None, 0
            raise UserError(f"The compiler refused this run: {first_line(error)[:400]}") from error
        working = int(float(used[2]) * 1024 ** ["", *"KMGT"].index(used[3]))
        working -= bytes_per_chip(arguments) if used[1] == "Used " else 0
        return None, working
    memory = compiled.memory_analysis()
    return compiled.as_text(), memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def _advice(s: RunSettings, plan: Plan, shards: int) -> list[str]:
    crowded, is_heavy = crowded_phases(plan), sum(plan["resident_bytes"].values()) > plan["capacity_bytes"] / 2
    rows = min(filter(None, (s.batch_size, *s.parts_of_a_batch.values())))
    advice = {
        "Shard the state further: in --mesh, give data's devices to fsdp.": is_heavy and plan["mesh"]["data"] > 1,
        "Train adapters, which need no optimiser state or second copy: --lora-rank 16.": is_heavy and not s.lora_rank,
        "Hold the base in 4 bits: --quantize nf4.": is_heavy and s.lora_rank and not s.quantize,
        "Keep fewer activations: --remat.": "step" in crowded and not (s.remat or s.remat_policy),
        "Keep nothing of a block: --remat-policy full.": "step" in crowded and s.remat_policy not in (None, "full"),
        f"Hold fewer rows at once: --microbatch-size {shards}.": "step" in crowded and rows > shards,
        "Halve activations and the KV cache: --dtype bfloat16.": s.dtype == "float32",
        "Generation splits the weights only over tensor: raise it in --mesh.": "rollout" in crowded,
        "Shrink the KV cache: lower --rollout-slots, --batch-size or --max-new-tokens.": "rollout" in crowded,
        "Hold fewer batches at once: lower --max-staleness.": OTHER_BATCHES in plan["sampling_bytes"],
        "Or take a larger pod.": True,
    }
    return [text for text, applies in advice.items() if applies]
