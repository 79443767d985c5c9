"""PEFT's LoRA folders, in and out."""

import json
import re
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save

from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, reading, require
from rlhfjax.hub.architectures import Architecture
from rlhfjax.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_STORAGE, Checkpoint
from rlhfjax.hub.tensors import Tensor
from rlhfjax.models.lora import HEAD_MODULES, Path, adapter_of, block_matrices
from rlhfjax.parallel.sharding import EXPERT_MODULES

PREFIX = "base_model.model."
MERGE = "Merge it with PEFT's merge_and_unload first."
# Any option beyond these must be off, so that one which a later PEFT adds is refused too.
READ_OPTIONS = {"peft_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"}
TOLD_BY_TENSORS = {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"}
TOLD_BY_TENSORS |= {"target_parameters"}
HARMLESS_OPTIONS = {"task_type", "inference_mode", "lora_dropout", "fan_in_fan_out", "auto_mapping", "peft_version"}
HARMLESS_OPTIONS |= {"megatron_core", "qalora_group_size", "runtime_config", "eva_config", "unsloth_fixed"}
# Other ways to start an adapter also change the weights under it.
PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
TARGET_SETS = {"all-linear": (), "qv": ("query", "value", "qkv", "cross_query", "cross_value")}
"""In our names. Unless it is told otherwise, PEFT adapts the second: whatever computes queries and values."""


class Adapter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, options = checkpoint, checkpoint.json(ADAPTER_CONFIG)
        known = READ_OPTIONS | TOLD_BY_TENSORS | HARMLESS_OPTIONS
        require(
            options.get("peft_type") == "LORA",
            f"{checkpoint.name} has peft_type={options.get('peft_type')!r}, not LORA.",
        )
        supported = {name: name in known or not value for name, value in options.items()} | {
            "bias": options.get("bias", "none") == "none",
            "init_lora_weights": options.get("init_lora_weights", True) in PLAIN_STARTS,
            "revision": options.get("revision") in (None, "main"),
        }
        for name, fine in supported.items():
            require(
                fine, f"The adapter {checkpoint.name} has {name}={options.get(name)!r}, which is not supported. {MERGE}"
            )
        with reading(checkpoint.folder / ADAPTER_CONFIG):
            self.rank = int(options["r"])
            self._scale = options["lora_alpha"] / (self.rank**0.5 if options.get("use_rslora") else self.rank)
            self.alpha: float = options["lora_alpha"] * (self.rank**0.5 if options.get("use_rslora") else 1)
        trained_on = checkpoint.json(BASE_STORAGE)
        self.quantize, self.base_fingerprint = trained_on.get("quantize"), trained_on.get("fingerprint")
        """How its base was stored in training, and what tells that base from others, if rlhfjax trained it."""
        self._parameters = options.get("target_parameters") or ()
        self._base = options.get("base_model_name_or_path")

    def base(self) -> Checkpoint:
        """The one that it names. Any weights in its own folder may have it merged in already."""
        try:
            require(self._base, "it names none.")
            base = Checkpoint(str(self._base))
            require(base.has("config.json"), f"{self._base} is an adapter itself.")
        except UserError as error:
            raise UserError(
                f"The adapter {self.checkpoint.name} needs its base model, but {error} "
                f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
            ) from error
        return base

    def tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix(PREFIX): x for name, x in self.checkpoint.tensors(ADAPTER_WEIGHTS).items()}

    def read(self, architecture: Architecture, shapes: Params) -> dict[Path, jax.Array]:
        """The low-rank pairs, with PEFT's scale folded in. A layer that has none gets zeros, which stay zeros."""
        unread = {architecture.plain(name): tensor for name, tensor in self.tensors().items()}

        def factor(module: str, side: str, shape: tuple[int, ...]) -> np.ndarray:
            tensor = unread.pop(architecture.plain(f"{module}.lora_{side}.weight"), None)
            if tensor is None:
                return np.zeros(shape, np.float32)
            expected = _as_peft_stores(np.broadcast_to(np.int8(0), shape), side).shape
            require(
                tensor.shape == expected,
                f"The adapter {self.checkpoint.name} does not fit its base: {tensor.name} has the shape "
                f"{tensor.shape}, not {expected}.",
            )
            stored, (*experts, inputs, outputs) = tensor.read().astype(np.float32), shape
            return stored.reshape(*experts, outputs, inputs).mT if side == "A" else stored.reshape(shape[::-1]).T

        pairs = {}
        for path, module in block_matrices(shapes).items():
            shape, stacked = module["kernel"].shape, architecture.is_stacked(path)
            *experts, inputs, outputs = shape[stacked:]
            names, before = architecture.module_names(path, shape), len(unread)
            names = [_wrapper_name(name, self._parameters) for name in names] if experts else names
            down = np.stack([factor(name, "A", (*experts, inputs, self.rank)) for name in names])
            up = np.stack([factor(name, "B", (*experts, self.rank, outputs)) for name in names])
            up *= np.float32(self._scale)
            if len(unread) < before:
                pairs[*path, "lora_down"], pairs[*path, "lora_up"] = (
                    jnp.asarray(x if stacked else x[0]) for x in (down, up)
                )
        heads = tuple(architecture.plain(f"{architecture.modules[head]}.") for head in HEAD_MODULES if head in shapes)
        for name in unread:
            require(
                name.startswith(heads) and "lora_" not in name,
                f"The adapter {self.checkpoint.name} holds {name}, but only the text model's projections and a "
                f"classifier's head can be adapted. {MERGE}",
            )
        require(pairs, f"The adapter {self.checkpoint.name} holds no LoRA weights.")
        return pairs


def target_modules(architecture: Architecture, params: Params, targets: Collection[str]) -> Collection[str]:
    """Our names for the matrices that PEFT's `target_modules` would choose, by the ends of their names in a block."""
    if sets := sorted(TARGET_SETS.keys() & targets):
        require(len(targets) == 1, f"--lora-targets {sets[0]} is a whole set of matrices. Give it alone.")
        return TARGET_SETS[sets[0]]
    ours = {
        re.split(r"\.\d+(?=\.)", architecture.module_names(path, (1,))[0], maxsplit=1)[-1]: path[1]
        for path in block_matrices(params)
    }
    found = {target: [ours[name] for name in ours if name.endswith(f".{target}")] for target in targets}
    unknown = [target for target, modules in found.items() if not modules]
    require(
        not unknown,
        f"--lora-targets: this model's blocks have no matrix {' or '.join(unknown)}. Choose among "
        f"{', '.join(sorted({name.rpartition('.')[2] for name in ours}))}; or {' or '.join(TARGET_SETS)}.",
    )
    return {module for modules in found.values() for module in modules}


def _as_peft_stores(factor: np.ndarray, side: str) -> np.ndarray:
    """From `[in, out]`, or `[experts, in, out]`: A as `[experts * rank, in]`, and B as `[out, rank * experts]`."""
    return factor.mT.reshape(-1, factor.shape[-2]) if side == "A" else factor.T.reshape(factor.shape[-1], -1)


def _wrapper_name(parameter: str, targets: Collection[str]) -> str:
    """PEFT wraps the experts' module once for each of its tensors that is adapted, and for down_proj last."""
    module, _, own = parameter.rpartition(".")
    adapted = [x for x in ("gate_up_proj", "down_proj") if any(f".{module}.{x}".endswith(f".{y}") for y in targets)]
    return module + ".base_layer" * (len(adapted) - 1 - adapted.index(own)) if own in adapted else parameter


def adapter_files(
    architecture: Architecture,
    params: Params,
    base: str,
    fingerprint: str | None,
    task: str,
    alpha: float | None = None,
) -> dict[str, bytes]:
    """By name, with the config last. PEFT scales by `alpha` / rank, so that is taken out of the weights."""
    tensors: dict[str, Any] = {}
    adapted, heads, rank, weights = set(), set(), 0, flatten_dict(adapter_of(params))
    of_experts = {
        name
        for path, x in weights.items()
        if path[1] in EXPERT_MODULES
        for name in architecture.module_names(path, x.shape)
    }
    # With whole names, PEFT refuses a base of another class. With short ones it would load no weight, and go on.
    parameters = sorted(of_experts if architecture.has_other_towers else {x[x.rindex("mlp.") :] for x in of_experts})
    for path, weight in weights.items():
        modules, weight = architecture.module_names(path, weight.shape), np.asarray(weight)
        if path[0] in HEAD_MODULES:
            heads.add("classifier" if modules[0].startswith("classifier.") else modules[0])  # PEFT saves it whole
            tensors[architecture.tensor_names(path, ())[0]] = weight.T
            continue
        side, rank = ("A", weight.shape[-1]) if path[-1] == "lora_down" else ("B", rank)
        if side == "B" and alpha:
            weight = weight / np.float32(alpha / weight.shape[-2])
        if path[1] in EXPERT_MODULES:
            modules = [_wrapper_name(name, parameters) for name in modules]
        else:
            adapted |= set(modules)
        for module, layer in zip(modules, weight if architecture.is_stacked(path) else [weight], strict=True):
            tensors[f"{module}.lora_{side}.weight"] = _as_peft_stores(layer, side)
    require(rank, "These weights hold no adapter to export.")

    # PEFT matches the ends of names. Short ones are usual, and some servers know no others.
    every = {name for path, x in flatten_dict(params).items() for name in architecture.module_names(path, x.shape)}
    short = {name.rpartition(".")[2] for name in adapted}
    is_ambiguous = architecture.has_other_towers or any(x.rpartition(".")[2] in short for x in every - adapted)
    options = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha and alpha == int(alpha) else alpha or rank,
        "target_modules": sorted(adapted if is_ambiguous else short),
        **({"target_parameters": parameters} if parameters else {}),
        "modules_to_save": sorted(heads) or None,
        "fan_in_fan_out": not architecture.blocks_transposed,
    }
    codes = {x.dtype.name for path, x in flatten_dict(params).items() if path[-1] == "codes"}
    quantize = "nf4" if "uint8" in codes else "int8" if "int8" in codes else None
    contiguous = {PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return {
        ADAPTER_WEIGHTS: save(contiguous, {"format": "pt"}),
        BASE_STORAGE: (json.dumps({"quantize": quantize, "fingerprint": fingerprint}) + "\n").encode(),
        ADAPTER_CONFIG: (json.dumps(options, indent=2) + "\n").encode(),
    }
