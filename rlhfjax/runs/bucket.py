"""A run folder in a bucket, which can neither append nor rename. Logs are kept in a local copy, and uploaded."""

from contextlib import suppress
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from rlhfjax.runs.lease import LEASE, Lease
from rlhfjax.storage.locations import as_os_error, locate, names_in, write_file


class Bucket:
    def __init__(self, url: str, local: Path) -> None:
        self.root, self._local = locate(url), local
        self.lease = Lease(self.root, url)
        if isinstance(self.root, Path):
            self._files, self._prefix = LocalFileSystem(auto_mkdir=True), str(self.root.absolute())
        else:
            self._files, self._prefix = self.root.fs, self.root.path.rstrip("/")
        self._uploaded: dict[str, tuple[int, int]] = {}
        """Each file's size and time of change, when it was last uploaded."""

    def names(self, folder: str = "") -> set[str]:
        return names_in(self.root / folder if folder else self.root) - {LEASE}

    @as_os_error()
    def download(self, *names: str) -> None:
        for name in self.names() & set(names):
            self._files.get_file(f"{self._prefix}/{name}", str(self._local / name))

    @as_os_error()
    def remove(self, folder: str) -> None:
        self.lease.check()
        if self.names(folder):
            self._files.rm(f"{self._prefix}/{folder}", recursive=True)

    @as_os_error()
    def upload(self, *names: str, only_grows: str = "") -> None:
        """Those of these files, and of the files in these folders, that have changed."""
        self.lease.check()
        for path in (path for name in names for path in (self._local / name, *(self._local / name).rglob("*"))):
            if not path.is_file() or path.is_symlink():
                continue
            name, status = path.relative_to(self._local).as_posix(), path.stat()
            version = status.st_size, status.st_mtime_ns
            if self._uploaded.get(name) != version and not (name == only_grows and self._append(name)):
                self._files.put_file(str(path), f"{self._prefix}/{name}")
            self._uploaded[name] = version

    def _append(self, name: str) -> bool:
        """Sends only the file's new end, which the bucket joins to the rest. Returns whether that worked."""
        if name not in self._uploaded or isinstance(self.root, Path):
            return False
        whole, end = f"{self._prefix}/{name}", f"{name}.partial"
        with suppress(OSError), as_os_error(), (self._local / name).open("rb") as file:  # zonal buckets cannot join
            file.seek(self._uploaded[name][0])
            write_file(self.root / end, file.read())
            try:
                self._files.merge(whole, [whole, f"{self._prefix}/{end}"])
            finally:
                self._files.rm_file(f"{self._prefix}/{end}")
            return bool(self._files.size(whole) == file.tell())  # a request that was sent twice joins twice
        return False
