"""Hugging Face checkpoints out."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from rlhfjax.hub.architectures import ARCHITECTURES
from rlhfjax.hub.files import WEIGHTS
from rlhfjax.hub.load import Pretrained
from rlhfjax.models import Policy
from rlhfjax.models.lora import merge_lora
from rlhfjax.models.policy import Params

VALUE_HEAD = "value_head.safetensors"


def export_model(folder: str | Path, model: Pretrained[Any], params: Params, value_head: Params = None) -> None:
    """Writes a folder that transformers and `load_policy` or `load_classifier` both open. Adapters are merged in."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    architecture = ARCHITECTURES[model.config.model_type]
    config = copy.deepcopy(model.config)
    config.dtype = "float32"
    if isinstance(model.network, Policy):
        config.architectures = [architecture.policy_class]
        eos = list(model.network.eos_tokens)
        special = {
            "bos_token_id": model.tokenizer.bos_token_id,
            "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
        }
        (folder / "generation_config.json").write_text(json.dumps(special, indent=2))
    else:
        config.architectures = [architecture.classifier_class]
    config.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)

    tensors = {}
    for path, weight in flatten_dict(merge_lora(params)).items():
        name, transposed = architecture.stored_as(path)
        tensors[name] = np.ascontiguousarray(np.asarray(weight).T if transposed else weight)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    if value_head is not None:
        linear = {"weight": np.array(value_head["kernel"])[None], "bias": np.array(value_head["bias"])[None]}
        save_file(linear, folder / VALUE_HEAD, {"format": "pt"})
