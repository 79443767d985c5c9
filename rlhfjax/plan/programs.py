"""A run's real programs, lowered on shapes, with all that stays in memory beside them."""

import math
import operator
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rlhfjax.algorithms import Batch, ValueFunction
from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError
from rlhfjax.hub import Pretrained
from rlhfjax.hub.source import Source
from rlhfjax.hub.weights import Storage
from rlhfjax.learning.passes import Passes
from rlhfjax.learning.state import sampling_weights
from rlhfjax.models import Classifier, Sequences, init_lora
from rlhfjax.parallel.mesh import on_mesh, state_shardings
from rlhfjax.parallel.rows import row_sharding
from rlhfjax.parallel.sharding import weight_shardings
from rlhfjax.plan.needs import DecodeNeeds, ModelCounts, Rows, UpdateNeeds
from rlhfjax.plan.sampling import OTHER_BATCHES, SAMPLING_PHASES, SamplingOutline
from rlhfjax.plan.shapes import by_row, placed
from rlhfjax.plan.turns import offline_turns, online_turns, packed_keys, row_shards
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.loading import Loader, init_arguments, network_of
from rlhfjax.recipes.offline import OfflineSettings
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.recipes.optimizer import make_optimizer, make_schedule
from rlhfjax.recipes.recipe import with_functions
from rlhfjax.rewards.classifier import rows_per_device, sharded_scorer, widths
from rlhfjax.rewards.options import is_function
from rlhfjax.sampling import check_fits


@dataclass
class Programs:
    resident: dict[str, Any]
    """Shapes, with their shardings."""
    needed_flops: float
    """The model's own count for one step: its weights' products, each done once, and a group's prompt once."""
    phases: dict[str, tuple[Any, tuple[Any, ...]]]
    """Each jitted function, and the shapes of its arguments."""
    update: UpdateNeeds
    tokens: int
    """Those that a step's speed is counted in: sampled ones, or in an offline run all."""
    models: dict[str, ModelCounts]
    """By the name that loads each."""
    calls: dict[str, int] = field(default_factory=dict)
    """How often a step launches each phase, where that is not once."""
    sampling_bytes: dict[str, int] = field(default_factory=dict)
    """What each chip holds while it samples, beside what is resident."""
    decode: DecodeNeeds | None = None
    """None for an offline run."""
    open_loops: dict[str, float] = field(default_factory=dict)
    """The mean trip count of each loop that ends on a condition, by the `jax.named_scope` directly around it."""
    packed_keys: dict[str, float] = field(default_factory=dict)
    response_tokens: int = 0
    """For these two, see `Program`."""
    prepared_bytes: int | None = None
    """If the sampler has devices apart: the weights that each of the learner's makes ready for them."""

    def is_apart(self, phase: str) -> bool:
        """Whether it runs on devices that hold nothing resident."""
        return self.prepared_bytes is not None and phase in SAMPLING_PHASES and phase != "for_decoding"

    def held_during(self, phase: str) -> int:
        """The sampler's bytes on each chip that runs it."""
        if self.prepared_bytes is not None and not self.is_apart(phase):
            return self.prepared_bytes * (phase == "for_decoding")
        return sum(
            size for name, size in self.sampling_bytes.items() if phase in SAMPLING_PHASES or name == OTHER_BATCHES
        )


def make_programs(settings: Any, mesh: Mesh, apart: Mesh | None = None) -> Programs:
    """The settings must give the lengths of a row: see `with_usual_lengths`. The sampler may have devices `apart`."""
    if isinstance(settings, OnlineSettings):
        return _online_programs(settings, mesh, apart)
    return _offline_programs(settings, mesh)


def _outline(
    name: Any, storage: Storage, mesh: Mesh, labels: int | None, **options: Any
) -> tuple[Pretrained[Any], Params]:
    """A policy, or a classifier with that many labels, from its config alone. Its `config` is a `ModelCounts`."""
    source = Source(name)
    architecture, config = source.architecture, source.architecture.config(source.config, **options)
    make, ability = (architecture.policy, "generate") if labels is None else (architecture.classifier, "score")
    if make is None:
        raise UserError(f"{name} is a {source.config.model_type} model, which cannot {ability} text.")
    head = () if labels is None else (labels,)
    shapes = jax.eval_shape(lambda: architecture.init(jax.random.key(0), config, *head))
    network = make(config, (0,) if labels is None else ("",) * labels)
    counts = ModelCounts(config, shapes, has_logits=labels is None)
    return Pretrained(network, None, counts, _source=source), source.outline(shapes, storage, mesh)


class Outline:
    """A recipe's models, algorithm and state, as shapes."""

    def __init__(self, settings: Any, mesh: Mesh, axis_name: str | None = None) -> None:
        s, self.recipe, self._mesh = with_functions(settings)[0], RECIPES[settings.command], mesh
        outline = partial(_outline, mesh=mesh, dtype=jnp.dtype(s.dtype), remat=s.remat_policy or s.remat)
        self.models = self.recipe.load(s, Loader(partial(outline, labels=None), partial(outline, labels=1)))
        self.counts: dict[str, ModelCounts] = {role: model.config for role, (model, _) in self.models.items()}
        self.counts_by_name = {str(getattr(s, role)): counts for role, counts in self.counts.items()}
        self.backward = 1 if s.lora_rank else 2
        """The cost of the backward pass, in forward passes."""
        optimizer = make_optimizer(s.optimizer_options, make_schedule(s.optimizer_options, s.steps or 1, 1))
        self.algorithm = self.recipe.algorithm(s, self.models, optimizer, axis_name)
        key = jax.eval_shape(lambda: jax.random.key(0))

        def new_adapter(base: Params) -> Params:
            options = s.lora_options(*self.models["model"])
            adapter = jax.eval_shape(lambda key, base: init_lora(key, base, s.lora_rank, **options), key, base)
            return placed(adapter, weight_shardings(adapter, mesh))

        weights = init_arguments(self.models, new_adapter if s.lora_rank else None)
        state, frozen = jax.eval_shape(self.algorithm.init, key, **weights)
        self.state = placed(state, state_shardings(state, mesh, **weights))
        given = {"reference": weights["params"]} | weights
        self.frozen = frozen.replace(**{name: given[name] for name, x in vars(frozen).items() if x is not None})

    def step(self, *rows: Any) -> Any:
        shardings = jax.tree.map(lambda x: x.sharding, self.state)
        return on_mesh(self.algorithm.train_step, self._mesh, shardings), (self.state, self.frozen, *rows)


def _online_programs(s: OnlineSettings, mesh: Mesh, apart: Mesh | None) -> Programs:
    run, rows = Outline(s, mesh), s.batch_size
    policy, reference, critic = (network_of(run.models, role) for role in ("model", "reference", "critic"))
    check_fits(policy, s, s.prompt_limit)
    sampling = SamplingOutline(s, policy, sampling_weights(run.state, run.frozen), mesh, apart)
    decoding = sampling.capacity.slots * row_shards(sampling.mesh)
    phases, rollout, measured = dict(sampling.phases), sampling.rollout(), []
    if s.rollouts_per_step == 1:  # with dynamic sampling, the step makes this pass itself
        reference_pass, arguments = on_mesh(run.algorithm.reference_pass, mesh), (run.state, run.frozen, rollout)
        measured.append(placed(reference_pass.eval_shape(*arguments), row_sharding(mesh)))
        phases |= {"reference": (reference_pass, arguments)} if measured[0] else {}
    per_token = (s.max_new_tokens,) if s.has_toolbox and "value_head" in run.state.params else ()
    columns = {name: by_row(mesh, jnp.float32, rows) for name in s.loss_columns}
    phases["step"] = run.step(rollout.replace(columns=columns), by_row(mesh, jnp.float32, rows, *per_token), *measured)

    full, counts = Rows(rows, s.prompt_limit, s.max_new_tokens, s.responses_per_prompt), run.counts["model"]
    update_passes = s.ppo_epochs * (1 + run.backward)
    trained = [run.counts[role] for role in ("model", "critic") if role in run.counts]
    flops = (1 + update_passes + s.correction.is_wanted) * sum(x.weight_flops(full) for x in trained)
    if not s.no_reference:
        flops += run.counts.get("reference", counts).weight_flops(full)
    passes = Passes(policy, s, reference, ValueFunction(critic=critic))
    programs = Programs(
        resident={"state": run.state, "frozen": run.frozen, "rollout": (rollout, measured)},
        needed_flops=flops,
        phases=phases,
        update=reduce(operator.add, (x.update(full, update_passes) for x in trained)),
        tokens=rows * s.max_new_tokens,
        models=run.counts_by_name,
        calls=sampling.calls,
        sampling_bytes=sampling.held_bytes,
        decode=counts.decode(full._replace(size=decoding), sampling.mesh, sampling.waves),
        open_loops=online_turns(s, passes, counts, mesh, sampling.capacity) | {"decode": sampling.tokens_per_call},
        response_tokens=s.max_new_tokens,
        packed_keys=packed_keys(s, passes, counts, mesh),
        prepared_bytes=sampling.prepared_bytes if apart else None,
    )
    for number, name in enumerate((str(x) for x in s.reward_sources if not is_function(x)), 1):
        _add_reward_model(programs, s, name, mesh, f" {number}" if number > 1 else "")
    return programs


def _add_reward_model(programs: Programs, s: OnlineSettings, name: str, mesh: Mesh, suffix: str) -> None:
    model, params = _outline(name, "checkpoint", mesh, Source(name).config.num_labels)
    positions = model.network.max_positions
    width = next(width for width in widths(positions) if width >= min(s.prompt_limit + s.max_new_tokens, positions))
    rows = min(rows_per_device(width) * mesh.size, s.batch_size)
    arguments = params, tuple(by_row(mesh, dtype, rows, width) for dtype in (jnp.int32, bool))
    programs.resident[f"reward model{suffix}"] = params
    programs.phases[f"reward{suffix}"] = sharded_scorer(model.network, mesh), arguments
    programs.calls[f"reward{suffix}"] = math.ceil(s.batch_size / rows)
    programs.models.setdefault(name, model.config)


def _offline_programs(s: OfflineSettings, mesh: Mesh) -> Programs:
    """For the largest batch there can be: every row full, and every token trained."""
    run, rows = Outline(s, mesh), s.batch_size
    recipe: Any = run.recipe
    network, counts, sides = network_of(run.models, "model"), run.counts["model"], 2 if recipe.has_pairs else 1
    width = s.longest_sequence(network.max_positions)
    shape = (rows, 2, width) if recipe.has_pairs else (rows, width)
    batch = Batch(Sequences(*(by_row(mesh, dtype, *shape) for dtype in (jnp.int32, bool, bool))))
    if recipe.has_mismatched:
        batch = batch.replace(labels=by_row(mesh, bool, rows), mismatched=batch.sequences)
    full, passes = Rows(rows * sides, 0, width), 1 + run.backward + recipe.constant_passes(s)
    passes += bool(getattr(s, "router_aux_coef", 0))
    vocab_size = 1 if isinstance(network, Classifier) else network.vocab_size
    return Programs(
        resident={"state": run.state, "frozen": run.frozen},
        needed_flops=passes * counts.weight_flops(full),
        phases={"step": run.step(batch)},
        update=counts.update(full, passes),
        tokens=rows * sides * width,
        models=run.counts_by_name,
        open_loops=offline_turns((s.microbatch_size or rows) * sides, width, vocab_size, counts.router, mesh),
    )
