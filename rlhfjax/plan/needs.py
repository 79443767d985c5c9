"""The FLOPs and bytes that a model needs, from its config alone. Compiled programs are compared with these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from rlhfjax.models.lora import in_blocks
from rlhfjax.models.networks.stacks import LayerKind
from rlhfjax.parallel.sharding import EXPERT_MODULES


class Rows(NamedTuple):
    """A batch whose rows are all full."""

    size: int
    prompt: int
    response: int
    group: int = 1
    """How many adjacent rows share a prompt."""


@dataclass(frozen=True, kw_only=True)
class DecodeNeeds:
    """Bytes are those of one chip, in the compute type."""

    steps: int
    """The decode steps of a rollout, over which the token loop's costs are averaged."""
    weight_bytes: float
    live_cache_bytes: float
    """The keys and values that a step attends to, on average, with a group's prompt once on each shard that has it.

    A row's recurrent states count twice, since a step reads and writes them.
    """
    unshared_live_cache_bytes: float
    """The same, with the prompt counted for every row."""
    cache_bytes: float
    """The live cache at the end of the response."""
    layers: int


@dataclass(frozen=True, kw_only=True)
class UpdateNeeds:
    """The FLOPs of one step's update on all chips, with attention and without recomputation."""

    flops: float
    shared_flops: float
    """The same, with a group's prompt counted once."""

    def __add__(self, other: "UpdateNeeds") -> "UpdateNeeds":
        return UpdateNeeds(flops=self.flops + other.flops, shared_flops=self.shared_flops + other.shared_flops)


class ModelCounts:
    """`shapes` are the weights of a network with this `config`, before quantisation and without adapters."""

    def __init__(self, config: Any, shapes: Any, has_logits: bool = True) -> None:
        self.config, self.router = config, config.router
        flat, layers = flatten_dict(shapes), getattr(config, "decoder_layers", config.layers)
        self.parameters: int = sum(x.size for x in jax.tree.leaves(shapes))
        self.largest_tensor: int = max(x.size // (len(x) if in_blocks(path) else 1) for path, x in flat.items())
        """The elements of the largest weight of any one layer, or outside the layers."""
        kernels = {path: x.size for path, x in flat.items() if in_blocks(path) and path[-1] == "kernel"}
        self._kernels = {path: size for path, size in kernels.items() if path[-2] not in EXPERT_MODULES}
        self._expert_size = sum(kernels.values()) - sum(self._kernels.values())
        """Of all the experts of all layers."""
        self._output_size = config.vocab_size * config.hidden_size if has_logits else 0
        alike = LayerKind(getattr(config, "head_size", config.hidden_size // config.heads), config.heads, 0)
        self.kinds: tuple[LayerKind, ...] = getattr(config, "kinds", (alike,) * layers)
        self._attending = [kind for kind in self.kinds if kind.delta is None]
        self._state_size = sum(kind.delta.state_size for kind in self.kinds if kind.delta)
        """Of one row, in all the delta nets."""

    def gathered_size(self, expert_shards: int) -> float:
        """The weights that one tensor group holds while it generates."""
        return self.parameters - self._expert_size * (1 - 1 / expert_shards)

    def token_bytes(self, kind: LayerKind) -> int:
        """Of one token's keys and values in such a layer."""
        return 2 * kind.key_heads * kind.head_size * jnp.dtype(self.config.dtype).itemsize

    def query_width(self, kind: LayerKind) -> int:
        return self.config.heads * kind.head_size

    def weight_flops(self, rows: Rows) -> float:
        """The FLOPs of the weights' products in one forward pass, with logits only for the response."""
        prompt = rows.prompt / rows.group
        tokens = {"encoder_blocks": prompt, "decoder_blocks": rows.response}
        blocks = sum(size * tokens.get(path[0], prompt + rows.response) for path, size in self._kernels.items())
        if self.router:
            blocks += self._expert_size * self.router.chosen / self.router.experts * (prompt + rows.response)
        return 2.0 * rows.size * (blocks + self._output_size * rows.response)

    def update(self, rows: Rows, passes: float) -> UpdateNeeds:
        """For an update that costs as much as this many forward `passes`."""
        unshared, shared = (self.weight_flops(x) + self._attention_flops(x) for x in (rows._replace(group=1), rows))
        return UpdateNeeds(flops=passes * unshared, shared_flops=passes * shared)

    def decode(self, rows: Rows, mesh: Mesh, waves: int = 1) -> DecodeNeeds:
        """For the `rows` that decode at once, in that many `waves`."""
        tensor, expert = mesh.shape["tensor"], mesh.shape.get("expert", 1)
        own_rows = rows.size * tensor // mesh.size
        # An encoder runs before the token loop, as do the projections of its output to keys and values.
        before_loop = {"encoder_blocks", "cross_key", "cross_value"}
        weights = self._output_size + sum(size for path, size in self._kernels.items() if before_loop.isdisjoint(path))
        if self.router:  # those that some token chooses, if all are as likely
            weights += (
                self._expert_size / expert * (1 - (1 - self.router.chosen / self.router.experts) ** (own_rows * expert))
            )

        own_prompts = max(len(set(groups)) for groups in (np.arange(rows.size) // rows.group).reshape(-1, own_rows))
        state_bytes = 4 * own_rows * self._state_size / tensor
        live, unshared = np.zeros((2, rows.response + 1))
        for kind in self._attending:
            window, token_bytes = kind.window or np.inf, self.token_bytes(kind) / tensor
            response = np.minimum(np.arange(rows.response + 1), window)
            prompt = np.minimum(rows.prompt, window - response)
            live += token_bytes * (own_prompts * prompt + own_rows * response)
            unshared += token_bytes * own_rows * (prompt + response)
        return DecodeNeeds(
            steps=waves * rows.response,
            weight_bytes=weights * jnp.dtype(self.config.dtype).itemsize / tensor,
            live_cache_bytes=float(live.mean()) + 2 * state_bytes,
            unshared_live_cache_bytes=float(unshared.mean()) + 2 * state_bytes,
            cache_bytes=float(live[-1]) + state_bytes,
            layers=len(self.kinds),
        )

    def _attention_flops(self, rows: Rows) -> float:
        """Each pair of a query and a key that it sees takes two products of a head's size.

        In a delta net, a token takes three of the state's size: to recall, to write and to read.
        """
        c, (size, prompt, response, group) = self.config, rows

        def pairs(kind: LayerKind) -> float:
            def causal(length: int) -> float:
                return (length**2 - max(length - (kind.window or length), 0) ** 2) / 2

            if hasattr(c, "decoder_layers"):
                return c.layers / c.decoder_layers * prompt**2 / group + causal(response) + prompt * response
            return causal(prompt) / group + causal(prompt + response) - causal(prompt)

        attention = 4.0 * sum(pairs(kind) * self.query_width(kind) for kind in self._attending)
        return size * (attention + 6.0 * self._state_size * (prompt / group + response))
