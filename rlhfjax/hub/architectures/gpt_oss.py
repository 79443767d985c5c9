"""OpenAI's gpt-oss."""

from typing import Any

from rlhfjax.hub.architectures import mixtures
from rlhfjax.hub.architectures.decoder import ATTENTION, family, layer_kinds
from rlhfjax.models.experts.dispatch import Clamp


def _gpt_oss(config: Any) -> dict[str, Any]:
    return mixtures.with_experts(config, layer_kinds(config, sliding="listed"), config.intermediate_size) | {
        "biased": (*ATTENTION * config.attention_bias, "router", "experts"),
        "has_sinks": True,
        # Earlier releases of transformers do not give their defaults to the config.
        "expert_clamp": Clamp(getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)),
    }


_BLOCK = mixtures.BLOCK | {
    "sinks": "self_attn.sinks",
    "router": "mlp.router",
    "router_bias": "mlp.router",
    "experts_gate_up_bias": "mlp.experts.gate_up_proj_bias",
    "experts_down_bias": "mlp.experts.down_proj_bias",
}

GPT_OSS = family(
    "GptOss",
    _gpt_oss,
    _BLOCK,
    exports_joined_experts=True,
    experts_transposed=False,
    stop_tokens=("<|return|>", "<|call|>"),
)
