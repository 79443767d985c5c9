"""The names and the trip counts of a compiled program's while loops."""

import re

from rlhfjax.plan.hlo import Computation, Op

# What JAX adds to the name stack by itself, and which so may stand between a scope and its loop.
_TRANSPARENT = ("", "shard_map", "checkpoint", "remat", "rematted_computation", "closed_call")
_SAME_VALUE = ("copy", "copy-start", "copy-done", "bitcast", "convert", "opt-barrier")

Callers = tuple[Op, ...]
"""The loops, conditionals and calls around an op, outermost first."""


def scope_names(op: Op) -> list[str]:
    """Its name stack without transforms: "transpose(jvp(name))" becomes "name". A "jit(function)" stays as it is."""
    names = (re.sub(r"\b(?!jit\()\w+\(|\)", "", part) for part in op.scope.split("/"))
    return [name for name in names if name not in _TRANSPARENT]


def loop_name(loop: Op) -> str:
    """The `jax.named_scope` directly around it."""
    names = scope_names(loop)
    return names[-2] if len(names) > 1 and names[-1] == "while" else ""


def known_trip_count(loop: Op) -> int | None:
    """The count that the compiler has noted. Such a loop runs without asking its condition."""
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.text)
    return int(known[1]) if known else None


def constant_trip_count(loop: Op, callers: Callers) -> int | None:
    """None unless a counter runs from a constant to a constant, in constant strides."""
    if (known := known_trip_count(loop)) is not None:
        return known
    (condition, body), inside = loop.called("condition", "body"), (*callers, loop)
    test = _source(condition.root)
    if test.opcode != "compare" or (index := _state_index(test.operands[0])) is None:
        return None
    first, bound = _element(loop.operands[0], index, callers), _constant(test.operands[1], inside)
    stride = _increase(_next_state(body, index), index, inside)
    if first is None or bound is None or not stride:
        return None
    past_bound = {"LT": 0, "GT": 0, "LE": 1, "GE": -1}.get(test.attribute("direction"))
    return None if past_bound is None else len(range(first, bound + past_bound, stride))


def _source(op: Op) -> Op:
    return _source(op.operands[0]) if op.opcode in _SAME_VALUE else op


def _state_index(op: Op) -> int | None:
    """Which element of a loop's state it is, if any."""
    op = _source(op)
    is_state = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
    return int(op.attribute("index")) if is_state else None


def _next_state(body: Computation, index: int) -> Op:
    return body.root.operands[index] if body.root.opcode == "tuple" else body.root


def _increase(op: Op, index: int, callers: Callers) -> int | None:
    """The constant by which it exceeds that element of the state. An unrolled body adds to it several times."""
    op = _source(op)
    if _state_index(op) == index:
        return 0
    if op.opcode == "add":
        for counter, addend in (op.operands, op.operands[::-1]):
            before, added = _increase(counter, index, callers), _constant(addend, callers)
            if before is not None and added is not None:
                return before + added
    return None


def _constant(op: Op, callers: Callers) -> int | None:
    op = _source(op)
    if op.opcode == "get-tuple-element":
        return _element(op.operands[0], int(op.attribute("index")), callers)
    return int(op.arguments) if op.opcode == "constant" and re.fullmatch(r"-?\d+", op.arguments) else None


def _element(state: Op, index: int, callers: Callers) -> int | None:
    """The constant at `index` of a tuple. The compiler often passes constants into a loop as part of its state."""
    state = _source(state)
    if state.opcode == "tuple":
        return _constant(state.operands[index], callers)
    if state.opcode == "while":
        is_invariant = _state_index(_next_state(state.called("body")[0], index)) == index
        return _element(state.operands[0], index, callers) if is_invariant else None
    if state.opcode != "parameter" or not callers:
        return None
    caller = callers[-1]
    if caller.opcode == "while":
        return _element(caller, index, callers[:-1])
    position = 1 + caller.branches.index(state.computation) if caller.branches else int(state.arguments)
    return _element(caller.operands[position], index, callers[:-1])
