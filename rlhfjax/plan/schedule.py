"""Which ops of a compiled program run, and how often."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rlhfjax.errors import UserError, require
from rlhfjax.plan.hlo import Computation, Module, Op
from rlhfjax.plan.loops import Callers, constant_trip_count, known_trip_count, loop_name, scope_names

_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_BOOKKEEPING |= {"opt-barrier", "after-all", "add-dependency", "partition-id", "replica-id"}


class Execution(NamedTuple):
    op: Op
    times: float
    loops: tuple[Op, ...]
    """The while loops around it, outermost first."""
    names: frozenset[str]
    """Those of the open loops around it."""

    def is_in(self, name: str) -> bool:
        return name in self.names


Weigh = Callable[[list[Execution]], float]


class Program:
    """`open_loops` maps the `jax.named_scope` directly around a loop to its mean trip count each time it is entered.

    A constant trip count in the program itself comes first, since a scope may hold a scan beside its open loop. Next
    comes a name of the form "outer/inner", within the open loop "outer".
    """

    def __init__(
        self,
        text: str,
        open_loops: Mapping[str, float],
        packed_keys: Mapping[str, float] | None = None,
        response_tokens: int = 0,
        calls: int = 1,
    ) -> None:
        self.calls = calls
        """How often a step launches it. All counts are those of a step."""
        self.response_tokens = response_tokens
        """The length to which the token loop's responses grow."""
        self.packed_keys = packed_keys or {}
        """The mean keys that splash visits for a query of a pack: in the loop "epochs", and under "" elsewhere."""
        self._module, self._open_loops = Module(text), open_loops
        ops = [op for computation in self._module.computations.values() for op in computation.ops.values()]
        self._loops = {loop_name(op) for op in ops if op.opcode == "while"}
        # XLA replaces a loop of one turn with its body, whose ops keep their scopes.
        missing = {name for name, turns in open_loops.items() if turns == 1 and name not in self._loops}
        self._inlined = frozenset(missing.intersection(name for op in ops for name in scope_names(op)))

    def require_loop(self, name: str, purpose: str) -> None:
        require(
            name in self._inlined or (name in self._loops and name in self._open_loops),
            f"The plan cannot find {purpose}: the compiled program has no while loop directly under "
            f"jax.named_scope({name!r}).",
        )

    def executions(self, weigh: Weigh | None = None) -> list[Execution]:
        """The ops that do work, and the decisions that depend on data.

        A conditional takes the branch that weighs most, or without `weigh`, every branch.
        """
        return list(self._walk(self._module.entry, (), self.calls, frozenset(), weigh))

    def _walk(
        self, computation: Computation, callers: Callers, times: float, outer: frozenset[str], weigh: Weigh | None
    ) -> Iterator[Execution]:
        loops, names = tuple(op for op in callers if op.opcode == "while"), outer
        for op in computation.ops.values():
            if op.opcode in _BOOKKEEPING:
                continue
            if self._inlined and op.scope:  # an op with no scope goes with the one before it
                names = outer | self._inlined.intersection(scope_names(op))
            inside = (*callers, op)
            if op.opcode == "while":
                turns, own = self._trip_count(op, callers, names), {loop_name(op)} & self._open_loops.keys()
                if known_trip_count(op) is None:
                    yield Execution(op, times * (turns + 1), loops, names)
                    yield from self._walk(op.called("condition")[0], inside, times * (turns + 1), names | own, weigh)
                if turns:
                    yield from self._walk(op.called("body")[0], inside, times * turns, names | own, weigh)
            elif op.opcode == "conditional":
                yield Execution(op, times, loops, names)
                branches = [list(self._walk(part, inside, times, names, weigh)) for part in op.branches]
                for branch in [max(branches, key=weigh)] if weigh else branches:
                    yield from branch
            elif op.opcode == "call":
                yield from self._walk(op.called("to_apply")[0], inside, times, names, weigh)
            else:
                yield Execution(op, times, loops, names)

    def _trip_count(self, loop: Op, callers: Callers, outer: frozenset[str]) -> float:
        if (constant := constant_trip_count(loop, callers)) is not None:
            return constant
        for name in (*(f"{around}/{loop_name(loop)}" for around in sorted(outer)), loop_name(loop)):
            if name in self._open_loops:
                return self._open_loops[name]
        raise UserError(
            f"The plan cannot tell how often the loop {loop.scope or loop.name} runs (line {loop.line} of its HLO). "
            "Its trip count is not a constant, and none is given for the jax.named_scope directly around it."
        )
