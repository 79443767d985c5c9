"""The training state on disk or in a bucket, through orbax."""

import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import keystr

from rlhfjax.algorithms import TrainState
from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, first_line, reading, require
from rlhfjax.parallel.digests import arrays_digest
from rlhfjax.recipes.best import Best
from rlhfjax.reports.logs import FORMAT
from rlhfjax.runs.migration import Config, open_run
from rlhfjax.storage.locations import Location, locate, names_in
from rlhfjax.user_code import CODE_SUFFIX

State = TypeVar("State", bound=TrainState)
IN_FLIGHT = "in_flight"


def named_arrays(state: Any) -> dict[str, Any]:
    """A flat dictionary, so that the format does not depend on the classes that hold the arrays."""
    return {keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(state)}


class _LatestUpTo:
    """An orbax preservation policy, which keeps the latest checkpoint up to each of `steps`."""

    def __init__(self) -> None:
        self.steps: list[int] = []

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {max((x.step for x in checkpoints if x.step <= step), default=None) for step in self.steps}
        return [x.step in kept for x in checkpoints]


class Checkpoints:
    """A checkpoint appears whole or not at all. Every host makes the same calls."""

    def __init__(self, address: str, keep: int, best: Best | None, digests: dict[str, str], state: TrainState) -> None:
        self._address, self._keep, self._best = address, keep, best
        self._digests = {name: digest for name, digest in digests.items() if not name.endswith(CODE_SUFFIX)}
        self._largest = max(leaf.nbytes for leaf in jax.tree.leaves(state))
        self._pending: Any = None
        self._sound = _LatestUpTo()

    @cached_property
    def _orbax(self) -> Any:
        # Imported late: it takes seconds, which a new run's first step should not wait for.
        from orbax.checkpoint import v1 as ocp

        context = ocp.Context()
        # Otherwise saving holds a second copy of the state, and is the run's peak of memory.
        context.array.saving.use_compression = False
        context.array.saving.storage_options.chunk_byte_size = 2**23
        context.memory.write_concurrent_bytes = max(2**27, self._largest + 1)
        if jax.default_backend() == "cpu":  # an accelerator's state is copied to the host whole, so that steps go on
            context.memory.transfer_concurrent_bytes = context.memory.write_concurrent_bytes
        policies = ocp.training.preservation_policies
        kept: list[Any] = [policies.LatestN(self._keep), self._sound]
        if self._best:
            kept.append(policies.BestN(get_metric_fn=self._merit, n=1))
        return ocp.training.Checkpointer(
            self._address,
            context=context,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
        )

    def _merit(self, metrics: dict[str, float] | None) -> float:
        assert self._best is not None
        value = (metrics or {}).get(self._best.metric)
        return -math.inf if value is None else self._best.sign * value

    def is_best_yet(self, metrics: dict[str, float]) -> bool:
        self.wait()
        return self._merit(metrics) > max((self._merit(x.metrics) for x in self._orbax.checkpoints), default=-math.inf)

    @property
    def best_step(self) -> int:
        return max(
            self._orbax.checkpoints, key=lambda checkpoint: (self._merit(checkpoint.metrics), checkpoint.step)
        ).step

    def latest_up_to(self, step: int) -> int:
        """0 if there is none. One host may ask alone."""
        saved = self._orbax.checkpoints if "_orbax" in vars(self) else ()
        return max((checkpoint.step for checkpoint in saved if checkpoint.step <= step), default=0)

    def save(
        self, state: TrainState, metrics: dict[str, float], sound_steps: list[int], in_flight: bytes | None = None
    ) -> None:
        """Returns once the state is off the devices. Writing goes on behind the next steps.

        The latest checkpoint up to each of `sound_steps` stays out of the rotation.
        """
        self.wait()
        self._sound.steps = sound_steps
        if self._orbax.latest is None or self._orbax.latest.step < int(state.step):
            arrays = named_arrays(state)
            label = {"rlhfjax_format": FORMAT, "digests": self._digests, "checksum": arrays_digest(arrays)}
            if in_flight:
                arrays[IN_FLIGHT] = np.frombuffer(in_flight, np.uint8)
                label[IN_FLIGHT] = {"bytes": len(in_flight), "checksum": zlib.crc32(in_flight)}
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            with _as_os_error():
                self._pending = self._orbax.save_async(int(state.step), arrays, metrics=finite, custom_metadata=label)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with _as_os_error():
                pending.result()

    def restore(self, like: State, step: int | None = None) -> tuple[State, bytes | None]:
        """`load_state` at `step` or the latest; `like` if there is none."""
        with _reading(self._address, " Move the newest away to resume from the one before."):
            if self._orbax.latest is None:
                return like, None
        place = f"{self._address}/{self._orbax.latest.step if step is None else step}"
        return load_state(place, like, self._digests, " Move it away to resume from the one before.")


def names_checkpoint(path: Location) -> bool:
    return path.parent.name == "checkpoints" and path.name.isdigit()


def find_run(name: str | Path, given_as: str = "") -> tuple[Location, Config, int | None]:
    """The run that `name` is or lies in, its config, and the step if one of its checkpoints was named."""
    path = locate(name)
    folder, step = (path.parent.parent, int(path.name)) if names_checkpoint(path) else (path, None)
    if config := open_run(folder):
        return folder, config, step
    raise UserError(f"{given_as}{name} is not a run folder. Name one that a training command had as --out.")


def saved_steps(run: Location) -> list[int]:
    """Of its whole checkpoints. A bucket cannot rename, so there orbax marks them."""
    folder = run / "checkpoints"
    with reading(folder):
        steps = (name for name in names_in(folder) if name.isdigit())
        return sorted(int(x) for x in steps if isinstance(run, Path) or (folder / x / "commit_success.txt").exists())


def find_checkpoint(run: Location, step: int | None) -> Location:
    """That step's, or the latest."""
    steps = saved_steps(run)
    require(steps, f"There is no checkpoint in {run}.")
    require(
        step in (None, *steps), f"There is no checkpoint {step} in {run}. The run has: {', '.join(map(str, steps))}."
    )
    return run / "checkpoints" / str(steps[-1] if step is None else step)


def load_state(
    checkpoint: "str | Location", like: State, digests: dict[str, str], remedy: str = ""
) -> tuple[State, bytes | None]:
    """The state, which takes the memory and devices of `like`, and any work that was in flight.

    It only reads, so the checkpoint's run may still be going.
    """
    from orbax.checkpoint import v1 as ocp

    arrays, place = named_arrays(like), _absolute(checkpoint)
    with _reading(place, remedy):
        label: Any = ocp.metadata(place).custom_metadata
        require(label["rlhfjax_format"] <= FORMAT, f"{place} was written by a newer rlhfjax. Upgrade to open it.")
        for name, digest in digests.items():
            require(label["digests"].get(name, digest) == digest, f"{place} is of a run with another --{name}.")
        held = label.get(IN_FLIGHT)
        others = {IN_FLIGHT: np.empty(held["bytes"], np.uint8)} if held else {}
        loaded = ocp.load(place, _shapes_in_place_of(arrays) | others)
        in_flight = loaded.pop(IN_FLIGHT).tobytes() if held else None
        if arrays_digest(loaded) != label["checksum"] or (in_flight and zlib.crc32(in_flight) != held["checksum"]):
            raise ValueError("its arrays do not match their checksum")
    return jax.tree.unflatten(jax.tree.structure(like), [loaded[name] for name in arrays]), in_flight


def load_part(checkpoint: Location, part: str, like: Params) -> Params:
    """The trained weights of "model" or "value_head", which take the memory and devices of `like`."""
    from orbax.checkpoint import v1 as ocp

    arrays, context = named_arrays({"params": {part: like}}), ocp.Context()
    context.pytree.loading.partial_load = True
    with _reading(checkpoint, ""), context:
        loaded = ocp.load(_absolute(checkpoint), _shapes_in_place_of(arrays))
    return jax.tree.unflatten(jax.tree.structure(like), [loaded[name] for name in arrays])


def _absolute(checkpoint: "str | Location") -> str:
    return str(checkpoint.absolute() if isinstance(checkpoint, Path) else checkpoint)


def _shapes_in_place_of(arrays: dict[str, Any]) -> dict[str, Any]:
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in arrays.items()}
    for array in arrays.values():
        array.delete()
    return shapes


@contextmanager
def _reading(place: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # orbax and tensorstore raise many kinds, plain Exception among them
        raise UserError(f"Cannot read the checkpoint {place}: {first_line(error)[:200]}.{remedy}") from error


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # how tensorstore reports a full disk
        code = re.search(r"os_error_code='(\d+)'", str(error))
        cause = os.strerror(int(code[1])) if code else first_line(error)[:200]
        raise OSError(f"a checkpoint failed ({cause})") from error
