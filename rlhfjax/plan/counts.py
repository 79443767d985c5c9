"""A compiled program's matrix products and collectives. XLA's own count takes each loop to run once."""

import math
import re
from collections.abc import Iterator

import numpy as np

from rlhfjax.plan.hlo import Op, unreadable
from rlhfjax.plan.schedule import Execution, Program

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def count_flops(program: Program) -> int:
    """The FLOPs of the matrix products on one device, without attention's kernels."""

    def total(executions: list[Execution]) -> float:
        return sum(x.times * product_flops(op) for x in executions for op in products_in(x.op))

    return round(total(program.executions(total)))


def count_collectives(program: Program) -> dict[str, dict[str, int]]:
    """The calls and the bytes of results on one device, by kind, with those of the token loop apart."""

    def total(executions: list[Execution]) -> float:
        return sum(x.times * collective_bytes(op) for x in executions for op in collectives_in(x.op))

    kinds: dict[str, list[tuple[float, int]]] = {}
    for x in program.executions(total):
        for op in collectives_in(x.op):
            name = collective_kind(op) + (" while decoding" if x.is_in("decode") else "")
            kinds.setdefault(name, []).append((x.times, collective_bytes(op)))
    return {
        name: {
            "calls": max(1, round(sum(times for times, _ in calls))),
            "bytes": round(sum(times * size for times, size in calls)),
        }
        for name, calls in sorted(kinds.items())
    }


def collective_kind(op: Op) -> str:
    return op.opcode.removesuffix("-start")


def collective_bytes(op: Op) -> int:
    """Those of its results. An asynchronous start lists its operands before them, unless it is an all-reduce."""
    lists_operands = op.is_start and collective_kind(op) != "all-reduce"
    return sum(x.bytes for x in (op.arrays[len(op.operands) : 2 * len(op.operands)] if lists_operands else op.arrays))


def collectives_in(op: Op) -> list[Op]:
    """Those that `op` begins. The fusions that continue and finish an asynchronous one each repeat it."""
    if op.is_done or "async_collective_fusion" in op.attribute("calls"):
        return []
    return [x for x in op.with_fused() if collective_kind(x) in COLLECTIVES]


def first_group(collective: Op) -> list[int]:
    """The devices of one of its groups, by their places in the mesh."""
    groups = collective.text.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d, ]+)\}", groups):  # {{0,1},{2,3}}
        return _numbers(listed[1])
    if iota := re.match(r"\[(?:\d+,)*(\d+)\]<=(.*)", groups):  # [2,4]<=[8]
        return _iota(iota[2])[: int(iota[1])]
    if named := re.match(r"mesh\[(.*?)\](.*?)\{(.*?)\}", groups):  # mesh['x'=2,'y'=4] {'x','y':(1)2}
        sizes = {axis: int(size) for axis, size in re.findall(r"'([^']+)'=(\d+)", named[1])}
        places = [0]
        for axis, before, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", named[3]):
            count = int(size or sizes[axis])
            stride = math.prod([*sizes.values()][[*sizes].index(axis) :]) // (int(before or 1) * count)
            places = [place + i * stride for place in places for i in range(count)]
        order = named[2].partition("device_ids=(")[2]
        devices = _iota(order) if order.startswith("[") else _numbers(order)
        return [devices[place] for place in places] if devices else places
    if groups and not groups.startswith("{}"):
        raise unreadable(collective.line, "its replica_groups have an unknown form")
    return list(range(collective.computation.module.devices))  # {} means one group of all


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str) -> list[int]:
    """From a text that begins as "[4,2]T(1,0)" does."""
    shape, order = map(_numbers, re.findall(r"\[(.*?)\](?:T\((.*?)\))?", text)[0])
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or None).ravel().tolist()


def products_in(op: Op) -> Iterator[Op]:
    return (x for x in op.with_fused() if x.opcode in ("dot", "convolution") or x.target.startswith("__cublas"))


def product_flops(op: Op) -> int:
    return 2 * _multiplications(op)


def _multiplications(op: Op) -> int:
    left, right, result = op.operands[0].shape, op.operands[1].shape, op.shape
    if op.opcode != "convolution":
        of_cublas = re.findall(r'"lhs_contracting_dimensions": ?\[(.*?)\]', op.text)
        summed = _numbers(of_cublas[0] if of_cublas else op.attribute("lhs_contracting_dims"))
        return math.prod(result) * math.prod(left[axis] for axis in summed)

    # The TPU compiler writes a batched product as a convolution, most of whose window falls on padding.
    labels = re.split("_|->", op.attribute("dim_labels"))
    inputs, kernel, outputs = (dict(zip(*x, strict=True)) for x in zip(labels, (left, right, result), strict=True))
    window = {name: sizes.split("x") for name, sizes in (x.split("=") for x in op.attribute("window").split())}
    count = outputs["b"] * outputs["f"] * kernel["i"]
    for axis in range(len(left) - 2):
        stride, spread, gaps, low = (
            int(window[name][axis].split("_")[0]) if name in window else default
            for name, default in (("stride", 1), ("lhs_dilate", 1), ("rhs_dilate", 1), ("pad", 0))
        )
        places = np.arange(outputs[str(axis)])[:, None] * stride + np.arange(kernel[str(axis)]) * gaps - low
        count *= int(((places >= 0) & (places % spread == 0) & (places // spread < inputs[str(axis)])).sum())
    return count
