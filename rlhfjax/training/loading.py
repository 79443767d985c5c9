"""Loading the model that a run's settings name."""

import dataclasses
from typing import Any, TypeVar

import jax

from rlhfjax.data.tokens import feeds_encoder
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained, load_classifier, load_policy
from rlhfjax.hub.load import Source
from rlhfjax.models.policy import Params
from rlhfjax.training.settings import RunSettings

Settings = TypeVar("Settings", bound=RunSettings)


def with_adapter_rank(settings: Settings) -> Settings:
    """A run that starts from an adapter is a LoRA run of that adapter's rank."""
    if adapter := Source(settings.model).adapter:
        require(
            settings.lora_rank in (0, adapter.rank),
            f"--model {settings.model} is an adapter of rank {adapter.rank}, and trains on at that rank. "
            "Leave out --lora-rank, or start from its merged weights.",
        )
        settings = dataclasses.replace(settings, lora_rank=adapter.rank)
    require(
        settings.lora_rank or not settings.quantize,
        "Quantised weights cannot be trained, only adapters over them. Add --lora-rank 16 to --quantize.",
    )
    return settings


def load_model(settings: RunSettings) -> tuple[Pretrained[Any], Params]:
    s = settings
    options: Any = {
        "dtype": s.dtype,
        "remat": s.remat,
        "storage": s.quantize or ("checkpoint" if s.lora_rank else "float32"),
    }
    if s.command == "reward":
        return load_classifier(s.model, **options, new_head_key=jax.random.key(s.seed))
    model, params = load_policy(s.model, **options)
    require(
        feeds_encoder(model.tokenizer) == model.config.is_encoder_decoder,
        f"The tokenizer of {s.model} does not suit it: that of an encoder-decoder, and no other, must close each text "
        "with EOS and have no BOS.",
    )
    return model, params
