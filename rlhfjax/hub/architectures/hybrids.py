"""Qwen 3.5 and Qwen3-Next, in which most layers have a gated delta net in the place of attention."""

from functools import partial
from typing import Any

from rlhfjax.errors import require
from rlhfjax.hub.architectures import mixtures
from rlhfjax.hub.architectures.base import only
from rlhfjax.hub.architectures.decoder import MLP, family, layer_kinds, multimodal
from rlhfjax.models.delta import DeltaSizes
from rlhfjax.models.networks.stacks import LayerKind


def _dense(config: Any) -> dict[str, Any]:
    """On text, the three axes of Qwen's multimodal RoPE all have the same position, which makes it the usual one."""
    only(config, attention_bias=False, hidden_act="silu", attn_output_gate=True)
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    require(
        key_heads > 0 and heads % key_heads == 0,
        f"config.json: linear_num_key_heads={key_heads} does not divide linear_num_value_heads={heads}.",
    )
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    kinds = layer_kinds(config, partial_rope=True, delta=DeltaSizes(key_heads, heads // key_heads, *sizes))
    return {"kinds": kinds, "norm": "offset rms", "query_key_norm": "head", "gates_attention": True}


def _mixture(config: Any, renormalizes: bool = True) -> dict[str, Any]:
    dense = _dense(config)
    experts = mixtures.with_experts(config, dense["kinds"], config.moe_intermediate_size, renormalizes)
    return dense | experts | {"shared_expert_size": config.shared_expert_intermediate_size}


def _next(config: Any) -> dict[str, Any]:
    return _mixture(config, config.norm_topk_prob) | {"joins_delta_projections": True}


def _shared_expert(kind: LayerKind) -> dict[str, str]:
    """It is the MLP of a layer that has experts."""
    return {name: f"mlp.shared_expert.{name}_proj" for name in MLP if kind.has_experts}


_BLOCK = mixtures.BLOCK | {
    "qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_out": "linear_attn.out_proj",
    "write": "linear_attn.in_proj_b",
    "decay": "linear_attn.in_proj_a",
    "write_decay": "linear_attn.in_proj_ba",
    "decay_log_rate": "linear_attn.A_log",
    "decay_bias": "linear_attn.dt_bias",
    "convolution": "linear_attn.conv1d",
    "delta_norm": "linear_attn.norm",
    "shared_gate": "mlp.shared_expert_gate",
}
_hybrid = partial(
    family,
    block=_BLOCK,
    renamed=_shared_expert,
    expert_parts=mixtures.QWEN_PARTS,
    has_other_towers=True,
    # transformers keeps this in the names of a text model that it has taken out of a multimodal checkpoint.
    synonyms={"language_model.": ""},
)

QWEN3_5_TEXT = _hybrid("Qwen3_5", _dense, classifier_class="Qwen3_5TextForSequenceClassification")
QWEN3_5_MOE_TEXT = _hybrid("Qwen3_5Moe", _mixture, exports_joined_experts=True)
QWEN3_5 = multimodal(QWEN3_5_TEXT, "Qwen3_5")
QWEN3_5_MOE = multimodal(QWEN3_5_MOE_TEXT, "Qwen3_5Moe")
QWEN3_NEXT = _hybrid("Qwen3Next", _next, block=_BLOCK | {"qkv": "linear_attn.in_proj_qkvz"})
