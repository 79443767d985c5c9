"""Hugging Face checkpoints out."""

import copy
import json
from collections import deque
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.experimental.multihost_utils import process_allgather
from safetensors import SafetensorError
from safetensors.numpy import save, save_file

from rlhfjax.core.protocols import Params
from rlhfjax.errors import require
from rlhfjax.hub.adapters import adapter_files
from rlhfjax.hub.architectures import Architecture, architecture_of
from rlhfjax.hub.files import WEIGHTS, WEIGHTS_INDEX
from rlhfjax.hub.load import Pretrained
from rlhfjax.hub.metadata import config_file, tokenizer_files
from rlhfjax.hub.weights import WeightReader
from rlhfjax.models import Policy
from rlhfjax.models.lora import adapter_of, block_matrices, merged_kernel, overlay
from rlhfjax.parallel.sharding import EXPERT_MODULES
from rlhfjax.storage.locations import Location, locate, write_file

VALUE_HEAD = "value_head.safetensors"
SHARD_BYTES = 2**31
Tensors = Iterator[tuple[str, np.ndarray]]


def export_model(
    folder: str | Path,
    model: Pretrained[Any],
    params: Params,
    value_head: Params = None,
    *,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> None:
    """Writes a folder that transformers and `load_policy` or `load_classifier` both open.

    An adapter is merged in; a quantised base is written as it was dequantised in training. The config and tokenizer
    are the source's own files, with only what has changed. A multimodal source's other towers are copied from it.
    `folder` may be a gs:// address, to which the weights go shard by shard, without touching the disk.
    Across hosts, all must call it, and the first writes.
    """
    require(dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {dtype!r}.")
    target, architecture = locate(folder), architecture_of(model.config)
    tensors: Tensors = (
        (name, x.astype(jnp.dtype(dtype), copy=False)) for name, x in _plain_tensors(architecture, params)
    )
    if architecture.has_other_towers and model._source:
        tensors = _with_other_towers(tensors, model._source.weights)
    try:
        if jax.process_index() == 0:
            files = tokenizer_files(model.tokenizer, model._source)
            if value_head is not None:
                linear = {"weight": np.array(value_head["kernel"])[None], "bias": np.array(value_head["bias"])[None]}
                files[VALUE_HEAD] = save(linear, {"format": "pt"})
            files |= _config_files(architecture, model, dtype)
            _write_shards(target, tensors, is_indexed=value_head is not None)
            _write_in_order(target, files)
    finally:
        if jax.process_count() > 1:  # gathering a sharded weight needs every host, even one that cannot write
            deque(tensors, maxlen=0)


def export_adapter(folder: str | Path, model: Pretrained[Any], params: Params, *, alpha: float | None = None) -> None:
    """Writes the adapter among `params`, and a classifier's head, as a folder that PEFT and `load_policy` open.

    Give it the `alpha` of `init_lora`, so that PEFT trains on at the same scale. The model is the same with any.
    """
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    task = task if isinstance(model.network, Policy) else "SEQ_CLS"
    params = overlay(params, jax.tree.map(_whole, adapter_of(params)))
    if jax.process_index() == 0:
        fingerprint = model._source.base_fingerprint if model._source else None
        adapter = adapter_files(architecture_of(model.config), params, model.base, fingerprint, task, alpha)
        _write_in_order(locate(folder), tokenizer_files(model.tokenizer, model._source) | adapter)


def surviving_share(model: Pretrained[Any], params: Params, start: Params, dtype: str) -> float | None:
    """Of the weights that differ from `start`, the share that still do once both are rounded. None if none differ."""
    architecture, changed, surviving = architecture_of(model.config), 0, 0
    in_one_order = jax.tree.map(lambda x: x, (params, start))  # JAX sorts the keys
    for (_, now), (_, before) in zip(*(_plain_tensors(architecture, x) for x in in_one_order), strict=True):
        changed += int((now != before).sum())
        surviving += int((now.astype(jnp.dtype(dtype)) != before.astype(jnp.dtype(dtype))).sum())
    return surviving / changed if changed else None


def _write_in_order(folder: Location, files: dict[str, bytes]) -> None:
    """The config must come last, so that half an export is taken for none."""
    for name, content in files.items():
        write_file(folder / name, content)


def _config_files(architecture: Architecture, model: Pretrained[Any], dtype: str) -> dict[str, bytes]:
    config, files = copy.deepcopy(model.config), {}
    config.dtype = dtype
    config.architectures = [architecture.classifier_class]
    if isinstance(model.network, Policy):
        config.architectures = [architecture.policy_class]
        eos = list(model.network.eos_tokens)
        special = {
            "bos_token_id": model.tokenizer.bos_token_id,
            "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
            "pad_token_id": config.get_text_config().pad_token_id,
        }
        if config.is_encoder_decoder:
            special["decoder_start_token_id"] = architecture.config(config).start_token
        files["generation_config.json"] = json.dumps(special, indent=2).encode()
    return files | {"config.json": config_file(config, model._source, dtype)}


def _whole(x: Any) -> np.ndarray:
    return np.asarray(x if getattr(x, "is_fully_addressable", True) else process_allgather(x, tiled=True))


def _plain_tensors(architecture: Architecture, params: Params) -> Tensors:
    """A layer at a time: a large model's stacked weights fit on no one device."""
    matrices = block_matrices(params)
    weights = {path: x for path, x in flatten_dict(params).items() if path[:-1] not in matrices or path[-1] == "bias"}
    weights |= {(*path, "kernel"): module for path, module in matrices.items()}
    for path, stored in weights.items():
        for layer, name in enumerate(architecture.tensor_names(path, jax.tree.leaves(stored)[0].shape)):
            weight = jax.tree.map(itemgetter(layer), stored) if architecture.is_stacked(path) else stored
            weight = _whole(merged_kernel(weight) if isinstance(weight, Mapping) else weight)
            name, weight = architecture.published(name), weight.mT if architecture.is_transposed(path) else weight
            if path[-2] not in EXPERT_MODULES or architecture.exports_joined_experts:
                yield name, np.ascontiguousarray(weight)
                continue
            for names, joined in zip(architecture.expert_names(name, len(weight)), weight, strict=True):
                yield from zip(names, map(np.ascontiguousarray, np.split(joined, len(names))), strict=True)


def _with_other_towers(text: Tensors, source: WeightReader) -> Tensors:
    """All under the names that the source gave them. The other towers keep their type."""
    yield from ((source.name_in_checkpoint(name), tensor) for name, tensor in text)
    if jax.process_index() == 0:
        yield from ((tensor.name, tensor.read()) for tensor in source.of_other_towers())


def _save(tensors: dict[str, np.ndarray], file: Location) -> None:
    if not isinstance(file, Path):
        return write_file(file, save(tensors, {"format": "pt"}))
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _write_shards(folder: Location, tensors: Tensors, is_indexed: bool) -> None:
    """One file, or several if the model is large, with no more than one of them in memory.

    Without an index, vLLM takes every safetensors file in the folder for the model's, a value head's too.
    """
    homes: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def flush(file: str) -> None:
        _save(shard, folder / file)
        homes.update(dict.fromkeys(shard, file))
        shard.clear()

    def next_name() -> str:
        return f"model-{len(set(homes.values())) + 1:05}.safetensors"

    for name, tensor in tensors:
        if sum(x.nbytes for x in shard.values()) >= SHARD_BYTES:
            flush(next_name())
        shard[name] = tensor
    is_sharded = bool(homes)
    flush(next_name() if is_sharded else WEIGHTS)
    if is_sharded or is_indexed or (folder / WEIGHTS_INDEX).exists():
        write_file(folder / WEIGHTS_INDEX, json.dumps({"metadata": {}, "weight_map": homes}, indent=2).encode())
    if is_sharded:
        (folder / WEIGHTS).unlink(missing_ok=True)  # an older export's, which would be read in their place
