"""From a checkpoint's tensors to our tree of weights, one tensor in memory at a time."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.errors import UserError, require
from rlhfjax.hub.architectures import Architecture
from rlhfjax.hub.files import Tensor
from rlhfjax.models.lora import Path, in_blocks
from rlhfjax.models.quantization import quantize

Storage = Literal["float32", "checkpoint", "int8", "nf4"]
NARROW_TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16}


class WeightReader:
    def __init__(self, name: str, architecture: Architecture, tensors: dict[str, Tensor]) -> None:
        self._name, self._architecture = name, architecture
        self._tensors = {architecture.plain(name): tensor for name, tensor in tensors.items()}
        self._unread = set(self._tensors)

    def find(self, path: Path) -> Tensor | None:
        """A weight outside the blocks."""
        return self._tensors.get(self._architecture.plain(self._architecture.tensor_names(path, ())[0]))

    def has_own_output(self) -> bool:
        """Whatever its config says, transformers unties a checkpoint that holds two different matrices."""
        tokens, output = (self.find((module, "embedding")) for module in ("tokens", "output"))
        return tokens is not None and output is not None and not np.array_equal(tokens.read(), output.read())

    def read(self, path: Path, shape: tuple[int, ...], storage: Storage) -> dict[Path, jax.Array]:
        """The weight at `path`, or the arrays that stand for it."""
        stacked, transposed = self._architecture.is_stacked(path), self._architecture.is_transposed(path)
        one = shape[stacked:][:: -1 if transposed else 1]
        tensors = [self._checked(name, one) for name in self._architecture.tensor_names(path, shape)]
        storage = storage if in_blocks(path) and path[-1] == "kernel" else "float32"

        def stored(tensor: Tensor) -> dict[str, Any]:
            weight = tensor.read().T if transposed else tensor.read()
            if storage == "nf4" or storage == "int8":
                return quantize(weight, storage)
            dtype = NARROW_TYPES.get(tensor.dtype, np.float32) if storage == "checkpoint" else np.float32
            return {path[-1]: np.asarray(weight, dtype)}

        joined = jax.tree.map(lambda *x: jnp.asarray(np.stack(x) if stacked else x[0]), *map(stored, tensors))
        return {(*path[:-1], leaf): array for leaf, array in joined.items()}

    def check_all_read(self) -> None:
        """A block's tensor that our network has no place for would change the model unseen."""
        prefixes = tuple(self._architecture.plain(f"{blocks.prefix}.") for blocks in self._architecture.blocks.values())
        for name in sorted(self._unread):
            require(
                not name.startswith(prefixes) or name.endswith(self._architecture.unused),
                f"{self._name} holds {name}: it has more layers than config.json says, or an unsupported part.",
            )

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
