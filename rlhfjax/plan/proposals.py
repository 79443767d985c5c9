"""A mesh, microbatch and remat policy for a run. Arithmetic gives a first guess, and the compiler has the last word."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax.numpy as jnp

from rlhfjax.errors import UserError, flag, require
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.mesh import mesh_sizes
from rlhfjax.parallel.split import split_devices
from rlhfjax.plan.chips import Chip
from rlhfjax.plan.measure import Plan, crowded_phases
from rlhfjax.plan.needs import Rows
from rlhfjax.plan.programs import Outline
from rlhfjax.plan.shapes import bytes_per_chip
from rlhfjax.recipes.loading import network_of
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.reports.console import say

KEPT_WIDTHS = {None: 17, "projections": 5, "attention": 3, "full": 1}
"""By remat policy, fastest first: about how many hidden states' worth a layer keeps of each token."""
STATE_SHARE, DECODING_SHARE, ACTIVATION_SHARE = 0.4, 0.5, 0.3
"""Of a chip's memory, for the first guess."""
MOST_TRIES = 8
PROPOSED = ("mesh", "microbatch_size", "remat_policy", "sampler_devices")


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


class Proposer:
    """What the settings already give stays as it is."""

    def __init__(self, s: Any, devices: Sequence[Any], capacity: int, chip: Chip) -> None:
        devices = devices[: len(devices) - (getattr(s, "sampler_devices", None) or 0)]  # as many as train
        self._given, self._devices, self._capacity, self._chip = s, devices, capacity, chip
        s.check_devices(len(devices), 1)
        run = Outline(s, make_mesh("fsdp=1", devices))
        self._counts, self._state_bytes = run.counts["model"], bytes_per_chip((run.state, run.frozen))
        if isinstance(s, OnlineSettings):
            self._row_tokens = s.prompt_limit + s.max_new_tokens
        else:
            sequences = 2 if getattr(run.recipe, "has_pairs", False) else 1
            self._row_tokens = sequences * s.longest_sequence(network_of(run.models, "model").max_positions)

    def propose(self, plan_of: Callable[[Any], Plan]) -> tuple[Any, Plan]:
        """The first settings that fit, or else the last that were tried."""
        meshes = self._meshes()
        tried = self._first_on(meshes[0])
        for _ in range(MOST_TRIES):
            s, plan = tried, plan_of(tried)
            say(f"{as_flags(s)}: {'fits' if plan['fits'] else 'does not fit'}.")
            if plan["fits"] or (tried := self._next(s, plan, meshes)) is None:
                break
        return s, plan

    def _sizes(self, mesh: str) -> dict[str, int]:
        return {"expert": 1} | mesh_sizes(mesh, len(self._devices))

    def _meshes(self) -> list[str]:
        """Those that should hold the run, from the least communication to the most."""
        if self._given.mesh:
            return [self._given.mesh]
        meshes = [
            ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1 or axis == "fsdp")
            for sizes in self._factorings()
        ]
        meshes = [mesh for mesh in meshes if self._microbatches(mesh)]
        if samplers := getattr(self._given, "sampler_devices", None):
            meshes = [x for x in meshes if samplers % (self._sizes(x)["tensor"] * self._sizes(x)["expert"]) == 0]
        require(meshes, "No mesh can share this --microbatch-size and --minibatch-size. Leave them out.")
        return [mesh for mesh in meshes if self._should_hold(mesh)] or meshes[-1:]

    def _factorings(self) -> Iterator[dict[str, int]]:
        chips, router = len(self._devices), self._counts.router
        for tensor in (size for size in _divisors(chips) if self._counts.config.heads % size == 0):
            for expert in _divisors(chips // tensor):
                if (router.experts if router else 1) % expert == 0:
                    for fsdp in _divisors(chips // tensor // expert):
                        yield {"fsdp": fsdp, "expert": expert, "tensor": tensor}

    def _should_hold(self, mesh: str) -> bool:
        s, sizes = self._given, self._sizes(mesh)
        if self._state_bytes * sizes["data"] / len(self._devices) > STATE_SHARE * self._capacity:
            return False
        if not isinstance(s, OnlineSettings):
            return True
        rows = Rows(min(s.rollout_slots or s.batch_size, s.batch_size), s.prompt_limit, s.max_new_tokens)
        needs = self._counts.decode(rows._replace(group=s.responses_per_prompt), make_mesh(mesh, self._devices))
        weights = self._counts.gathered_size(sizes["expert"]) * jnp.dtype(s.dtype).itemsize / sizes["tensor"]
        return weights + needs.cache_bytes <= DECODING_SHARE * self._capacity

    def _shards(self, mesh: str) -> int:
        return len(self._devices) // self._sizes(mesh)["tensor"]

    def _microbatches(self, mesh: str) -> list[int]:
        """Smallest first."""
        s = self._given
        sizes = [s.microbatch_size] if s.microbatch_size else _divisors(getattr(s, "minibatch_size", 0) or s.batch_size)
        shared = (getattr(s, "rollout_slots", 0) or 0) % self._shards(mesh) == 0
        return [size for size in sizes if shared and size % self._shards(mesh) == 0]

    def _policies(self) -> list[Any]:
        s = self._given
        return [s.remat_policy or "full"] if s.remat or s.remat_policy else list(KEPT_WIDTHS)

    def _first_on(self, mesh: str) -> Any:
        """A shard gets enough tokens that a layer's products last as long as gathering its weights, and no more."""
        enough = self._chip.flops / (2 * self._chip.link_bandwidth) * self._shards(mesh) / self._row_tokens
        sizes, config = self._microbatches(mesh), self._counts.config
        rows = next((size for size in sizes if size >= enough), sizes[-1])
        hidden = rows * self._row_tokens * config.hidden_size * jnp.dtype(config.dtype).itemsize / len(self._devices)
        budget, policies = ACTIVATION_SHARE * self._capacity / (hidden * len(self._counts.kinds)), self._policies()
        policy = next((name for name in policies if KEPT_WIDTHS[name] <= budget), policies[-1])
        return dataclasses.replace(self._given, mesh=mesh, microbatch_size=rows, remat_policy=policy)

    def _next(self, s: Any, plan: Plan, meshes: list[str]) -> Any:
        """A crowded step keeps fewer activations. What is crowded otherwise, or still, needs another mesh."""
        crowded = crowded_phases(plan)
        if crowded == {"step"}:
            policies = self._policies()
            if later := policies[policies.index(s.remat_policy) + 1 :]:
                is_near = plan["peak_bytes"] < 1.25 * self._capacity
                return dataclasses.replace(s, remat_policy=later[0] if is_near else later[-1])
            if smaller := [size for size in self._microbatches(s.mesh) if size < s.microbatch_size]:
                return dataclasses.replace(s, microbatch_size=smaller[-1])
        now = self._sizes(s.mesh)
        for mesh in meshes[meshes.index(s.mesh) + 1 :]:
            sizes = self._sizes(mesh)
            splits_more = sizes["tensor"] * sizes["expert"] > now["tensor"] * now["expert"]
            if sizes["data"] < now["data"] or (splits_more and sizes["data"] == now["data"]):
                return self._first_on(mesh)
        return None


def propose(
    s: Any, devices: Sequence[Any], capacity: int, chip: Chip, plan_of: Callable[[Any], Plan]
) -> tuple[Any, Plan]:
    """With --max-staleness it also tries to give the sampler devices of its own, and keeps the faster."""
    shared, plan = Proposer(s, devices, capacity, chip).propose(plan_of)
    if not (plan["fits"] and getattr(s, "max_staleness", 0)) or s.sampler_devices:
        return shared, plan
    seconds, count = plan["estimates"]["step_seconds"], len(devices)
    sampling = plan["estimates"]["rollout_seconds"]

    def slower_side(samplers: int) -> float:
        """If each side's time fell in proportion to its devices."""
        return float(max(sampling / samplers, (seconds - sampling) / (count - samplers)))

    for samplers in sorted(range(1, count), key=slower_side):
        with suppress(UserError):  # the batch, the hosts or a given mesh cannot be shared so
            split_devices(s.mesh, devices, samplers)
            apart = dataclasses.replace(s, sampler_devices=samplers)
            apart, own = Proposer(apart, devices, capacity, chip).propose(plan_of)
            return (apart, own) if own["fits"] and own["estimates"]["step_seconds"] < seconds else (shared, plan)
    return shared, plan


def as_flags(s: Any) -> str:
    return " ".join(f"{flag(name)} {value}" for name in PROPOSED if (value := getattr(s, name, None)))
