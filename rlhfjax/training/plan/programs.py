"""A run's real programs, lowered on shapes, with all that stays in memory beside them."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rlhfjax.algorithms import Batch, make_grpo, make_kto, make_ppo
from rlhfjax.errors import UserError
from rlhfjax.hub.source import Source
from rlhfjax.models import Policy, Prompts, Sequences, init_lora
from rlhfjax.models.generation import check_fits
from rlhfjax.models.sharding import weight_shardings
from rlhfjax.parallel.mesh import on_mesh, shardings_after
from rlhfjax.parallel.rows import row_sharding
from rlhfjax.training.classifier_reward import rows_a_device, sharded_scorer, widths
from rlhfjax.training.loading import storage
from rlhfjax.training.offline import longest_sequence
from rlhfjax.training.offline_settings import KTOSettings
from rlhfjax.training.online import with_faster_value_head
from rlhfjax.training.online_settings import GRPOSettings, PPOSettings
from rlhfjax.training.optimizer import make_optimizer, make_schedule
from rlhfjax.training.plan.needs import DecodeNeeds, ModelCounts, Rows, UpdateNeeds
from rlhfjax.training.plan.turns import kto_turns, online_turns, packed_keys, waves
from rlhfjax.training.rewards import is_function

Settings = PPOSettings | GRPOSettings | KTOSettings


@dataclass
class Programs:
    resident: dict[str, Any]
    """Shapes, with their shardings."""
    needed_flops: float
    """The model's own count for one step: its weights' products, each done once, and a group's prompt once."""
    phases: dict[str, tuple[Any, tuple[Any, ...]]]
    """Each jitted function, and the shapes of its arguments."""
    update: UpdateNeeds
    decode: DecodeNeeds | None = None
    """None for an offline run."""
    open_loops: dict[str, float] = field(default_factory=dict)
    """The mean trip count of each loop that ends on a condition, by the `jax.named_scope` directly around it."""
    packed_keys: dict[str, float] = field(default_factory=dict)
    """See `Program`."""


def make_programs(s: Settings, mesh: Mesh) -> Programs:
    return kto_programs(s, mesh) if isinstance(s, KTOSettings) else online_programs(s, mesh)


def _placed(shapes: Any, shardings: Any) -> Any:
    if isinstance(shardings, jax.NamedSharding):
        shardings = jax.tree.map(lambda _: shardings, shapes)
    return jax.tree.map(lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), shapes, shardings)


def _rows(mesh: Mesh, dtype: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=row_sharding(mesh))


class _Model:
    def __init__(self, s: Settings, mesh: Mesh) -> None:
        source, self._settings, self._mesh = Source(s.model), s, mesh
        architecture = source.architecture
        if architecture.policy is None:
            raise UserError(f"{s.model} is a {source.config.model_type} model, which cannot generate text.")
        config = architecture.config(source.config, dtype=jnp.dtype(s.dtype), remat=s.remat_policy or s.remat)
        self.policy: Policy = architecture.policy(config, (0,))
        shapes = jax.eval_shape(lambda: architecture.init(jax.random.key(0), config))
        self._params = source.outline(shapes, storage(s), mesh)
        self.counts = ModelCounts(config, shapes)
        self.optimizer = make_optimizer(s, make_schedule(s, s.steps or 1, 1))
        self.backward = 1 if s.lora_rank else 2
        """The cost of the backward pass, in forward passes."""

    def start(self, algorithm: Any) -> tuple[Any, Any]:
        trained, base, key = self._params, None, jax.eval_shape(lambda: jax.random.key(0))
        if rank := self._settings.lora_rank:
            base, trained = trained, jax.eval_shape(lambda key, base: init_lora(key, base, rank), key, trained)
            trained = _placed(trained, weight_shardings(trained, self._mesh))
        state, frozen = jax.eval_shape(algorithm.init, key, trained)
        return _placed(state, shardings_after(state, trained, self._mesh)), frozen.replace(reference=trained, base=base)

    def step(self, algorithm: Any, state: Any, *arguments: Any) -> Any:
        shardings = jax.tree.map(lambda x: x.sharding, state)
        return on_mesh(algorithm.train_step, self._mesh, shardings), (state, *arguments)


def online_programs(s: PPOSettings | GRPOSettings, mesh: Mesh) -> Programs:
    model, rows = _Model(s, mesh), s.batch_size
    check_fits(model.policy, s, s.max_prompt_tokens)
    if isinstance(s, PPOSettings):
        algorithm = make_ppo(model.policy, with_faster_value_head(model.optimizer, s), s)
    else:
        algorithm = make_grpo(model.policy, model.optimizer, s)
    state, frozen = model.start(algorithm)
    prompts = Prompts(*(_rows(mesh, dtype, rows, s.max_prompt_tokens) for dtype in (jnp.int32, bool)))
    sampler = on_mesh(algorithm.rollout, mesh)
    rollout = _placed(sampler.eval_shape(state, frozen, prompts), row_sharding(mesh))
    full = Rows(rows, s.max_prompt_tokens, s.max_new_tokens, s.responses_a_prompt)
    update_passes = s.ppo_epochs * (1 + model.backward)
    programs = Programs(
        resident={"state": state, "frozen": frozen, "rollout": rollout},
        needed_flops=(2 + update_passes) * model.counts.weight_flops(full),
        phases={
            "rollout": (sampler, (state, frozen, prompts)),
            "step": model.step(algorithm, state, frozen, rollout, _rows(mesh, jnp.float32, rows)),
        },
        update=model.counts.update(full, update_passes),
        decode=model.counts.decode(full._replace(size=min(s.rollout_slots or rows, rows)), mesh, waves(s)),
        open_loops=online_turns(s, model.policy, model.counts, mesh),
        packed_keys=packed_keys(s, model.policy, model.counts, mesh),
    )
    if s.reward and not is_function(s.reward):
        programs.resident["reward model"], programs.phases["reward"] = _reward(s, mesh)
    return programs


def _reward(s: PPOSettings | GRPOSettings, mesh: Mesh) -> tuple[Any, Any]:
    source = Source(str(s.reward))
    architecture, labels = source.architecture, source.config.num_labels
    if architecture.classifier is None:
        raise UserError(f"{s.reward} is a {source.config.model_type} model, which cannot score text.")
    config = architecture.config(source.config)
    params = source.outline(
        jax.eval_shape(lambda: architecture.init(jax.random.key(0), config, labels)), "checkpoint", mesh
    )
    longest = min(s.max_prompt_tokens + s.max_new_tokens, config.max_positions)
    width = next(width for width in widths(config.max_positions) if width >= longest)
    rows = min(rows_a_device(width) * mesh.size, s.batch_size)
    scorer = sharded_scorer(architecture.classifier(config, ("",) * labels), mesh)
    return params, (scorer, (params, tuple(_rows(mesh, dtype, rows, width) for dtype in (jnp.int32, bool))))


def kto_programs(s: KTOSettings, mesh: Mesh) -> Programs:
    """For the largest batch there can be: every row full, and every token trained."""
    model, rows = _Model(s, mesh), s.batch_size
    kto, width = make_kto(model.policy, model.optimizer, s), longest_sequence(s, model.policy.max_positions)
    state, frozen = model.start(kto)
    sequences = Sequences(*(_rows(mesh, dtype, rows, width) for dtype in (jnp.int32, bool, bool)))
    batch = Batch(sequences, labels=_rows(mesh, bool, rows), mismatched=sequences)
    full, passes = Rows(rows, 0, width), 4 + model.backward
    return Programs(
        resident={"state": state, "frozen": frozen},
        needed_flops=passes * model.counts.weight_flops(full),
        phases={"step": model.step(kto, state, frozen, batch)},
        update=model.counts.update(full, passes),
        open_loops=kto_turns(s, model.policy, width, mesh),
    )
