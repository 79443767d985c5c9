"""From a checkpoint's tensors to our tree of weights, one tensor in memory at a time."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rlhfjax.errors import UserError, require
from rlhfjax.hub.architectures import Architecture
from rlhfjax.hub.tensors import MXFP4_BLOCK, ExpertTensors, Mxfp4Tensors, Tensor
from rlhfjax.models.lora import Path, in_blocks
from rlhfjax.models.quantization import Quantization, quantize, quantized_shapes
from rlhfjax.parallel.sharding import EXPERT_MODULES, weight_sharding

Storage = Literal["float32", "checkpoint", "int8", "nf4"]
TIED_ALIASES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
NARROW_TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16}


def stored_shapes(
    path: Path, shape: tuple[int, ...], storage: Storage, narrow: Any, mesh: Mesh | None
) -> dict[Path, Any]:
    """The shape, type and place of each array that holds a weight. `narrow` is the checkpoint's own type."""
    storage = storage if in_blocks(path) and path[-1] == "kernel" else "float32"
    arrays: dict[str, Any] = {path[-1]: (shape, narrow if storage == "checkpoint" else np.float32)}
    if storage == "checkpoint" and narrow == jnp.bfloat16:
        arrays = {"codes": (shape, np.uint16)}
    if storage == "nf4" or storage == "int8":
        arrays = quantized_shapes(shape, storage)
    # Codes are cut where their scales are, so that no block is split.
    sharding = None if mesh is None else weight_sharding(path, min(shape for shape, _ in arrays.values()), mesh)
    return {(*path[:-1], leaf): jax.ShapeDtypeStruct(*array, sharding=sharding) for leaf, array in arrays.items()}


class WeightReader:
    def __init__(self, name: str, architecture: Architecture, tensors: dict[str, Tensor], tied: bool) -> None:
        self._name, self._architecture = name, architecture
        self._tensors = {architecture.plain(name): tensor for name, tensor in tensors.items()}
        # Of tied weights a checkpoint keeps one, under any of their names.
        aliases = [self._tensors[name] for name in TIED_ALIASES if name in self._tensors]
        if aliases and tied:
            self._tensors.setdefault(architecture.plain(f"{architecture.modules['tokens']}.weight"), aliases[0])
        self._unread = set(self._tensors)
        self._blocks = tuple(architecture.plain(f"{blocks.prefix}.") for blocks in architecture.blocks.values())

    def find(self, path: Path) -> Tensor | None:
        """A weight outside the blocks."""
        return self._tensors.get(self._architecture.plain(self._architecture.tensor_names(path, ())[0]))

    def has_own_output(self) -> bool:
        """Whatever its config says, transformers unties a checkpoint that holds two different matrices."""
        tokens, output = (self.find((module, "embedding")) for module in ("tokens", "output"))
        return tokens is not None and output is not None and not np.array_equal(tokens.read(), output.read())

    def read(self, path: Path, shape: tuple[int, ...], storage: Storage, mesh: Mesh | None) -> dict[Path, jax.Array]:
        """The weight at `path`, or the arrays that stand for it. On a mesh, a host reads only its devices' parts."""
        stacked, transposed = self._architecture.is_stacked(path), self._architecture.is_transposed(path)

        def as_stored(axes: tuple[Any, ...]) -> tuple[Any, ...]:
            return (*axes[stacked:-2], *axes[-2:][::-1]) if transposed else axes[stacked:]

        find = self._experts if path[-2] in EXPERT_MODULES else self._checked
        tensors = [find(name, as_stored(shape)) for name in self._architecture.tensor_names(path, shape)]
        wanted = stored_shapes(path, shape, storage, NARROW_TYPES.get(tensors[0].dtype, np.float32), mesh)

        def layer(tensor: Tensor | ExpertTensors | Mxfp4Tensors, index: tuple[slice, ...]) -> dict[str, Any]:
            weight = tensor.read(as_stored(index))
            weight = weight.mT if transposed else weight
            if path in wanted:
                return {path[-1]: np.asarray(weight, wanted[path].dtype)}
            if storage == "checkpoint":
                return {"codes": np.asarray(weight, jnp.bfloat16).view(np.uint16)}
            return quantize(weight, cast(Quantization, storage))

        def parts(indices: list[tuple[slice, ...]]) -> Iterator[dict[str, np.ndarray]]:
            """A tensor at a time, so that a bucket sends each once."""
            layers = [[layer(tensor, index) for index in indices] for tensor in tensors]
            for _ in indices:
                yield jax.tree.map(lambda *x: np.stack(x) if stacked else x[0], *(own.pop(0) for own in layers))

        if mesh is None:
            return {(*path[:-1], leaf): jnp.asarray(array) for leaf, array in next(parts([()])).items()}
        holders = defaultdict(list)
        for device, index in next(iter(wanted.values())).sharding.addressable_devices_indices_map(shape).items():
            holders[tuple(part.indices(size) for part, size in zip(index, shape, strict=True))].append(device)
        shards: dict[Path, list[jax.Array]] = defaultdict(list)
        ordered = sorted(holders, key=as_stored)
        indices = [tuple(slice(start, stop) for start, stop, _ in bounds) for bounds in ordered]
        for bounds, arrays in zip(ordered, parts(indices), strict=True):
            for leaf, array in arrays.items():
                shards[*path[:-1], leaf] += [jax.device_put(array, device) for device in holders[bounds]]
        return {p: jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards[p]) for p, x in wanted.items()}

    def check_all_read(self) -> None:
        """A block's tensor that our network has no place for would change the model unseen."""
        for name in sorted(self._unread):
            require(
                not name.startswith(self._blocks) or name.endswith(self._architecture.unused),
                f"{self._name} holds {name}: it has more layers than config.json says, or an unsupported part.",
            )

    def fingerprint(self) -> str:
        """Of the first row of a few of the blocks' matrices. Training changes those, and they are quick to read."""
        matrices = [x for name, x in sorted(self._tensors.items()) if name.startswith(self._blocks) and x.shape[1:]]
        rows = (x.read((slice(0, 1),)).astype("<f4").tobytes() for x in matrices[:: len(matrices) // 16 + 1])
        return f"{zlib.crc32(b''.join(rows)):08x}"

    def name_in_checkpoint(self, name: str) -> str:
        tensor = self._tensors.get(self._architecture.plain(name))
        return tensor.name if tensor else name

    def of_other_towers(self) -> list[Tensor]:
        """The tensors of the checkpoint that are no part of its text model."""
        ours = (*self._blocks, *(self._architecture.plain(f"{x}.") for x in self._architecture.modules.values()))
        return [tensor for name, tensor in self._tensors.items() if not name.startswith(ours)]

    def _experts(self, name: str, shape: tuple[int, ...]) -> Tensor | ExpertTensors | Mxfp4Tensors:
        if self._architecture.plain(f"{name}_blocks") in self._tensors:
            blocks = shape[0], shape[2], shape[1] // MXFP4_BLOCK
            parts = (
                self._checked(f"{name}_blocks", (*blocks, MXFP4_BLOCK // 2)),
                self._checked(f"{name}_scales", blocks),
            )
            require({x.dtype for x in parts} == {"U8"}, f"{self._name}: the blocks and scales of {name} are not bytes.")
            return Mxfp4Tensors(*parts)
        if self._architecture.plain(name) in self._tensors or not self._architecture.expert_parts:
            return self._checked(name, shape)
        names = self._architecture.expert_names(self._architecture.published(name), shape[0])
        return ExpertTensors([[self._checked(x, (shape[1] // len(own), shape[2])) for x in own] for own in names])

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors.get(self._architecture.plain(name))
        if tensor is None:
            raise UserError(f"{self._name} lacks the weight {name}.")
        require(
            tensor.shape == shape,
            f"{self._name}: {name} has the shape {tensor.shape}, but config.json implies {shape}.",
        )
        self._unread.discard(self._architecture.plain(name))
        return tensor
