"""Finding a checkpoint by hub name, folder, bucket or run folder, and reading its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rlhfjax.errors import UserError, reading, require
from rlhfjax.hub.tensors import Tensor, tensors_in
from rlhfjax.storage.hub_errors import hub_failure
from rlhfjax.storage.locations import Location, as_os_error, is_address, local_copy, locate, names_in

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONFIGS = ("config.json", ADAPTER_CONFIG)
BASE_STORAGE = "base_storage.json"
VOCABULARY_FILES = ("tokenizer.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SMALL_FILES = ["config.json", ADAPTER_CONFIG, BASE_STORAGE, "generation_config.json", WEIGHTS_INDEX]
SMALL_FILES += ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
SMALL_FILES += [*VOCABULARY_FILES, *PROCESSOR_FILES]
ONLY_SAFETENSORS = (
    "Weights are read from safetensors only. To convert pytorch_model.bin, load the model in transformers, write it "
    "and its tokenizer with save_pretrained(FOLDER), and name that folder."
)


def is_export(folder: Location) -> bool:
    """Whether it has weights, and the config that an export writes last."""
    with reading(folder):
        names = names_in(folder)
    return not (names.isdisjoint(CONFIGS) or names.isdisjoint((WEIGHTS, "model-00001.safetensors", ADAPTER_WEIGHTS)))


@as_os_error()
def move_export(source: Location, target: Location) -> None:
    """File by file, over those of the same names and no others. A kill leaves a whole model there, or no config."""
    paths = (str(x).removeprefix(f"{source}/") for x in source.rglob("*") if x.is_file())
    names = sorted(paths, key=lambda name: name in CONFIGS)
    if sum(name.startswith("model-") for name in names) > 1:  # old and new shards would load as one model
        (target / "config.json").unlink(missing_ok=True)
    for name in names:
        if isinstance(source, Path):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(str(target / name))
        else:  # within the bucket, which cannot rename
            source.fs.cp_file(str(source / name), str(target / name))


class Checkpoint:
    """A model's files. A hub's weights download when they are first asked for, and a bucket's are never stored."""

    def __init__(self, name: str | Path) -> None:
        self.name, self._home = str(name), locate(name)
        path = self._home
        self.is_on_hub = not (is_address(name) or path.exists() or path.is_absolute() or self.name.startswith("."))
        if self.is_on_hub:
            with self._asking_hub("a model"), disable_progress_bars():
                self._home = Path(snapshot_download(self.name, allow_patterns=SMALL_FILES))
        with reading(name):
            self._names = names_in(self._home)
            if "metrics.jsonl" in self._names:
                self._home = path / "model"
                self._names = names_in(self._home)
                require(
                    self._names, f"The run in {name} has exported no model yet. Run its command again to finish it."
                )
            home = self._home = self._home.absolute()  # a user's function may change the working directory
            self.folder = home if isinstance(home, Path) else local_copy(home, self._names & set(SMALL_FILES))
            """On this host, with the config and the tokenizer."""
        require(self.has("config.json", ADAPTER_CONFIG), f"{name} is not a model's folder: it holds no config.json.")

    @property
    def address(self) -> str:
        """What finds these files from any directory."""
        if self.is_on_hub:
            return self.name
        return str(self._home.resolve() if isinstance(self._home, Path) else self._home)

    def has(self, *any_of: str) -> bool:
        return any((self.folder / file).is_file() for file in any_of)

    @contextmanager
    def _asking_hub(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors and those of its transport share no base class
            reason = ONLY_SAFETENSORS if isinstance(error, RemoteEntryNotFoundError) else hub_failure(error, self.name)
            raise UserError(
                f"{self.name} is not a folder, and the hub did not serve {what} of that name. {reason}"
            ) from error

    def _weights_file(self, file: str) -> Location:
        if self.is_on_hub:
            with self._asking_hub("safetensors weights for a model"):
                return Path(hf_hub_download(self.name, file))
        require(file in self._names, f"{self.name} has no {file}. {ONLY_SAFETENSORS}")
        return self._home / file

    def json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / file
        with reading(path):
            return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}

    def contents(self, *files: str) -> dict[str, bytes]:
        """Of those that it has."""
        return {file: (self.folder / file).read_bytes() for file in files if self.has(file)}

    def tensors(self, whole: str = WEIGHTS) -> dict[str, Tensor]:
        """Those of the file `whole`, or of the shards that stand for it."""
        shards = [] if whole in self._names else self.json(f"{whole}.index.json").get("weight_map", {}).values()
        files = map(self._weights_file, sorted(set(shards)) or [whole])
        return {name: tensor for file in files for name, tensor in tensors_in(file).items()}
