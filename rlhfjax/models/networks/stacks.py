"""Layers that differ, as stacks of equal ones that are each compiled once.

Gemma 3 27B repeats five sliding layers and a full one ten times, and ends with two sliding ones. That is two sections:
one with stacks of 50 and 10 layers, and one with a stack of 2.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
from flax import linen as nn

from rlhfjax.models.delta import DeltaSizes
from rlhfjax.models.networks.rope import Rope


class LayerKind(NamedTuple):
    """What may differ between the layers of one decoder."""

    head_size: int
    key_heads: int
    inner_size: int
    """Of the MLP, or of each expert."""
    rope: Rope | None = None
    window: int | None = None
    """A token sees only this many of the latest, itself included."""
    has_experts: bool = False
    keys_as_values: bool = False
    """One projection gives both."""
    reads_layer: int | None = None
    """It has no keys and values of its own, and attends to those of that earlier layer."""
    delta: DeltaSizes | None = None
    """A gated delta net stands in the place of attention."""


class Stack(NamedTuple):
    name: str
    """Of its weights."""
    kind: LayerKind
    layers: tuple[int, ...]


class Section(NamedTuple):
    """Adjacent layers. In each of the `repeats`, every stack in turn runs an equal share of its own."""

    stacks: tuple[Stack, ...]
    repeats: int


def sections_of(kinds: Sequence[LayerKind]) -> tuple[Section, ...]:
    runs = [(kind, tuple(layers)) for kind, layers in groupby(range(len(kinds)), kinds.__getitem__)]
    sections: list[Section] = []
    while runs:
        period, repeats = _longest_repetition([(kind, len(layers)) for kind, layers in runs])
        stacks, earlier = [], sum(len(section.stacks) for section in sections)
        for place, (kind, _) in enumerate(runs[:period]):
            layers = tuple(layer for _, run in runs[place : period * repeats : period] for layer in run)
            stacks.append(Stack(f"blocks_{earlier + place}" if earlier + place else "blocks", kind, layers))
        sections.append(Section(tuple(stacks), repeats))
        runs = runs[period * repeats :]
    return tuple(sections)


def _longest_repetition(runs: list[Any]) -> tuple[int, int]:
    """The period and the repeats that cover the most of the first `runs`; (1, 1) if nothing repeats."""
    found = [
        (period, repeats)
        for period in range(2, len(runs) // 2 + 1)
        for repeats in range(2, len(runs) // period + 1)
        if runs[: period * repeats] == runs[:period] * repeats
    ]
    return max(found, key=lambda pair: pair[0] * pair[1], default=(1, 1))


def run_section(
    section: Section, layer: Callable[[Stack, jax.Array, Any], Any], x: jax.Array, inputs: dict[str, Any], remat: Any
) -> tuple[jax.Array, dict[int, Any]]:
    """Calls `layer(stack, x, its inputs)`, which returns x and its outputs, for each layer. Those come by its number.

    Inputs lie under their stack's name, with its layers on the first axis, and are scanned under the `remat` policy.
    If any is a list of its layers' instead, as in decoding, the layers are unrolled and read those where they lie.
    """
    if any(map(_is_list, jax.tree.leaves(inputs, _is_list))):
        return _unrolled(section, layer, x, inputs)

    def period(x: jax.Array, own: dict[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
        outputs = {}
        for stack in section.stacks:
            one = jax.checkpoint(partial(layer, stack), prevent_cse=False, policy=remat)
            x, outputs[stack.name] = jax.lax.scan(one, x, own[stack.name])
        return x, outputs

    if section.repeats == 1:
        x, outputs = period(x, inputs)
    else:
        inputs = jax.tree.map(lambda y: y.reshape(section.repeats, -1, *y.shape[1:]), inputs)
        x, outputs = jax.lax.scan(period, x, inputs)
        outputs = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), outputs)
    return x, {n: _at(place, outputs[stack.name]) for stack in section.stacks for place, n in enumerate(stack.layers)}


def stack_weights(network: nn.Module, stack: Stack, block: nn.Module, *inputs: Any) -> Any:
    """The network's weights of that stack, which are drawn if it is being initialised."""
    if network.is_initializing():
        draw = jax.vmap(lambda key: block.init(key, *inputs)["params"])
        network.param(stack.name, lambda key: draw(jax.random.split(key, len(stack.layers))))
    return network.get_variable("params", stack.name)


def _unrolled(section: Section, layer: Callable[..., Any], x: jax.Array, inputs: dict[str, Any]) -> Any:
    traced_once, outputs = {stack.name: jax.jit(partial(layer, stack)) for stack in section.stacks}, {}
    for number, stack in sorted((number, own) for own in section.stacks for number in own.layers):
        leaves, structure = jax.tree.flatten(inputs[stack.name], _is_list)
        if stacked := {i: y for i, y in enumerate(leaves) if not _is_list(y)}:
            x, stacked = jax.lax.optimization_barrier((x, stacked))  # or XLA would cut them all up ahead of the loop
        own = jax.tree.unflatten(
            structure, (stacked.get(i, y)[stack.layers.index(number)] for i, y in enumerate(leaves))
        )
        x, outputs[number] = traced_once[stack.name](x, own)
    return x, outputs


def _is_list(x: Any) -> bool:
    return isinstance(x, list)


def _at(place: int, stacked: Any) -> Any:
    return jax.tree.map(lambda y: jax.lax.index_in_dim(y, place, keepdims=False), stacked)
