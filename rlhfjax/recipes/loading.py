"""The models of a run: which are loaded, in what form, and which of their weights train."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from rlhfjax.core.protocols import Params
from rlhfjax.data.tokenizing.tokens import feeds_encoder
from rlhfjax.errors import UserError, require, require_not_negative, require_positive
from rlhfjax.hub import Pretrained, load_classifier, load_policy
from rlhfjax.hub.adapters import target_modules
from rlhfjax.hub.weights import Storage
from rlhfjax.models.networks.layers import RematPolicy
from rlhfjax.models.quantization import Quantization
from rlhfjax.parallel.devices import Dtype


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    lora_rank: int = 0
    """Train LoRA adapters of this rank, and not the weights themselves; 0 trains the weights."""
    lora_alpha: float | None = None
    """As in PEFT, the adapter's product is scaled by this over the rank."""
    lora_targets: tuple[str, ...] = ()
    """The matrices to adapt, by transformers' names, as in q_proj v_proj; or qv, for those of queries and values."""
    quantize: Quantization | None = None
    """With LoRA, hold the matrices under the adapter in 4 or 8 bits."""
    dtype: Dtype | None = None
    """The type of the matrix products. Weights and logits stay float32."""
    remat: bool = False
    """Gradient checkpointing: save memory by computing each block again in the backward pass."""
    remat_policy: RematPolicy | None = None
    """What --remat keeps of each block, and so need not compute again: nothing, attention's output, or all of
    attention's projections too. It switches --remat on."""

    def __post_init__(self) -> None:
        require_not_negative(self, "lora_rank")
        require_positive(self, "lora_alpha")
        require(not isinstance(self.lora_targets, str), "lora_targets must be a list of names, and not one text.")
        require(
            self.dtype in (None, "float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {self.dtype!r}."
        )
        require(self.quantize in (None, "nf4", "int8"), f"--quantize must be nf4 or int8, not {self.quantize!r}.")

    @property
    def storage(self) -> Storage:
        return self.quantize or ("checkpoint" if self.lora_rank else "float32")

    def lora_options(self, model: Pretrained[Any], params: Params) -> dict[str, Any]:
        """The keywords of `init_lora`."""
        assert model._source is not None
        modules = target_modules(model._source.architecture, params, self.lora_targets)
        return {"alpha": self.lora_alpha, "modules": modules}


class Loader(NamedTuple):
    """Each function is (name, storage) -> model, weights. A run reads checkpoints, and `plan` only their configs."""

    policy: Callable[[Any, Storage], tuple[Pretrained[Any], Params]]
    classifier: Callable[[Any, Storage], tuple[Pretrained[Any], Params]]
    """With one label, whose head is new unless the checkpoint has one."""


Models = dict[str, tuple[Pretrained[Any], Params]]
"""Each model and its weights, by the flag that names it: "model", and perhaps "reference" and "critic"."""


def checkpoint_loader(options: ModelOptions, mesh: Mesh | None, seed: int) -> Loader:
    shared: Any = {"dtype": options.dtype, "remat": options.remat_policy or options.remat, "mesh": mesh}
    return Loader(
        lambda name, storage: load_for_text(name, storage=storage, **shared),
        lambda name, storage: load_classifier(name, storage=storage, **shared, new_head_key=jax.random.key(seed)),
    )


def policy_alone(settings: Any, loader: Loader) -> Models:
    return {"model": loader.policy(settings.model, settings.storage)}


def network_of(models: Models, role: str) -> Any:
    return models[role][0].network if role in models else None


def init_arguments(models: Models, new_adapter: Callable[[Params], Params] | None) -> dict[str, Params]:
    """The weights for an algorithm's `init`. With LoRA, `new_adapter` makes those that train."""
    arguments = {"params" if role == "model" else role: weights for role, (_, weights) in models.items()}
    for trained, base in (("params", "base"), ("critic", "critic_base")):
        if new_adapter and trained in arguments:
            arguments |= {base: arguments[trained], trained: new_adapter(arguments[trained])}
    return arguments


def load_for_text(name: str | Path, **options: Any) -> tuple[Pretrained[Any], Params]:
    """`load_policy`, of a model whose prompts the data layer can encode."""
    model, params = load_policy(name, **options)
    require(
        feeds_encoder(model.tokenizer) == model.config.is_encoder_decoder,
        f"The tokenizer of {name} does not suit it: that of an encoder-decoder, and no other, must close each text "
        "with EOS and have no BOS.",
    )
    return model, params


def check_one_vocabulary(models: Models) -> None:
    """The reference and the critic read the policy's token ids. Either side may have added tokens after the other's."""
    policy = models["model"][0].tokenizer
    for role in sorted(models.keys() - {"model"}):
        own, other = (
            {number: text for text, number in x.get_vocab().items()} for x in (policy, models[role][0].tokenizer)
        )
        number = next((n for n in sorted(own.keys() & other.keys()) if own[n] != other[n]), None)
        if number is not None:
            raise UserError(
                f"--{role} has another vocabulary than --model: token {number} is {other[number]!r} there, and "
                f"{own[number]!r} in the policy. Choose a model with the same tokenizer."
            )
        embedded = models[role][0].config.get_text_config().vocab_size
        require(len(own) <= embedded, f"--{role} embeds {embedded} tokens, but --model's tokenizer has {len(own)}.")
