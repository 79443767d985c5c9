"""A parser for the text of XLA's optimised HLO."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from rlhfjax.errors import UserError, require

Named = TypeVar("Named")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z\d\-]*)\((.*)$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{(.*?)\})?")
_NAMED_LINE = re.compile(r"^\s+(ROOT )?%\S+ = ")
_KERNEL = re.compile(r"tpu_custom_call|mosaic_gpu|triton|cub|cudnn|__gpu\$")
_DYNAMIC_SIZE = re.compile(r"\w\[[\d,]*(<=|\?)")


def unreadable(line: int, reason: str) -> UserError:
    return UserError(f"The plan cannot read line {line} of the compiled HLO: {reason}. See it with --save-hlo.")


class Array(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    in_hbm: bool
    """False if its layout names another memory space, such as VMEM's S(1)."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


@dataclass(eq=False)
class Op:
    name: str
    result: str
    opcode: str
    text: str = field(repr=False)
    """All that follows the opcode's opening bracket."""
    line: int
    computation: Computation = field(repr=False)

    def attribute(self, name: str) -> str:
        found = re.search(rf" {name}=(\{{[^}}]*\}}|[^ ,]+)", self.text)
        return found[1].strip("{}") if found else ""

    def called(self, *attributes: str) -> list[Computation]:
        """The computations that these attributes name."""
        names = (name for attribute in attributes for name in re.findall(r"%([\w.\-]+)", self.attribute(attribute)))
        return [self._named(self.computation.module.computations, name) for name in names]

    def _named(self, known: Mapping[str, Named], name: str) -> Named:
        if name not in known:
            raise unreadable(self.line, f"it names %{name}, which was not found")
        return known[name]

    @property
    def branches(self) -> list[Computation]:
        """Those of a conditional, in the order of their operands."""
        return self.called("branch_computations", "true_computation", "false_computation")

    @cached_property
    def fused(self) -> Computation | None:
        """The body of a fusion, or of an asynchronous start."""
        return next(iter(self.called("calls")), None)

    def with_fused(self) -> Iterator[Op]:
        """This op, and every op that is fused into it."""
        yield self
        for op in self.fused.ops.values() if self.fused else ():
            yield from op.with_fused()

    @property
    def arguments(self) -> str:
        return self.text.partition(")")[0]

    @cached_property
    def operands(self) -> list[Op]:
        return [self._named(self.computation.ops, name) for name in re.findall(r"%([\w.\-]+)", self.arguments)]

    @cached_property
    def scope(self) -> str:
        """JAX's name stack, as in "jit(step)/epochs/while". Ops that the compiler adds may have none."""
        found = re.search(r'op_name="(.*?)"', self.text)
        return found[1] if found else ""

    @cached_property
    def arrays(self) -> list[Array]:
        """Those of its result, with tuples flattened."""
        return [
            Array(tuple(int(size) for size in sizes.split(",") if size), int(bits or 8), "S(" not in layout)
            for bits, sizes, layout in _ARRAY.findall(self.result)
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def bytes(self) -> int:
        return sum(x.bytes for x in self.arrays)

    @cached_property
    def target(self) -> str:
        """What a custom call calls, and "" for any other op."""
        return self.attribute("custom_call_target").strip('"') if self.opcode == "custom-call" else ""

    @property
    def is_kernel(self) -> bool:
        """Whether it calls Pallas or a CUDA library. Other custom calls mostly allocate or relabel a buffer."""
        return bool(_KERNEL.search(self.target))

    @property
    def is_decision(self) -> bool:
        """Whether it only chooses what runs next."""
        return self.opcode in ("while", "conditional")

    @property
    def is_start(self) -> bool:
        """Whether it begins work that goes on beside the ops that follow."""
        return self.opcode.endswith("-start") or self.name.startswith("async-collective-start")

    @property
    def is_done(self) -> bool:
        """Whether it only waits for what a start began."""
        return self.opcode.endswith("-done") or self.name.startswith("async-collective-done")


class Computation:
    root: Op

    def __init__(self, module: Module) -> None:
        self.module = module
        self.ops: dict[str, Op] = {}

    @cached_property
    def users(self) -> dict[Op, list[tuple[Op, int]]]:
        """The ops that take each op, with its position among their operands."""
        found: dict[Op, list[tuple[Op, int]]] = {op: [] for op in self.ops.values()}
        for user in self.ops.values():
            for position, operand in enumerate(user.operands):
                found[operand].append((user, position))
        return found

    def parameter(self, number: int) -> Op:
        return next(op for op in self.ops.values() if op.opcode == "parameter" and op.arguments == str(number))


class Module:
    entry: Computation

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.lstrip().partition("\n")[0])
        self.devices = math.prod(map(int, counts))
        op = None
        for number, line in enumerate(text.splitlines(), 1):
            if header := _COMPUTATION.match(line):
                current = self.computations[header[2]] = Computation(self)
                if header[1]:
                    self.entry = current
            elif self.computations and (found := _INSTRUCTION.match(line)):
                is_root, name, result, opcode, rest = found.groups()
                if _DYNAMIC_SIZE.search(result):
                    raise unreadable(number, "its shape is dynamic")
                op = current.ops[name] = Op(name, result, opcode, rest, number, current)
                if is_root:
                    current.root = op
            elif _NAMED_LINE.match(line):
                raise unreadable(number, "it is no instruction of a known form")
            elif line == "}":
                op = None
            elif op is not None:  # a kernel's attributes span several lines
                op.text += line
        for name, computation in self.computations.items():
            require(hasattr(computation, "root"), f"The plan cannot read the compiled HLO: %{name} has no ROOT.")
        require(hasattr(self, "entry"), "This text is not the HLO of a compiled program: it has no ENTRY computation.")
