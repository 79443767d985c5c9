"""For each supported `model_type`: our network's settings, and transformers' names for its weights."""

import dataclasses
from typing import Any

from rlhfjax.hub.architectures import bert, gemma, hybrids, llama, mixtures
from rlhfjax.hub.architectures.base import Architecture, Blocks
from rlhfjax.hub.architectures.deberta import DEBERTA
from rlhfjax.hub.architectures.gpt2 import GPT2
from rlhfjax.hub.architectures.gpt_oss import GPT_OSS
from rlhfjax.hub.architectures.modernbert import MODERNBERT
from rlhfjax.hub.architectures.t5 import T5

ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "smollm3": llama.SMOLLM3,
    "olmo2": llama.OLMO2,
    "olmo3": llama.OLMO3,
    "phi3": llama.PHI3,
    "gpt_neox": llama.GPT_NEOX,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "gemma4": gemma.GEMMA4,
    "gemma4_text": gemma.GEMMA4_TEXT,
    "gemma4_unified": gemma.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED_TEXT,
    "qwen3_moe": mixtures.QWEN3_MOE,
    "mixtral": mixtures.MIXTRAL,
    "gpt_oss": GPT_OSS,
    "qwen3_5": hybrids.QWEN3_5,
    "qwen3_5_text": hybrids.QWEN3_5_TEXT,
    "qwen3_5_moe": hybrids.QWEN3_5_MOE,
    "qwen3_5_moe_text": hybrids.QWEN3_5_MOE_TEXT,
    "qwen3_next": hybrids.QWEN3_NEXT,
    "t5": T5,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "distilbert": bert.DISTILBERT,
    "deberta-v2": DEBERTA,
    "modernbert": MODERNBERT,
}


def architecture_of(config: Any) -> Architecture:
    """With the layers that each stack of weights holds under transformers' `config`."""
    architecture = ARCHITECTURES[config.model_type]
    stacks = getattr(architecture.config(config), "stacks", None)
    if not stacks:
        return architecture
    prefix, modules, _ = architecture.blocks["blocks"]
    blocks = {x.name: Blocks(prefix, modules | architecture.renamed(x.kind), x.layers) for x in stacks}
    return dataclasses.replace(architecture, blocks=blocks)
