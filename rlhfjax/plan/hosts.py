"""What a run needs of its hosts' disks and memory, by arithmetic on shapes."""

import math
from typing import Any

import jax

from rlhfjax.hub.export import SHARD_BYTES
from rlhfjax.hub.source import Source
from rlhfjax.plan.chips import CHIPS, GPUS_PER_HOST
from rlhfjax.plan.programs import Programs
from rlhfjax.plan.shapes import bytes_per_chip
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.storage.locations import is_address

CHIPS_PER_HOST, MOST_CHIPS_ON_ONE_HOST = 4, {"v5e": 8, "v6e": 8}
USABLE_BOOT_DISK = 80 * 2**30
"""Of a TPU VM's 100 GiB, beside the system and the packages."""


def host_needs(s: RunSettings, programs: Programs, chip: str, chips: int, table_bytes: int) -> dict[str, Any]:
    own_chips = chips if chips <= MOST_CHIPS_ON_ONE_HOST.get(chip, CHIPS_PER_HOST) else CHIPS_PER_HOST
    is_gpu = chip in CHIPS and CHIPS[chip].is_gpu
    own_chips = min(chips, GPUS_PER_HOST) if is_gpu else own_chips
    state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(programs.resident["state"]))
    trained = [programs.models[str(name)] for name in (s.model, getattr(s, "critic", None)) if name]
    export = 4 * sum(counts.parameters for counts in trained)
    stored = {
        "checkpoints": state * (s.keep_checkpoints + bool(s.keep_best) + 1),  # one more while it is written
        "exports": export + (4 * trained[0].parameters if s.keep_best else 0),
    }
    disk = {"downloaded models": _download_bytes(programs), "tokenised data": table_bytes}
    memory = {
        # A host holds its parts of a weight twice: layer by layer, and stacked.
        "loading": 2 * max(_largest_part(programs.resident[name], own_chips) for name in programs.resident),
        "saving a checkpoint": min(state, own_chips * bytes_per_chip(programs.resident["state"])),
        # A shard is closed once it passes its size, and is held as arrays and as a file's bytes.
        "exporting": 2 * min(export, SHARD_BYTES + 4 * max(counts.largest_tensor for counts in trained)),
    }
    return {
        "count": math.ceil(chips / own_chips),
        "disk_bytes": disk,
        "memory_bytes": memory,
        "out_bytes": stored,
        "out_is_bucket": is_address(s.out),
        "fits_boot_disk": is_gpu or sum(disk.values()) <= USABLE_BOOT_DISK,  # GPU hosts have no usual size
    }


def _largest_part(shapes: Any, chips: int) -> int:
    return max((min(x.size * x.dtype.itemsize, chips * bytes_per_chip(x)) for x in jax.tree.leaves(shapes)), default=0)


def _download_bytes(programs: Programs) -> int:
    """Every host downloads a hub model whole. A folder is there already, and a bucket's weights are never stored."""
    sizes = {}
    for name, counts in programs.models.items():
        source = Source(name)
        if source.base.is_on_hub:
            sizes[source.base.name] = counts.parameters * source.stored_dtype.itemsize
    return sum(sizes.values())
