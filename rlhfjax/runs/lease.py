"""One run at a time in a bucket's folder. A preempted run could never release a lock, so a run renews a lease."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhfjax.errors import UserError, require
from rlhfjax.storage.locations import Location, as_os_error, write_file

LEASE, LEASE_SECONDS = ".lease", 90


class Lease:
    def __init__(self, folder: Location, name: str) -> None:
        self._file, self._token = folder / LEASE, uuid.uuid4().hex
        self._in_use = (
            f"--out {name} is in use by another run. If that one was killed, it is free in {LEASE_SECONDS} s."
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        done = threading.Event()

        def keep_renewing() -> None:
            while not done.wait(LEASE_SECONDS / 6):
                with suppress(OSError, UserError):  # the next upload reports it
                    self._renew(LEASE_SECONDS)

        self._renew(LEASE_SECONDS)
        (renewer := threading.Thread(target=keep_renewing, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError, UserError):
                self._renew(0)

    @as_os_error()
    def check(self) -> None:
        require(self._holder() in (None, self._token), self._in_use)

    def _holder(self) -> str | None:
        with suppress(FileNotFoundError, json.JSONDecodeError):
            lease = json.loads(self._file.read_bytes())
            return lease["owner"] if lease["owner"] == self._token or lease["until"] >= time.time() else None
        return None

    @as_os_error()
    def _renew(self, seconds: float) -> None:
        file, content = self._file, json.dumps({"owner": self._token, "until": time.time() + seconds}).encode()
        if isinstance(file, Path):
            self.check()
            return write_file(file, content)
        from gcsfs.retry import GenerationMismatchError

        # Read before the check, so that the write fails if another run has written since.
        generation = 0
        with suppress(FileNotFoundError):
            generation = int(file.fs.info(file.path)["generation"])
        self.check()
        try:
            file.fs.pipe_file(file.path, content, if_generation_match=generation)
        except (FileExistsError, GenerationMismatchError):
            require(self._holder() == self._token, self._in_use)  # a request that was sent twice meets its own write
