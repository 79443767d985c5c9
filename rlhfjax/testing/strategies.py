"""Hypothesis strategies. Each has one shape, so a function compiles once; a case shrinks to few real entries near 0."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rlhfjax.core.loss_functions import PairBatch
from rlhfjax.errors import require

Shape = tuple[int, ...]
MaskKind = Literal["any", "ragged", "holes", "empty"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenBatch:
    """Arrays are `[rows, length]`, unless they say otherwise. The fields are drawn independently."""

    mask: Any
    logprobs: Any
    old_logprobs: Any
    ref_logprobs: Any
    values: Any
    old_values: Any
    rewards: Any
    advantages: Any
    returns: Any
    scores: Any
    """`[rows]`."""
    tokens: Any
    logits: Any
    """`[rows, length, vocabulary]`."""
    ref_logits: Any
    entropy: Any

    @property
    def columns(self) -> Mapping[str, Any]:
        """Under any name, the `scores`."""
        return defaultdict(lambda: self.scores)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KTOBatch:
    """Arrays are `[rows]`."""

    mask: Any
    labels: Any
    logratios: Any
    mismatched_logratios: Any


def _numbers(shape: Shape, low: float, high: float) -> st.SearchStrategy[np.ndarray]:
    """Eighths: they print well, shrink fast, and are never so close that rounding alone tells them apart."""
    eighths = st.integers(round(8 * low), round(8 * high))
    return arrays(np.int32, shape, elements=eighths).map(lambda x: x.astype(np.float32) / 8)


def logits(shape: Shape = (4, 5, 3), bound: float = 5.0) -> st.SearchStrategy[np.ndarray]:
    """Float32 logits within plus or minus `bound`. The last axis is the vocabulary."""
    return _numbers(shape, -bound, bound)


def policy_pairs(shape: Shape = (4, 5, 3), bound: float = 5.0) -> st.SearchStrategy[tuple[np.ndarray, np.ndarray]]:
    """A policy's logits and a reference's: equal, as close as at the start of a run, or far apart."""
    parts = st.tuples(logits(shape, bound), logits(shape, bound), st.sampled_from([1.0, 2**-10, 0.0]))
    return parts.map(lambda drawn: (drawn[0] + np.float32(drawn[2]) * drawn[1], drawn[0]))


def masks(shape: Shape = (4, 5), kind: MaskKind = "any") -> st.SearchStrategy[np.ndarray]:
    """Boolean masks. A ragged row is true up to its length, which is 1 or more; with holes, any entry may be false."""
    lengths = arrays(np.int32, shape[:-1], elements=st.integers(1, shape[-1]), fill=st.nothing())
    kinds = {
        "holes": arrays(bool, shape, fill=st.nothing()),
        "ragged": lengths.map(lambda lengths: np.arange(shape[-1]) < lengths[..., None]),
        "empty": st.builds(np.zeros, st.just(shape), st.just(bool)),
    }
    require(kind in ("any", *kinds), f"A mask's kind must be any, {', '.join(kinds)}; not {kind!r}.")
    return st.one_of(*kinds.values(), kinds["holes"]) if kind == "any" else kinds[kind]


def rollouts(
    rows: int = 4, length: int = 5, vocab_size: int = 3, mask: MaskKind = "any"
) -> st.SearchStrategy[TokenBatch]:
    """All that a PPO-like loss or estimator could take."""
    shape = rows, length
    return st.builds(
        TokenBatch,
        mask=masks(shape, mask),
        entropy=_numbers(shape, 0, 5),
        scores=_numbers((rows,), -5, 5),
        tokens=arrays(np.int32, shape, elements=st.integers(0, vocab_size - 1)),
        **dict.fromkeys(("logprobs", "old_logprobs", "ref_logprobs"), _numbers(shape, -5, 0)),
        **dict.fromkeys(("values", "old_values", "rewards", "advantages", "returns"), _numbers(shape, -5, 5)),
        **dict.fromkeys(("logits", "ref_logits"), logits((*shape, vocab_size))),
    )


def kto_batches(rows: int = 8, mask: MaskKind = "any") -> st.SearchStrategy[KTOBatch]:
    """Summed log-ratios of rows and of their mismatched pairs. A batch may hold one class alone."""
    logratios = _numbers((rows,), -20, 20)
    return st.builds(KTOBatch, masks((rows,), mask), arrays(bool, rows), logratios, logratios)


def pair_batches(rows: int = 8, mask: MaskKind = "any") -> st.SearchStrategy[PairBatch]:
    """What a preference loss takes: the summed log-probabilities and the lengths of each pair's completions."""
    logprobs, lengths = _numbers((rows,), -20, -0.125), arrays(np.int32, rows, elements=st.integers(1, 9))
    return st.builds(PairBatch, *[logprobs] * 4, lengths, lengths, masks((rows,), mask))
