"""Choosing the microbatch and the slots so that a run's longest rows fit, by the compiler's account of its programs."""

import dataclasses
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rlhfjax.errors import require
from rlhfjax.learning.packing import MOST_TOKENS
from rlhfjax.parallel import make_mesh
from rlhfjax.parallel.devices import Devices
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.plan.lengths import with_width
from rlhfjax.plan.measure import compile_within, sized_with
from rlhfjax.plan.programs import make_programs
from rlhfjax.plan.shapes import bytes_per_chip
from rlhfjax.plan.turns import row_shards
from rlhfjax.recipes.loading import Models
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.reports.console import say
from rlhfjax.runs.machine import memory_remedies
from rlhfjax.runs.saved_models import without_checkpoints

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
WORKING_SHARE = {"cpu": 0.25, "gpu": 0.8, "tpu": 0.9}
"""Of the memory that the weights leave, for one program. A CPU's is shared, and what a program frees stays mapped."""
SIZE_OF_PHASE = {"rollout": "rollout_slots", "step": "microbatch_size"}


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(total, int(CGROUP_LIMIT.read_text()))
    return total


def swap_bytes() -> int:
    """For the caches of waiting episodes. The devices' memory bounds it, since several processes may share a host."""
    return min(_host_memory(), device_capacity() * jax.local_device_count()) // 4


def device_capacity() -> int:
    """The bytes of the run's smallest device. All of it counts, free or not, so that every start chooses alike."""
    stats = jax.local_devices()[0].memory_stats() or {}
    capacity = stats.get("bytes_limit") or _host_memory() // jax.local_device_count()
    return int(all_gather_hosts(np.array([capacity >> 10], np.int32)).min()) << 10


def sizes_that_fit(s: Any, models: Models, devices: Devices, lengths: np.ndarray) -> dict[str, int]:
    """Those of the two that were not given. `lengths` are of the prompts, or offline of the sequences."""
    is_online, capacity, longest = isinstance(s, OnlineSettings), device_capacity(), int(lengths.max())
    whole = {"microbatch_size": getattr(s, "minibatch_size", None) or s.batch_size}
    whole |= {"rollout_slots": s.batch_size} if is_online else {}
    chosen = {name: size for name, size in whole.items() if getattr(s, name) is None}
    width = longest + s.max_new_tokens if is_online else longest
    platform = jax.local_devices()[0].platform
    fewest_shards = min(map(row_shards, devices.split)) if devices.split else devices.row_shards
    if _generous_bound(s, models, fewest_shards, width, platform) < capacity / 2:
        return chosen

    say(f"Compiling for the longest rows, of {width:,} tokens, to see what fits in {capacity / 1e9:.1f} GB.")
    mesh = devices.mesh if devices.is_sharded else make_mesh("fsdp=1", jax.devices()[: devices.count])
    meshes: Any = devices.split or (mesh, None)
    planned = with_width(without_checkpoints(s), longest)
    for phase in ("rollout", "step") if is_online else ("step",):
        name = SIZE_OF_PHASE[phase]
        resident, working = _needs(dataclasses.replace(planned, **chosen), meshes, phase, capacity)
        budget = WORKING_SHARE[platform] * (capacity - resident)
        while working > budget > 0 and chosen.get(name, 0) > devices.row_shards:
            in_use = chosen[name]
            if is_online and phase == "step":  # a pack has a limit of its own
                in_use = min(in_use, devices.row_shards * math.ceil(MOST_TOKENS[platform] / width))
            most = max(in_use * (budget / working if working < math.inf else 0.5), devices.row_shards)
            sizes = range(devices.row_shards, int(most) + 1, devices.row_shards)
            chosen[name] = max(size for size in sizes if whole[name] % size == 0)
            resident, working = _needs(dataclasses.replace(planned, **chosen), meshes, phase, capacity)
        if resident + working > capacity and not is_online and (s.microbatch_size or 0) > devices.row_shards:
            # Offline rows are packed, so a given microbatch needs that much only if long rows meet in it.
            alone, usual = dataclasses.replace(planned, microbatch_size=devices.row_shards), int(np.median(lengths))
            working = max(_needs(x, meshes, phase, capacity)[1] for x in (alone, with_width(planned, usual)))
        more = f"{working / 1e9:.1f} GB more" if working < math.inf else "more than the rest"
        require(
            resident + working <= capacity,
            f"This run does not fit in the {capacity / 1e9:.1f} GB of a device. Its weights, optimiser and batch take "
            f"{resident / 1e9:.1f} GB, and the {phase} on its longest rows, of {width:,} tokens, {more}. "
            + memory_remedies(s, chosen),
        )
    return chosen


def _needs(s: Any, meshes: tuple[Mesh, Mesh | None], phase: str, capacity: int) -> tuple[int, float]:
    """The bytes that stay on a device, and the most that the phase adds: infinite if the compiler gives up."""
    programs = make_programs(s, *meshes)
    is_apart = programs.is_apart(phase)
    resident = programs.sampling_bytes["decoding weights"] if is_apart else bytes_per_chip(programs.resident)
    if resident >= capacity:
        return resident, math.inf
    names = [name for name in programs.phases if sized_with(name) == phase and programs.is_apart(name) == is_apart]
    compiled = [compile_within(programs, name) for name in names]
    return resident, max(math.inf if text is None else working - resident * is_apart for text, working in compiled)


def _generous_bound(s: Any, models: Models, shards: int, width: int, platform: str) -> int:
    """Bytes on one device, far above the truth. It spares a small run the compiling."""
    rows, total = s.batch_size // shards, 0
    is_online = isinstance(s, OnlineSettings)
    tokens = min(rows * width, max(MOST_TOKENS[platform], width)) if is_online else 2 * rows * width
    for model, weights in models.values():
        config, count = model.config.get_text_config(), sum(x.size for x in jax.tree.leaves(weights))
        count *= 2 if s.quantize == "nf4" else 1
        activations = (
            16 * count // config.hidden_size + 32 * config.num_hidden_layers * config.num_attention_heads * width
        )
        cached = 16 * config.num_hidden_layers * config.hidden_size + config.vocab_size // 8
        total += 32 * count + tokens * activations + (s.rounds_at_once * rows * width * cached if is_online else 0)
    return total
