"""`rlhfjax plan`: a run's flags, compiled for a pod that is not there."""

import json
from dataclasses import dataclass
from pathlib import Path

from rlhfjax.cli.flags import parse
from rlhfjax.data.sources import Source
from rlhfjax.errors import require
from rlhfjax.parallel import make_mesh
from rlhfjax.training import KTOSettings, PPOSettings
from rlhfjax.training.loading import with_adapter_rank
from rlhfjax.training.plan.measure import Plan, make_plan
from rlhfjax.training.plan.pods import GIB, pod

USAGE = "usage: rlhfjax plan ppo|kto --model MODEL --topology v5e:8x8 [the run's flags] [--json]"


@dataclass(frozen=True, kw_only=True)
class _PlanFlags:
    topology: str
    """The pod, as in v5e:8x8, v6e:16x16 or v5p:4x4x4."""
    json: bool = False
    """Print the plan as JSON."""
    data: Source = ""
    """Not read."""
    out: str | Path = ""
    """Not written."""


@dataclass(frozen=True, kw_only=True)
class _PPOPlan(_PlanFlags, PPOSettings):
    """Compile a PPO run for a TPU pod, and show what it needs. The status is 1 if it does not fit."""

    reward: str = ""
    """A classifier, whose memory then counts."""


@dataclass(frozen=True, kw_only=True)
class _KTOPlan(_PlanFlags, KTOSettings):
    """Compile a KTO run for a TPU pod, and show what it needs. The status is 1 if it does not fit."""


def run_plan(flags: list[str]) -> int:
    kinds: dict[str, type[_PPOPlan | _KTOPlan]] = {"ppo": _PPOPlan, "kto": _KTOPlan}
    if flags[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    require(flags and flags[0] in kinds, f"Name the algorithm first.\n{USAGE}")
    settings = with_adapter_rank(parse(kinds[flags[0]], f"plan {flags[0]}", flags[1:]))
    devices, capacity = pod(settings.topology)
    # With no --mesh, a run is pmapped: every chip holds all, as on a mesh of data alone.
    plan = make_plan(settings, make_mesh(settings.mesh or "fsdp=1", devices), capacity)
    print(json.dumps(plan, indent=2) if settings.json else _table(plan))
    return 0 if plan["fits"] else 1


def _table(plan: Plan) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in plan["mesh"].items())
    lines = [f"Compiled, not run, for {plan['chips']} chips as {mesh}.", "", "Memory on each chip"]
    memory = plan["resident_bytes"] | {f"during the {name}": x["working_bytes"] for name, x in plan["phases"].items()}
    lines += [f"  {name:20}{size / GIB:8.2f} GiB" for name, size in memory.items()]
    lines += [f"  {'peak':20}{plan['peak_bytes'] / GIB:8.2f} GiB of {plan['capacity_bytes'] / GIB:.2f}", ""]
    if flops := plan["flops"]:
        lines += [
            f"Matrix products a step: {flops:.3g} FLOPs, {flops / plan['needed_flops']:.2f} times the model's count",
            "",
        ]
    for name, phase in plan["phases"].items():
        lines += [f"Collectives in the {name}, on each chip"] * bool(phase["collectives"])
        lines += [
            f"  {kind:36}{x['calls']:10,} calls{x['bytes'] / GIB:10.2f} GiB" for kind, x in phase["collectives"].items()
        ]
    verdict = "It fits." if plan["fits"] else "It does not fit."
    return "\n".join([*lines, "", verdict, *(f"  {text}" for text in plan["advice"])])
