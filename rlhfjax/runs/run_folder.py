"""The folder of a run: claiming it, and writing its logs and results."""

import errno
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhfjax.errors import UserError, first_line, flag, require
from rlhfjax.hub.files import is_export, move_export
from rlhfjax.parallel.hosts import all_gather_texts, fail_together, from_leader, is_leader
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.reports.console import complain, say
from rlhfjax.reports.held_out import BASELINE, SET_ASIDE
from rlhfjax.reports.logs import (
    CONFIG,
    METRICS,
    SAMPLES,
    add_to_last_line,
    bytes_before,
    each_line,
    json_line,
    lines_from_end,
)
from rlhfjax.reports.report import write_report
from rlhfjax.runs import identity
from rlhfjax.runs.branches import Parent
from rlhfjax.runs.bucket import Bucket
from rlhfjax.runs.migration import open_run
from rlhfjax.runs.starting_weights import PREFIX, ROLES
from rlhfjax.storage.locations import as_os_error, is_address, locate
from rlhfjax.user_code import alike_on_all_hosts

LOCK = ".lock"
SIDE_FOLDERS = ("tensorboard", "wandb", "profile")
WRITTEN_BEFORE_CONFIG = {
    LOCK,
    f"{CONFIG}.partial",
    *(PREFIX + role + end for role in ROLES for end in ("", ".partial")),
}
LASTING = ("exported", "earlier_digests")
"""Of a config, what each start takes over from the last. Checkpoints may be labelled with the earlier digests."""


class RunFolder:
    """Making one checks that `--out` is free or holds this same run, and writes nothing.

    Every host makes the same calls, and the first alone reads and writes.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.name, self._bucket = str(Path(settings.out).expanduser()), None
        self.path = Path(self.name).absolute()  # a user's function may change the working directory
        self.checkpoints = str(self.path / "checkpoints")
        if is_address(settings.out):
            self._copy = tempfile.TemporaryDirectory(prefix="rlhfjax-")
            self.path, self.name = Path(self._copy.name), str(settings.out).rstrip("/")
            self._bucket = Bucket(self.name, self.path)
            self.checkpoints = f"{self.name.removeprefix('file://')}/checkpoints"
        self.config, self._kind = identity.new_config(settings), type(settings)
        self.kept: dict[str, Any] = {}
        """The settings that were left open, and that the run has recorded."""
        self._by_leader(self._check)
        self.kept = from_leader(self.kept)
        self.config["settings"] |= self.kept

    def _by_leader(self, action: Callable[[], object]) -> None:
        with fail_together():
            try:
                if is_leader():
                    action()
            except OSError as error:
                raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> UserError:
        problem = f"Cannot write to --out {self.name}: {first_line(error)}. Once it can be written"
        if self._bucket and error.errno == errno.ENOSPC and shutil.disk_usage(self.path).free < 2**24:
            problem = f"The temporary folder {self.path.parent}, which holds the logs, is full. With a larger TMPDIR"
        return UserError(f"{problem}, the same command resumes from the last whole checkpoint.")

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        """The file `name` stays as it is until `write` has made a whole new one."""
        partial = self.path / f"{name}.partial"
        partial.unlink(missing_ok=True)
        write(partial)
        partial.replace(self.path / name)

    def _write_config(self, config: identity.Config) -> None:
        self._replace(CONFIG, lambda path: path.write_text(json.dumps(config, indent=2) + "\n", "utf-8"))

    def _names(self, folder: str = "") -> set[str]:
        return self._bucket.names(folder) if self._bucket else {path.name for path in (self.path / folder).glob("*")}

    def _check(self) -> None:
        if self._bucket:
            self._bucket.download(CONFIG, METRICS)
        require(self.path.is_dir() or not self.path.exists(), f"--out {self.name} is a file. Choose a folder.")
        stored = open_run(self.path)
        if stored is None:
            names = self._names() - WRITTEN_BEFORE_CONFIG
            require(not names, f"--out {self.name} holds files that are not a run's. Choose a new or empty folder.")
        if stored and (any(self.each_line()) or self._names("checkpoints") or self._names("model")):
            stored = identity.with_added_settings(stored, self._kind)
            self.kept |= identity.kept_settings(stored, self.config)
            self.config["settings"] |= self.kept
            self.config |= {name: stored[name] for name in LASTING if name in stored}
            differences = "; ".join(identity.differences(stored, self.config))
            require(
                not differences,
                f"--out {self.name} holds a different run ({differences}). Choose another folder, or match that run.",
            )

    @contextmanager
    def claimed(self, digests: dict[str, str]) -> Iterator[dict[str, str]]:
        """Holds the folder against other runs, and names it in a failure to write. Yields its checkpoints' digests."""
        self.config["digests"] = digests
        for name, digest in digests.items():
            require(
                len(set(all_gather_texts(alike_on_all_hosts(digest)))) == 1,
                f"The hosts were given different contents as {flag(name)}.",
            )
        flags = zlib.crc32(identity.shared_by_hosts(self.config).encode())
        require(len(set(all_gather_texts(str(flags)))) == 1, "The hosts were given different flags.")

        def claim() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(self.path / LOCK, blocking=False))
            except Timeout:
                raise UserError(f"--out {self.name} is in use by a run that is still going.") from None
            if self._bucket:
                held.enter_context(self._bucket.lease.held())
                held.callback(self._upload_side_folders)
                self._bucket.download(SAMPLES)
            self._check()

        with ExitStack() as held:
            self._by_leader(claim)
            self._check_shared()
            try:
                yield digests | from_leader(self.config.get("earlier_digests", {}))
            except BrokenPipeError:
                raise
            except OSError as error:
                raise self._unwritable(error) from error

    def _upload_side_folders(self) -> None:
        """Once more at the very end, when the trackers have closed their files."""
        assert self._bucket is not None
        try:
            self._bucket.upload(*SIDE_FOLDERS)
        except (OSError, UserError) as error:
            complain(f"The trackers' last files did not reach {self.name}: {first_line(error)}")

    def _check_shared(self) -> None:
        """Each host writes its own shards of a checkpoint, so all must see one folder."""
        tokens = all_gather_texts(uuid.uuid4().hex)
        if len(tokens) > 1 and not self._bucket:
            marker = self.path / f"{LOCK}-{tokens[0]}"
            self._by_leader(marker.touch)
            seen = all_gather_texts(str(marker.exists()))
            self._by_leader(marker.unlink)
            require("False" not in seen, f"Not every host sees --out {self.name}. Use shared storage, or gs://.")

    def record_choices(self, chosen: dict[str, Any], has_conversations: bool, eos_tokens: Iterable[int]) -> None:
        self.config["settings"] |= chosen
        self.config["chosen_for_memory"] = sorted(chosen.keys() & identity.FREE_SETTINGS)
        self.config |= {"has_conversations": has_conversations, "eos_tokens": list(eos_tokens)}

    def has_checkpoints(self) -> bool:
        return bool(from_leader(is_leader() and bool(self._names("checkpoints"))))

    def inherit(self, parent: Parent) -> None:
        """A branch's logs begin with its parent's, so that its curves are unbroken."""

        def copy() -> None:
            inherited = {"evaluation": parent.config.get("evaluation")}
            inherited |= {"new_objective_at": parent.step} if parent.has_another_objective else {}
            self._write_config(self.config | inherited)
            for name in (METRICS, SAMPLES):
                with (self.path / name).open("w", encoding="utf-8") as log:
                    earlier = takewhile(lambda line: line["step"] < parent.step, each_line(parent.folder / name))
                    log.writelines(map(json_line, earlier))

        self._by_leader(copy)

    def resume(self, step: int, steps: int, evaluation: dict[str, Any] | None) -> None:
        """Records the run and what its evaluation depends on. Drops what was logged after its checkpoint at `step`."""
        self._by_leader(lambda: self._resume(step, steps, evaluation))
        self.flush()

    def _resume(self, step: int, steps: int, evaluation: dict[str, Any] | None) -> None:
        require(
            step or not self._names("model"),
            f"--out {self.name} holds a finished run with no checkpoint to go on from. Choose another folder; "
            "its model/ can be the new run's --model.",
        )
        require(step <= steps, f"--out {self.name} has {step} steps already, more than the {steps} asked for.")
        self.config["exported"] = {name: x for name, x in self.config.get("exported", {}).items() if x <= step}
        if step and self._names("checkpoints"):
            say(f"Resuming at step {step}." if step < steps else f"This run has its {step} steps already.")
        earlier = None
        if step and (stored := open_run(self.path)):
            self.config |= {name: stored[name] for name in ("id", "new_objective_at") if name in stored}
            earlier = stored.get("evaluation")
            for note in identity.changes_to_note(stored, self.config, step, steps):
                say(note)
        last = next((line["step"] for _, _, line in lines_from_end(self.path / METRICS)), -1)
        if (lost := last + 1 - step) > 0:
            say(f"{lost} logged steps came after the last checkpoint, and are computed again.")
        if step and evaluation and not (earlier and earlier.items() <= evaluation.items()):
            self._set_baseline_aside(step)

        self.config |= {"evaluation": evaluation or earlier, "total_steps": steps}
        self._write_config(self.config)
        for name in (METRICS, SAMPLES):
            with (self.path / name).open("ab") as log:
                log.truncate(bytes_before(self.path / name, step) if step else 0)

    def _set_baseline_aside(self, step: int) -> None:
        """Renames it, so that no reader of the log compares it with another kind of evaluation."""
        lines = self.each_line()
        first = next(lines, {})
        renamed = {re.sub(f"^{BASELINE}", SET_ASIDE, name): value for name, value in first.items()}
        if renamed.keys() != first.keys():
            self._replace(METRICS, lambda path: path.write_text("".join(map(json_line, [renamed, *lines])), "utf-8"))
            if self._bucket:  # before the config, which no longer shows the change
                self._bucket.upload(METRICS)
            say(
                f"Evaluation's data, settings or code changed at step {step}, so later eval_ metrics cannot be "
                f"compared with earlier ones. The baseline stays in the log as {SET_ASIDE}NAME. `rlhfjax eval` "
                "compares two models alike."
            )

    def each_line(self) -> Iterator[dict[str, Any]]:
        """Of metrics.jsonl, on the first host; none on any other."""
        return each_line(self.path / METRICS) if is_leader() else iter(())

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        def append() -> None:
            for name, records in ((SAMPLES, [{"step": line["step"], **x} for x in samples]), (METRICS, [line])):
                with (self.path / name).open("a", encoding="utf-8") as log:
                    log.writelines(map(json_line, records))

        self._by_leader(append)

    def add_to_last_metrics(self, more: dict[str, float]) -> None:
        self._by_leader(lambda: add_to_last_line(self.path / METRICS, more))

    def flush(self) -> None:
        """Comes before each checkpoint, so that not even a lost machine leaves the logs behind it."""

        def make_durable() -> None:
            for name in (METRICS, SAMPLES):
                with (self.path / name).open("a") as log:
                    os.fsync(log.fileno())
            if self._bucket:
                self._bucket.upload(CONFIG, METRICS, SAMPLES, only_grows=SAMPLES)
                with suppress(OSError):  # a tracker's files are not worth a checkpoint, and are tried again
                    self._bucket.upload(*SIDE_FOLDERS)

        self._by_leader(make_durable)

    def export(self, name: str, write: Callable[[str], object], step: int | None = None) -> None:
        """Writes the folder `name`, unless it holds that step's weights already. Other files in it stay.

        Into a bucket it goes straight, since it may be larger than the disk.
        """
        home, draft = self.checkpoints.removesuffix("/checkpoints"), f"{name}.partial"
        exported = self.config.setdefault("exported", {})
        if from_leader(
            is_leader() and step is not None and exported.get(name) == step and is_export(locate(home) / name)
        ):
            return

        def remove_draft() -> None:
            self._bucket.remove(draft) if self._bucket else shutil.rmtree(self.path / draft, ignore_errors=True)

        def replace() -> None:
            if self._bucket:
                self._bucket.lease.check()
            move_export(locate(home) / draft, locate(home) / name)
            remove_draft()
            if step is not None:
                exported[name] = step
                self._write_config(self.config)

        self._by_leader(remove_draft)
        with fail_together(), as_os_error():
            write(f"{home}/{draft}")
        self._by_leader(replace)

    def publish(self, name: str, write: Callable[[Path], object]) -> None:
        """Replaces the file `name`, in a bucket too. The first host alone calls `write`."""

        def replace() -> None:
            self._replace(name, write)
            if self._bucket:
                self._bucket.upload(name)

        self._by_leader(replace)

    def report(self) -> None:
        self.flush()
        self.publish("report.html", lambda path: write_report(self.path, out=path))
