"""What the families of the Llama decoder share: the usual names of its weights and of its config's options."""

import dataclasses
from collections.abc import Callable
from typing import Any

from rlhfjax.errors import require
from rlhfjax.hub.architectures.base import Architecture, Blocks, activation, only, sizes
from rlhfjax.hub.architectures.rope import rope_of, usable_positions
from rlhfjax.models.delta import DeltaSizes
from rlhfjax.models.networks.llama import init_llama, llama_classifier, llama_policy
from rlhfjax.models.networks.llama_block import LlamaConfig
from rlhfjax.models.networks.stacks import LayerKind

QKV = ("query", "key", "value")
ATTENTION, MLP = (*QKV, "attention_out"), ("gate", "up", "down")
MODULES = {"tokens": "model.embed_tokens", "final_norm": "model.norm", "output": "lm_head", "score": "score"}
BLOCK = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def layer_kinds(
    config: Any, *, sliding: str = "", partial_rope: bool = False, delta: DeltaSizes | None = None
) -> tuple[LayerKind, ...]:
    """The `sliding_window` holds for "all" layers, for those "listed" in `layer_types`, or by default for none.

    With `delta`, those that are listed as linear attention are delta nets of these sizes.
    """
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    known = {"full_attention": True, "sliding_attention": sliding == "listed", "linear_attention": delta is not None}
    unknown = {layer_type for layer_type in types if not known.get(layer_type)}
    require(not unknown, f"{config.model_type} with layer_types {sorted(unknown)} is not supported.")

    def kind(own: Any, layer_type: str) -> LayerKind:
        heads, key_heads = own.num_attention_heads, getattr(own, "num_key_value_heads", own.num_attention_heads)
        require(
            key_heads > 0 and heads % key_heads == 0, f"config.json: {key_heads} key heads do not divide the heads."
        )
        size = getattr(own, "head_dim", None) or own.hidden_size // heads
        if layer_type == "linear_attention":
            return LayerKind(size, key_heads, _inner_size(own), delta=delta)
        options = config.rope_parameters.get(layer_type, config.rope_parameters)
        rope = rope_of(options, size, config.max_position_embeddings, partial_rope)
        slides = sliding == "all" or layer_type == "sliding_attention"
        return LayerKind(size, key_heads, _inner_size(own), rope, config.sliding_window if slides else None)

    return tuple(kind(config.per_layer_config[layer], layer_type) for layer, layer_type in enumerate(types))


def _inner_size(config: Any) -> int:
    return int(config.intermediate_size if hasattr(config, "intermediate_size") else config.moe_intermediate_size)


def family(
    name: str, differences: Callable[[Any], dict[str, Any]], block: dict[str, str] | None = None, **options: Any
) -> Architecture:
    """`name` starts its class names. `differences` reads the rest of our config, and `block` adds to BLOCK."""

    def ours(whole: Any, **compute: Any) -> LlamaConfig:
        config = whole.get_text_config()
        only(config, rope_interleaved=False, is_causal=True)
        found = sizes(config) | differences(config)
        usual = {
            "kinds": lambda: layer_kinds(config),
            "activation": lambda: activation(config.hidden_act),
            "epsilon": lambda: config.rms_norm_eps,
        }
        found |= {setting: read() for setting, read in usual.items() if setting not in found}
        positions = usable_positions(config.rope_parameters, config.max_position_embeddings)
        tied, inner_size = whole.tie_word_embeddings, _inner_size(config)
        return LlamaConfig(**found, max_positions=positions, inner_size=inner_size, tied=tied, **compute)

    usual: dict[str, Any] = {
        "policy_class": f"{name}ForCausalLM",
        "classifier": llama_classifier,
        "classifier_class": f"{name}ForSequenceClassification",
        "prefix": "model.",
        "modules": MODULES,
        "blocks": {"blocks": Blocks("model.layers", BLOCK | (block or {}))},
        "unused": (".rotary_emb.inv_freq",),
    }
    return Architecture(config=ours, init=init_llama, policy=llama_policy, **usual | options)


def multimodal(text: Architecture, name: str) -> Architecture:
    """The same text model, in a checkpoint that holds other towers too."""

    def moved(module: str) -> str:
        return module.replace("model.", "model.language_model.", 1) if module.startswith("model.") else module

    return dataclasses.replace(
        text,
        policy_class=f"{name}ForConditionalGeneration",
        classifier_class=f"{name}ForSequenceClassification",
        modules={ours: moved(theirs) for ours, theirs in text.modules.items()},
        blocks={stack: blocks._replace(prefix=moved(blocks.prefix)) for stack, blocks in text.blocks.items()},
        synonyms={"language_model.model.": "", "language_model.": ""},
        has_other_towers=True,
    )
