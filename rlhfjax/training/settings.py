"""What every training run is told. Each field is also a command-line flag."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from rlhfjax.algorithms.update import UpdateConfig
from rlhfjax.data.columns import DataOptions
from rlhfjax.data.sources import Source
from rlhfjax.errors import require, require_between, require_not_negative, require_positive
from rlhfjax.models.layers import RematPolicy
from rlhfjax.models.quantization import Quantization
from rlhfjax.training.hosts import HostOptions


@dataclass(frozen=True, kw_only=True)
class _Places:
    """A class of their own, so that they come first in --help."""

    model: str | Path
    """A hub name, a model's folder, a run folder or a PEFT adapter, which then trains on."""
    data: Source
    """A JSONL, JSON, CSV, TSV, Parquet or text file, gzipped or not; or a hub name, with an optional :split."""
    out: str | Path
    """The run folder, or a gs:// address. The same command resumes the run in it."""
    eval_data: Source | None = None
    """Held-out data, evaluated after the last step."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(HostOptions, DataOptions, UpdateConfig, _Places):
    command: ClassVar[str]
    usual_rate: ClassVar[float]

    steps: int | None = None
    """Batches to train on. Overrides --epochs."""
    epochs: float = 1.0
    """Passes over the data."""
    batch_size: int = 16
    """Rows a step, over all devices."""

    learning_rate: float | None = None
    """The peak rate; none takes the algorithm's own, times 10 with LoRA."""
    optimizer: str = "adam"
    """An optax optimiser, such as adam, adamw, adafactor, lion or sgd."""
    weight_decay: float = 0.0
    """For optimisers that have it."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to 0 over the run."""
    warmup_steps: int = 0
    """Steps over which the rate rises to its peak."""

    lora_rank: int = 0
    """Train low-rank adapters of this rank, and not the weights themselves; 0 trains the weights."""
    quantize: Quantization | None = None
    """With LoRA, hold the matrices under the adapter in 4 or 8 bits."""
    seed: int = 0
    """Decides the order of the rows, the samples and any new weights."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the matrix products. Weights and logits stay float32."""
    remat: bool = False
    """Save memory by computing each block again in the backward pass."""
    remat_policy: RematPolicy | None = None
    """What --remat keeps of each block, and so need not compute again: nothing, attention's output, or all of
    attention's projections too. It switches --remat on."""
    mesh: str | None = None
    """Shard the model, as in fsdp=4,tensor=2; data takes the devices that remain. With none, steps are pmapped."""
    checkpoint_every: int = 100
    """Steps between checkpoints. One is also saved at the end, on an error and on an interrupt."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints stay."""
    keep_best: str | None = None
    """A metric, such as eval_loss or reward: the checkpoint where it was best stays too, and is exported to best/."""
    eval_every: int | None = None
    """Also evaluate after every so many steps."""
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics there."""
    debug: bool = False
    """Check masks, token ids and finiteness inside each step. Slower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "steps", "epochs", "batch_size", "checkpoint_every", "keep_checkpoints", "eval_every")
        require_not_negative(self, "learning_rate", "weight_decay", "warmup_steps", "lora_rank")
        require_between(self, 0, 2**32 - 1, "seed")
        require(self.dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {self.dtype!r}.")
        require(self.quantize in (None, "nf4", "int8"), f"--quantize must be nf4 or int8, not {self.quantize!r}.")
        require(self.schedule in ("constant", "linear", "cosine"), "--schedule must be constant, linear or cosine.")
        require(self.eval_data is not None or not self.eval_every, "--eval-every needs --eval-data.")
        require(
            self.eval_data is not None or not self.best_is_held_out, f"--keep-best {self.keep_best} needs --eval-data."
        )

    @property
    def best_is_held_out(self) -> bool:
        return (self.keep_best or "").startswith("eval_")

    @property
    def peak_rate(self) -> float:
        return self.usual_rate * (10 if self.lora_rank else 1) if self.learning_rate is None else self.learning_rate

    def total_steps(self, rows: int) -> int:
        return self.steps or math.ceil(self.epochs * rows / self.batch_size)
