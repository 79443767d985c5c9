"""Hugging Face checkpoints in."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from transformers import AutoConfig, AutoTokenizer

from rlhfjax.errors import UserError, require
from rlhfjax.hub.architectures import ARCHITECTURES, Architecture
from rlhfjax.hub.files import Checkpoint, read_tensor, reading
from rlhfjax.models import Classifier, Policy
from rlhfjax.models.layers import INITIAL_WEIGHTS
from rlhfjax.models.lora import HEAD_MODULES
from rlhfjax.models.policy import Params

Network = TypeVar("Network", Policy, Classifier)


@dataclass(frozen=True)
class Pretrained(Generic[Network]):
    """All of a checkpoint but its weights."""

    network: Network
    tokenizer: Any
    config: Any
    """transformers' config."""


def load_policy(name: str | Path, *, dtype: str = "float32", remat: bool = False) -> tuple[Pretrained[Policy], Params]:
    """A causal language model and its float32 weights, from a hub name, a folder or a run folder.

    `dtype` is that of the matrix products. `remat` saves memory by computing each block again in the backward pass.
    """
    checkpoint = Checkpoint(name)
    architecture, config = _read_config(checkpoint)
    if architecture.policy is None:
        raise UserError(f"{name} is a {config.model_type} model, which cannot generate text. A policy must be gpt2.")
    is_classifier = architecture.classifier_class in (config.architectures or ())
    require(not is_classifier, f"{name} is a classifier or a reward model. A policy must be a language model.")
    ours = architecture.config(config, dtype=jnp.dtype(dtype), remat=remat)
    tokenizer = _read_tokenizer(checkpoint, config)
    # Of the generation config, only special tokens: its top-k or penalties would change the policy unseen.
    eos = checkpoint.json("generation_config.json").get("eos_token_id", config.eos_token_id)
    ids = [tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
    policy = architecture.policy(ours, tuple(dict.fromkeys(i for i in ids if i is not None and i < ours.vocab_size)))
    params = _read_params(checkpoint, architecture, lambda key: architecture.init(key, ours))
    return Pretrained(policy, tokenizer, config), params


def load_classifier(
    name: str | Path, *, dtype: str = "float32", remat: bool = False, new_head_key: jax.Array | None = None
) -> tuple[Pretrained[Classifier], Params]:
    """A sequence classifier and its float32 weights.

    A checkpoint with no trained head is refused, unless `new_head_key` is given to start a reward model: then it
    gets a head with one label that scores 0, and any layer it lacks is drawn from that key. A one-label head
    that is already there is kept.
    """
    checkpoint = Checkpoint(name)
    architecture, config = _read_config(checkpoint)
    ours = architecture.config(config, dtype=jnp.dtype(dtype), remat=remat)
    has_head = architecture.stored_as(("score", "kernel"))[0] in checkpoint.tensor_files() and (
        architecture.classifier_class in (config.architectures or [architecture.classifier_class])
    )
    require(
        has_head or new_head_key is not None,
        f"{name} has no trained classification head, so its scores would be noise. Use a sequence classifier.",
    )
    if has_head and config.num_labels == 1:
        new_head_key = None
    if new_head_key is not None:
        config.id2label, config.label2id, config.problem_type = {0: "REWARD"}, {"REWARD": 0}, None
    # So that transformers, given an export, cuts and pads a batch of texts to the same scores.
    tokenizer = _read_tokenizer(checkpoint, config, truncation_side="left")
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    tokenizer.pad_token_id = config.pad_token_id
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    params = _read_params(checkpoint, architecture, lambda key: architecture.init(key, ours, len(labels)), new_head_key)
    return Pretrained(architecture.classifier(ours, labels), tokenizer, config), params


def weights_digest(params: Params) -> str:
    """Tells whether two sets of weights are the same."""
    digest = 0
    for leaf in jax.tree.leaves(params):
        digest = zlib.crc32(np.ascontiguousarray(leaf).data, digest)
    return f"{digest:08x}"


def _read_config(checkpoint: Checkpoint) -> tuple[Architecture, Any]:
    model_type = checkpoint.json("config.json").get("model_type")
    require(
        model_type in ARCHITECTURES,
        f"{checkpoint.name} has the architecture {model_type!r}. Supported: {', '.join(ARCHITECTURES)}.",
    )
    with reading(checkpoint.folder / "config.json"):
        return ARCHITECTURES[str(model_type)], AutoConfig.from_pretrained(checkpoint.folder)


def _read_tokenizer(checkpoint: Checkpoint, config: Any, **options: Any) -> Any:
    # Given no files, transformers would build an empty tokenizer.
    require(
        any((checkpoint.folder / file).exists() for file in ("tokenizer.json", "vocab.json", "vocab.txt")),
        f"{checkpoint.name} has no tokenizer. Save one beside the model with tokenizer.save_pretrained.",
    )
    with reading(f"the tokenizer of {checkpoint.name}"):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, clean_up_tokenization_spaces=False, **options)
    require(
        len(tokenizer) <= config.vocab_size,
        f"The tokenizer of {checkpoint.name} has {len(tokenizer)} tokens, but the model embeds {config.vocab_size}.",
    )
    return tokenizer


def _read_params(
    checkpoint: Checkpoint,
    architecture: Architecture,
    init: Callable[[jax.Array], Params],
    new_head_key: jax.Array | None = None,
) -> Params:
    """The weights that `init` describes, read one at a time."""
    files = checkpoint.tensor_files()

    def plain(name: str) -> str:
        """Old BERT checkpoints say gamma and beta."""
        return name.removeprefix(architecture.prefix).replace(".gamma", ".weight").replace(".beta", ".bias")

    stored = {plain(name): name for name in files}
    params = {}
    for index, (path, wanted) in enumerate(flatten_dict(jax.eval_shape(init, jax.random.key(0))).items()):
        name, transposed = architecture.stored_as(path)
        found = stored.get(plain(name))
        if new_head_key is not None and path[0] in HEAD_MODULES and (found is None or path[0] == "score"):
            drawn = INITIAL_WEIGHTS(jax.random.fold_in(new_head_key, index), wanted.shape, jnp.float32)
            params[path] = drawn if path == ("pooler", "kernel") else jnp.zeros_like(drawn)
            continue
        if found is None:
            raise UserError(f"{checkpoint.name} lacks the weight {name}.")
        weight = read_tensor(files[found], found)
        weight = weight.T if transposed else weight
        require(
            weight.shape == wanted.shape,
            f"{checkpoint.name}: {found} has the shape {weight.shape}, but config.json implies {wanted.shape}.",
        )
        params[path] = jnp.asarray(weight)
    blocks = len({path[0] for path in params if path[0].startswith("block_")})
    beyond = plain(f"{architecture.block}.{blocks}.")
    require(
        not any(name.startswith(beyond) for name in stored), f"{checkpoint.name} has more layers than config.json says."
    )
    return unflatten_dict(params)
