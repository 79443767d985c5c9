"""Retention, buckets, and checkpoints that are damaged, foreign or cannot be written."""

import errno
import io
import json
import resource
import shutil
import signal
import sys
import time

import datasets
import pytest
from numpy.testing import assert_array_equal

from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.runs import offline
from rlhfjax.runs.checkpoints import _as_os_error
from rlhfjax.training import SFTSettings, train_sft
from tests.tiny import flat, read_jsonl

DATA = datasets.Dataset.from_dict({"text": ["It is the film"] * 8})
pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def run(tiny_model, tmp_path):
    def run(steps, out=tmp_path / "run", **changes):
        settings = {"model": tiny_model, "data": DATA, "batch_size": 4, "learning_rate": 0.03, "checkpoint_every": 1}
        return train_sft(SFTSettings(steps=steps, out=out, **settings | changes))

    return run


def kept(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
def test_the_best_checkpoint_outlives_the_latest_ones_and_a_resume_and_is_exported(run, tmp_path):
    options = {"eval_data": datasets.Dataset.from_dict({"text": ["It is a quiz"]}), "keep_checkpoints": 1}
    run(7, keep_best="eval_loss", **options)
    losses = [line["eval_loss"] for line in run(9, keep_best="eval_loss", **options)]
    best = losses.index(min(losses)) + 1
    assert best < 7
    assert kept(tmp_path / "run") == [best, 9]
    run(best, tmp_path / "short")
    assert_array_equal(flat(load_policy(tmp_path / "run/best")[1]), flat(load_policy(tmp_path / "short")[1]))
    with pytest.raises(UserError, match="--keep-best lost:min is none of: step, "):
        run(1, tmp_path / "typo", keep_best="lost:min")


def test_a_bucket_holds_the_whole_run_and_admits_one_at_a_time(run, tmp_path, monkeypatch):
    bucket = tmp_path / "bucket"
    run(2, f"file://{bucket}")
    assert [line["loss"] for line in run(3, f"file://{bucket}")] == [line["loss"] for line in run(3)]
    assert_array_equal(flat(load_policy(bucket)[1]), flat(load_policy(tmp_path / "run")[1]))
    assert (bucket / "report.html").exists()
    with pytest.raises(UserError, match="holds a different run"):
        run(4, f"file://{bucket}", seed=1)

    def a_second_run_tries(*_):
        monkeypatch.setattr(offline.OfflineJob, "start", start)
        with pytest.raises(UserError, match="in use by another run"):
            run(9, f"file://{bucket}")

    start = offline.OfflineJob.start
    monkeypatch.setattr(offline.OfflineJob, "start", a_second_run_tries)
    (bucket / ".lease").write_text(json.dumps({"owner": "a killed run", "until": 0}))
    run(4, f"file://{bucket}")
    assert (kept(bucket), len(read_jsonl(bucket / "metrics.jsonl"))) == ([3, 4], 4)


def test_a_terminal_that_hangs_up_costs_no_checkpoint(run, tmp_path, monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, "Input/output error")

    def hang_up(*_):
        monkeypatch.setattr(sys, "stderr", Gone())
        signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr(offline.OfflineJob, "self_check", hang_up)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    with pytest.raises(KeyboardInterrupt):
        run(5, checkpoint_every=100)
    assert kept(tmp_path / "run") == [1]


def test_a_flipped_byte_is_noticed_and_the_checkpoint_before_still_resumes(run, tmp_path):
    expected = [line["loss"] for line in run(3)]
    largest = max((tmp_path / "run/checkpoints/3").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot read the checkpoint .*/3: .*Move it away"):
        run(4)
    shutil.rmtree(tmp_path / "run/checkpoints/3")
    assert [line["loss"] for line in run(3)] == expected


def test_a_checkpoint_of_other_data_or_a_newer_format_is_refused(run, tmp_path):
    run(1)
    run(2, tmp_path / "other", data=datasets.Dataset.from_dict({"text": ["It is the film"] * 9}))
    foreign = shutil.move(tmp_path / "other/checkpoints/2", tmp_path / "run/checkpoints")
    with pytest.raises(UserError, match="/2 is of a run with another --data"):
        run(3)
    label = tmp_path / foreign / "_CHECKPOINT_METADATA"
    label.write_text(json.dumps(json.loads(label.read_text()) | {"custom_metadata": {"rlhfjax_format": 99}}))
    with pytest.raises(UserError, match="newer rlhfjax"):
        run(3)


def test_a_failed_write_is_named_by_its_cause_however_long_its_path():
    message = f"OUT_OF_RANGE: Error writing {'folder/' * 40}: Failed to write 9 bytes [os_error_code='28']"
    with pytest.raises(OSError, match="No space left on device"), _as_os_error():
        raise ValueError(message)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_disk_that_fills_during_a_save_leaves_the_checkpoint_before(run, tmp_path, monkeypatch):
    run(1)
    step, limits = offline.OfflineJob.step, resource.getrlimit(resource.RLIMIT_FSIZE)

    def then_no_room(*arguments):
        result = step(*arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        return result

    monkeypatch.setattr(offline.OfflineJob, "step", then_no_room)
    try:
        with pytest.raises(UserError, match=r"Cannot write to --out .*too large.*last whole checkpoint"):
            run(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.setattr(offline.OfflineJob, "step", step)
    files = None  # a process that exits would take the writes that were under way with it
    while files != (files := sorted((tmp_path / "run/checkpoints").rglob("*"))):
        time.sleep(0.5)
    assert [line["step"] for line in run(2)] == [0, 1]
    assert kept(tmp_path / "run") == [1, 2]
