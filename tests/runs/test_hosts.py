"""The same run on one device, four, a mesh and two real processes on loopback; and hosts that fail."""

import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose
from pytest import approx

from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.parallel import hosts
from tests.runs.two_hosts import train
from tests.tiny import flat, read_jsonl, save_tiny_judge, timeless


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_tiny_judge(tmp_path_factory.mktemp("judge"))


@pytest.fixture(scope="module")
def two_processes(tiny_model, judge, tmp_path_factory):
    """Their folder, and each one's status and output."""
    folder = tmp_path_factory.mktemp("hosts")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = []
    for number in range(2):
        command = [sys.executable, "-m", "tests.runs.two_hosts", number, port, tiny_model, judge, folder]
        with (folder / f"{number}.log").open("w") as log:
            processes.append(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
    try:
        # The second dies last of all, and the first must then exit by itself.
        statuses = [processes[1].wait(900), processes[0].wait(120)][::-1]
    finally:
        for process in processes:
            process.kill()
    return folder, statuses, [(folder / f"{number}.log").read_text() for number in range(2)]


@pytest.fixture(scope="module")
def alone(tiny_model, judge, tmp_path_factory):
    @cache
    def run(algorithm):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "device_count", lambda: 1)
            train(
                algorithm,
                tiny_model,
                judge,
                out := tmp_path_factory.mktemp(algorithm),
                {"dapo": 2, "overlap": 4}.get(algorithm, 3),
            )
        return out

    return run


def assert_same_run(one, other, has_baseline=False):
    """The runs that resume get their held-out data only then, and so take no baseline."""
    for a, b in zip(read_jsonl(one / "metrics.jsonl"), read_jsonl(other / "metrics.jsonl"), strict=True):
        b = {name: value for name, value in b.items() if has_baseline or not name.startswith("baseline_")}
        a, b = ({name: x for name, x in line.items() if x is not None} for line in (a, b))
        assert timeless(a) | {"bucket": 0} == approx(timeless(b) | {"bucket": 0}, rel=2e-4, abs=2e-5)
    assert_allclose(flat(load_policy(one)[1]), flat(load_policy(other)[1]), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "kto"])
def test_a_run_moves_from_pmap_to_a_mesh_and_on_to_another(algorithm, alone, tiny_model, judge, tmp_path):
    for steps, mesh in enumerate([None, "data=2,fsdp=2", "fsdp=2,tensor=2"], 1):
        train(algorithm, tiny_model, judge, tmp_path, steps, mesh=mesh)
    assert_same_run(tmp_path, alone(algorithm))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["pmap", "mesh"])
@pytest.mark.parametrize("algorithm", ["ppo", "kto"])
def test_two_processes_save_resume_and_match_one_device(algorithm, layout, two_processes, alone):
    folder, _, (first, second) = two_processes
    assert first.count("Resuming at step 1") == 5, first + second
    assert "Resuming" not in second
    assert_same_run(folder / f"{algorithm}-{layout}", alone(algorithm))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["episodes", "dapo", "overlap", "agent"])
def test_two_processes_with_few_slots_play_the_episodes_of_one_device(algorithm, two_processes, alone):
    assert_same_run(two_processes[0] / f"{algorithm}-mesh", alone(algorithm), has_baseline=True)
    lines = read_jsonl(alone(algorithm) / "metrics.jsonl")
    assert algorithm != "dapo" or any(line["reward"] != line["unfiltered_reward"] for line in lines)


@pytest.mark.slow
def test_one_hosts_signal_or_mistake_stops_both_with_a_checkpoint_and_its_death_ends_the_other(two_processes):
    folder, statuses, outputs = two_processes
    for output in outputs:
        assert "calls of [4] rows: Stopped" in output
        assert "calls of [4, 4, 4] rows: UserError" in output
        assert "ZeroDivisionError" in output
    assert {path.name for path in (folder / "troubled/checkpoints").iterdir()} == {"1", "2"}
    assert statuses[0] != 0 and statuses[1] == -9


@pytest.mark.slow
def test_grpo_with_lora_in_bfloat16_on_a_mesh_of_two_processes_survives_a_kill(tiny_family, tmp_path):
    (tmp_path / "texts.txt").write_text("It is\nThe film is the film\n" * 4)
    (tmp_path / "judge.py").write_text("def f(prompts, responses):\n    return list(map(len, responses))\n")
    script = Path(__file__).parents[2] / "scripts/pods/kill_and_resume.py"
    flags = f"--processes 2 --kills 1 --within 0.1 -- grpo --model {tiny_family('llama')} --data texts.txt "
    flags += "--reward judge.py:f --lora-rank 2 --dtype bfloat16 --mesh fsdp=2,tensor=2 --batch-size 8 --group-size 4 "
    flags += "--max-new-tokens 6 --learning-rate 0.01 --steps 12"
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "xla")}
    command = [sys.executable, script, *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert "Bit-identical weights and logs: True" in done.stdout, done.stdout + done.stderr


def test_joining_asks_a_cluster_only_when_told_to_and_keeps_loopback_private(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    hosts.join(hosts.HostOptions())
    hosts.join(hosts.HostOptions(distributed=True))
    for address in ("localhost:1", "node-7:1"):
        hosts.join(hosts.HostOptions(coordinator=address, num_processes=2, process_id=1))
    assert [call.get("cluster_detection_method") for call in calls] == [None, "deactivate", "deactivate"]
    assert [call.get("coordinator_bind_address") for call in calls] == [None, "localhost:1", None]
    for options, message in [
        ({"coordinator": "a:1"}, "Give all three"),
        ({"coordinator": "a", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "a:1", "num_processes": 2, "process_id": 2}, "from 0 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            hosts.join(hosts.HostOptions(**options))
