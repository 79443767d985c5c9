"""A recipe with its models, data and optimiser: what the host loop drives."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from rlhfjax.algorithms import TrainState
from rlhfjax.core.protocols import Classifier, Params
from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import EVAL_SPLITS
from rlhfjax.data.tokenizing.table import Encoder, prepare
from rlhfjax.errors import flag
from rlhfjax.hub import Pretrained, export_adapter, export_model
from rlhfjax.learning.state import Metrics
from rlhfjax.models import init_lora, place_weights
from rlhfjax.models.lora import overlay
from rlhfjax.parallel.devices import Devices, default_dtype
from rlhfjax.parallel.digests import arrays_digest
from rlhfjax.plan.lengths import token_counts
from rlhfjax.recipes.defaults import ending_turns, uses_chat
from rlhfjax.recipes.loading import ModelOptions, Models, check_one_vocabulary, checkpoint_loader, init_arguments
from rlhfjax.recipes.optimizer import make_optimizer, make_schedule
from rlhfjax.recipes.recipe import Recipe, with_functions
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.reports.console import say
from rlhfjax.runs.machine import describe
from rlhfjax.runs.memory import sizes_that_fit
from rlhfjax.runs.saved_models import with_checkpoints
from rlhfjax.user_code import CODE_SUFFIX

Record = dict[str, Any]


class Stopwatch:
    """Where a step's time goes."""

    def __init__(self, begin: Callable[[str], None] = lambda _: None) -> None:
        self.begin = begin
        """Tells the user what the step does next."""
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, phase: str, results: Any = None) -> None:
        """Waits for the `results`, and adds the time since the last lap to that phase."""
        jax.block_until_ready(results)
        now, name = time.perf_counter(), f"{phase}_seconds"
        self.seconds[name], self._last = self.seconds.get(name, 0.0) + now - self._last, now


class StepResult(NamedTuple):
    """What a step gives back, while the devices may still be working on it."""

    metrics: Metrics
    batch: dict[str, Any]
    """This host's part of what the step was given."""
    samples: Callable[[], list[Record]] = list


class Job(ABC):
    """Making one checks all that can be known before compiling, and writes nothing."""

    def __init__(self, recipe: Recipe, settings: RunSettings) -> None:
        self.recipe, (self.settings, self.digests) = recipe, with_functions(settings)
        self.devices = Devices(settings.mesh, getattr(settings, "sampler_devices", None))
        settings.check_devices(self.devices.count, self.devices.row_shards)
        self.chosen: Record = {}
        """The settings that were left open, as the model, the data and the devices decide them."""
        self.choose(dtype=default_dtype(jax.local_devices()[0]))
        loader = checkpoint_loader(section(self.settings, ModelOptions), self.devices.mesh, settings.seed)
        say(describe(self.devices))
        self.models = recipe.load(settings, with_checkpoints(loader, self.devices.mesh))
        check_one_vocabulary(self.models)
        self.model = self.models["model"][0]
        self.digests |= {role: arrays_digest(weights) for role, (_, weights) in self.models.items()}
        # A student stops where its teacher would.
        self._ends = self.models["reference"][0].eos_tokens if getattr(settings, "distils", False) else ()
        self.choose(chat=uses_chat(settings, self.model.tokenizer, (*self.model.eos_tokens, *self._ends)))
        self._loaded, self.model = self.model, ending_turns(self.model, settings, self._ends)
        self.models["model"] = self.model, self.models["model"][1]

    @property
    def loaded_models(self) -> Models:
        return self.models | {"model": (self._loaded, self.models["model"][1])}

    @property
    def exported_model(self) -> Pretrained[Any]:
        """A model that was trained on conversations leaves as a chat model."""
        return self.model if self.tables["train"].has_conversations or self._ends else self._loaded

    def choose(self, **values: Any) -> None:
        self.chosen |= {name: value for name, value in values.items() if getattr(self.settings, name) is None}
        self.settings = dataclasses.replace(self.settings, **self.chosen)

    def fit_to_memory(self) -> None:
        lengths = np.concatenate([token_counts(table) for table in self.tables.values()])
        self.choose(**sizes_that_fit(self.settings, self.models, self.devices, lengths))
        spelled = {True: "--chat", False: "--no-chat"}
        flags = (spelled[x] if name == "chat" else f"{flag(name)} {x}" for name, x in self.chosen.items())
        if self.chosen:
            say(f"Chosen for this model, data and machine: {' '.join(flags)}")

    def read_data(self, encoder: Encoder) -> None:
        s, options = self.settings, section(self.settings, DataOptions)
        self.tables = {"train": prepare(s.data, encoder, options)}
        if s.eval_data is not None:
            self.tables["eval"] = prepare(s.eval_data, encoder, options, EVAL_SPLITS)
        for table in self.tables.values():
            say(table.summary)
        self.steps, self.digests["data"] = s.total_steps(len(self.tables["train"])), self.tables["train"].digest

    def make_algorithm(self, s: RunSettings) -> None:
        self.schedule = make_schedule(s.optimizer_options, self.steps, s.updates_per_step)
        make = partial(self.recipe.algorithm, s, self.models, make_optimizer(s.optimizer_options, self.schedule))
        self.algorithm = self.devices.algorithm(make, debug=s.debug)

    def fresh_state(self) -> TrainState:
        """Called once. The loaded weights then live on only where `frozen` needs them."""
        key, rank, mesh = jax.random.key(self.settings.seed), self.settings.lora_rank, self.devices.mesh

        def new_adapter(base: Params) -> Params:
            adapter = init_lora(key, base, rank, **self.settings.lora_options(*self.models["model"]))
            return adapter if mesh is None else place_weights(adapter, mesh)

        state, self.frozen = self.algorithm.init(key, **init_arguments(self.models, new_adapter if rank else None))
        self.models = {role: (model, None) for role, (model, _) in self.models.items()}
        # Committed to its device, as a restored state is. Otherwise a resumed run would compile every program anew.
        return jax.device_put(state, state.step.sharding) if mesh is None else state

    def start(self, state: Any, in_flight: bytes | None) -> None:  # noqa: B027
        """Called once, with what the run starts or resumes from."""

    def in_flight(self) -> bytes | None:
        """The work for later steps, which a checkpoint must hold beside the state."""
        return None

    def close(self) -> None:  # noqa: B027
        """Ends what the user's code has started."""

    @abstractmethod
    def prepare(self, step: int) -> Any:
        """That step's batch, made on the host alone."""

    @abstractmethod
    def step(self, state: Any, batch: Any, meanwhile: Callable[[], None], watch: Stopwatch) -> tuple[Any, StepResult]:
        """Calls `meanwhile` once the devices have work. A user's error must come before `state` is donated.

        Times the phases that come before the update.
        """

    @abstractmethod
    def tokens(self, line: Record) -> float:
        """Those that a step's speed is counted in."""

    @abstractmethod
    def evaluate(self, state: Any) -> Metrics: ...

    def evaluation_conditions(self) -> Record:
        """What may change when a run resumes, and would then change its held-out metrics."""
        code = {name: digest for name, digest in self.digests.items() if name.endswith(CODE_SUFFIX)}
        return {"data": self.tables["eval"].digest} | code

    def self_check(self, line: Record) -> str | None:
        return self.recipe.self_check(self.settings, line)

    def exports(self, state: TrainState) -> dict[str, Callable[[str], None]]:
        """What writes each folder of the result. The value head lies beside the network that it reads."""
        params, value_head = self.frozen.under(state.params["model"]), state.params.get("value_head")
        writers: dict[str, Callable[[str], None]] = {}
        model = self.exported_model
        if self.settings.lora_rank:
            writers["adapter"] = partial(export_adapter, model=model, params=params, alpha=self.settings.lora_alpha)
        if "critic" in state.params:
            critic, weights = self.models["critic"][0], overlay(self.frozen.critic_base, state.params["critic"])
            if isinstance(critic.network, Classifier):
                weights = weights | {"score": {"kernel": value_head["kernel"][:, None]}}
            writers["critic"] = partial(export_model, model=critic, params=weights, value_head=value_head)
            value_head = None
        return writers | {"model": partial(export_model, model=model, params=params, value_head=value_head)}
