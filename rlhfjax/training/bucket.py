"""A run folder in a bucket, which can neither append nor lock. The run works in a local copy, and uploads."""

import uuid
from pathlib import Path

import fsspec

from rlhfjax.errors import UserError, first_line, require

OWNER = ".owner"


class Bucket:
    def __init__(self, url: str, local: Path) -> None:
        require(url.startswith(("gs://", "file://")), f"--out {url}: an address must start with gs:// or file://.")
        try:
            self._files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            raise UserError(f"--out {url} needs the gcs extra: {first_line(error)}") from error
        self._url, self._root, self._local, self._token = url, root.rstrip("/"), local, uuid.uuid4().hex

    def names(self, folder: str = "") -> set[str]:
        path = f"{self._root}/{folder}"
        entries = self._files.ls(path, detail=False) if self._files.exists(path) else []
        return {entry.rstrip("/").rpartition("/")[2] for entry in entries} - {OWNER}

    def download(self, *names: str) -> None:
        for name in self.names() & set(names):
            self._files.get_file(f"{self._root}/{name}", str(self._local / name))

    def take_over(self) -> None:
        """A preempted run could never release a lock. So the newest run owns the folder, and an older one stops."""
        self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(f"{self._root}/{OWNER}", self._token.encode())

    def upload(self, *names: str) -> None:
        """Files or folders, each in place of any older one."""
        owner = self._files.cat_file(f"{self._root}/{OWNER}").decode()
        require(owner == self._token, f"--out {self._url} is in use by a run that started after this one.")
        for name in names:
            source, target = self._local / name, f"{self._root}/{name}"
            if source.is_dir() and self._files.exists(target):
                self._files.rm(target, recursive=True)
            if source.exists():
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.put(str(source), target, recursive=source.is_dir())
