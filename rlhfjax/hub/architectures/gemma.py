"""Gemma 2, 3 and 4 as text models, alone or within a multimodal checkpoint."""

from typing import Any

from rlhfjax.errors import require
from rlhfjax.hub.architectures.base import activation, only
from rlhfjax.hub.architectures.decoder import ATTENTION, MODULES, family, layer_kinds, multimodal


def _gemma(config: Any) -> dict[str, Any]:
    both_ways = config.use_bidirectional_attention
    require(both_ways in (None, False, "vision"), f"use_bidirectional_attention={both_ways!r} is not supported.")
    return {
        "kinds": layer_kinds(config, sliding="listed"),
        "activation": activation(config.hidden_activation),
        "biased": ATTENTION * config.attention_bias,
        "norm_places": ("input", "output"),
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
    }


def _gemma2(config: Any) -> dict[str, Any]:
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    return _gemma(config) | {"norm": "offset rms", "attention_scale": scale, "attention_cap": cap}


def _gemma3(config: Any) -> dict[str, Any]:
    only(config, attn_logit_softcapping=None)
    return _gemma2(config) | {"query_key_norm": "head"}


def _gemma4(config: Any) -> dict[str, Any]:
    only(config, enable_moe_block=False)
    layer_embedding_size = getattr(config, "hidden_size_per_layer_input", 0) or 0
    if layer_embedding_size:
        only(config, vocab_size_per_layer_input=config.vocab_size)
    shared, kinds = _gemma(config), []
    own_keys = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    last_of_type = {layer_type: layer for layer, layer_type in enumerate(own_keys)}
    require(
        set(config.layer_types) <= set(own_keys), "config.json: num_kv_shared_layers leaves a layer no keys to read."
    )
    for layer, (kind, layer_type) in enumerate(zip(shared["kinds"], config.layer_types, strict=True)):
        if layer < len(own_keys):
            kinds.append(kind._replace(keys_as_values=config.attention_k_eq_v and kind.window is None))
        else:
            inner_size = kind.inner_size * (2 if config.use_double_wide_mlp else 1)
            kinds.append(kind._replace(reads_layer=last_of_type[layer_type], inner_size=inner_size))
    return shared | {
        "kinds": tuple(kinds),
        "query_key_norm": "head",
        "value_norm": True,
        "attention_scale": 1.0,
        "layer_embedding_size": layer_embedding_size,
        "scales_layers": True,
    }


_BLOCK = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    "layer_gate": "per_layer_input_gate",
    "layer_out": "per_layer_projection",
    "layer_out_norm": "post_per_layer_input_norm",
    "layer_scale": "layer_scalar",
}
_GEMMA4: dict[str, Any] = {
    "classifier": None,
    "modules": MODULES
    | {
        "layer_tokens": "model.embed_tokens_per_layer",
        "layer_projection": "model.per_layer_model_projection",
        "layer_projection_norm": "model.per_layer_projection_norm",
    },
    # Checkpoints keep these for the layers that read another's keys and values.
    "unused": (".k_proj.weight", ".v_proj.weight", ".k_norm.weight"),
}

GEMMA2 = family("Gemma2", _gemma2, _BLOCK)
GEMMA3_TEXT = family("Gemma3", _gemma3, _BLOCK, classifier_class="Gemma3TextForSequenceClassification")
GEMMA4_TEXT = family("Gemma4", _gemma4, _BLOCK, **_GEMMA4)
GEMMA4_UNIFIED_TEXT = family("Gemma4Unified", _gemma4, _BLOCK, **_GEMMA4)
GEMMA3 = multimodal(GEMMA3_TEXT, "Gemma3")
GEMMA4 = multimodal(GEMMA4_TEXT, "Gemma4")
GEMMA4_UNIFIED = multimodal(GEMMA4_UNIFIED_TEXT, "Gemma4Unified")
