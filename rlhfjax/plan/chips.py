"""The speeds of TPU chips and of the H100."""

from typing import Any, NamedTuple


class Chip(NamedTuple):
    """Peak FLOPs and HBM bandwidth are those of `pallas.tpu.get_tpu_info`, or of NVIDIA. The rest is assumed."""

    name: str
    flops: float
    """Per second, in bfloat16."""
    hbm_bandwidth: float
    """Bytes per second."""
    clock: float | None
    """The compiler's `estimated_cycles` per second: the rate at which the matrix units reach their peak.
    None for a GPU, whose compiler gives no cycles."""
    link_bandwidth: float
    """Bytes per second, in one direction of one link between chips. A GPU's NVLinks count as two such links."""

    @property
    def is_gpu(self) -> bool:
        return self.clock is None


CHIPS = {
    "v4": Chip("v4", flops=275e12, hbm_bandwidth=1230e9, clock=1.05e9, link_bandwidth=45e9),
    "v5e": Chip("v5e", flops=197e12, hbm_bandwidth=820e9, clock=1.5e9, link_bandwidth=45e9),
    "v5p": Chip("v5p", flops=459e12, hbm_bandwidth=2460e9, clock=1.75e9, link_bandwidth=90e9),
    "v6e": Chip("v6e", flops=920e12, hbm_bandwidth=1640e9, clock=1.75e9, link_bandwidth=90e9),
    "h100": Chip("h100", flops=989e12, hbm_bandwidth=3350e9, clock=None, link_bandwidth=225e9),
}
GPUS_PER_HOST = 8
H100_NAME = "NVIDIA H100 80GB HBM3"
_OTHER_NAMES = {"v5": "v5p", "v5 lite": "v5e", "v6 lite": "v6e", H100_NAME: "h100"}


def chip_of(device: Any) -> Chip | None:
    """None for a device whose speeds are unknown, such as a CPU."""
    name = device.device_kind.removeprefix("TPU ")
    return CHIPS.get(_OTHER_NAMES.get(name, name))
