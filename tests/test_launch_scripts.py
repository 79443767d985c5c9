"""The launch scripts against stand-ins for gcloud, srun and pip, and the JobSet against our own flags."""

import math
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from rlhfjax.cli.flags import parse
from rlhfjax.parallel.mesh import mesh_sizes
from rlhfjax.recipes import RECIPES

PODS = Path(__file__).parents[1] / "scripts/pods"
FLAGS = ["ppo", "--data", "my file; $(touch hacked) 'a' \"b\".jsonl"]
GCLOUD = """
echo "$@" >> gcloud.log
case $4 in
  scp) rm unreachable 2>/dev/null && exit 255; cp "$5" "$6" "$7" . ;;
  describe) grep -s NOT_FOUND state >&2 && exit 1; cat state 2>/dev/null || echo READY ;;
  ssh) for word; do case $word in --command=*) env -i PATH="$PATH" bash -c "${word#--command=}";; esac; done ;;
esac
"""
STAND_INS = {
    "srun": 'shift; "$@"',
    "python3": '[ "$2" = pip ] && touch "$7/rlhfjax-1-py3-none-any.whl"; true',
    "gcloud": GCLOUD,
    "setsid": 'shift; "$@"',
    "flock": '[ "$1" = -n ] || { shift; "$@"; }; true',
    "pkill": "true",
    "pip": 'echo "$@" >> pip.log',
    "sleep": "[ ! -e later ] || { bash later; true; }",
}


def launch(folder, script, run, **variables):
    """`run` stands in for rlhfjax, and `folder` for the host's home."""
    (tools := folder / "rlhfjax-venv/bin").mkdir(parents=True)
    for name, body in (STAND_INS | {"rlhfjax": run}).items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tools / name).chmod(0o755)
    command, environment = [PODS / script[0], *script[1:], *FLAGS], {"PATH": f"{tools}:{os.defpath}"} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("script", [["slurm.sh"], ["tpu_vm.sh", "pod", "zone"]])
def test_flags_arrive_whole(script, tmp_path):
    assert launch(tmp_path, script, 'printf "%s\\n" "$@" > arrived').returncode == 0
    assert (tmp_path / "arrived").read_text().splitlines() == [*FLAGS, "--distributed"]


def test_the_environment_arrives_and_no_secret_is_shown(tmp_path):
    secret = "hf_'sec ret$(touch hacked)"
    variables = {"HF_TOKEN": secret, "HF_HOME": str(tmp_path / "new"), "MINE": "1", "OTHER": "2", "TPU_ENV": "MINE"}
    done = launch(tmp_path, ["tpu_vm.sh", "pod", "zone"], 'echo "$HF_TOKEN|$MINE|$OTHER" > arrived', **variables)
    assert (tmp_path / "arrived").read_text() == f"{secret}|1|\n" and (tmp_path / "new").is_dir()
    assert "hf_" not in done.stdout + done.stderr + (tmp_path / "gcloud.log").read_text()
    assert (tmp_path / "rlhfjax.env").stat().st_mode & 0o077 == 0 and not (tmp_path / "hacked").exists()


@pytest.mark.parametrize("watch", [[], ["--watch"]])
def test_a_run_that_dies_is_reported_with_its_last_words(watch, tmp_path):
    done = launch(tmp_path, ["tpu_vm.sh", *watch, "pod", "zone"], "echo 'rlhfjax: no such file' >&2; exit 2")
    assert done.returncode == 2 and "rlhfjax: no such file" in done.stderr


@pytest.mark.parametrize("state", ["PREEMPTED", "NOT_FOUND"])
def test_a_preempted_run_is_started_again(state, tmp_path):
    run = f"echo started >> starts; [ -e recreated ] || {{ echo {state} > state; exit 130; }}"
    done = launch(tmp_path, ["tpu_vm.sh", "--watch", "pod", "zone"], run, TPU_RECREATE="touch recreated; rm state")
    assert done.returncode == 0 and (tmp_path / "starts").read_text() == "started\n" * 2


def test_a_slice_is_asked_for_once_and_a_start_that_fails_is_tried_again(tmp_path):
    run = "echo started >> starts; [ -e asked ] || { echo NOT_FOUND > state; exit 130; }"
    queue = "echo >> polls; [ $(wc -l < polls) != 5 ] || { rm state; touch unreachable; }"
    recreate = f"echo asked >> asked; echo '{queue}' > later"
    done = launch(tmp_path, ["tpu_vm.sh", "--watch", "pod", "zone"], run, TPU_RECREATE=recreate)
    assert done.returncode == 0 and not (tmp_path / "unreachable").exists()
    assert [(tmp_path / name).read_text() for name in ("asked", "starts")] == ["asked\n", "started\n" * 2]


def test_a_run_that_a_reboot_took_is_started_again(tmp_path):
    run = "echo started >> starts; [ $(wc -l < starts) = 2 ] || kill -KILL $PPID"
    done = launch(tmp_path, ["tpu_vm.sh", "--watch", "pod", "zone"], run)
    assert done.returncode == 0 and (tmp_path / "starts").read_text() == "started\n" * 2


@pytest.mark.parametrize(("cache", "arrived"), [("gs://pod/xla", "gs://pod/xla"), ("/tmp/xla", "")])
def test_hosts_get_a_rewards_files_and_packages_and_only_a_shared_cache(cache, arrived, tmp_path):
    variables = {"JAX_COMPILATION_CACHE_DIR": cache, "TPU_FILES": "judge.py", "TPU_PACKAGES": "sympy>=1 nltk"}
    launch(tmp_path, ["tpu_vm.sh", "pod", "zone"], 'echo -n "$JAX_COMPILATION_CACHE_DIR" > arrived', **variables)
    assert (tmp_path / "arrived").read_text() == arrived
    assert "judge.py pod:" in (tmp_path / "gcloud.log").read_text()
    assert "math,wandb,tensorboard] sympy>=1 nltk" in (tmp_path / "pip.log").read_text()


def test_the_jobset_holds_a_command_that_fits_its_slices():
    [slices] = yaml.safe_load((PODS / "jobset.yaml").read_text())["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    pod = job["template"]["spec"]
    [container] = pod["containers"]
    chips = math.prod(map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")))
    assert chips == job["parallelism"] * container["resources"]["limits"]["google.com/tpu"]
    command, *flags = container["args"]
    settings = parse(RECIPES[command].settings, command, flags)
    mesh = mesh_sizes(settings.mesh, chips * slices["replicas"])
    settings.check_devices(chips * slices["replicas"], mesh["data"] * mesh["fsdp"])
    assert settings.distributed and mesh["data"] == slices["replicas"]
    assert pod["serviceAccountName"] and not pod.get("hostNetwork"), "such a pod would act as its node's account"
