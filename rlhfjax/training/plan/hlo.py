"""Counting a compiled program's matrix products and collectives. XLA's own count takes each loop to run once."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Instruction(NamedTuple):
    result: str
    opcode: str
    rest: str

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name}=(\{{[^}}]*\}}|[^ ,]+)", self.rest)
        return found[1].strip("{}%") if found else ""

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.rest)

    @property
    def shape(self) -> list[int]:
        return [int(size) for size in _ARRAY.findall(self.result)[0][1].split(",") if size]

    @property
    def sizes(self) -> list[int]:
        """The bytes of each array in the result."""
        return [
            math.prod(int(size) for size in sizes.split(",") if size) * int(re.sub(r"\D", "", kind) or 8) // 8
            for kind, sizes in _ARRAY.findall(self.result)
        ]


class Collective(NamedTuple):
    kind: str
    bytes: int
    """Of one call's result, on one device."""
    calls: int
    loops: tuple[str, ...]
    """The named loops around it."""


class Program:
    """`open_loops` gives the turns of the loops that end on a condition, by the name of their `jax.named_scope`."""

    def __init__(self, text: str, open_loops: dict[str, int]) -> None:
        self._open_loops = open_loops
        self._computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = self._computations[header[2]] = {}
                if header[1]:
                    self._entry = header[2]
            elif found := _INSTRUCTION.match(line):
                current[found[1]] = Instruction(*found.groups()[1:])

    def flops(self) -> int:
        """On one device, without hand-written kernels."""
        return sum(
            times * 2 * _products(instruction, [computation[name] for name in instruction.operands[:2]])
            for instruction, computation, times, _ in self._walk(self._entry, 1, ())
            if instruction.opcode in ("dot", "convolution")
        )

    def collectives(self) -> list[Collective]:
        found: Counter[tuple[str, int, tuple[str, ...]]] = Counter()
        for instruction, _, times, loops in self._walk(self._entry, 1, ()):
            if (kind := instruction.opcode.removesuffix("-start")) in COLLECTIVES:
                size = sum(instruction.sizes) if kind == instruction.opcode else max(instruction.sizes)
                found[kind, size, loops] += times
        return [Collective(kind, size, calls, loops) for (kind, size, loops), calls in found.items()]

    def _walk(
        self, name: str, times: int, loops: tuple[str, ...]
    ) -> Iterator[tuple[Instruction, dict[str, Instruction], int, tuple[str, ...]]]:
        computation = self._computations[name]
        for instruction in computation.values():
            yield instruction, computation, times, loops
            if instruction.opcode == "while":
                scope = re.search(r'op_name="[^"]*?(\w+)\)*/while"', instruction.rest)
                named = (scope[1],) if scope and scope[1] in self._open_loops else ()
                turns = self._open_loops[named[0]] if named else self._turns(instruction)
                for part in ("condition", "body"):
                    yield from self._walk(instruction.attribute(part), times * turns, loops + named)
                continue
            links = ["calls", "branch_computations", "true_computation", "false_computation"]
            links += ["to_apply"] * (instruction.opcode == "call")
            for called in (part for link in links for part in instruction.attribute(link).split(", %") if part):
                yield from self._walk(called, times, loops)

    def _turns(self, loop: Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        # Otherwise it counts from 0 up to a bound, in strides where the compiler has unrolled it.
        condition, body = (self._computations[loop.attribute(part)] for part in ("condition", "body"))
        test, result = (next(reversed(part.values())) for part in (condition, body))
        counter, bound = condition[test.operands[0]], _constant(test, condition)
        if bound is None or counter.opcode != "get-tuple-element":
            return 1
        stride = _constant(body[result.operands[int(counter.attribute("index"))]], body)
        return -(-bound // (stride or 1))


def _constant(instruction: Instruction, computation: dict[str, Instruction]) -> int | None:
    """The whole number among its operands."""
    operands = (computation[name] for name in instruction.operands if name in computation)
    numbers = (re.match(r"\d+", operand.rest) for operand in operands if operand.opcode == "constant")
    return next((int(number[0]) for number in numbers if number), None)


def _products(instruction: Instruction, operands: list[Instruction]) -> int:
    left, right, result = operands[0].shape, operands[1].shape, instruction.shape
    if instruction.opcode == "dot":
        summed = [left[int(axis)] for axis in instruction.attribute("lhs_contracting_dims").split(",") if axis]
        return math.prod(result) * math.prod(summed)

    # The TPU compiler writes a batched product as a convolution, most of whose window falls on padding.
    labels = re.split("_|->", instruction.attribute("dim_labels"))
    inputs, kernel, outputs = (dict(zip(*x, strict=True)) for x in zip(labels, (left, right, result), strict=True))
    window = {name: sizes.split("x") for name, sizes in (x.split("=") for x in instruction.attribute("window").split())}
    count = outputs["b"] * outputs["f"] * kernel["i"]
    for axis in range(len(left) - 2):
        stride, spread, gaps, low = (
            int(window[name][axis].split("_")[0]) if name in window else default
            for name, default in (("stride", 1), ("lhs_dilate", 1), ("rhs_dilate", 1), ("pad", 0))
        )
        places = np.arange(outputs[str(axis)])[:, None] * stride + np.arange(kernel[str(axis)]) * gaps - low
        count *= int(((places >= 0) & (places % spread == 0) & (places // spread < inputs[str(axis)])).sum())
    return count
