"""What the attention kernels compute and read, which HLO does not say: splash on a TPU, and cuDNN on a GPU."""

import re

import numpy as np

from rlhfjax.plan.hlo import Op, unreadable
from rlhfjax.plan.schedule import Execution, Program

SPLASH_BLOCK = 512
"""An assumption."""


def is_cudnn_attention(op: Op) -> bool:
    return op.target.startswith("__cudnn$fmha")


def is_attention(op: Op) -> bool:
    return is_cudnn_attention(op) or (op.is_kernel and "splash" in op.name)


def attention_flops(execution: Execution, program: Program) -> float:
    """Of one call."""
    op = execution.op
    if not is_cudnn_attention(op):
        keys = program.packed_keys.get("epochs" if execution.is_in("epochs") else "")
        return _splash_flops(op, keys if "packed_splash" in op.scope else None)
    keys = (
        _cudnn_keys(op)
        * _live_share(execution, program)
        / (2 if re.search(r'"mask_type": ?"\w*CAUSAL', op.text) else 1)
    )
    products = 5 if "Backward" in op.target else 2
    return products * 2 * op.operands[0].arrays[0].size * keys


def unread_bytes(execution: Execution, program: Program) -> float:
    """The part of one call's keys and values that lies past the lengths which it is given."""
    if not is_cudnn_attention(execution.op):
        return 0
    return sum(x.bytes for x in execution.op.operands[1:3]) * (1 - _live_share(execution, program))


def _live_share(execution: Execution, program: Program) -> float:
    """Rows are full, so only the responses' part of the cache has columns to spare. A call is known by its scope."""
    if not (execution.is_in("decode") and "response" in execution.op.scope and program.response_tokens):
        return 1
    columns = _cudnn_keys(execution.op)
    return float(np.minimum(np.arange(program.response_tokens), columns).mean()) / columns


def _cudnn_keys(op: Op) -> int:
    """The operands' axes come in several orders, but the scores always end with the keys."""
    scores = re.search(r'"intermediate_tensor_shape":.*?"dimensions": ?\[.*?"(\d+)"\]', op.text)
    if scores is None:
        raise unreadable(op.line, "cuDNN's attention has no intermediate_tensor_shape")
    return int(scores[1])


def _splash_flops(kernel: Op, keys_per_query: float | None) -> float:
    """On a packed list, those of the blocks that its mask leaves; otherwise, of those on and below the diagonal."""
    arrays = [(x, operand) for operand in kernel.operands for x in operand.arrays if len(x.shape) >= 3]
    queries = next(x for x, operand in arrays if operand.result.startswith(("bf16", "f32")))
    length = queries.shape[-2]
    causal = length * (0.5 + 0.5 / max(length // SPLASH_BLOCK, 1))
    products = next((count for name, count in (("dkv", 4), ("dq", 3)) if name in kernel.name), 2)
    return products * 2 * queries.size * (keys_per_query or causal)
