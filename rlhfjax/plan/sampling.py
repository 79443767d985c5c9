"""The programs that the scheduler launches for a batch of full rows, and what it keeps on the devices between them."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlhfjax.core.protocols import Policy
from rlhfjax.core.sections import section
from rlhfjax.learning.rollouts import Rollout
from rlhfjax.parallel.sharding import weight_shardings
from rlhfjax.parallel.shards import ROW_AXES
from rlhfjax.parallel.split import sharding_on
from rlhfjax.plan.shapes import by_row, bytes_per_chip, placed
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.sampling import Prompts, Sampler, Sampling, Weights
from rlhfjax.sampling.programs import Sizes, with_changes
from rlhfjax.sampling.scheduler import EXTEND_SHAPES, MOST_PREFILLS_HELD, STEPS_PER_CALL, lane_rows
from rlhfjax.sampling.slots import Capacity, Cursors, Slots

SAMPLING_PHASES = ("for_decoding", "prefill", "admit", "extend", "extend_long", "rollout")
"""The last is the scheduler's `decode`, which has the token loop."""
OTHER_BATCHES = "other batches"
"""The weights and slots of those that wait for tools or scores. They stay during an update too."""


class SamplingOutline:
    def __init__(self, s: OnlineSettings, policy: Policy, weights: Weights, mesh: Mesh, apart: Mesh | None) -> None:
        """The learner has `mesh`. So does the sampler, unless it has devices `apart`."""
        sampler = Sampler(
            policy,
            section(s, Sampling),
            apart or mesh,
            s.rollout_slots,
            weights_mesh=apart and mesh,
            pause_after=s.partial_rollout_tokens,
            top_tokens=s.top_tokens,
        )
        self._settings, self._learner_mesh, self.mesh, self._programs = s, mesh, apart or mesh, sampler.programs
        p, platform, width = sampler.programs, sampler.programs.platform, s.prompt_limit
        rows = lane_rows(s.batch_size, p.lanes, s.responses_per_prompt)
        group = 1 if s.agent else math.gcd(s.responses_per_prompt, rows)
        lane = sampler.capacity(rows, group, width)
        steps = STEPS_PER_CALL[platform][
            bool(s.has_episodes or s.stop or lane.slots < rows or s.partial_rollout_tokens)
        ]
        prefills = math.ceil(rows / (group * lane.prefilled))
        self.capacity = Capacity(*(p.lanes_per_shard * count for count in lane))._replace(seats=lane.seats)
        """That of a shard."""
        self.waves = math.ceil(rows / lane.slots)
        """Full rows end together, so they take the slots in turns."""
        decodes = math.ceil(s.max_new_tokens / steps)
        self.tokens_per_call = s.max_new_tokens / decodes
        self.calls = {"prefill": prefills, "admit": prefills, "rollout": self.waves * decodes}
        """In a step, where that is not once."""

        preparing = sampler.preparing.changed_weights
        changed = preparing.eval_shape(weights)
        changed = placed(changed, jax.tree.map(_without_fsdp, weight_shardings(changed, mesh)))
        ready, self.prepared_bytes = with_changes(weights, changed), bytes_per_chip(changed)
        if apart:
            ready = changed = placed(ready, jax.tree.map(partial(sharding_on, apart), ready))
        self._cache_shardings = self._over_tensor(ready) if mesh.shape["tensor"] > 1 else {}
        slots = self._slots_from(p.empty, Sizes.of(capacity=lane, width=width), ready, None, self._by_lane(1))
        prompts = Prompts(*(self._by_lane(lane.prefilled, width, dtype=dtype) for dtype in (jnp.int32, bool)))
        prefilled = self._slots_from(p.prefill, Sizes(), ready, None, prompts)
        places, per_slot = self._by_lane(lane.prefilled, lane.seats), self._by_lane(lane.slots)
        key = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
        cursors = Cursors(self._by_lane(lane.slots, *key.shape, dtype=key.dtype), per_slot, per_slot)
        if s.stop or s.agent:
            cursors = cursors._replace(halts=self._by_lane(1, policy.vocab_size, dtype=bool))
        self.phases: dict[str, tuple[Any, tuple[Any, ...]]] = {
            "for_decoding": (preparing, (weights,)),
            "prefill": (p.prefill.jitted, (Sizes(), ready, None, prompts)),
            "admit": (p.admit.jitted, (Sizes(), None, slots, (places, places), prefilled)),
            "rollout": (p.decode.jitted, (Sizes.of(steps=steps), ready, slots, cursors)),
        }
        extends = zip(("extend", "extend_long"), EXTEND_SHAPES[platform], strict=True)
        for name, (count, size) in extends if s.has_episodes or s.partial_rollout_tokens else ():
            count, size = min(count, lane.slots), min(size, s.max_new_tokens)
            given = self._by_lane(count), self._by_lane(count, size), self._by_lane(count)
            self.phases[name] = p.extend.jitted, (Sizes(), ready, slots, given)
            self.calls[name] = 0  # how much tools will say, or paused rows read again, is not known

        in_transit = bytes_per_chip(prefilled) * (min(prefills, MOST_PREFILLS_HELD) if lane.slots < rows else 1)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            fewer = [] if s.has_episodes else lane.slot_counts(s.max_new_tokens)[1:]
        if fewer:  # once no prefill is held, the last sequences are copied into fewer slots
            compacted = self._slots_from(p.take, Sizes.of(shares_prompts=True), None, slots, self._by_lane(fewer[0]))
            in_transit = max(in_transit, bytes_per_chip(compacted))
        self.held_bytes = {
            "decoding weights": bytes_per_chip(changed),
            "slots": bytes_per_chip(slots),
            "caches in transit": in_transit,
        }
        """On each chip, and only while it samples."""
        if s.rounds_at_once > 1:
            earlier = (s.rounds_at_once - 1) * (bytes_per_chip(changed) + bytes_per_chip(slots))
            self.held_bytes[OTHER_BATCHES] = earlier

    def rollout(self) -> Rollout:
        """What `to_rollout` makes of the sampled trajectories."""
        s, (decode, arguments) = self._settings, self.phases["rollout"]

        def rows(dtype: Any, *shape: int) -> Any:
            return by_row(self._learner_mesh, dtype, s.batch_size, *shape)

        def padded(record: Any, columns: int) -> Any:
            return jax.tree.map(lambda x: rows(x.dtype, columns, *x.shape[2:]), record)

        record = padded(decode.eval_shape(*arguments)[1], s.max_new_tokens)
        record = record._replace(routing=padded(record.routing, s.prompt_limit + s.max_new_tokens))
        prompts = Prompts(rows(jnp.int32, s.prompt_limit), rows(bool, s.prompt_limit))
        prompts = prompts.replace(limits=None if s.shortest_limit is None else rows(jnp.int32))
        per_row = {"lengths": rows(jnp.int32), "ended": rows(bool), "observed": rows(jnp.int32)}
        return Rollout(prompts, **per_row, **record._asdict())

    def _by_lane(self, count: int, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct((self._programs.lanes * count, *shape), dtype, sharding=self._programs.by_lane)

    def _over_tensor(self, weights: Weights) -> dict[Any, Any]:
        """A cache is opaque, so the compiler is asked how it splits one, of a size that always fits."""
        sizes = Sizes.of(capacity=Capacity(1, 1, 1, 1), width=self._settings.prompt_limit)
        compiled = self._programs.empty.jitted.lower(sizes, weights, None, self._by_lane(1)).compile()
        return {path: x for path, x in jax.tree.leaves_with_path(compiled.output_shardings[0]) if "tensor" in x.spec}

    def _slots_from(self, program: Any, *arguments: Any) -> Slots:
        by_shard = NamedSharding(self.mesh, PartitionSpec(tuple(x for x in ROW_AXES if x in self.mesh.shape)))
        shapes = program.jitted.eval_shape(*arguments)[0]
        shardings = jax.tree.map_with_path(lambda path, _: self._cache_shardings.get(path, by_shard), shapes)
        slots: Slots = placed(shapes, shardings)
        return slots


def _without_fsdp(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec(*(None if axis == "fsdp" else axis for axis in sharding.spec)))
