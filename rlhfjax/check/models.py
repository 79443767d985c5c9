"""Random models in the manner of Qwen 2.5, which need no download."""

import dataclasses
from typing import Any

import numpy as np

from rlhfjax.core.protocols import Router
from rlhfjax.models.delta import DeltaSizes
from rlhfjax.models.networks.llama_block import LlamaConfig
from rlhfjax.models.networks.rope import Rope
from rlhfjax.models.networks.stacks import LayerKind
from rlhfjax.sampling.lanes import Request

HEAD_SIZE, KEY_HEADS = 128, 2


def qwen(layers: int, heads: int, inner_size: int, vocab_size: int, experts: int = 0, **options: Any) -> LlamaConfig:
    rope = Rope(tuple(1e6 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)))
    return LlamaConfig(
        vocab_size=vocab_size,
        max_positions=32_768,
        hidden_size=heads * HEAD_SIZE,
        inner_size=inner_size,
        layers=layers,
        heads=heads,
        kinds=(LayerKind(HEAD_SIZE, KEY_HEADS, inner_size, rope, has_experts=experts > 0),) * layers,
        biased=("query", "key", "value"),
        router=Router(layers, experts, 2, True) if experts else None,
        **options,
    )


def as_hybrid(config: LlamaConfig) -> LlamaConfig:
    """Two layers: Qwen 3.5's gated delta net, and gpt-oss's attention with a window and sinks."""
    kind = config.kinds[0]
    kinds = kind._replace(delta=DeltaSizes(2, 2, 64, 64, 4)), kind._replace(window=40)
    return dataclasses.replace(config, layers=2, kinds=kinds, has_sinks=True)


def requests(prompt_lengths: Any, limits: Any, vocab_size: int) -> list[Request]:
    """One for each limit, in equal groups that share a random prompt."""
    prompts = [np.random.default_rng(i).integers(vocab_size, size=n).tolist() for i, n in enumerate(prompt_lengths)]
    group = len(limits) // len(prompts)
    return [Request(prompts[i // group], np.array([0, i], np.uint32), int(n)) for i, n in enumerate(limits)]
