"""A gated delta net between its projections: a short convolution, and then the delta rule.

It stands where attention would, and remembers a sequence in a `Recurrence`, whose size does not grow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhfjax.models.cache import Recurrence
from rlhfjax.models.delta.chunks import Chunks
from rlhfjax.models.delta.rule import Steps, by_chunks, by_token
from rlhfjax.models.layout import Layout
from rlhfjax.parallel.sharding import on_own_heads


class DeltaSizes(NamedTuple):
    key_heads: int
    group: int
    """The heads of values that each key head serves."""
    key_size: int
    value_size: int
    taps: int
    """The tokens that the convolution reads, the present one included."""

    @property
    def parts(self) -> tuple[int, int, int]:
        """A key head's channels: those of its query, its key and its values."""
        return self.key_size, self.key_size, self.group * self.value_size

    @property
    def state_size(self) -> int:
        return self.key_heads * self.group * self.key_size * self.value_size

    def by_head(self, x: jax.Array) -> jax.Array:
        """From all queries, then all keys and then all values, to `[..., key heads, channels]`."""
        parts = jnp.split(x, [self.key_heads * self.key_size, 2 * self.key_heads * self.key_size], -1)
        return jnp.concatenate([part.reshape(*x.shape[:-1], self.key_heads, -1) for part in parts], -1)


class DeltaInputs(NamedTuple):
    channels: jax.Array
    """`[tokens, key heads, channels]`, in the compute type."""
    write: jax.Array
    """`[tokens, key heads, group]`, as is the next."""
    log_decay: jax.Array


def delta_net(
    sizes: DeltaSizes, inputs: DeltaInputs, taps: jax.Array, layout: Layout, before: Recurrence | None
) -> tuple[jax.Array, Recurrence | None]:
    """`[tokens, key heads, group, value size]`; and each row's recurrence, unless the list is shorter than the grid.

    `taps` is `[taps, key heads, channels]`, with the present token's last.
    """
    method = _along_pack if len(inputs.channels) < layout.mask.size else _along_rows
    return on_own_heads(partial(method, sizes), sizes.key_heads)(inputs, taps, before, layout)


def _convolved(inputs: DeltaInputs, taps: jax.Array, history: Sequence[jax.Array]) -> DeltaInputs:
    """`history` has the channels that each of the `taps` reads."""
    # Flat, since a CPU is ten times slower to sum the taps' gradient over two axes.
    mixed: Any = sum(tap * x.reshape(-1, *tap.shape) for tap, x in zip(taps, history, strict=True))
    return inputs._replace(channels=mixed.reshape(inputs.channels.shape).astype(inputs.channels.dtype))


def _steps(sizes: DeltaSizes, inputs: DeltaInputs) -> Steps:
    """From convolved `inputs`."""
    activated = jax.nn.silu(inputs.channels.astype(jnp.float32))[..., None, :]
    *queries_keys, values = jnp.split(activated, [sizes.key_size, 2 * sizes.key_size], -1)
    queries, keys = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in queries_keys)
    values = values.reshape(*inputs.write.shape, -1)
    return Steps(queries * sizes.key_size**-0.5, keys, values, inputs.write[..., None], inputs.log_decay[..., None])


def _by_spans(sizes: DeltaSizes, chunks: Chunks, inputs: DeltaInputs, states: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The backward pass computes each span again, so only its inputs and the states before it are kept."""
    tokens, (spans, count, _, size) = len(inputs.channels), chunks.sees.shape

    def in_spans(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, spans * count * size - tokens), (0, 0), (0, 0))).reshape(spans, -1, *x.shape[1:])

    @partial(jax.checkpoint, prevent_cse=False)
    def next_span(states: jax.Array, own: tuple[DeltaInputs, Chunks]) -> tuple[jax.Array, jax.Array]:
        outputs, states = by_chunks(_steps(sizes, own[0]), states, own[1])
        return states, outputs.astype(inputs.channels.dtype)

    states, outputs = jax.lax.scan(next_span, states, (jax.tree.map(in_spans, inputs), chunks))
    return outputs.reshape(-1, *outputs.shape[2:])[:tokens], states


def _along_pack(sizes: DeltaSizes, inputs: DeltaInputs, taps: jax.Array, _: None, layout: Layout) -> Any:
    """A shared prompt is read once, and each of its responses goes on from its last tokens and its state."""
    parents, channels = layout.parents(), inputs.channels.astype(jnp.float32)
    history, earlier = [channels], parents
    for _tap in range(sizes.taps - 1):
        history.insert(0, channels.at[earlier].get(mode="fill", fill_value=0, wrap_negative_indices=False))
        earlier = jnp.where(earlier < 0, -1, parents[earlier])
    chunks = Chunks.of_pack(layout)
    states = jnp.zeros((*inputs.write.shape[1:], chunks.continues.shape[-1] * sizes.key_size, sizes.value_size), "f4")
    return _by_spans(sizes, chunks, _convolved(inputs, taps, history), states)[0], None


def _along_rows(
    sizes: DeltaSizes, inputs: DeltaInputs, taps: jax.Array, before: Recurrence | None, layout: Layout
) -> tuple[jax.Array, Recurrence]:
    """Side by side. A row's real tokens are adjacent, and come first if it has a recurrence `before` them."""
    (rows, width), heads = layout.mask.shape, inputs.write.shape[1:]
    inputs = jax.tree.map(lambda x: jnp.where(layout.mask[..., None, None], layout.unflatten(x), 0), inputs)
    if before is None:
        before = Recurrence(
            jnp.zeros((rows, heads[0], sizes.taps - 1, sum(sizes.parts)), inputs.channels.dtype),
            jnp.zeros((rows, heads[0] * heads[1], sizes.key_size, sizes.value_size), jnp.float32),
        )
    channels = jnp.concatenate([before.recent.swapaxes(1, 2), inputs.channels], 1)
    inputs = _convolved(inputs, taps, [channels[:, tap : tap + width] for tap in range(sizes.taps)])
    states = before.state.reshape(rows, *heads, *before.state.shape[2:])
    if width == 1:
        outputs, states = by_token(_steps(sizes, jax.tree.map(lambda x: x[:, 0], inputs)), states)
    else:
        outputs, states = jax.vmap(partial(_by_spans, sizes, Chunks.of_sequence(width)))(inputs, states)
    ends = jnp.where(layout.mask, jnp.arange(width) + 1, 0).max(-1)
    recent = jax.vmap(partial(jax.lax.dynamic_slice_in_dim, slice_size=sizes.taps - 1))(channels, ends)
    after = Recurrence(recent.swapaxes(1, 2), states.reshape(before.state.shape))
    return layout.flatten(outputs.reshape(rows, width, *heads, -1)).astype(channels.dtype), after
