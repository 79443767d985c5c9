"""Models, data, runs and reports in a bucket, through the real gcsfs and an emulator."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from numpy.testing import assert_array_equal

from rlhfjax.cli import main
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import records
from rlhfjax.errors import UserError
from rlhfjax.hub import export, export_model, load_policy
from rlhfjax.parallel import make_mesh
from rlhfjax.reports.logs import read_log
from rlhfjax.runs.bucket import Bucket
from rlhfjax.runs.lease import Lease
from rlhfjax.storage.locations import locate, names_in, write_file
from tests import gcs
from tests.tiny import flat


@pytest.fixture(scope="module")
def root():
    with gcs.emulator() as address:
        yield address


@pytest.mark.parametrize("earlier", [None, {"owner": "a killed run", "until": 0}])
def test_of_two_simultaneous_starts_exactly_one_wins(root, earlier, monkeypatch):
    folder = locate(f"{root}/race-{bool(earlier)}")
    if earlier:
        write_file(folder / ".lease", json.dumps(earlier).encode())
    both_checked, both_tried, check = threading.Barrier(2), threading.Barrier(2), Lease.check

    def check_together(lease):
        check(lease)
        if not vars(lease).get("has_waited"):
            lease.has_waited = both_checked.wait(30) + 1

    def start(_):
        try:
            with Lease(folder, "run").held():
                both_tried.wait(30)
                return "won"
        except UserError as error:
            both_tried.wait(30)
            return str(error)[:30]

    monkeypatch.setattr(Lease, "check", check_together)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(start, range(2))) == ["--out run is in use by another", "won"]
    monkeypatch.undo()
    with Lease(folder, "run").held():
        pass


def test_an_export_streams_out_in_shards_and_each_is_read_back_once(root, tiny_family, monkeypatch):
    model, params = load_policy(tiny_family("llama"))
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(export, "save_file", None)  # no weight may touch the disk
    export_model(f"{root}/llama", model, params)
    shards = [f"llama/{name}" for name in names_in(locate(f"{root}/llama")) if name.endswith(".safetensors")]
    assert len(shards) > 1
    for mesh in (None, make_mesh("fsdp=2,tensor=2")):
        gcs.downloaded_bytes.clear()
        loaded, weights = load_policy(f"{root}/llama", mesh=mesh)
        assert_array_equal(flat(weights), flat(params))
        assert loaded.base == f"{root}/llama"
        embedding = params["tokens"]["embedding"].nbytes  # both are also read to see whether they are tied
        assert sum(gcs.downloaded_bytes[x] - gcs.uploaded_bytes[x] for x in shards) <= 2 * embedding
    with pytest.raises(UserError, match=r"holds no config\.json"):
        load_policy(f"{root}/nothing")


def test_data_is_named_by_its_address(root):
    write_file(locate(f"{root}/data/rows.jsonl"), b'{"text": "It"}\n{"text": \n')
    rows = records(f"{root}/data/rows.jsonl", DataOptions())
    assert next(rows) == (f"{root}/data/rows.jsonl, line 1", {"text": "It"})
    with pytest.raises(UserError, match=f"^{root}/data/rows.jsonl, line 2"):
        next(rows)
    with pytest.raises(UserError, match="there is no such file"):
        next(records(f"{root}/data/none.jsonl", DataOptions()))


def test_only_the_new_end_of_the_samples_is_uploaded(root, tmp_path):
    bucket = Bucket(f"{root}/growing", tmp_path)
    for letter in b"abc":
        with (tmp_path / "log").open("ab") as log:
            log.write(bytes([letter]) * 1000)
        bucket.upload("log", only_grows="log")
    assert (bucket.root / "log").read_bytes() == (tmp_path / "log").read_bytes()
    assert bucket.names() == {"log"}
    assert sum(size for name, size in gcs.uploaded_bytes.items() if name.startswith("growing/")) == 3000


@pytest.mark.slow
def test_a_whole_run_lives_in_a_bucket(root, tiny_model, tmp_path, monkeypatch, one_device):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    export_model(f"{root}/start", *load_policy(tiny_model))
    write_file(locate(f"{root}/texts.txt"), b"It is the film\n" * 8)
    flags = ["sft", "--model", f"{root}/start", "--data", f"{root}/texts.txt", "--batch-size=4", "--checkpoint-every=1"]
    flags += ["--lora-rank=2", "--log-with", "wandb", "tensorboard"]
    for out, steps in ((f"{root}/run", 2), (f"{root}/run", 4), (tmp_path / "local", 4)):
        assert main([*flags, f"--out={out}", f"--steps={steps}"]) == 0
    run, expected = locate(f"{root}/run"), flat(load_policy(tmp_path / "local")[1])
    assert_array_equal(flat(load_policy(str(run))[1]), expected)
    assert names_in(run / "checkpoints") == {"3", "4"}
    assert sum(name.endswith(".wandb") for name in run.fs.find(f"{run.path}/wandb")) == 2
    assert jax.tree.leaves(load_policy(f"{run}/adapter")[1])

    (run / "report.html").unlink()
    assert main(["report", str(run)]) == 0 and b"4 steps" in (run / "report.html").read_bytes()
    assert main(["sft", f"--branch-from={run}", "--branch-step=3", f"--out={root}/branch"]) == 0
    assert [x["loss"] for x in read_log(locate(f"{root}/branch/metrics.jsonl"))] == [
        x["loss"] for x in read_log(tmp_path / "local/metrics.jsonl")
    ]
    assert main(["export", f"{root}/branch", f"--out={root}/exported"]) == 0
    assert_array_equal(flat(load_policy(f"{root}/exported")[1]), expected)
