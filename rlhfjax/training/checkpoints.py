"""The training state on disk, through orbax."""

from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.tree_util import keystr

from rlhfjax.algorithms import TrainState
from rlhfjax.errors import UserError, first_line

State = TypeVar("State", bound=TrainState)
KEPT = 2


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """A flat dictionary, so that the format does not depend on the classes that hold the arrays."""
    return {keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(state)}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def _open(self, state: TrainState) -> Any:
        # Imported late: it takes seconds, which a run that stops at a mistake should not wait for.
        from orbax.checkpoint import v1 as ocp

        largest = max(leaf.nbytes for leaf in jax.tree.leaves(state))
        context = ocp.Context()
        # Otherwise saving holds a second copy of the state, and is the run's peak of memory.
        context.array.saving.use_compression = False
        context.array.saving.storage_options.chunk_byte_size = 2**23
        context.memory.write_concurrent_bytes = context.memory.transfer_concurrent_bytes = max(2**27, largest + 1)
        policy = ocp.training.preservation_policies.LatestN(KEPT)
        return ocp.training.Checkpointer(
            self._folder, context=context, preservation_policy=policy, cleanup_tmp_directories=True
        )

    def save(self, state: TrainState) -> None:
        """A checkpoint appears whole or not at all."""
        try:
            with self._open(state) as checkpointer:
                if checkpointer.latest is None or checkpointer.latest.step < int(state.step):
                    checkpointer.save(int(state.step), _named_arrays(state), force=True)
        except ValueError as error:  # how tensorstore reports a full disk
            raise OSError(first_line(error)[:200]) from error

    def restore(self, fresh: State) -> State:
        """The latest state, which takes over the memory and the devices of `fresh`; or `fresh` if there is none."""
        if not self._folder.exists():
            return fresh
        with self._open(fresh) as checkpointer:
            if checkpointer.latest is None:
                return fresh
            arrays = _named_arrays(fresh)
            wanted = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in arrays.items()}
            for array in arrays.values():
                array.delete()
            try:
                loaded = checkpointer.load(checkpointer.latest, wanted)
            except Exception as error:  # orbax and tensorstore raise many kinds, plain Exception among them
                raise UserError(
                    f"Cannot read the checkpoint {self._folder / str(checkpointer.latest.step)}: "
                    f"{first_line(error)[:200]}. Move it away to resume from the one before."
                ) from error
        return jax.tree.unflatten(jax.tree.structure(fresh), [loaded[name] for name in arrays])
