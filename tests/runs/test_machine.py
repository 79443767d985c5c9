"""What a run says of its machine, and how it bears that machine's failures."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import datasets
import httpx2
import jax
import jax.numpy as jnp
import psutil
import pyarrow
import pytest
from huggingface_hub import errors as hub
from pytest import approx

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import records
from rlhfjax.errors import UserError
from rlhfjax.hub import files, load_policy
from rlhfjax.parallel.devices import Devices
from rlhfjax.reports import logs
from rlhfjax.runs import machine, offline
from rlhfjax.tasks import interrupts
from rlhfjax.training import GRPOSettings, SFTSettings, train_grpo, train_sft

DATA = datasets.Dataset.from_dict({"text": ["It is the film"] * 8})


@pytest.fixture
def sft(tiny_model, tmp_path, one_device):
    usual = {"model": tiny_model, "data": DATA, "out": tmp_path / "run", "batch_size": 4, "steps": 3}
    return lambda **changes: train_sft(SFTSettings(**usual | changes))


def test_a_step_logs_its_phases_and_is_profiled(tiny_model, tmp_path, one_device, monkeypatch, capsys):
    def slow(prompts, responses):
        threading.Event().wait(0.3)
        return list(range(len(prompts)))

    peaks = [SimpleNamespace(memory_stats=lambda size=size: {"peak_bytes_in_use": size}) for size in (5, 7)]
    monkeypatch.setattr(machine, "jax", SimpleNamespace(**vars(jax) | {"local_devices": lambda: peaks}))
    options = {"reward": slow, "batch_size": 4, "group_size": 2, "max_new_tokens": 3, "steps": 2, "profile": True}
    line = train_grpo(GRPOSettings(model=tiny_model, data=DATA, out=tmp_path, **options))[-1]
    phases = [line[f"{name}_seconds"] for name in ("sampling", "scoring", "update")]
    assert min(phases) > 0 and phases[1] >= 0.3 and sum(phases) == approx(line["step_seconds"])
    assert line["tokens_per_second"] == approx(4 * line["response_length"] / line["step_seconds"])
    assert line["peak_device_bytes"] == 7
    assert list(tmp_path.glob("profile/**/*.xplane.pb")) and "Devices: 4 x cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("present", "warning"),
    [
        ({"dev/nvidia0": ""}, "has an NVIDIA GPU"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x006f\n"}, "has a TPU"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0042\n"}, None),
    ],
)
def test_an_accelerator_that_is_not_used_earns_a_warning(present, warning, tmp_path, monkeypatch):
    for name, text in present.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "SYSTEM_ROOT", tmp_path)
    first, _, rest = machine.describe(Devices("fsdp=2")).partition("\n")
    assert first == "Devices: 4 x cpu, as the mesh data=2,fsdp=2,tensor=1."
    assert warning in rest if warning else not rest


def test_xla_knows_the_flag_for_deterministic_kernels():
    code = "from rlhfjax.runs import machine as m; m.make_deterministic(); "
    code += "print(m.jax.numpy.ones(2).sum(), m.os.environ['XLA_FLAGS'])"
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_enable_fast_math=false", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["2.0", "--xla_cpu_enable_fast_math=false", "--xla_gpu_deterministic_ops=true"]


@pytest.mark.parametrize("hosts", [1, 2])
def test_only_a_single_process_gets_a_default_compilation_cache(hosts, tmp_path, monkeypatch):
    given, joined = [], SimpleNamespace(is_initialized=lambda: True)
    config = SimpleNamespace(values={"jax_compilation_cache_dir": None})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(machine, "jax", SimpleNamespace(config=config, distributed=joined, process_count=lambda: hosts))
    monkeypatch.setattr(machine, "compilation_cache", SimpleNamespace(set_cache_dir=given.append, reset_cache=list))
    machine.enable_compilation_cache()
    assert len(given) == (hosts == 1)


def test_out_of_memory_gets_one_message_with_the_flags(sft, monkeypatch):
    monkeypatch.setattr(offline.OfflineJob, "step", lambda *_: jnp.ones(2**46, jnp.int8).block_until_ready())
    with pytest.raises(UserError, match=r"^Out of memory .*a smaller --microbatch-size, or --remat, or --dtype"):
        sft(dtype="float32")


def test_a_full_temporary_folder_gets_one_message(sft, monkeypatch):
    real = pyarrow.OSFile
    monkeypatch.setattr(pyarrow, "OSFile", lambda path, mode: real("/dev/full", mode))
    with pytest.raises(UserError, match=r"temporary folder .* is full\. Set TMPDIR"):
        sft()


def refusal(kind, status):
    response = httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1"))
    return kind(f"{status} Client Error. (Request ID: 1)\n\nThe line that matters.", response=response)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (refusal(hub.GatedRepoError, 401), "It is gated. Accept its terms .* set HF_TOKEN"),
        (refusal(hub.RepositoryNotFoundError, 401), "No public repository is called lab/model"),
        (refusal(hub.RemoteEntryNotFoundError, 404), "convert pytorch_model.bin"),
        (refusal(hub.HfHubHTTPError, 429), "The line that matters"),
        (OSError(errno.ENOSPC, "No space left on device"), "Set HF_HOME"),
    ],
)
def test_the_hubs_refusal_comes_with_its_remedy(error, remedy, tiny_model, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: tiny_model)
    monkeypatch.setattr(files, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=remedy):
        load_policy("lab/model")


def test_a_data_sets_configurations_are_listed(tmp_path, monkeypatch):
    names = ("main", "socratic")
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in names]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in names:
        (tmp_path / f"{name}.jsonl").write_text('{"text": "It"}\n')
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, subset: load(str(tmp_path), subset, cache_dir=tmp_path / "c")
    )
    for subset in (None, "mian"):
        with pytest.raises(UserError, match=r"with --subset: main, socratic\.$"):
            next(records("lab/sums", DataOptions(subset=subset)))


def test_a_signal_is_acknowledged_while_python_cannot_run_its_handler(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs, interrupts.deferred_interrupt() as interrupted:
        told = []
        monkeypatch.setattr(interrupts, "complain", lambda text: (told.append(interrupted.is_set()), theirs.send(b"!")))
        # Sent to another thread, the signal does not interrupt this one's call into C.
        threading.Timer(0.05, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
        ours.settimeout(30)
        ours.recv(1)
    assert told == [False] and interrupted.is_set()


@pytest.mark.slow
def test_a_signal_that_reaches_wandbs_process_first_costs_no_checkpoint(sft, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    step = offline.OfflineJob.step

    def preempted(job, state, *others):
        if state.step == 1:
            [service] = (child for child in psutil.Process().children(True) if "wandb-core" in child.name())
            service.terminate()
            threading.Event().wait(1)
        if state.step == 3:
            signal.raise_signal(signal.SIGTERM)
        return step(job, state, *others)

    monkeypatch.setattr(offline.OfflineJob, "step", preempted)
    with pytest.raises(KeyboardInterrupt):
        sft(steps=9, log_with=("wandb",))
    with suppress(OSError):
        wandb.teardown()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["4"]


def test_a_logs_end_is_read_and_changed_without_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "BLOCK_BYTES", 7)
    lines = [{"step": step // 2, "text": "é" * step} for step in range(9)]
    whole = "".join(map(logs.json_line, lines))
    (path := tmp_path / "log").write_text("not even JSON\n" + whole + '{"step": 5, "te')
    assert logs.bytes_before(path, 4) == len("not even JSON\n" + whole) - len(logs.json_line(lines[-1]))
    path.write_text(whole)
    assert [line for _, _, line in logs.lines_from_end(path)] == lines[::-1]
    for value in (0.123456789, 1):
        logs.add_to_last_line(path, {"eval_loss": value})
        assert logs.read_log(path) == [*lines[:-1], lines[-1] | {"eval_loss": value}]
