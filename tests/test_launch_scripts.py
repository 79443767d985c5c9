"""The launch scripts against stand-ins for gcloud, srun and pip. Flags must arrive as they were typed."""

import os
import subprocess
from pathlib import Path

import pytest

FLAGS = ["ppo", "--data", "my file; $(touch hacked) 'a' \"b\".jsonl"]
RECORD = 'printf "%s\\n" "$@" > arrived'
STAND_INS = {
    "rlhfjax": RECORD,
    "srun": 'shift; "$@"',
    "python3": '[ "$2" = pip ] && touch "$7/rlhfjax-1-py3-none-any.whl"; true',
    "gcloud": 'for word; do case $word in --command=*) bash -c "${word#--command=}";; esac; done',
    "setsid": 'shift; "$@"',
    "pip": "true",
}


@pytest.mark.parametrize("script", [["slurm.sh"], ["tpu_vm.sh", "pod", "zone"]])
def test_flags_arrive_whole(script, tmp_path):
    (tools := tmp_path / "rlhfjax-venv/bin").mkdir(parents=True)
    for name, body in STAND_INS.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tools / name).chmod(0o755)
    command = [Path(__file__).parents[1] / "scripts/pods" / script[0], *script[1:], *FLAGS]
    subprocess.run(command, cwd=tmp_path, env={"PATH": f"{tools}:{os.defpath}"}, check=True)
    assert (tmp_path / "arrived").read_text().splitlines() == [*FLAGS, "--distributed"]
