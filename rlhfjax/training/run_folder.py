"""The folder of a run: whose it is, and its logs."""

import dataclasses
import json
import math
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhfjax.errors import UserError, first_line, flag, require
from rlhfjax.training.bucket import Bucket
from rlhfjax.training.hosts import HostOptions, is_leader, texts_from_all, together
from rlhfjax.training.settings import RunSettings

FORMAT = 1
CONFIG, METRICS, SAMPLES, LOCK = "config.json", "metrics.jsonl", "samples.jsonl", ".lock"
REWARD_CODE = "reward_code"
# What may differ when a run resumes. The model and the data may move too: their digests are compared instead.
FREE_SETTINGS = {"out", "steps", "epochs", "checkpoint_every", "eval_data", "eval_every", "debug", "remat"}
FREE_SETTINGS |= {"microbatch_size", "precompute_reference", "model", "data", "encoding", "chat_template"}
FREE_SETTINGS |= {
    "mesh",
    "remat_policy",
    "rollout_slots",
    "keep_checkpoints",
    "keep_best",
    "log_with",
    "token_kl",
    *(field.name for field in dataclasses.fields(HostOptions)),
}
HOSTS_OWN_SETTINGS = {"process_id", "coordinator", "model", "data", "eval_data", "reward", "chat_template", "out"}


def _describe(value: Any) -> str:
    """A setting that JSON cannot hold: a path, a function or a Dataset."""
    if isinstance(value, Path):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _json_line(record: dict[str, Any]) -> str:
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite, allow_nan=False) + "\n"


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, "utf-8")
    partial.replace(path)


def read_log(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log. A killed run may have left half of a last one."""
    lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON: {first_line(error)}. Mend or remove the line.") from error


def read_config(folder: Path) -> dict[str, Any] | None:
    """The run's config, or None if this is not a run's folder."""
    try:
        config = json.loads((folder / CONFIG).read_text("utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(config, dict) or "rlhfjax_format" not in config:
        return None
    require(config["rlhfjax_format"] <= FORMAT, f"{folder} was written by a newer rlhfjax. Upgrade to open it.")
    return config


class RunFolder:
    """Making one checks that `--out` is free or holds this same run, and writes nothing.

    Every host makes the same calls, and the first alone reads and writes.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.path, self._bucket = Path(settings.out).expanduser(), None
        self.name, self.checkpoints = str(self.path), str(self.path.absolute() / "checkpoints")
        if "://" in str(settings.out):
            self._copy = tempfile.TemporaryDirectory(prefix="rlhfjax-")
            self.path, self.name = Path(self._copy.name), str(settings.out).rstrip("/")
            self._bucket = Bucket(self.name, self.path)
            self.checkpoints = f"{self.name.removeprefix('file://')}/checkpoints"
        self.config: dict[str, Any] = {
            "rlhfjax_format": FORMAT,
            "id": uuid.uuid4().hex[:12],
            "command": settings.command,
            "settings": json.loads(json.dumps(vars(settings), default=_describe)),
            "digests": {},
        }
        self._defaults = json.loads(json.dumps({f.name: f.default for f in dataclasses.fields(settings)}, default=str))
        self._by_leader(self._check)

    def _by_leader(self, action: Callable[[], object]) -> None:
        with together():
            try:
                if is_leader():
                    action()
            except OSError as error:
                raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"Cannot write to --out {self.name}: {first_line(error)}. Once it can be written, the same command "
            "resumes from the last whole checkpoint."
        )

    def _names(self, folder: str = "") -> set[str]:
        return self._bucket.names(folder) if self._bucket else {path.name for path in (self.path / folder).glob("*")}

    def _check(self) -> None:
        if self._bucket:
            self._bucket.download(CONFIG, METRICS, SAMPLES)
        require(self.path.is_dir() or not self.path.exists(), f"--out {self.name} is a file. Choose a folder.")
        stored = read_config(self.path)
        if stored is None:
            names = self._names() - {LOCK, CONFIG + ".partial"}
            require(not names, f"--out {self.name} holds files that are not a run's. Choose a new or empty folder.")
        elif read_log(self.path / METRICS) or self._names("checkpoints") or self._names("model"):
            differences = "; ".join(self._differences(stored))
            require(
                not differences,
                f"--out {self.name} holds a different run ({differences}). Choose another folder, or match that run.",
            )

    def _differences(self, stored: dict[str, Any]) -> Iterator[str]:
        if stored["command"] != self.config["command"]:
            yield f"it is a {stored['command']} run"
            return
        for name, value in self.config["settings"].items():
            # A setting that the run's release did not have yet stood at its default.
            before = stored["settings"].get(name, self._defaults[name])
            if name not in FREE_SETTINGS and before != value:
                yield f"its {flag(name)} is {before}, not {value}"
        for name, digest in self.config["digests"].items():
            if name != REWARD_CODE and stored["digests"].get(name, digest) != digest:
                yield f"its {flag(name)}, {stored['settings'][name]}, had other contents"

    @contextmanager
    def claimed(self, digests: dict[str, str], export_bytes: int) -> Iterator[None]:
        """Holds the folder against other runs, and names it in any failure to write."""
        self.config["digests"] = digests
        for name, digest in digests.items():
            require(len(set(texts_from_all(digest))) == 1, f"The hosts were given different contents as {flag(name)}.")
        shared = {name: value for name, value in self.config["settings"].items() if name not in HOSTS_OWN_SETTINGS}
        flags = zlib.crc32(json.dumps(shared, sort_keys=True).encode())
        require(len(set(texts_from_all(str(flags)))) == 1, "The hosts were given different flags.")

        def claim() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(self.path / LOCK, blocking=False))
            except Timeout:
                raise UserError(f"--out {self.name} is in use by a run that is still going.") from None
            if self._bucket:
                free = shutil.disk_usage(self.path).free
                require(
                    free > export_bytes,
                    f"The export, of {export_bytes / 1e9:.1f} GB, is put together in {self.path.parent} before its "
                    f"upload, and {free / 1e9:.1f} GB are free there. Set TMPDIR to a larger place, such as /dev/shm.",
                )
                held.enter_context(self._bucket.leased())
            self._check()

        with ExitStack() as held:
            self._by_leader(claim)
            self._check_shared()
            try:
                yield
            except BrokenPipeError:
                raise
            except OSError as error:
                raise self._unwritable(error) from error

    def _check_shared(self) -> None:
        """Each host writes its own shards of a checkpoint, so all must see one folder."""
        tokens = texts_from_all(uuid.uuid4().hex)
        if len(tokens) > 1 and not self._bucket:
            marker = self.path / f"{LOCK}-{tokens[0]}"
            self._by_leader(marker.touch)
            seen = texts_from_all(str(marker.exists()))
            self._by_leader(marker.unlink)
            require("False" not in seen, f"Not every host sees --out {self.name}. Use shared storage, or gs://.")

    def has_checkpoints(self) -> bool:
        return texts_from_all(str(is_leader() and bool(self._names("checkpoints"))))[0] == "True"

    def resume(self, step: int, steps: int) -> list[str]:
        """Records the run, and drops what was logged after its checkpoint at `step`. Returns what to tell the user."""
        notes: list[str] = []
        self._by_leader(lambda: notes.extend(self._resume(step, steps)))
        self.flush()
        return notes

    def _resume(self, step: int, steps: int) -> list[str]:
        require(
            step or not self._names("model"),
            f"--out {self.name} holds a finished run with no checkpoint to go on from. Choose another folder; "
            "its model/ can be the new run's --model.",
        )
        require(step <= steps, f"--out {self.name} has {step} steps already, more than the {steps} asked for.")
        notes = [f"Resuming at step {step}." if step < steps else f"This run has its {step} steps already."] * bool(
            step
        )
        if step and (stored := read_config(self.path)):
            self.config["id"] = stored.get("id", self.config["id"])
            before, now = stored["settings"], self.config["settings"]
            if stored["digests"].get(REWARD_CODE) != self.config["digests"].get(REWARD_CODE):
                notes.append(f"The reward's code has changed: steps before {step} were scored by the old code.")
            if now["schedule"] != "constant" and any(before[name] != now[name] for name in ("steps", "epochs")):
                notes.append(f"The {now['schedule']} schedule now falls over {steps} steps, so the rate jumps.")
        if lost := len(read_log(self.path / METRICS)[step:]):
            notes.append(f"{lost} logged steps came after the last checkpoint, and are computed again.")

        _replace(self.path / CONFIG, json.dumps(self.config, indent=2) + "\n")
        for name in (METRICS, SAMPLES):
            kept = (record for record in read_log(self.path / name) if record["step"] < step)
            _replace(self.path / name, "".join(map(_json_line, kept)))
        return notes

    def lines(self) -> list[dict[str, Any]]:
        return read_log(self.path / METRICS) if is_leader() else []

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        def append() -> None:
            for name, records in ((SAMPLES, [{"step": line["step"], **x} for x in samples]), (METRICS, [line])):
                with (self.path / name).open("a", encoding="utf-8") as log:
                    log.writelines(map(_json_line, records))

        self._by_leader(append)

    def add_to_last_metrics(self, more: dict[str, float]) -> None:
        def rewrite() -> None:
            records = read_log(self.path / METRICS)
            _replace(self.path / METRICS, "".join(map(_json_line, records[:-1] + [r | more for r in records[-1:]])))

        self._by_leader(rewrite)

    def flush(self) -> None:
        """Comes before each checkpoint, so that not even a lost machine leaves the logs behind it."""

        def make_durable() -> None:
            for name in (METRICS, SAMPLES):
                with (self.path / name).open("a") as log:
                    os.fsync(log.fileno())
            if self._bucket:
                events = (f"tensorboard/{path.name}" for path in self.path.glob("tensorboard/*"))
                self._bucket.upload(CONFIG, METRICS, SAMPLES, *events)

        self._by_leader(make_durable)

    def publish(self, name: str, write: Callable[[Path], object]) -> None:
        """Replaces the file or folder `name` only once `write`, which every host calls, has made a new one."""
        partial = self.path / f"{name}.partial"

        def replace() -> None:
            shutil.rmtree(self.path / name, ignore_errors=True)
            partial.replace(self.path / name)
            if self._bucket:
                self._bucket.upload(name)
                shutil.rmtree(self.path / name, ignore_errors=True)

        self._by_leader(lambda: shutil.rmtree(partial, ignore_errors=True))
        with together():
            write(partial)
        self._by_leader(replace)
