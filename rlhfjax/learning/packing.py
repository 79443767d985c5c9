"""A device's rows of a rollout, cut into packs of real tokens as the step runs.

A pack is a run of adjacent rows without their padding, in which a prompt that they share stands once. Its shapes are
fixed while tracing, and only the number of packs follows the lengths, so no drift in them compiles anything.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import PackedFunction, Params, Policy, SharedBudget
from rlhfjax.models.experts.router import RouterUsage
from rlhfjax.models.layout import shared_columns
from rlhfjax.models.scoring import hidden_before
from rlhfjax.parallel.sharding import platform
from rlhfjax.parallel.shards import largest_of_shards
from rlhfjax.sampling.trajectories import Responses

Carry = TypeVar("Carry")

MOST_TOKENS = {"cpu": 2304, "tpu": 10240, "gpu": 10240}
"""In a pack, unless one row is longer. More would take memory and be no faster."""
FEWEST_LARGER_PACKS = 16
"""On a GPU each pack copies the weights and adds a whole gradient, but the last is half empty. So a batch that makes at
least this many may have them up to twice as large."""
CPU_SIZES = (0.3, 0.55, 0.75, 0.9, 1.0)
"""A CPU's batch is only a few packs, so they come in these shares of the largest, and each takes the least it fits."""
SHORTEST_SIZED = 33
"""With a lower limit on responses there is one size, since more take longer to compile than they save."""


class PackShape(NamedTuple):
    rows: int
    tokens: int
    trained: int
    """Room for the responses' tokens, at which there are logits."""
    usually_trained: int
    """How many of them full rows bring."""


class PackPlan(NamedTuple):
    shapes: tuple[PackShape, ...]
    """Smallest first."""
    most_packs: int
    """Their number when every row is full."""
    full_rows: int
    """The rows that each then holds."""
    is_single: bool
    """Whether one pack holds the rows even if none of them share a prompt."""
    name: str = "packs"
    """Of the loop over them, by which `rlhfjax plan` knows it."""


def plan_packs(policy: Policy, rows: int, prompt: int, response: int, group: int, microbatch: int | None) -> PackPlan:
    """For a device's `rows`, of which each `group` share a prompt. No pack outgrows `microbatch` full rows."""
    width = prompt + response - 1
    if not isinstance(policy.hidden, PackedFunction):
        count = min(microbatch or rows, rows)
        padded = PackShape(count, count * width, count * response, count * response)
        return PackPlan((padded,), -(-rows // count), count, count == rows)
    group, most = math.gcd(group, rows), MOST_TOKENS[platform()]

    def full_tokens(count: int) -> int:
        return -(-count // group) * prompt + count * (response - 1)

    if platform() == "gpu":
        most = min(max(full_tokens(rows) // FEWEST_LARGER_PACKS, most), 2 * most)
    capacity = min((microbatch or rows) * width, max(most, width))
    fitting = [n for n in range(1, rows + 1) if (n % group == 0 or group % n == 0) and full_tokens(n) <= capacity]
    most_packs = -(-rows // fitting[-1])
    full_rows = next(count for count in fitting if -(-rows // count) == most_packs)
    sizes = [full_tokens(full_rows)]
    if platform() == "cpu" and response >= SHORTEST_SIZED:
        largest = min(capacity, full_tokens(rows))
        others = sorted((math.ceil(share * largest) for share in CPU_SIZES), key=lambda size: abs(size - sizes[0]))
        sizes = sorted({*sizes, *others[1:]})  # the nearest gives way to the size of full rows
    elif platform() != "cpu":
        sizes = [sizes[0] + -sizes[0] % (512 if sizes[0] > 2048 else 128)]

    # Short rows fill a pack only if it takes more of them. That is free where attention too skips the padding.
    crowding = 16 if policy.hidden.ignores_padding(width) else 2 if 64 <= width <= 1024 else 1
    count = min(crowding * full_rows, rows)

    def shape(size: int) -> PackShape:
        # It can pass the size, since a prompt's last token predicts the first of each of its responses.
        usual = -(-full_rows * response * size // full_tokens(full_rows))
        return PackShape(count, size, min(max(size, usual), count * response), usual)

    return PackPlan(tuple(map(shape, sizes)), most_packs, full_rows, most_packs == 1 and group == 1)


@dataclass(frozen=True)
class Pack:
    """Moves arrays between the device's `[B, T, ...]`, the pack's rows `[R, T]` and its trained tokens `[K, ...]`."""

    responses: Responses
    """All of the device's."""
    rows: jax.Array
    """`[R]`, filled up with the index past the last."""
    shape: PackShape

    def of_rows(self, arrays: Any) -> Any:
        """A row that only fills the pack is all 0, and so masked."""
        return jax.tree.map(lambda x: x.at[self.rows].get(mode="fill", fill_value=0), arrays)

    def into_rows(self, arrays: Any, own: Any) -> Any:
        # For some shapes, the TPU compiler aborts if it may fuse the gather of `on_rows` into this scatter.
        own = jax.lax.optimization_barrier(own)
        return jax.tree.map(lambda x, new: x.at[self.rows].set(new, mode="drop"), arrays, own)

    @property
    def count(self) -> jax.Array:
        """Of the trained tokens, which come first among the K."""
        return self.of_rows(self.responses.mask).sum()

    @property
    def places(self) -> tuple[jax.Array, ...]:
        """Each trained token's row of the pack, and its place in the response."""
        return jnp.nonzero(self.of_rows(self.responses.mask), size=self.shape.trained)

    def of_tokens(self, arrays: Any) -> Any:
        rows, places = self.places
        return jax.tree.map(lambda x: x.at[self.rows[rows], places].get(mode="clip"), arrays)

    def on_rows(self, per_token: Any) -> Any:
        """With 0 where nothing is trained."""
        mask = self.of_rows(self.responses.mask)
        ranks = (jnp.cumsum(mask.ravel()) - 1).reshape(mask.shape)
        return jax.tree.map(lambda x: jnp.where(mask, x.at[ranks].get(mode="fill", fill_value=jnp.nan), 0), per_token)

    def hidden(self, network: Policy, weights: Params, replays: bool = False) -> tuple[jax.Array, RouterUsage | None]:
        """`[K, D]`, the states that predict the trained tokens. Only the policy `replays` the sampler's routing."""
        r = self.responses
        prompts, prompt_mask, tokens, mask = self.of_rows((r.prompts.tokens, r.prompts.mask > 0, r.tokens, r.mask))
        if not isinstance(network.hidden, PackedFunction):  # another model may need a token in every row
            prompt_mask |= ~prompt_mask.any(-1, keepdims=True)
        if not replays and network.vocab_size:  # the policy may draw an id from its own, longer padding of the table
            tokens = jnp.minimum(tokens, network.vocab_size - 1)
        tokens, mask = jnp.concatenate([prompts, tokens], 1), read_tokens(prompt_mask, mask)
        (rows, places), start = self.places, prompts.shape[1]
        token_indices, replay = rows * tokens.shape[1] + start + places, self.of_rows(r.routing) if replays else None
        budget = SharedBudget(self.shape.tokens, self.shape.trained)
        return hidden_before(network, weights, tokens, mask, token_indices, start, budget, replay)


def read_tokens(prompt_mask: jax.Array, trained: jax.Array) -> jax.Array:
    """`[B, P + T]`. A response is read up to its last trained token, which predicts nothing."""
    return jnp.concatenate([prompt_mask, jnp.arange(trained.shape[1]) < _trained_lengths(trained)[:, None] - 1], 1)


def _trained_lengths(mask: jax.Array) -> jax.Array:
    return jnp.where(mask, jnp.arange(mask.shape[1]) + 1, 0).max(-1)


def _next_fit(sizes: jax.Array, savings: jax.Array, capacity: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's pack, and each pack's contents.

    `sizes` `[B, 3]` counts rows, tokens and trained tokens, and is 0 for a row that is left out. A row takes less by
    its `savings` if the row above is in its pack.
    """

    def place(last: tuple[jax.Array, jax.Array], row: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        (pack, used), (size, saving) = last, row
        fits = (size[0] == 0) | ((pack >= 0) & (used + size - saving <= capacity).all())
        now = jnp.where(fits, pack, pack + 1), jnp.where(fits, used + size - saving, size)
        return now, now

    packs, used = jax.lax.scan(place, (jnp.asarray(-1, sizes.dtype), jnp.zeros_like(sizes[0])), (sizes, savings))[1]
    return packs, jnp.zeros_like(sizes).at[packs].max(used)


def fold_packs(
    function: Callable[[Pack, Carry], Carry], start: Carry, responses: Responses, needed: jax.Array, plan: PackPlan
) -> Carry:
    """Folds `function` over packs that hold the `needed` rows, each once. A single pack needs no loop."""
    rows, prompts, shapes = len(needed), responses.prompts, jnp.array(plan.shapes)[:, :3]
    needed &= responses.mask.any(-1)
    order = jnp.argsort(~needed, stable=True)
    lengths, prompt_lengths = _trained_lengths(responses.mask)[order], (prompts.mask > 0).sum(-1)[order]
    is_repeat = shared_columns(prompts.tokens[order], prompts.mask[order] > 0, prompts.mask.shape[1]) > 0
    sizes = jnp.stack([jnp.ones_like(lengths), prompt_lengths + lengths - 1, lengths], -1) * needed[order, None]
    savings = jnp.zeros_like(sizes).at[:, 1].set(prompt_lengths * (is_repeat & needed[order]))

    def packed_within(capacity: jax.Array) -> tuple[jax.Array, ...]:
        packs, contents = _next_fit(sizes, savings, capacity)
        kinds = (contents[:, None] > shapes[:-1]).any(-1).sum(-1)  # of the smallest shape that holds each
        return packs, kinds, jnp.where(contents[:, 0] > 0, shapes[kinds, 1], 0).sum()

    # The rows are packed up to each size in turn, and the cheapest way stands. Ties go to the larger packs.
    ways = jax.vmap(packed_within)(shapes[-1:] if plan.is_single else shapes[::-1])
    packs, kinds, _ = (x[ways[2].argmin()] for x in ways)
    count, kinds = largest_of_shards(packs[-1] + 1), largest_of_shards(kinds)

    def with_shape(shape: PackShape) -> Callable[[jax.Array, Carry], Carry]:
        def on_pack(index: jax.Array, carry: Carry) -> Carry:
            members = jnp.flatnonzero((packs == index) & needed[order], size=shape.rows, fill_value=rows)
            return function(Pack(responses, order.at[members].get(mode="fill", fill_value=rows), shape), carry)

        return on_pack

    branches = [with_shape(shape) for shape in plan.shapes]
    if plan.is_single:
        return jax.lax.switch(kinds[0], branches, 0, start)
    # It counts up to the number for full rows, so that the compiled program shows what those cost.
    first = plan.most_packs - count
    with jax.named_scope(plan.name):
        return jax.lax.fori_loop(
            first, plan.most_packs, lambda i, carry: jax.lax.switch(kinds[i - first], branches, i - first, carry), start
        )
