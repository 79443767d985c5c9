"""Mixtures of experts."""

from typing import Any

from rlhfjax.core.protocols import Router
from rlhfjax.errors import require
from rlhfjax.hub.architectures.decoder import ATTENTION, family, layer_kinds
from rlhfjax.models.networks.stacks import LayerKind

BLOCK = {"router": "mlp.gate", "experts_gate_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}
QWEN_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_experts(
    config: Any, kinds: tuple[LayerKind, ...], inner_size: int, renormalizes: bool = True
) -> dict[str, Any]:
    """In every layer, unless the config names some as Qwen's do."""
    step, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    layers = set(range(step - 1, len(kinds), step)) - set(dense)
    experts, chosen = config.num_experts, config.num_experts_per_tok
    require(0 < chosen <= experts, f"config.json: {chosen} of {experts} experts cannot be chosen.")
    kinds = tuple(
        kind._replace(has_experts=True, inner_size=inner_size) if layer in layers else kind
        for layer, kind in enumerate(kinds)
    )
    return {"kinds": kinds, "router": Router(len(layers), experts, chosen, renormalizes) if layers else None}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    experts = with_experts(
        config, layer_kinds(config, sliding="all"), config.moe_intermediate_size, config.norm_topk_prob
    )
    return experts | {"biased": ATTENTION * config.attention_bias, "query_key_norm": "head"}


def _mixtral(config: Any) -> dict[str, Any]:
    return with_experts(config, layer_kinds(config, sliding="all"), config.intermediate_size)


QWEN3_MOE = family("Qwen3Moe", _qwen3_moe, BLOCK, expert_parts=QWEN_PARTS)
MIXTRAL = family(
    "Mixtral",
    _mixtral,
    BLOCK,
    expert_parts={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    synonyms={".block_sparse_moe.": ".mlp."},
    saved_as={".mlp.": ".block_sparse_moe."},
)
