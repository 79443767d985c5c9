"""Hugging Face checkpoints out."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from rlhfjax.hub.adapters import write_adapter
from rlhfjax.hub.architectures import ARCHITECTURES
from rlhfjax.hub.files import WEIGHTS
from rlhfjax.hub.load import Pretrained
from rlhfjax.models import Policy
from rlhfjax.models.lora import block_matrices, in_blocks, merged_kernel
from rlhfjax.models.policy import Params

VALUE_HEAD = "value_head.safetensors"


def export_model(folder: str | Path, model: Pretrained[Any], params: Params, value_head: Params = None) -> None:
    """Writes a folder that transformers and `load_policy` or `load_classifier` both open, in float32.

    An adapter is merged in; a quantised base is written as it was dequantised in training.
    """
    folder, architecture = _start(folder, model), ARCHITECTURES[model.config.model_type]
    config = copy.deepcopy(model.config)
    config.dtype = "float32"
    if isinstance(model.network, Policy):
        config.architectures = [architecture.policy_class]
        eos = list(model.network.eos_tokens)
        special = {
            "bos_token_id": model.tokenizer.bos_token_id,
            "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
            "pad_token_id": config.pad_token_id,
        }
        if config.is_encoder_decoder:
            special["decoder_start_token_id"] = architecture.config(config).start_token
        (folder / "generation_config.json").write_text(json.dumps(special, indent=2))
    else:
        config.architectures = [architecture.classifier_class]
    config.save_pretrained(folder)

    tensors = {}
    for path, weight in _plain_weights(params):
        layers = weight if architecture.is_stacked(path) else [weight]
        for name, layer in zip(architecture.tensor_names(path, weight.shape), layers, strict=True):
            tensors[name] = np.ascontiguousarray(layer.T if architecture.is_transposed(path) else layer)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    if value_head is not None:
        linear = {"weight": np.array(value_head["kernel"])[None], "bias": np.array(value_head["bias"])[None]}
        save_file(linear, folder / VALUE_HEAD, {"format": "pt"})


def export_adapter(folder: str | Path, model: Pretrained[Any], params: Params) -> None:
    """Writes the adapter among `params`, and a classifier's head, as a folder that PEFT and `load_policy` open."""
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    task = task if isinstance(model.network, Policy) else "SEQ_CLS"
    write_adapter(_start(folder, model), ARCHITECTURES[model.config.model_type], params, model.base, task)


def _start(folder: str | Path, model: Pretrained[Any]) -> Path:
    Path(folder).mkdir(parents=True, exist_ok=True)
    model.tokenizer.save_pretrained(folder)
    return Path(folder)


def _plain_weights(params: Params) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    for path, module in block_matrices(params).items():
        yield (*path, "kernel"), np.asarray(merged_kernel(module))
    for path, weight in flatten_dict(params).items():
        if not in_blocks(path) or path[-1] in ("bias", "scale"):
            yield path, np.asarray(weight)
