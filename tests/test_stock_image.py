"""A GPU image has JAX's and Hugging Face's core packages, and often no way to install others."""

import os
import subprocess
import sys

LACKING = ("datasets", "gcsfs", "pydantic", "tyro", "upath")
PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))

import json, pathlib
import rlhfjax.algorithms, rlhfjax.models, rlhfjax.parallel, rlhfjax.testing
from rlhfjax.hub import export_model, load_policy
from rlhfjax.training import SFTSettings, encode_prompts, train_sft

model, params = load_policy(sys.argv[1])
assert encode_prompts(model.tokenizer, ["It is"], width=4).mask.any()
folder, rows = pathlib.Path(sys.argv[2]), [{"prompt": "It is", "completion": " good"}] * 2
export_model(folder / "model", model, params)
(folder / "rows.json").write_text(json.dumps(rows))
train_sft(SFTSettings(model=folder / "model", data=rows, eval_data=folder / "rows.json", out=folder / "run", steps=1))
assert json.loads((folder / "run/config.json").read_text())["settings"]["data"] == "<list>"
"""


def test_the_python_api_does_without_the_packages_of_the_command_buckets_hub_data_and_tools(tiny_model, tmp_path):
    command = [sys.executable, "-c", PROGRAM, tiny_model, tmp_path, *LACKING]
    own = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | own)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run/model/model.safetensors").exists()
