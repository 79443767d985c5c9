"""These tests compile for H100s, and run nothing: `make gpu-compile`."""

import gc
import json

import jax
import pytest

from rlhfjax.parallel import make_mesh
from rlhfjax.plan.measure import compile_within, read_program
from rlhfjax.plan.pods import pod
from rlhfjax.plan.programs import make_programs
from rlhfjax.training import GRPOSettings

jax.config.update("jax_disable_most_optimizations", True)  # LLVM's: the HLO stays as it is
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 1000)


class Run:
    """A run's programs for that many H100s, each compiled when it is asked for."""

    def __init__(self, settings, cards):
        self.programs = make_programs(settings, make_mesh(settings.mesh or "fsdp=1", pod(f"h100:{cards}")[0]))

    def compiled(self, phase):
        return read_program(self.programs, phase, compile_within(self.programs, phase)[0])


@pytest.fixture
def run(tmp_path_factory):
    def run(config, cards=1, kind=GRPOSettings, **options):
        folder = tmp_path_factory.mktemp("shape")
        (folder / "config.json").write_text(json.dumps(config))
        return Run(kind(model=str(folder), data="", out="", dtype="bfloat16", **options), cards)

    return run
