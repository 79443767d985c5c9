"""What describes an architecture, and checks for reading its config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhfjax.errors import require
from rlhfjax.models.lora import Path, in_blocks
from rlhfjax.models.networks.layers import ACTIVATIONS
from rlhfjax.models.networks.stacks import LayerKind
from rlhfjax.parallel.sharding import EXPERT_MODULES

BARE_TENSORS = {"layer_scale", "decay_log_rate", "decay_bias", "sinks", *EXPERT_MODULES}
BARE_TENSORS |= {f"{name}_bias" for name in EXPERT_MODULES}
"""Those whose names end in no .weight or .bias."""


class Blocks(NamedTuple):
    prefix: str
    """Followed by the layer's number."""
    modules: dict[str, str]
    layers: tuple[int, ...] = ()
    """Those in this stack, if it does not hold all."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    config: Callable[..., Any]
    """(transformers' config, dtype=, remat=) -> ours."""
    init: Callable[..., Any]
    policy: Callable[..., Any] | None = None
    policy_class: str | None = None
    classifier: Callable[..., Any] | None = None
    classifier_class: str
    prefix: str
    """Starts the names of the backbone's weights, except in a checkpoint of the backbone alone."""
    modules: dict[str, str]
    blocks: dict[str, Blocks]
    """Under "block" if ours are block_0, block_1 and so on; otherwise under the name of their stacked weights."""
    renamed: Callable[[LayerKind], dict[str, str]] = lambda kind: {}
    """The modules that have other names in a layer of that kind."""
    blocks_transposed: bool = True
    """torch's Linear stores [out, in]; GPT-2's Conv1D stores [in, out], as we do."""
    experts_transposed: bool = True
    stop_tokens: tuple[str, ...] = ()
    """They end a turn, whether or not a checkpoint lists them among its EOS ids."""
    unused: tuple[str, ...] = ()
    """The endings of tensors that checkpoints hold in their blocks, and that transformers does not read either."""
    synonyms: dict[str, str] = field(default_factory=dict)
    """Parts of tensors' names that some checkpoints spell differently, and what stands for them in a `plain` name."""
    saved_as: dict[str, str] = field(default_factory=dict)
    """Parts of modules' names that published checkpoints spell differently."""
    expert_parts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """transformers joins a layer's experts in two tensors. A checkpoint may have these matrices for each."""
    exports_joined_experts: bool = False
    has_other_towers: bool = False
    """A checkpoint may hold more, for images or to predict further tokens, which is only passed on to exports."""

    def is_stacked(self, path: Path) -> bool:
        return path[0] in self.blocks

    def module_names(self, path: Path, shape: tuple[int, ...]) -> list[str]:
        """transformers' name for the module of the weight at `path`: one a layer, if it is stacked."""
        if not in_blocks(path):
            return [self.modules[path[0]]]
        stacked = self.is_stacked(path)
        prefix, modules, own = self.blocks[path[0] if stacked else "block"]
        layers = (own or range(shape[0])) if stacked else [int(path[0].removeprefix("block_"))]
        return [f"{prefix}.{layer}.{modules[path[1]]}" for layer in layers]

    def tensor_names(self, path: Path, shape: tuple[int, ...]) -> list[str]:
        ending = "" if path[-2] in BARE_TENSORS else ".bias" if path[-1] == "bias" else ".weight"
        return [module + ending for module in self.module_names(path, shape)]

    def expert_names(self, name: str, experts: int) -> list[list[str]]:
        """For each expert, those of its matrices that the tensor `name` joins."""
        module, _, joined = name.rpartition(".")
        return [[f"{module}.{i}.{part}.weight" for part in self.expert_parts[joined]] for i in range(experts)]

    def published(self, name: str) -> str:
        return _replaced(name, self.saved_as)

    def is_transposed(self, path: Path) -> bool:
        in_block = self.experts_transposed if path[-2] in EXPERT_MODULES else self.blocks_transposed
        return path[-1] == "kernel" and (in_block or not in_blocks(path))

    def plain(self, name: str) -> str:
        """A tensor's name as any checkpoint would give it. Old BERT checkpoints say gamma and beta."""
        return _replaced(name.removeprefix(self.prefix), {".gamma": ".weight", ".beta": ".bias"} | self.synonyms)


def _replaced(name: str, parts: dict[str, str]) -> str:
    for old, new in parts.items():
        name = name.replace(old, new)
    return name


def only(config: Any, **supported: Any) -> None:
    for name, value in supported.items():
        found = getattr(config, name, value)
        require(found == value, f"{config.model_type} with {name}={found!r} is not supported, only with {value!r}.")


def activation(name: str) -> str:
    require(name in ACTIVATIONS, f"The activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}.")
    return name


def sizes(config: Any) -> dict[str, Any]:
    width, heads = config.hidden_size, config.num_attention_heads
    has_head_size = vars(config).get("head_dim") or vars(config).get("d_kv")
    require(
        heads > 0 and (has_head_size or width % heads == 0),
        f"config.json: {heads} heads do not divide a width of {width}.",
    )
    require(config.num_hidden_layers > 0, f"config.json gives the model {config.num_hidden_layers} layers.")
    return {"vocab_size": config.vocab_size, "hidden_size": width, "layers": config.num_hidden_layers, "heads": heads}
