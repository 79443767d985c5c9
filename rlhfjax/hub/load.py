"""Hugging Face checkpoints in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, require
from rlhfjax.hub.architectures import ARCHITECTURES
from rlhfjax.hub.source import Source
from rlhfjax.hub.weights import Storage
from rlhfjax.models import Classifier, Policy
from rlhfjax.models.attention.trial import try_kernel
from rlhfjax.models.networks.layers import RematPolicy
from rlhfjax.parallel.devices import default_dtype

Network = TypeVar("Network", Policy, Classifier)


@dataclass(frozen=True)
class Pretrained(Generic[Network]):
    """All of a checkpoint but its weights."""

    network: Network
    tokenizer: Any
    config: Any
    """transformers' config."""
    base: str = ""
    """The hub name or folder of the weights under any adapter."""
    _source: Source | None = field(default=None, repr=False, compare=False)
    """Whose files an export keeps."""

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        """For a classifier, those of the language model that it was made from."""
        if isinstance(self.network, Policy):
            return self.network.eos_tokens
        return self._source.eos_tokens(self.tokenizer) if self._source else ()


def load_policy(
    name: str | Path,
    *,
    dtype: str | None = None,
    remat: bool | RematPolicy = False,
    storage: Storage = "float32",
    mesh: Mesh | None = None,
) -> tuple[Pretrained[Policy], Params]:
    """Loads a language model in Hugging Face's format.

    Args:
        name: a hub name, a folder, a run folder or a PEFT adapter.
        dtype: that of the matrix products, "float32" or "bfloat16". By default it is bfloat16 on a TPU or an NVIDIA
            GPU from Ampere on, and float32 elsewhere. The weights' type does not depend on it.
        remat: save memory by computing each block again in the backward pass. "attention" keeps attention's output,
            and "projections" its queries, keys and values too.
        storage: for a base under LoRA. Its blocks' matrices can keep the "checkpoint"'s type, or be "nf4" or "int8".
        mesh: shard the weights over it. Each host reads only its own parts.

    Returns:
        The model, with its `network`, `tokenizer` and `config`; and its weights.

    Example::

        model, params = load_policy("distilbert/distilgpt2")
    """
    source = Source(name)
    architecture, config = source.architecture, source.config
    if architecture.policy is None:
        raise UserError(f"{name} is a {config.model_type} model, which cannot generate text. {_others('policy')}")
    is_classifier = architecture.classifier_class in (config.architectures or ()) or source.adapts_head
    require(not is_classifier, f"{name} is a classifier or a reward model. A policy must be a language model.")
    tokenizer = source.tokenizer()
    config.tie_word_embeddings = config.tie_word_embeddings and not source.weights.has_own_output()
    ours = architecture.config(config, dtype=_product_type(dtype, mesh), remat=remat)
    _try_kernels(ours, mesh)
    policy = architecture.policy(ours, source.eos_tokens(tokenizer))
    params = source.read(jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours)), storage, mesh)
    return Pretrained(policy, tokenizer, config, source.base.address, source), params


def load_classifier(
    name: str | Path,
    *,
    dtype: str | None = None,
    remat: bool | RematPolicy = False,
    storage: Storage = "float32",
    mesh: Mesh | None = None,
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
    ours = architecture.config(config, dtype=_product_type(dtype, mesh), remat=remat)
    _try_kernels(ours, mesh)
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
    text = config.get_text_config()
    if text.pad_token_id is None:
        text.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    tokenizer.pad_token_id = text.pad_token_id
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    shapes = jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours, len(labels)))
    params = source.read(shapes, storage, mesh, new_head_key)
    return Pretrained(architecture.classifier(ours, labels), tokenizer, config, source.base.address, source), params


def _try_kernels(config: Any, mesh: Mesh | None) -> None:
    sizes = {kind.head_size for kind in getattr(config, "kinds", ())}
    has_sinks, on_all_hosts = getattr(config, "has_sinks", False), mesh is not None and mesh.is_multi_process
    for size in sorted(sizes or [getattr(config, "head_size", config.hidden_size // config.heads)]):
        try_kernel(size, config.dtype, has_sinks=has_sinks, on_all_hosts=on_all_hosts)


def _product_type(dtype: str | None, mesh: Mesh | None) -> Any:
    return jnp.dtype(dtype or default_dtype(jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]))


def _others(role: str) -> str:
    return f"A {role} must be one of: {', '.join(name for name, x in ARCHITECTURES.items() if getattr(x, role))}."
