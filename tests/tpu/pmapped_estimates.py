"""Prints the estimates of GRPO's programs as pmap runs them. The step has an axis name, under a `shard_map`."""

import json
import sys

import jax

from rlhfjax.parallel import make_mesh
from rlhfjax.plan import programs
from rlhfjax.plan.chips import CHIPS
from rlhfjax.plan.estimates import estimate
from rlhfjax.plan.measure import compile_phase, read_program
from rlhfjax.plan.pods import pod
from rlhfjax.training import GRPOSettings

if __name__ == "__main__":
    sizes = {"batch_size": 128, "microbatch_size": 16, "max_prompt_tokens": 512, "max_new_tokens": 1024, "top_p": 0.95}
    settings = GRPOSettings(model=sys.argv[1], data="", out="", reward="", dtype="bfloat16", remat=True, **sizes)
    mesh, whole, rows = make_mesh("data=4", pod("v6e:2x2")[0]), jax.P(), jax.P("data")
    planned = programs.make_programs(settings, mesh)
    step, specs = programs.Outline(settings, mesh, "data").algorithm.train_step, (whole, whole, rows, rows, rows)
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    calls = {
        "rollout": planned.phases["rollout"],
        "step": (jax.jit(mapped, donate_argnums=0), planned.phases["step"][1]),
    }
    compiled = {name: read_program(planned, name, compile_phase(*call)[0]) for name, call in calls.items()}
    print(json.dumps(estimate(compiled, planned.decode, planned.update, CHIPS["v6e"], mesh.size)))
