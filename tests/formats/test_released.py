"""A run written by each released format resumes as that release would have gone on.

A format's folder holds a tiny model, its prompts, a `run` of two steps, and that release's metrics after four.
"""

import shutil
from pathlib import Path

import pytest
from pytest import approx

from rlhfjax.cli import main
from tests.tiny import read_jsonl


@pytest.mark.parametrize("version", ["1"])
def test_the_same_command_resumes_it(version, tmp_path, monkeypatch, capsys, one_device):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path / version))
    assert main(["ppo", "--config", "run/config.json", "--steps", "4"]) == 0
    assert "Resuming at step 2." in capsys.readouterr().err
    for line, expected in zip(read_jsonl(Path("run/metrics.jsonl")), read_jsonl(Path("four_steps.jsonl")), strict=True):
        del expected["step_seconds"]
        assert {name: line[name] for name in expected} == approx(expected, rel=1e-3, abs=1e-4)
