"""An algorithm with its model, data and optimiser: what the host loop drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

from rlhfjax.algorithms import TrainState
from rlhfjax.algorithms.state import Metrics
from rlhfjax.data.sources import EVAL_SPLITS
from rlhfjax.data.table import Encoder, prepare
from rlhfjax.hub import Pretrained, export_adapter, export_model
from rlhfjax.models import init_lora
from rlhfjax.models.policy import Params
from rlhfjax.training.console import say
from rlhfjax.training.digests import arrays_digest
from rlhfjax.training.optimizer import make_optimizer, make_schedule
from rlhfjax.training.runtime import Devices
from rlhfjax.training.settings import RunSettings

Record = dict[str, Any]


class StepResult(NamedTuple):
    """Of a step that the devices may still be working on."""

    metrics: Metrics
    batch: dict[str, Any]
    """This host's part of what the step was given."""
    samples: Callable[[], list[Record]] = list


class Job(ABC):
    """Making one checks all that can be known before compiling, and writes nothing."""

    devices: Devices
    headline: tuple[str, ...]
    """The metrics beside the progress bar."""

    def __init__(self, settings: RunSettings, model: Pretrained[Any], params: Params, encoder: Encoder) -> None:
        self.settings, self.model, self._params = settings, model, params
        self.tables = {"train": prepare(settings.data, encoder, settings)}
        if settings.eval_data is not None:
            self.tables["eval"] = prepare(settings.eval_data, encoder, settings, EVAL_SPLITS)
        for table in self.tables.values():
            say(table.summary)
        self.steps = settings.total_steps(len(self.tables["train"]))
        self.digests = {"model": arrays_digest(params), "data": self.tables["train"].digest}
        # In float32. A byte of nf4 codes is two weights.
        self.export_bytes = sum(x.size * (8 if x.dtype == "uint8" else 4) for x in jax.tree.leaves(params))

    def build(self, make: Callable[..., Any], config: Any, updates_per_step: int = 1) -> None:
        self.schedule = make_schedule(self.settings, self.steps, updates_per_step)
        self.algorithm = self.devices.algorithm(
            make, self.model.network, self.optimizer(), config, debug=self.settings.debug
        )

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.settings, self.schedule)

    def fresh_state(self) -> TrainState:
        """Called once. The loaded weights then live on only where `frozen` needs them."""
        key, rank = jax.random.key(self.settings.seed), self.settings.lora_rank
        weights = (self.devices.place(init_lora(key, self._params, rank)), self._params) if rank else (self._params,)
        state, self.frozen = self.algorithm.init(key, *weights)
        del self._params
        return state

    def start(self, state: TrainState) -> None:  # noqa: B027
        """Called once, with the state that the run starts or resumes from."""

    @abstractmethod
    def prepare(self, step: int) -> Any:
        """That step's batch, made on the host alone."""

    @abstractmethod
    def step(self, state: Any, batch: Any, meanwhile: Callable[[], None]) -> tuple[Any, StepResult]:
        """Calls `meanwhile` once the devices have work. A user's error must come before `state` is donated."""

    @abstractmethod
    def evaluate(self, state: Any) -> Metrics: ...

    def self_check(self, line: Record) -> str | None:
        """What this process's first step shows of the set-up."""
        return None

    def exports(self, state: TrainState) -> dict[str, Callable[[Path], None]]:
        """What writes each folder of the result."""
        params, value_head = self.frozen.under(state.params["model"]), state.params.get("value_head")
        adapter = {"adapter": lambda folder: export_adapter(folder, self.model, params)}
        merged = {"model": lambda folder: export_model(folder, self.model, params, value_head)}
        return adapter | merged if self.settings.lora_rank else merged
