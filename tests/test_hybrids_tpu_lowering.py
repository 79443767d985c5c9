"""GRPO lowers for a TPU mesh at the shapes of Qwen3.5-4B and gpt-oss-20b. This needs no TPU compiler."""

from pathlib import Path

import pytest

from rlhfjax.parallel import make_mesh
from rlhfjax.plan.programs import make_programs
from rlhfjax.training import GRPOSettings
from tests.pretend import pretend

SHAPES = Path(__file__).parents[1] / "scripts/pods/shapes"


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "mesh"), [("qwen-3.5-4b", "fsdp=2,tensor=2"), ("gpt-oss-20b", "expert=2,tensor=2")])
def test_with_splash_and_ragged_dot(shape, mesh, monkeypatch):
    mesh = make_mesh(mesh)
    pretend(monkeypatch, "tpu", "TPU v6 lite")
    options = {"batch_size": 16, "max_prompt_tokens": 512, "max_new_tokens": 2048, "dtype": "bfloat16", "remat": True}
    programs = make_programs(GRPOSettings(model=SHAPES / shape, data="", out="", reward=len, **options), mesh)
    for function, arguments in map(programs.phases.get, ("prefill", "reference", "step")):
        lowered = function.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
        assert "splash_mha_fwd" in lowered
        assert ("ragged_dot" in lowered) == ("oss" in shape)
    for function, arguments in map(programs.phases.get, ("for_decoding", "admit", "rollout")):
        assert "cudnn" not in function.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
