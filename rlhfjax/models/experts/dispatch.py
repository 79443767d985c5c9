"""Every token reaches all of its experts, wherever they lie: none is dropped.

On a mesh the experts are shared among the axes expert and tensor. The devices of those axes see each other's tokens,
each computes for its own experts, and the results are summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from rlhfjax.core.protocols import Params
from rlhfjax.models.experts.products import grouped_product, tile_size, tiled_product, zeros_after
from rlhfjax.models.experts.router import Choices
from rlhfjax.models.quantization import STORED_FORMS, dequantize
from rlhfjax.parallel.sharding import EXPERT_MODULES, platform, tensor_size
from rlhfjax.parallel.shards import expert_size, whole

CAPACITY_FACTOR = 1.5
"""A device has room for this many times its even share of the choices. Any more take further turns of a loop."""


class Clamp(NamedTuple):
    """gpt-oss's gating. The columns of gate and up alternate, and both are bounded."""

    limit: float
    steepness: float

    def gated(self, joined: jax.Array) -> jax.Array:
        gate, up = jnp.unstack(joined.astype(jnp.float32).reshape(*joined.shape[:-1], -1, 2), axis=-1)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return (gate * jax.nn.sigmoid(self.steepness * gate) * (up + 1)).astype(joined.dtype)


class Experts(NamedTuple):
    """Gated MLPs."""

    number: int
    activation: Callable[[jax.Array], jax.Array]
    is_decoding: bool = False
    """Then there are few tokens, and no gradient."""
    clamp: Clamp | None = None
    """In the place of the activation."""

    def gated(self, joined: jax.Array) -> jax.Array:
        if self.clamp is not None:
            return self.clamp.gated(joined)
        gate, up = jnp.split(joined, 2, -1)
        return self.activation(gate) * up


def mixture(experts: Experts, weights: Params, x: jax.Array, choices: Choices) -> jax.Array:
    """`[tokens, hidden]`: the sum of the outputs of each token's experts, weighted by their gates.

    A module of the `weights` may have a `bias`, `[experts, outputs]`, which every device has whole.
    """
    if not experts.is_decoding:  # narrowed first, so that fewer bytes travel
        weights = whole(jax.tree.map_with_path(partial(_narrowed, x.dtype), weights))
    tokens, devices = (x, choices.experts, choices.gates), expert_size()
    # XLA aborts on a CPU at a bfloat16 sum over devices, if the tensor axis is left to the compiler.
    in_transit = jnp.float32 if platform() == "cpu" else x.dtype
    if devices > 1:
        everyones, chosen, gates = jax.lax.all_gather((x.astype(in_transit), *tokens[1:]), "expert", tiled=True)
        own = experts.number // devices
        first = jax.lax.axis_index("expert") * own
        tokens = everyones.astype(x.dtype), chosen - first, gates
        weights = jax.tree.map_with_path(
            lambda path, y: jax.lax.dynamic_slice_in_dim(y, first, own) if path[1].key == "bias" else y, weights
        )
    on_own = partial(_of_own_experts, experts, experts.number // (devices * tensor_size()))
    if tensor_size() == 1:
        mixed = on_own(weights, *tokens)
    else:
        mixed = _over_tensor_axis(on_own, experts.number // devices, weights, *tokens)
    if devices > 1:
        mixed = jax.lax.psum_scatter(mixed.astype(in_transit), "expert", tiled=True).astype(x.dtype)
    return mixed


def _narrowed(dtype: Any, path: Any, x: jax.Array) -> jax.Array:
    return x if path[1].key in ("codes", "scales", "bias") else x.astype(dtype)


def _over_tensor_axis(
    on_own: Callable[..., jax.Array],
    count: int,
    weights: Params,
    x: jax.Array,
    chosen: jax.Array,
    gates: Any,
) -> jax.Array:
    def on_device(weights: Params, first: jax.Array, x: jax.Array, chosen: jax.Array, gates: Any) -> Any:
        return on_own(weights, x, chosen - first[0], gates)[None]

    shared, each = PartitionSpec(), PartitionSpec("tensor")
    specs = each, each, *[shared] * 3
    firsts = jnp.arange(0, count, count // tensor_size())
    mapped = jax.shard_map(on_device, in_specs=specs, out_specs=each, axis_names={"tensor"}, check_vma=False)
    return mapped(weights, firsts, x, chosen, gates).sum(0, x.dtype)


def capacity_for(choices: int, own_share: float) -> int:
    capacity = int(CAPACITY_FACTOR * own_share * choices)
    return min(choices, capacity + -capacity % (512 if capacity > 512 else 8) or 8)


def _of_own_experts(
    experts: Experts, own: int, weights: Params, x: jax.Array, chosen: jax.Array, gates: jax.Array
) -> jax.Array:
    """This device's experts are those that `chosen` numbers from 0 to `own`."""
    if experts.is_decoding and platform() == "gpu":
        return _with_every_expert(
            experts, weights, x, ((chosen[..., None] == jnp.arange(own)) * gates[..., None]).sum(1)
        )
    flat = jnp.where((chosen >= 0) & (chosen < own), chosen, own).ravel()
    capacity = len(flat) if experts.is_decoding else capacity_for(len(flat), own / experts.number)
    order = jnp.pad(jnp.argsort(flat, stable=True), (0, -len(flat) % capacity))
    ends, tile = (flat[:, None] <= jnp.arange(own)).sum(0, jnp.int32), tile_size(len(flat) / experts.number)

    def part(turn: Any, order: Any, ends: Any, owners: Any, weights: Params, x: jax.Array, gates: jax.Array) -> Any:
        picks = jax.lax.dynamic_slice_in_dim(order, turn * capacity, capacity)
        rows, sizes = picks // gates.shape[1], jnp.diff(jnp.clip(ends - turn * capacity, 0, capacity), prepend=0)
        product = partial(_product_by_tiles if experts.is_decoding else _grouped_product, sizes, tile)
        # A row that only fills the turn belongs to no expert, and so gets no bias.
        owners = jnp.where(jnp.arange(capacity) < sizes.sum(), owners[picks], own)
        outputs = _mlps(experts, weights, product, x[rows], owners) * gates.ravel()[picks, None]
        return zeros_after(sizes, x.shape, jnp.float32).at[rows].add(outputs)

    mixed = part(0, order, ends, flat, weights, x, gates)
    if capacity < len(flat):
        mixed = _plus_overflow(part, mixed, -(-ends[-1] // capacity), (order, ends, flat), (weights, x, gates))
    return mixed.astype(x.dtype)


def _with_every_expert(experts: Experts, weights: Params, x: jax.Array, gates: jax.Array) -> jax.Array:
    """A GPU multiplies a few tokens by a matrix as fast as it reads it, and would wait for the host at every tile."""

    def product(x: jax.Array, stored: Params) -> jax.Array:
        return x @ dequantize(stored).astype(x.dtype)

    owners = jnp.arange(gates.shape[1])[:, None]
    outputs = _mlps(experts, weights, product, jnp.broadcast_to(x, (len(owners), *x.shape)), owners)
    return jnp.where(gates.T[..., None] != 0, outputs * gates.T[..., None], 0).sum(0).astype(x.dtype)


def _grouped_product(sizes: jax.Array, tile: int, x: jax.Array, stored: Params) -> jax.Array:
    return grouped_product(x, dequantize(stored).astype(x.dtype), sizes, tile)


def _product_by_tiles(sizes: jax.Array, tile: int, x: jax.Array, stored: Params) -> jax.Array:
    """Only the matrices of chosen experts are read and unpacked."""
    return tiled_product(x, lambda n: dequantize(jax.tree.map(lambda y: y[n], stored)).astype(x.dtype), sizes, tile)


def _mlps(
    experts: Experts, weights: Params, product: Callable[..., jax.Array], x: jax.Array, owners: jax.Array
) -> jax.Array:
    """`owners` has each row's expert."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        module = weights[name]
        y = product(x, {form: array for form, array in module.items() if form in STORED_FORMS})
        if "lora_down" in module:
            # On a GPU, XLA would join the two products of x, and copy the experts for that at every token.
            x = jax.lax.optimization_barrier(x) if experts.is_decoding and platform() == "gpu" else x
            y += product(product(x, {"kernel": module["lora_down"]}), {"kernel": module["lora_up"]})
        y = checkpoint_name(y, name)
        if "bias" in module:  # narrowed after the gather, so that its gradient is summed in float32
            y += module["bias"].at[owners].get(mode="fill", fill_value=0).astype(y.dtype)
        return y

    return linear(EXPERT_MODULES[1], experts.gated(linear(EXPERT_MODULES[0], x)))


# JAX cannot differentiate a loop whose length is known only when it runs, so the backward loop is written out.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _plus_overflow(part: Callable[..., jax.Array], first: jax.Array, turns: jax.Array, places: Any, inputs: Any) -> Any:
    with jax.named_scope("expert_overflow"):
        return jax.lax.fori_loop(1, turns, lambda turn, total: total + part(turn, *places, *inputs), first)


def _overflow_forward(part: Callable[..., jax.Array], first: jax.Array, *arguments: Any) -> Any:
    return _plus_overflow(part, first, *arguments), arguments


def _overflow_backward(part: Callable[..., jax.Array], arguments: Any, d_total: jax.Array) -> Any:
    turns, places, inputs = arguments

    def of_floats(tree: Any) -> Any:
        return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)

    def add_turn(turn: jax.Array, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, of_floats(jax.vjp(partial(part, turn, *places), *inputs)[1](d_total)))

    with jax.named_scope("expert_overflow"):
        d_inputs = jax.lax.fori_loop(1, turns, add_turn, jax.tree.map(jnp.zeros_like, of_floats(inputs)))
    return d_total, None, None, d_inputs


_plus_overflow.defvjp(_overflow_forward, _overflow_backward)
