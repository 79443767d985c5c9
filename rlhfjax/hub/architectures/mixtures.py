"""Mixtures of experts."""

from typing import Any

from rlhfjax.core.protocols import Router
from rlhfjax.errors import require
from rlhfjax.hub.architectures.decoder import ATTENTION, family, layer_kinds


def _with_experts(config: Any, layers: set[int], inner_size: int, renormalizes: bool) -> dict[str, Any]:
    experts, chosen = config.num_experts, config.num_experts_per_tok
    require(0 < chosen <= experts, f"config.json: {chosen} of {experts} experts cannot be chosen.")
    kinds = tuple(
        kind._replace(has_experts=True, inner_size=inner_size) if layer in layers else kind
        for layer, kind in enumerate(layer_kinds(config, sliding="all"))
    )
    return {"kinds": kinds, "router": Router(len(layers), experts, chosen, renormalizes) if layers else None}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    experts = _with_experts(config, layers, config.moe_intermediate_size, config.norm_topk_prob)
    return experts | {"biased": ATTENTION * config.attention_bias, "query_key_norm": "head"}


def _mixtral(config: Any) -> dict[str, Any]:
    return _with_experts(config, set(range(config.num_hidden_layers)), config.intermediate_size, renormalizes=True)


_BLOCK = {"router": "mlp.gate", "experts_gate_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}

QWEN3_MOE = family(
    "Qwen3Moe", _qwen3_moe, _BLOCK, expert_parts={"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
)
MIXTRAL = family(
    "Mixtral",
    _mixtral,
    _BLOCK,
    expert_parts={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    synonyms={".block_sparse_moe.": ".mlp."},
    saved_as={".mlp.": ".block_sparse_moe."},
)
