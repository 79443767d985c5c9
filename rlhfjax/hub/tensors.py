"""One tensor of a safetensors file at a time, or a part of one, from a disk or a bucket."""

import json
import math
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from rlhfjax.errors import reading
from rlhfjax.storage.locations import Location

if TYPE_CHECKING:
    from upath import UPath

FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
OTHER_TYPES = {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8, "BOOL": np.bool_}
FP4_LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
MXFP4_BLOCK = 32


class Tensor(NamedTuple):
    file: Location
    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""
    offset: int = 0
    """Of its first byte, in a bucket's file."""

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        with reading(self.file):
            if not isinstance(self.file, Path):
                return self._from_bucket(self.file, index)
            # Opened anew each time, or the pages of the whole file would stay in memory beside the weights.
            with safe_open(self.file, "np") as file:
                return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)

    def _from_bucket(self, file: "UPath", index: tuple[slice, ...]) -> np.ndarray:
        """Fetches only the rows that `index` asks for."""
        dtype, (rows, *others) = np.dtype((FLOAT_TYPES | OTHER_TYPES)[self.dtype]), self.shape or (1,)
        first, end, _ = (index[0] if index else slice(None)).indices(rows)
        row_bytes = math.prod(others) * dtype.itemsize
        content = _fetch(file, self.offset + first * row_bytes, self.offset + end * row_bytes)
        array = np.frombuffer(content, dtype).reshape((end - first, *others) if self.shape else ())
        return np.array(array[:, *index[1:]] if index else array)


@lru_cache(maxsize=1)  # a host's devices ask in turn for their columns of the same rows
def _fetch(file: "UPath", start: int, end: int) -> bytes:
    return bytes(file.fs.cat_file(file.path, start, end))


def forget_fetched() -> None:
    _fetch.cache_clear()


def tensors_in(path: Location) -> dict[str, Tensor]:
    """From the file's header alone."""
    with reading(path):
        if isinstance(path, Path):
            with safe_open(path, "np") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return {name: Tensor(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in slices.items()}
        start = 8 + int.from_bytes(path.fs.cat_file(path.path, 0, 8), "little")
        if start > path.stat().st_size:
            raise ValueError("it is not a whole safetensors file")
        header = json.loads(path.fs.cat_file(path.path, 8, start))
        header.pop("__metadata__", None)
        return {
            name: Tensor(path, name, tuple(x["shape"]), x["dtype"], start + x["data_offsets"][0])
            for name, x in header.items()
        }


class ExpertTensors(NamedTuple):
    """A layer's matrices for each expert, read as the one tensor `[experts, out, in]` that joins them."""

    parts: list[list[Tensor]]

    @property
    def dtype(self) -> str:
        return self.parts[0][0].dtype

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        experts, outputs, inputs = index or (slice(None),) * 3
        whole = slice(None), inputs
        return np.stack([np.concatenate([x.read(whole) for x in own])[outputs] for own in self.parts[experts]])


class Mxfp4Tensors(NamedTuple):
    """gpt-oss's experts as they are published, read as `[experts, in, out]` in bfloat16, which holds them exactly."""

    blocks: Tensor
    """`[experts, out, in / 32, 16]`: two 4-bit floats to a byte, the low one first."""
    scales: Tensor
    """`[experts, out, in / 32]`: each block's power of two, plus 127."""
    dtype: str = "BF16"

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        experts, inputs, outputs = index or (slice(None),) * 3
        pairs = np.stack([np.tile(FP4_LEVELS, 16), np.repeat(FP4_LEVELS, 16)], -1)

        def matrix(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
            weights = np.ldexp(pairs[blocks], scales[..., None, None].astype(np.int32) - 127)
            return weights.reshape(len(blocks), -1)[:, inputs].astype(jnp.bfloat16).T

        return np.stack(list(map(matrix, *(x.read((experts, outputs)) for x in (self.blocks, self.scales)))))
