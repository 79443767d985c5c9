"""`rlhfjax plan`: a run's flags, compiled for a pod that is not there."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhfjax.cli.flags import parse
from rlhfjax.cli.plan_table import plan_table
from rlhfjax.data.reading.sources import Source
from rlhfjax.errors import UserError, require
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.devices import default_dtype
from rlhfjax.parallel.split import split_devices
from rlhfjax.plan.chips import chip_of
from rlhfjax.plan.lengths import Lengths, model_positions, read_lengths, with_usual_lengths
from rlhfjax.plan.measure import Plan, make_plan, with_mean_times
from rlhfjax.plan.pods import pod
from rlhfjax.plan.proposals import as_flags, propose
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.offline import check_max_length
from rlhfjax.reports.console import complain
from rlhfjax.runs.saved_models import SavedModel, with_adapter_rank, without_checkpoints

USAGE = "usage: rlhfjax plan COMMAND --model MODEL --topology h100:8|v5e:8x8 [the run's flags] [--propose] [--json]"


@dataclass(frozen=True, kw_only=True)
class _PlanFlags:
    topology: str
    """A number of GPUs, as in h100:8; or a TPU pod, as in v5e:8x8, v6e:16x16 or v5p:4x4x4."""
    json: bool = False
    """Print the plan as JSON."""
    propose: bool = False
    """Choose whichever of --mesh, --microbatch-size and --remat-policy are not given, so that the run fits; and with
    --max-staleness, --sampler-devices too."""
    save_hlo: str | Path = ""
    """A path prefix. Each program's optimised HLO is written to it, as in PREFIX.rollout.hlo and PREFIX.step.hlo."""
    data: Source = ""
    """The run's data. Memory is then planned for its longest row, and time for its mean length."""
    out: str | Path = ""
    """Not written."""


def run_plan(flags: list[str]) -> int:
    if flags[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    require(flags and flags[0] in RECIPES, f"Name the algorithm first.\n{USAGE}")
    summary = {
        "__doc__": "Compile a run for H100s or TPUs, and show what it needs. The status is 1 if it does not fit."
    }
    kind: Any = type("Plan", (_PlanFlags, RECIPES[flags[0]].settings), summary)
    kind = dataclass(frozen=True, kw_only=True)(kind)
    settings: Any = parse(kind, f"plan {flags[0]}", flags[1:])
    settings = without_checkpoints(with_adapter_rank(settings, SavedModel(settings.model)))
    check_max_length(getattr(settings, "max_length", None), model_positions(settings.model))
    plan = _plan(settings)
    print(json.dumps(plan, indent=2) if settings.json else plan_table(plan))
    return 0 if plan["fits"] else 1


def _plan(s: Any) -> Plan:
    devices, capacity = pod(s.topology)
    s = replace(s, dtype=s.dtype or default_dtype(devices[0]))
    lengths = _lengths(s)

    def mesh_of(s: Any) -> Any:
        if samplers := getattr(s, "sampler_devices", None):
            return split_devices(s.mesh, devices, samplers)
        # With no --mesh, a run is pmapped: every chip holds all, as on a mesh of data alone.
        return make_mesh(s.mesh or "fsdp=1", devices)

    def plan_of(s: Any) -> Plan:
        return make_plan(s, mesh_of(s), capacity, s.save_hlo, lengths)

    s = with_usual_lengths(lengths.at_longest(s) if lengths else s)
    mesh_of(s)  # refuses a layout that these devices cannot have
    if s.propose:
        chip = chip_of(devices[0])
        assert chip is not None
        s, plan = propose(s, devices, capacity, chip, plan_of)
    else:
        plan = plan_of(s)
    plan = with_mean_times(plan, s, mesh_of(s), lengths) if lengths else plan
    return plan | {"proposal": as_flags(s) if s.propose and plan["fits"] else None}


def _lengths(s: Any) -> Lengths | None:
    """A plan is often made with a run's own flags, far from its data, or for a config that has no tokenizer."""
    try:
        return read_lengths(s) if s.data else None
    except UserError as error:
        complain(f"Warning: every row is planned as full, since --data could not be read. {error}")
        return None
