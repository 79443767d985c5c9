"""The scripts that reach into the package to measure it still run. Their times are not judged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import edit_json

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture(autouse=True)
def own_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "xla"))


def printed(script, *arguments):
    done = subprocess.run([sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def rows(script, *arguments):
    return [json.loads(line) for line in printed(script, *arguments).splitlines()]


def test_data_scaling_prepares_every_row(tmp_path):
    data = tmp_path / "thumbs.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": "It is", "completion": " so", "label": x}) for x in (True, False)))
    [row] = rows("benchmark/data_scaling.py", "--data", data, "--multiples", "3")
    assert row["rows"] == 6


def test_weight_bytes_fall_with_the_bits(tiny_model):
    float32, int8, nf4 = (row["share"] for row in rows("benchmark/weight_bytes.py", tiny_model))
    assert nf4 < int8 < float32 == 2


def test_lengths_times_each_case(tiny_model):
    flags = ["--batch", "8", "--prompt", "4", "--response", "10", "--rounds", "1"]
    found = rows("benchmark/lengths.py", "full", "half-short", "--model", tiny_model, *flags)
    assert [row["case"] for row in found] == ["full", "half-short"]


def test_episodes_times_slow_tools(tiny_family, tmp_path):
    model = shutil.copytree(tiny_family("llama"), tmp_path / "model")
    edit_json(model / "config.json", max_position_embeddings=512)
    [row] = rows("benchmark/episodes.py", "tools", "--model", model, "--rows", "2", "--rounds", "1")
    assert row["longest_wait_s"] > 0
