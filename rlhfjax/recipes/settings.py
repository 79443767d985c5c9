"""What every training run is told, in sections. Each field is also a command-line flag."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import Source
from rlhfjax.errors import require, require_between, require_not_negative, require_positive
from rlhfjax.parallel.batch_axis import check_split
from rlhfjax.parallel.hosts import HostOptions
from rlhfjax.recipes.best import Best
from rlhfjax.recipes.loading import ModelOptions
from rlhfjax.recipes.optimizer import OptimizerOptions


@dataclass(frozen=True, kw_only=True)
class _Locations:
    model: str | Path
    """A hub name, a model's folder, a run folder, one of its checkpoints, or a PEFT adapter to go on training."""
    data: Source
    """A JSONL, JSON, CSV, TSV, Parquet or text file, compressed or not; a hub name, with an optional :split; or
    reasoning-gym:NAME."""
    out: str | Path
    """The run folder, or a gs:// address. The same command resumes the run in it."""
    eval_data: Source | None = None
    """Held-out data, evaluated before the first step and after the last."""
    branch_from: str | Path | None = None
    """Another run to go on from, with its optimiser's state, its reference and its curves. On the command line, its
    settings are the defaults."""
    branch_step: int | None = None
    """With --branch-from: the checkpoint; none takes the latest, and 0 the run's start."""


@dataclass(frozen=True, kw_only=True)
class MonitoringOptions:
    """What a run saves and reports. None of it changes the weights."""

    checkpoint_every: int = 100
    """Steps between checkpoints. One is also saved at the end, on an error and on an interrupt."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints are kept."""
    keep_best: str | None = None
    """A metric, such as eval_loss or reward; or METRIC:min or METRIC:max. The checkpoint where it was best is kept too,
    and exported to best/."""
    eval_every: int | None = None
    """Also evaluate after every so many steps."""
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Trackers that the metrics are also sent to."""
    debug: bool = False
    """Check masks, token ids and finiteness inside each step. It is slower."""
    profile: bool = False
    """Write a JAX trace of this start's third step to profile/ in the run folder."""

    def __post_init__(self) -> None:
        require_positive(self, "checkpoint_every", "keep_checkpoints", "eval_every")

    @property
    def best_is_held_out(self) -> bool:
        return (self.keep_best or "").startswith("eval_")


@dataclass(frozen=True, kw_only=True)
class RunSettings(HostOptions, MonitoringOptions, DataOptions, ModelOptions, OptimizerOptions, _Locations):
    """The flat union of the sections that all commands share. A command's settings add its algorithm's config."""

    command: ClassVar[str]
    usual_rate: ClassVar[float]

    steps: int | None = None
    """The number of batches to train on. It overrides --epochs."""
    epochs: float = 1.0
    """Passes over the data."""
    batch_size: int = 16
    """Rows per step, over all devices."""
    seed: int = 0
    """Seeds the order of the rows, the samples and any new weights."""
    mesh: str | None = None
    """Shard the model over the axes fsdp, expert and tensor, as in fsdp=4,tensor=2; the data axis takes the other
    devices. With none, steps are pmapped."""
    deterministic: bool = False
    """On GPUs, use only deterministic kernels, which are slower, so that a resumed run equals an unbroken one."""

    def __post_init__(self) -> None:
        for kind in (MonitoringOptions, ModelOptions, OptimizerOptions):
            section(self, kind)
        require_positive(self, "steps", "epochs", "batch_size")
        require_between(self, 0, 2**32 - 1, "seed")
        require_not_negative(self, "branch_step")
        require(self.branch_from is not None or self.branch_step is None, "--branch-step needs --branch-from.")
        require(self.eval_data is not None or not self.eval_every, "--eval-every needs --eval-data.")
        require(
            self.eval_data is not None or not self.best_is_held_out, f"--keep-best {self.keep_best} needs --eval-data."
        )

    @classmethod
    def defaults_given(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that these other settings change, as a preset does."""
        return {}

    @classmethod
    def automatic_defaults(cls) -> dict[str, str]:
        """For --help: what the settings whose default is None come to."""
        return {
            "learning_rate": f"{cls.usual_rate:g}, or {10 * cls.usual_rate:g} with --lora-rank",
            "lora_alpha": "the rank, or that of the adapter which --model names",
            "lora_targets": "every matrix in the blocks",
            "adam_betas": "the optimiser's own: 0.9 0.999 for Adam",
            "adam_epsilon": "the optimiser's own: 1e-08 for Adam",
            "dtype": "bfloat16 on an accelerator that has it, and else float32",
            "microbatch_size": "as many as fit in memory",
        }

    @property
    def best(self) -> Best | None:
        return Best.of(self.keep_best, getattr(self, "reward_weights", ())) if self.keep_best else None

    @property
    def peak_rate(self) -> float:
        return self.usual_rate * (10 if self.lora_rank else 1) if self.learning_rate is None else self.learning_rate

    @property
    def optimizer_options(self) -> OptimizerOptions:
        return section(self, OptimizerOptions, learning_rate=None if self.has_own_rate else self.peak_rate)

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def parts_of_a_batch(self) -> dict[str, int | None]:
        """The nested sizes that a batch is cut into, largest first."""
        return {}

    def total_steps(self, rows: int) -> int:
        return self.steps or math.ceil(self.epochs * rows / self.batch_size)

    def check_devices(self, devices: int, row_shards: int) -> None:
        """Every device feeds an equal part of a batch. Its smaller parts need only be shared among shards of rows."""
        check_split(devices, batch=self.batch_size)
        check_split(row_shards, batch=self.batch_size, **self.parts_of_a_batch)
