"""Sampling a batch in one pure function, for `jit` and `pmap`. It does on the device what the scheduler would."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from rlhfjax.core.protocols import Params, Policy
from rlhfjax.errors import require
from rlhfjax.parallel.shards import by_shard, largest_of_shards, shard_count
from rlhfjax.sampling.settings import Sampling, check_fits, is_stop
from rlhfjax.sampling.slots import NOWHERE, Capacity, Cursors, SlotFunctions, Slots, Weights
from rlhfjax.sampling.trajectories import Prompts, Responses, TokenRecord

COLUMNS_READ_AT_ONCE = 64


class Context(NamedTuple):
    """Tokens that follow each prompt, and are read before any is sampled."""

    tokens: Any
    """`[B, max_new_tokens]`."""
    lengths: Any


class _Progress(NamedTuple):
    slots: Slots
    cursors: Cursors
    record: TokenRecord
    rows: jax.Array
    """Of the batch, for each slot."""
    seats: jax.Array
    prompt_routing: Any


@partial(jax.jit, static_argnames=("policy", "sampling", "group", "slots"))
def generate(
    policy: Policy,
    params: Params,
    keys: jax.Array,
    prompts: Prompts,
    sampling: Sampling,
    group: int = 1,
    slots: int | None = None,
) -> Responses:
    """Samples one response for each row, and stops as soon as every row has ended.

    Args:
        policy: the model.
        params: its weights.
        keys: one for each row. A response depends on its key and its prompt alone.
        prompts: `[B, P]`.
        sampling: how tokens are drawn, and when a response ends.
        group: if each prompt stands in that many adjacent rows, a device prefills and stores it once.
        slots: the most rows that decode at once. The others wait for a slot, so they need no KV cache until then.

    Returns:
        The tokens, with their logprobs and entropies.
    """
    return sample_batch(SlotFunctions(policy, sampling), Weights(params), keys, prompts, group, slots)


def sample_batch(
    functions: SlotFunctions,
    weights: Weights,
    keys: jax.Array,
    prompts: Prompts,
    group: int,
    slots: int | None,
    context: Context | None = None,
) -> Responses:
    """With a `context`, the result has only the new tokens, each in its place, and `prompts.limits` counts both."""
    require(slots is None or slots >= shard_count(), f"{slots} rollout slots are fewer than one for each device.")
    width, own_slots = prompts.tokens.shape[-1], slots and slots // shard_count()
    check_fits(functions.policy, functions.sampling, width)

    def on_shard(weights: Weights, rows: tuple[jax.Array, Prompts, Context | None]) -> Responses:
        capacity = Capacity.of(len(rows[0]), group, own_slots, width)
        return _sample(functions, weights, capacity, rows[0], rows[1].left_padded(), rows[2])

    # Narrowed and gathered once, so that the token loop moves activations and never weights.
    weights = weights._replace(model=functions.policy.for_decoding(weights.model))
    responses: Responses = by_shard(on_shard, weights, (keys, prompts, context))
    return responses


def _sample(
    f: SlotFunctions, weights: Weights, capacity: Capacity, keys: jax.Array, prompts: Prompts, context: Context | None
) -> Responses:
    (rows, width), longest, group = prompts.tokens.shape, f.sampling.max_new_tokens, capacity.seats
    limits = jnp.full(rows, longest) if prompts.limits is None else jnp.minimum(prompts.limits, longest)
    chex.assert_shape(limits, (rows,))
    requests = Cursors(keys, jnp.zeros(rows, int) if context is None else context.lengths, limits)
    admitted, (_, *fewer) = capacity.prefilled * group, [*capacity.slot_counts(longest), 0]

    def free_prompts(seats: jax.Array, cursors: Cursors) -> jax.Array:
        return jnp.ones(capacity.prompts, bool).at[seats // group].min(~cursors.is_active, mode="drop")

    def admit(new: jax.Array, now: _Progress) -> _Progress:
        own = jax.tree.map(lambda x: x[new], prompts)
        prefilled, routing = f.prefill(
            weights, jax.tree.map(lambda x: x[::group], own), 0 if context is None else longest
        )
        record = now.record
        if context is not None:
            prefilled, record = _read(f, weights, prefilled, jax.tree.map(lambda x: x[new], context), record, new)
        free, places = new, new[::group] // group
        if capacity.slots < rows:
            free = jnp.flatnonzero(~now.cursors.is_active, size=admitted)
            places = free if group == 1 else jnp.flatnonzero(free_prompts(now.seats, now.cursors), size=len(places))
        seats = places[:, None] * group + jnp.arange(group)
        slots = now.slots.put(prefilled, free.reshape(-1, group), seats)
        # A row that is not its group's prompt gets NaN, so that its update is skipped and not silently wrong.
        tokens = jnp.where(own.mask, own.tokens, -1)
        is_copy = (tokens == tokens[::group].repeat(group, 0)).all(-1)
        return _Progress(
            slots._replace(hidden=slots.hidden.at[jnp.where(is_copy, NOWHERE, free)].set(jnp.nan, mode="drop")),
            jax.tree.map(lambda x, request: x.at[free].set(request[new]), now.cursors, requests),
            record,
            now.rows.at[free].set(new),
            now.seats.at[free].set(seats.ravel()),
            jax.tree.map(lambda x, found: x.at[new].set(found.repeat(group, 0)), now.prompt_routing, routing),
        )

    def admit_and_decode(admission: jax.Array, now: _Progress) -> _Progress:
        now = admit(admission * admitted + jnp.arange(admitted), now)

        def goes_on(cursors: Cursors) -> jax.Array:
            live = cursors.is_active.sum()
            is_crowded = (capacity.slots - live < admitted) | (
                free_prompts(now.seats, cursors).sum() < capacity.prefilled
            )
            return jnp.where((admission + 1) * admitted < rows, is_crowded, live > fewer[0])

        return _Progress(*f.decode(weights, now[:3], now.rows, 0, goes_on), *now[3:])

    slots, nowhere = f.empty(weights, capacity, width), jnp.full(capacity.slots, NOWHERE, int)
    cursors = Cursors(keys[: capacity.slots], *jnp.zeros((2, capacity.slots), int))
    record = f.blank_record(weights, slots, cursors, rows, longest)
    routing = jax.tree.map(lambda x: jnp.zeros((rows, width, x.shape[-1]), x.dtype), record.routing)
    start = _Progress(slots, cursors, record, nowhere, nowhere, routing)
    slots, cursors, record, in_slots, _, routing = jax.lax.fori_loop(0, rows // admitted, admit_and_decode, start)

    for count, least in pairwise(fewer):  # the live rows move into fewer slots, each time they fit
        live = jnp.argsort(~cursors.is_active, stable=True)[:count]
        cursors, in_slots = jax.tree.map(lambda x, live=live: x[live], (cursors, in_slots))
        now = slots.take(live, shares_prompts=True), cursors, record
        slots, cursors, record = f.decode(weights, now, in_slots, 0, partial(_has_more_than, least), "drain")

    lengths = requests.lengths + record.mask.sum(-1)
    ended = (record.mask & is_stop(f.policy, f.sampling, record.tokens)).any(-1)
    record = record._replace(routing=jax.tree.map(lambda *x: jnp.concatenate(x, 1), routing, record.routing))
    return Responses(prompts=prompts, lengths=lengths, ended=ended, **record._asdict())


def _has_more_than(count: int, cursors: Cursors) -> jax.Array:
    return jnp.sum(cursors.is_active) > count


def _read(
    f: SlotFunctions, weights: Weights, slots: Slots, context: Context, record: TokenRecord, rows: jax.Array
) -> tuple[Slots, TokenRecord]:
    size = min(COLUMNS_READ_AT_ONCE, context.tokens.shape[1])

    def next_columns(index: jax.Array, now: tuple[Slots, TokenRecord]) -> tuple[Slots, TokenRecord]:
        columns, counts = index * size + jnp.arange(size), jnp.clip(context.lengths - index * size, 0, size)
        slots, found = f.extend(weights, now[0], context.tokens.at[:, columns].get(mode="clip"), counts)
        routing = jax.tree.map(lambda x, new: x.at[rows[:, None], columns].set(new, mode="drop"), now[1].routing, found)
        return slots, now[1]._replace(routing=routing)

    return jax.lax.fori_loop(0, largest_of_shards(-(-context.lengths.max() // size)), next_columns, (slots, record))
