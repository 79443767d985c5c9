"""A model by any of its names: a hub name, a folder, an adapter, a run folder, or one of a run's checkpoints."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from rlhfjax.core.protocols import Params
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.errors import UserError, flag, require
from rlhfjax.hub import Pretrained, load_classifier
from rlhfjax.hub.source import Source
from rlhfjax.hub.weights import Storage
from rlhfjax.models import init_lora, place_weights
from rlhfjax.models.lora import HEAD_MODULES, overlay
from rlhfjax.models.quantization import Quantization
from rlhfjax.parallel.digests import arrays_digest
from rlhfjax.recipes.defaults import with_eos
from rlhfjax.recipes.loading import Loader, ModelOptions, load_for_text
from rlhfjax.recipes.recipe import Settings
from rlhfjax.runs.checkpoints import find_checkpoint, load_part, names_checkpoint
from rlhfjax.runs.identity import earlier_settings
from rlhfjax.runs.migration import open_run
from rlhfjax.runs.starting_weights import ROLES, kept_copy
from rlhfjax.storage.locations import locate

Loaded = tuple[Pretrained[Any], Params]
Load = Callable[..., Loaded]
EXPORT_FIRST = "Write it out with `rlhfjax export`, and name that folder."


class SavedModel:
    """Making one checks the name, and reads no weights."""

    def __init__(self, name: str | Path) -> None:
        self.name, path = str(name), locate(name).absolute()
        of_checkpoint = open_run(path.parent.parent) if path.parent.name == "checkpoints" else None
        of_export = open_run(path.parent) if path.name in ("model", "best", "adapter") else None
        self.run = of_checkpoint or open_run(path) or of_export
        """The config.json of the run that trained it, if that is known."""
        self._folder = path.parent.parent if of_checkpoint else path.parent if of_export else path
        require(names_checkpoint(path) or not of_checkpoint, f"There is no checkpoint {name}: its name is its step.")
        self._checkpoint = find_checkpoint(path.parent.parent, int(path.name)) if of_checkpoint else None
        self.source: Source = self.start().source if self._checkpoint else Source(name)
        """Its config and tokenizer. A checkpoint has those of the model that its run started from."""

    def start(self) -> "SavedModel":
        """The model that its run started from."""
        try:
            name = self._settings["model"]
            return SavedModel(kept_copy(self._folder, "model", name) or name)
        except UserError as error:
            raise UserError(
                f"{self.name} needs the model that its run started from, but {error} A relative path in the run's "
                "config.json is read from the current folder."
            ) from error

    @property
    def is_checkpoint(self) -> bool:
        return self._checkpoint is not None

    @property
    def adapter(self) -> ModelOptions | None:
        """Its rank and alpha, and how its base is stored, if it is an adapter or a LoRA run's checkpoint."""
        if self._checkpoint:
            return self._options if self._options.lora_rank else None
        held = self.source.adapter
        return ModelOptions(lora_rank=held.rank, lora_alpha=held.alpha, quantize=held.quantize) if held else None

    @property
    def is_classifier(self) -> bool:
        if self.run:
            return bool(self.run["command"] == "reward")
        source = self.source
        named = source.architecture.classifier_class in (source.config.architectures or ())
        return named or source.adapts_head or source.architecture.policy is None

    def policy(self, dtype: str | None, quantize: Quantization | None, mesh: Mesh | None) -> Loaded:
        return self.load(partial(load_for_text, dtype=dtype, mesh=mesh), quantize or "checkpoint", mesh)

    def as_saved(self, dtype: str | None, quantize: Quantization | None, mesh: Mesh | None) -> Loaded:
        """A classifier or a policy, whichever it is."""
        return self.load(self._reader(dtype, mesh), quantize or "checkpoint", mesh, self.is_classifier)

    def starting_model(self, dtype: str | None, mesh: Mesh | None) -> Loaded:
        """The model that its run started from, as the run held it."""
        return self._start_unchanged(self._reader(dtype, mesh), mesh, self.is_classifier)

    def _reader(self, dtype: str | None, mesh: Mesh | None) -> Load:
        if not self.is_classifier:
            return partial(load_for_text, dtype=dtype, mesh=mesh)
        # A checkpoint's run gave its starting model a head, which the seed decides.
        key = jax.random.key(self._settings["seed"]) if self._checkpoint else None
        return partial(load_classifier, dtype=dtype, mesh=mesh, new_head_key=key)

    @property
    def _settings(self) -> dict[str, Any]:
        return self.run["settings"] if self.run else {}

    @property
    def _options(self) -> ModelOptions:
        names = self._settings.keys() & {"lora_rank", "lora_alpha", "lora_targets", "quantize"}
        return ModelOptions(**{name: self._settings[name] for name in names})

    def _start_unchanged(self, load: Load, mesh: Mesh | None, as_classifier: bool) -> Loaded:
        model, params = self.start().load(load, self._options.storage, mesh, as_classifier)
        require(
            self.run and arrays_digest(params) == self.run["digests"]["model"],
            f"{self.name} needs the weights that its run started from, but {self._settings['model']} has changed.",
        )
        return model, params

    def load(self, load: Load, storage: Storage, mesh: Mesh | None, as_classifier: bool = False) -> Loaded:
        """`load` reads Hugging Face's format. A checkpoint's weights then take the place of its starting model's."""
        if self._checkpoint is None:
            return load(self.name, storage=storage)
        require(
            as_classifier or not self.is_classifier,
            f"{self.name} is a reward model. A policy must be a language model.",
        )
        require(
            storage in ("float32", "checkpoint", self._options.quantize),
            f"{self.name} is a checkpoint, which is loaded as its run held it. Leave out --quantize.",
        )
        gets_a_head = as_classifier and not self.is_classifier
        if rank := self._options.lora_rank:
            require(not gets_a_head, f"{self.name} adapts a language model, and cannot be given a head. {EXPORT_FIRST}")
            model, base = self._start_unchanged(load, mesh, as_classifier)
            trained = init_lora(jax.random.key(0), base, rank, **self._options.lora_options(model, base))
            trained = trained if mesh is None else place_weights(trained, mesh)
        else:
            model, base = self.start().load(load, "float32", mesh, as_classifier)
            trained = {name: x for name, x in base.items() if not (gets_a_head and name in HEAD_MODULES)}
        # This gives it the chat template and the EOS ids that the run's export would have.
        Renderer(model.tokenizer, self._settings.get("chat_template"))
        model = with_eos(model, (self.run or {}).get("eos_tokens", ()))
        return model, overlay(base, load_part(self._checkpoint, "model", trained))


def with_checkpoints(loader: Loader, mesh: Mesh | None) -> Loader:
    """The same, but it also takes a run's checkpoints."""

    def load(as_classifier: bool, name: Any, storage: Storage) -> Loaded:
        plain: Load = loader.classifier if as_classifier else loader.policy
        if locate(name).absolute().parent.name != "checkpoints":
            return plain(name, storage)
        return SavedModel(name).load(plain, storage, mesh, as_classifier)

    return Loader(partial(load, False), partial(load, True))


def without_checkpoints(s: Any) -> Any:
    """For their shapes, which are those of the models that their runs started from."""
    for role in ROLES:
        while (name := getattr(s, role, None)) and names_checkpoint(locate(name)):
            s = dataclasses.replace(s, **{role: SavedModel(name).start().name})
    return s


def with_adapter_rank(settings: Settings, model: SavedModel) -> Settings:
    """A run that starts from an adapter is a LoRA run of that adapter's rank and alpha, over the base that it had.

    One that resumes or branches keeps the alpha that it recorded. An alpha that is the rank is recorded as None.
    """
    if model.adapter:
        rank, quantize = model.adapter.lora_rank, model.adapter.quantize
        require(
            settings.lora_rank in (0, rank),
            f"--model {settings.model} is an adapter of rank {rank}, and trains on at that rank. "
            "Leave out --lora-rank, or start from its merged weights.",
        )
        earlier = earlier_settings(settings.out, settings.branch_from)
        alpha = settings.lora_alpha or (earlier.get("lora_alpha") if earlier else model.adapter.lora_alpha)
        alpha = None if alpha == rank else alpha
        return dataclasses.replace(settings, lora_rank=rank, lora_alpha=alpha, quantize=settings.quantize or quantize)
    for name in ("lora_alpha", "lora_targets"):
        require(settings.lora_rank or not getattr(settings, name), f"{flag(name)} needs --lora-rank.")
    require(
        not (settings.lora_rank and model.is_checkpoint),
        f"An adapter must name a base that PEFT can load, and {settings.model} is a checkpoint. {EXPORT_FIRST}",
    )
    require(
        settings.lora_rank or not settings.quantize,
        "Quantised weights cannot be trained, only adapters over them. Add --lora-rank 16 to --quantize.",
    )
    return dataclasses.replace(settings, lora_alpha=None) if settings.lora_alpha == settings.lora_rank else settings
