"""What a model's name stands for: a checkpoint, its config and tokenizer, and any adapter over it."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from transformers import AutoConfig, AutoTokenizer

from rlhfjax.core.protocols import Params
from rlhfjax.errors import reading, require
from rlhfjax.hub.adapters import Adapter
from rlhfjax.hub.architectures import ARCHITECTURES, architecture_of
from rlhfjax.hub.files import ADAPTER_CONFIG, Checkpoint
from rlhfjax.hub.tensors import forget_fetched
from rlhfjax.hub.weights import Storage, WeightReader, stored_shapes
from rlhfjax.models import place_weights
from rlhfjax.models.lora import HEAD_MODULES
from rlhfjax.models.networks.layers import INITIAL_WEIGHTS

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
GEMMA_IMAGE_TOKEN = "<image_soft_token>"
"""Gemma 3's small models share the tokenizer of those that read images, and do not embed this last token."""


class Source:
    """A model's checkpoint, and the adapter over it if `name` is one. No weights are touched until they are needed."""

    def __init__(self, name: str | Path) -> None:
        self._named = Checkpoint(name)
        self.adapter = Adapter(self._named) if self._named.has(ADAPTER_CONFIG) else None
        self.base = self.adapter.base() if self.adapter else self._named
        stored = self.stored_config = self.base.json("config.json")
        model_type = stored.get("model_type")
        require(
            model_type in ARCHITECTURES,
            f"{self.base.name} has the architecture {model_type!r}. Supported: {', '.join(ARCHITECTURES)}.",
        )
        with reading(self.base.folder / "config.json"):
            self.config = AutoConfig.from_pretrained(self.base.folder)
        require(
            self.config.model_type in ARCHITECTURES,  # transformers reads a Mistral with layer_types as a Ministral
            f"{self.base.name} is a {self.config.model_type} model, which is not supported, by its layer_types.",
        )
        quantization = stored.get("quantization_config") or {}
        is_mxfp4 = model_type == "gpt_oss" and quantization.get("quant_method") == "mxfp4"
        require(
            is_mxfp4 or not quantization,
            f"{self.base.name} has a quantization_config, and quantised checkpoints are not supported, but for gpt-oss "
            "in MXFP4. Name the original model (for an adapter, in base_model_name_or_path), and pass --quantize.",
        )
        if is_mxfp4:  # it is unpacked as it is read, and so are its exports
            del self.config.quantization_config, stored["quantization_config"]
            self.config.dtype = self.config.dtype or "bfloat16"
        if stored.get("tie_word_embeddings") is False:  # T5's config class overwrites it
            self.config.tie_word_embeddings = False
        self.architecture, self.original_config = architecture_of(self.config), copy.deepcopy(self.config)
        self.base_fingerprint: str | None = None
        """Of the weights as `read` found them."""
        self.tokenizer_checkpoint = self._named if self._named.has(*TOKENIZER_FILES) else self.base

    @property
    def has_tokenizer_files(self) -> bool:
        return self.tokenizer_checkpoint.has(*TOKENIZER_FILES)

    @property
    def stored_dtype(self) -> Any:
        """As the config has it."""
        dtype = self.config.dtype or self.config.get_text_config().dtype or "float32"
        return jnp.dtype(str(dtype).removeprefix("torch."))

    @cached_property
    def weights(self) -> WeightReader:
        tensors = self.base.tensors() | (self.adapter.tensors() if self.adapter else {})
        whole = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
        return WeightReader(self.base.name, self.architecture, whole, self.config.tie_word_embeddings)

    @property
    def adapts_head(self) -> bool:
        head = self.architecture.modules.get("score")
        return self.adapter is not None and f"{head}.weight" in self.adapter.tensors()

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.base.json("generation_config.json") | self._named.json("generation_config.json")

    def eos_tokens(self, tokenizer: Any) -> tuple[int, ...]:
        """Of the generation config only these are read: its top-k or penalties would change the policy unseen."""
        text = self.config.get_text_config()
        eos = self.generation_config.get(
            "eos_token_id", getattr(self.config, "eos_token_id", None) or getattr(text, "eos_token_id", None)
        )
        ids = [tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        ids += [tokenizer.get_added_vocab().get(token) for token in self.architecture.stop_tokens]
        return tuple(dict.fromkeys(x for x in ids if x is not None and x < text.vocab_size))

    def tokenizer(self, **options: Any) -> Any:
        checkpoint = self.tokenizer_checkpoint
        # Given no files, transformers would build an empty tokenizer.
        require(
            self.has_tokenizer_files,
            f"{checkpoint.name} has no tokenizer. Save one beside the model with tokenizer.save_pretrained.",
        )
        with reading(f"the tokenizer of {checkpoint.name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                checkpoint.folder, config=self.config, clean_up_tokenization_spaces=False, **options
            )
        if checkpoint is not self._named:  # an adapter may bring a template without a tokenizer
            with reading(template := self._named.folder / "chat_template.jinja"):
                own = template.read_text("utf-8") if template.exists() else None
            tokenizer.chat_template = (
                own or self._named.json("tokenizer_config.json").get("chat_template") or tokenizer.chat_template
            )
        embedded = self.config.get_text_config().vocab_size
        if tokenizer.get_added_vocab().get(GEMMA_IMAGE_TOKEN) == embedded:
            _make_plain_text(tokenizer.backend_tokenizer, GEMMA_IMAGE_TOKEN)
        require(
            len(tokenizer) <= embedded,
            f"The tokenizer of {checkpoint.name} has {len(tokenizer)} tokens, but the model embeds {embedded}.",
        )
        return tokenizer

    def read(
        self, shapes: Params, storage: Storage, mesh: Mesh | None, new_head_key: jax.Array | None = None
    ) -> Params:
        require(
            storage in get_args(Storage), f"Storage must be one of {', '.join(get_args(Storage))}, not {storage!r}."
        )
        if self.adapter and self.adapter.quantize and storage in ("float32", "checkpoint"):
            storage = self.adapter.quantize
        small = self.adapter.read(self.architecture, shapes) if self.adapter else {}
        large: Params = {}
        for index, (path, wanted) in enumerate(flatten_dict(shapes).items()):
            is_new = path[0] in HEAD_MODULES and (path[0] == "score" or not self.weights.find(path))
            if new_head_key is not None and is_new:
                drawn = INITIAL_WEIGHTS(jax.random.fold_in(new_head_key, index), wanted.shape, jnp.float32)
                small[path] = drawn if path == ("pooler", "kernel") else jnp.full_like(drawn, path[-1] == "scale")
            else:
                large |= self.weights.read(path, wanted.shape, storage, mesh)
        self.base_fingerprint = self.weights.fingerprint()
        require(
            not self.adapter or self.adapter.base_fingerprint in (None, self.base_fingerprint),
            f"The adapter {self._named.name} was trained over other weights than {self.base.name} now has. Set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to a copy of those, or use its run's merged model/.",
        )
        forget_fetched()
        self.weights.check_all_read()
        placed = unflatten_dict(small)
        placed = placed if mesh is None else place_weights(placed, mesh)
        return unflatten_dict(flatten_dict(placed) | large)

    def outline(self, shapes: Params, storage: Storage, mesh: Mesh) -> Params:
        """The shapes, types and places of what `read` returns, but for any adapter, from the config alone."""
        narrow = self.stored_dtype
        arrays = [stored_shapes(path, x.shape, storage, narrow, mesh) for path, x in flatten_dict(shapes).items()]
        return unflatten_dict({path: x for weight in arrays for path, x in weight.items()})


def _make_plain_text(backend: Any, token: str) -> None:
    state = json.loads(backend.to_str())
    state["added_tokens"] = [x for x in state["added_tokens"] if x["content"] != token]
    backend.__setstate__(json.dumps(state).encode())
