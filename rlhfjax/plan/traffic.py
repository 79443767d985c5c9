"""The bytes that an op moves to and from HBM, by its shapes: with no tile padding, and no operand read twice."""

from rlhfjax.plan.counts import collectives_in, products_in
from rlhfjax.plan.hlo import Op

_SLICES = ("slice", "dynamic-slice", "gather")
# The position of the update among the operands. The first operand is changed in place.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
_TRANSFERS = ("copy-start", "slice-start", "async-start")


def hbm_bytes(op: Op) -> int:
    """Reads and writes. Arrays in VMEM are free, and a collective's bytes are counted on the links instead."""
    if not _moves_data(op):
        return 0
    if op.opcode in _TRANSFERS:
        ends = op.arrays[:2]
        return sum(min(x.bytes for x in ends) for end in ends if end.in_hbm)
    reads = (_read(op, i) for i, x in enumerate(op.operands) if len(x.arrays) == 1 and x.arrays[0].in_hbm)
    return sum(reads) + sum(size for size, array in zip(_written(op), op.arrays, strict=False) if array.in_hbm)


def copied_bytes(op: Op) -> int:
    """Its largest write to HBM, whether a copy, a transpose, a select or a slice that is stored.

    An update in place counts as its update. A matrix product's result is new data, and counts only if it is the size
    of an operand, as when a copy has been fused with the product.
    """
    if not _moves_data(op):
        return 0
    if op.opcode in _TRANSFERS:
        target = op.arrays[0 if op.opcode == "copy-start" else 1]
        return target.bytes if target.in_hbm else 0
    writes = [(size, array) for size, array in zip(_written(op), op.arrays, strict=False) if array.in_hbm]
    if any(products_in(op)):
        sizes = {array.size for operand in op.operands for array in operand.arrays}
        writes = [(size, array) for size, array in writes if array.size in sizes]
    return max((size for size, _ in writes), default=0)


def _moves_data(op: Op) -> bool:
    return not (op.is_done or op.is_decision or collectives_in(op) or (op.target and not op.is_kernel))


def _read(op: Op, position: int) -> int:
    """How much of that operand it reads."""
    if op.fused:
        return _read_by_users(op.fused.parameter(position))
    if position == 0 and op.opcode in _SLICES:
        return op.bytes
    return 0 if position == 0 and op.opcode in _UPDATES else op.operands[position].bytes


def _read_by_users(value: Op) -> int:
    """Within a fusion."""
    total = 0
    for user, position in value.computation.users[value]:
        is_view = user.opcode in ("bitcast", "custom-call") and user.bytes == value.bytes
        total += _read_by_users(user) if is_view and user is not user.computation.root else _read(user, position)
    return min(total, value.bytes)


def _written(op: Op) -> list[int]:
    """How much it writes of each array of its result."""
    if op.fused:
        return _written(op.fused.root)
    if op.opcode in ("tuple", "bitcast"):
        return [size for operand in op.operands for size in _written(operand)]
    if op.opcode in _UPDATES:
        return [op.operands[_UPDATES[op.opcode]].bytes]
    has_workspace = op.target.startswith("__cu") and len(op.arrays) > 1 and op.arrays[-1].bits == 8
    return [array.bytes for array in op.arrays[: -1 if has_workspace else None]]
