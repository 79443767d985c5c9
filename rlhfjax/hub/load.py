"""Hugging Face checkpoints in."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from transformers import AutoConfig, AutoTokenizer

from rlhfjax.errors import UserError, require
from rlhfjax.hub.adapters import Adapter
from rlhfjax.hub.architectures import ARCHITECTURES
from rlhfjax.hub.architectures.base import only
from rlhfjax.hub.files import ADAPTER_CONFIG, Checkpoint, reading
from rlhfjax.hub.weights import Storage, WeightReader
from rlhfjax.models import Classifier, Policy
from rlhfjax.models.layers import INITIAL_WEIGHTS
from rlhfjax.models.lora import HEAD_MODULES
from rlhfjax.models.policy import Params

Network = TypeVar("Network", Policy, Classifier)
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Pretrained(Generic[Network]):
    """All of a checkpoint but its weights."""

    network: Network
    tokenizer: Any
    config: Any
    """transformers' config."""
    base: str = ""
    """The hub name or folder of the weights under any adapter."""


def load_policy(
    name: str | Path, *, dtype: str = "float32", remat: bool = False, storage: Storage = "float32"
) -> tuple[Pretrained[Policy], Params]:
    """A language model and its weights, from a hub name, a folder, a run folder or a PEFT adapter.

    `dtype` is that of the matrix products. `remat` saves memory by computing each block again in the backward pass.
    `storage` is for a base under LoRA: its blocks' matrices can keep the checkpoint's type, or be quantised.
    """
    source = Source(name)
    architecture, config = source.architecture, source.config
    if architecture.policy is None:
        raise UserError(f"{name} is a {config.model_type} model, which cannot generate text. {_others('policy')}")
    is_classifier = architecture.classifier_class in (config.architectures or ()) or source.adapts_head
    require(not is_classifier, f"{name} is a classifier or a reward model. A policy must be a language model.")
    tokenizer = source.tokenizer()
    config.tie_word_embeddings = config.tie_word_embeddings and not source.weights.has_own_output()
    ours = architecture.config(config, dtype=jnp.dtype(dtype), remat=remat)
    # Of the generation config, only special tokens: its top-k or penalties would change the policy unseen.
    eos = source.base.json("generation_config.json").get("eos_token_id", config.eos_token_id)
    ids = [tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
    policy = architecture.policy(ours, tuple(dict.fromkeys(i for i in ids if i is not None and i < ours.vocab_size)))
    params = source.read(jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours)), storage)
    return Pretrained(policy, tokenizer, config, source.base.address), params


def load_classifier(
    name: str | Path,
    *,
    dtype: str = "float32",
    remat: bool = False,
    storage: Storage = "float32",
    new_head_key: jax.Array | None = None,
) -> tuple[Pretrained[Classifier], Params]:
    """A sequence classifier and its weights. Other arguments are those of `load_policy`.

    A checkpoint with no trained head is refused, unless `new_head_key` is given to start a reward model: then it
    gets a head with one label that scores 0, and any layer it lacks is drawn from that key. A one-label head
    that is already there is kept.
    """
    source = Source(name)
    architecture, config = source.architecture, source.config
    if architecture.classifier is None:
        raise UserError(f"{name} is a {config.model_type} model, which cannot score text. {_others('classifier')}")
    ours = architecture.config(config, dtype=jnp.dtype(dtype), remat=remat)
    head = source.weights.find(("score", "kernel"))
    if not source.adapts_head and architecture.classifier_class not in (
        config.architectures or [architecture.classifier_class]
    ):
        head = None
    require(
        head or new_head_key is not None,
        f"{name} has no trained classification head, so its scores would be noise. Use a sequence classifier.",
    )
    if head and source.adapts_head and head.shape[0] != config.num_labels:  # PEFT does not record the labels
        config.num_labels = head.shape[0]
    if head and config.num_labels == 1:
        new_head_key = None
    if new_head_key is not None:
        config.id2label, config.label2id, config.problem_type = {0: "REWARD"}, {"REWARD": 0}, None
    # So that transformers, given an export, cuts and pads a batch of texts to the same scores.
    tokenizer = source.tokenizer(truncation_side="left")
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    tokenizer.pad_token_id = config.pad_token_id
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    shapes = jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours, len(labels)))
    params = source.read(shapes, storage, new_head_key)
    return Pretrained(architecture.classifier(ours, labels), tokenizer, config, source.base.address), params


def weights_digest(params: Params) -> str:
    """Tells whether two sets of weights are the same."""
    digest = 0
    for leaf in jax.tree.leaves(params):
        digest = zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data, digest)
    return f"{digest:08x}"


def _others(role: str) -> str:
    return f"A {role} must be one of: {', '.join(name for name, x in ARCHITECTURES.items() if getattr(x, role))}."


class Source:
    """A model's checkpoint, and the adapter over it if `name` is one. No weights are touched until they are needed."""

    def __init__(self, name: str | Path) -> None:
        self._named = Checkpoint(name)
        self.adapter = Adapter(self._named) if self._named.has(ADAPTER_CONFIG) else None
        self.base = self.adapter.base() if self.adapter else self._named
        stored = self.base.json("config.json")
        model_type = stored.get("model_type")
        require(
            model_type in ARCHITECTURES,
            f"{self.base.name} has the architecture {model_type!r}. Supported: {', '.join(ARCHITECTURES)}.",
        )
        self.architecture = ARCHITECTURES[str(model_type)]
        with reading(self.base.folder / "config.json"):
            self.config = AutoConfig.from_pretrained(self.base.folder)
        only(self.config, quantization_config=None)
        if stored.get("tie_word_embeddings") is False:  # T5's config class overwrites it
            self.config.tie_word_embeddings = False

    @cached_property
    def weights(self) -> WeightReader:
        tensors = self.base.tensors() | (self.adapter.tensors() if self.adapter else {})
        whole = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
        return WeightReader(self.base.name, self.architecture, whole)

    @property
    def adapts_head(self) -> bool:
        head = self.architecture.modules.get("score")
        return self.adapter is not None and f"{head}.weight" in self.adapter.tensors()

    def tokenizer(self, **options: Any) -> Any:
        checkpoint = self._named if self._named.has(*TOKENIZER_FILES) else self.base
        # Given no files, transformers would build an empty tokenizer.
        require(
            checkpoint.has(*TOKENIZER_FILES),
            f"{checkpoint.name} has no tokenizer. Save one beside the model with tokenizer.save_pretrained.",
        )
        with reading(f"the tokenizer of {checkpoint.name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                checkpoint.folder, config=self.config, clean_up_tokenization_spaces=False, **options
            )
        embedded = self.config.vocab_size
        require(
            len(tokenizer) <= embedded,
            f"The tokenizer of {checkpoint.name} has {len(tokenizer)} tokens, but the model embeds {embedded}.",
        )
        return tokenizer

    def read(self, shapes: Params, storage: Storage, new_head_key: jax.Array | None = None) -> Params:
        require(
            storage in get_args(Storage), f"Storage must be one of {', '.join(get_args(Storage))}, not {storage!r}."
        )
        params = self.adapter.read(self.architecture, shapes) if self.adapter else {}
        for index, (path, wanted) in enumerate(flatten_dict(shapes).items()):
            is_new = path[0] in HEAD_MODULES and (path[0] == "score" or not self.weights.find(path))
            if new_head_key is not None and is_new:
                drawn = INITIAL_WEIGHTS(jax.random.fold_in(new_head_key, index), wanted.shape, jnp.float32)
                params[path] = drawn if path == ("pooler", "kernel") else jnp.zeros_like(drawn)
            else:
                params |= self.weights.read(path, wanted.shape, storage)
        self.weights.check_all_read()
        return unflatten_dict(params)
