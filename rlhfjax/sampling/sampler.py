"""The sampler as runs hold it: its compiled programs, its weights, and a schedule for each batch of requests."""

from jax.sharding import Mesh

from rlhfjax.core.protocols import Policy
from rlhfjax.parallel.split import copied_to
from rlhfjax.sampling.lanes import Request
from rlhfjax.sampling.programs import SlotPrograms
from rlhfjax.sampling.scheduler import Schedule
from rlhfjax.sampling.settings import Sampling, check_fits
from rlhfjax.sampling.slots import Capacity, SlotFunctions, Weights
from rlhfjax.sampling.trajectories import Trajectory
from rlhfjax.sampling.waiting import Steps, to_the_end


class Sampler:
    def __init__(
        self,
        policy: Policy,
        sampling: Sampling,
        mesh: Mesh | None = None,
        slots: int | None = None,
        swap_bytes: int = 2**32,
        *,
        weights_mesh: Mesh | None = None,
        pause_after: int | None = None,
        top_tokens: int = 0,
    ) -> None:
        """At most `slots` sequences decode at once, on all devices. Waiting ones may fill `swap_bytes` of a host.

        The weights are given on `weights_mesh`, if that is not `mesh`. See `steps` for `pause_after`.
        """
        self.policy, self.sampling, self.swap_bytes, self.pause_after = policy, sampling, swap_bytes, pause_after
        functions, self._mesh = SlotFunctions(policy, sampling, rows_wait=True, top_tokens=top_tokens), mesh
        self.programs, self.top_tokens = SlotPrograms(functions, mesh), top_tokens
        self.preparing = self.programs if weights_mesh is None else SlotPrograms(functions, weights_mesh)
        self._slots_per_lane = slots and max(slots // self.programs.lanes, 1)

    def sample(self, weights: Weights, requests: list[Request], width: int, group: int = 1) -> list[Trajectory]:
        """A trajectory for each of this host's requests. Every host calls it with as many, and with the same sizes.

        Prompts are padded to `width`. If each stands in `group` adjacent requests, a lane computes it once.
        """
        return to_the_end(self.steps(self.prepared(weights), [[*requests]], width, group))

    def prepared(self, weights: Weights) -> Weights:
        """In the compute type, and on the sampler's devices."""
        ready = self.preparing.for_decoding(weights)
        return ready if self.preparing is self.programs or self._mesh is None else copied_to(ready, self._mesh)

    def steps(
        self,
        prepared: Weights,
        batches: list[list[Request | None]],
        width: int,
        group: int,
        version: int = 0,
        pauses: bool = False,
    ) -> Steps[list[Trajectory]]:
        """As `sample`, for batches of one size, with a trajectory for each request that is not None.

        If it `pauses`, a sequence that has sampled `pause_after` tokens comes back unfinished.
        """
        check_fits(self.policy, self.sampling, width)
        return Schedule(self, prepared, batches, width, group, version, pauses).steps()

    def capacity(self, rows: int, group: int, width: int) -> Capacity:
        """Of a lane with that many rows of a batch. Paused sequences bring more prompts than a new batch has."""
        slots = min(self._slots_per_lane or rows, rows)
        capacity = Capacity.of(2 * rows if self.pause_after else rows, group, slots, width)
        return capacity._replace(prefilled=min(capacity.prefilled, rows // group))
