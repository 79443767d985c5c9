"""Loading the model that a run's settings name."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from rlhfjax.data.tokens import feeds_encoder
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained, load_classifier, load_policy
from rlhfjax.hub.source import Source
from rlhfjax.hub.weights import Storage
from rlhfjax.models.policy import Params
from rlhfjax.training.settings import RunSettings

Settings = TypeVar("Settings", bound=RunSettings)


def with_adapter_rank(settings: Settings) -> Settings:
    """A run that starts from an adapter is a LoRA run of that adapter's rank, over the base that it had."""
    if adapter := Source(settings.model).adapter:
        require(
            settings.lora_rank in (0, adapter.rank),
            f"--model {settings.model} is an adapter of rank {adapter.rank}, and trains on at that rank. "
            "Leave out --lora-rank, or start from its merged weights.",
        )
        settings = dataclasses.replace(settings, lora_rank=adapter.rank, quantize=settings.quantize or adapter.quantize)
    require(
        settings.lora_rank or not settings.quantize,
        "Quantised weights cannot be trained, only adapters over them. Add --lora-rank 16 to --quantize.",
    )
    return settings


def storage(settings: RunSettings) -> Storage:
    return settings.quantize or ("checkpoint" if settings.lora_rank else "float32")


def load_model(settings: RunSettings, mesh: Mesh | None) -> tuple[Pretrained[Any], Params]:
    s = settings
    options: Any = {"dtype": s.dtype, "remat": s.remat_policy or s.remat, "storage": storage(s), "mesh": mesh}
    if s.command == "reward":
        return load_classifier(s.model, **options, new_head_key=jax.random.key(s.seed))
    return load_for_text(s.model, **options)


def load_for_text(name: str | Path, **options: Any) -> tuple[Pretrained[Any], Params]:
    """`load_policy`, of a model whose prompts the data layer can encode."""
    model, params = load_policy(name, **options)
    require(
        feeds_encoder(model.tokenizer) == model.config.is_encoder_decoder,
        f"The tokenizer of {name} does not suit it: that of an encoder-decoder, and no other, must close each text "
        "with EOS and have no BOS.",
    )
    return model, params
