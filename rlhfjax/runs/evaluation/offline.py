"""`rlhfjax eval` on data that holds its completions: the metrics that the offline commands log on --eval-data."""

from itertools import pairwise
from typing import Any

import jax
import numpy as np
import optax

from rlhfjax.algorithms import Batch, TrainState
from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.learning.offline import OfflineAlgorithm
from rlhfjax.learning.state import Frozen
from rlhfjax.parallel import to_host
from rlhfjax.parallel.devices import Devices
from rlhfjax.recipes.loading import check_one_vocabulary
from rlhfjax.recipes.offline import check_max_length
from rlhfjax.reports.console import progress, say
from rlhfjax.runs.as_trained import as_trained
from rlhfjax.runs.batches import Batches, make_encoder
from rlhfjax.runs.evaluation.objectives import Objective, choose_objective
from rlhfjax.runs.evaluation.results import Evaluated, Figure, as_result, check_paired
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.runs.origins import prepare_with_origins
from rlhfjax.runs.saved_models import Loaded, SavedModel

MOST_JACKKNIFE_UNITS = 1000
"""Each one costs a pass over every row's results, so more rows than this are left out in groups."""


def evaluate_completions(s: EvalSettings, models: list[SavedModel], devices: Devices) -> dict[str, Any]:
    objective, evaluated = choose_objective(s, models), list[Evaluated]()
    for saved in models:
        evaluated.append(_evaluated(s, objective, saved, models, devices, evaluated))
    reference = objective.reference and objective.reference.name
    vocabularies = (saved.source.tokenizer().get_vocab() for saved in models)
    is_per_token = objective.recipe.settings.command == "sft" and len(models) > 1
    differ = is_per_token and any(one != other for one, other in pairwise(vocabularies))
    notes = ["The models have different tokenizers, so their losses per token cannot be compared."] if differ else []
    return {"reference": reference} | as_result(evaluated, objective.notes + notes)


def _evaluated(
    s: EvalSettings,
    objective: Objective,
    saved: SavedModel,
    beside: list[SavedModel],
    devices: Devices,
    earlier: list[Evaluated],
) -> Evaluated:
    recipe = objective.recipe
    model, params = saved.as_saved(s.dtype, s.quantize, devices.mesh)
    s, settings = as_trained(s, saved, model, beside).settings, objective.settings_for(saved, model)
    check_max_length(s.max_length, model.network.max_positions)
    max_length = settings.longest_sequence(model.network.max_positions)
    encoder = make_encoder(recipe, settings, model.tokenizer, Renderer.for_data(model.tokenizer, s), max_length)
    table, origins = prepare_with_origins(s.data, encoder, section(s, DataOptions))
    say(f"{saved.name}\n{table.summary}")
    check_paired(earlier, saved.name, origins)
    batches = Batches(table, encoder, s.batch_size, devices.row_shards, 0, recipe.has_mismatched)

    def algorithm_of(loaded: Loaded) -> OfflineAlgorithm:
        models = {"model": loaded}
        return devices.algorithm(lambda axis_name: recipe.algorithm(settings, models, optax.identity(), axis_name))

    algorithm, zero = algorithm_of((model, params)), np.int32(0)
    state, frozen = TrainState({"model": params}, (), np.zeros(2, np.uint32), zero, zero), Frozen()  # type: ignore[arg-type]
    if objective.reference:
        reference = objective.load_reference(s, devices.mesh)
        check_one_vocabulary({"model": (model, params), "reference": reference})
        of_reference, reference_weights = algorithm_of(reference), Frozen(reference=reference[1])

    def predict(number: int, batch: Batch) -> Any:
        if objective.reference:
            batch = batch.replace(reference=to_host(of_reference.reference_logprobs(state, reference_weights, batch)))
        predictions = to_host(algorithm.predict(state, frozen, batch))
        advance(f"{number + 1} of {count} batches")
        return predictions

    count = -(-len(table) // s.batch_size)
    with progress("eval", 0, count) as advance:
        predictions, rows = batches.predictions(predict)
    figures = _jackknifed(algorithm, predictions, origins[rows])
    if "accuracy" in figures:
        units = np.unique(origins, return_inverse=True)[1]
        figures["longer_accuracy"] = Figure(np.bincount(units, table.column("longer_wins")) / np.bincount(units))
    return Evaluated(saved.name, origins, {"offline": figures})


def _jackknifed(algorithm: OfflineAlgorithm, predictions: Any, origins: np.ndarray) -> dict[str, Figure]:
    """A loss per token or an AUC is no mean over rows, so each metric is computed again with each row left out."""
    metrics, units = jax.jit(algorithm.evaluate), np.unique(origins, return_inverse=True)[1] % MOST_JACKKNIFE_UNITS

    def over(kept: np.ndarray) -> dict[str, float]:
        return jax.tree.map(float, metrics(jax.tree.map(lambda x: x[kept], predictions)))

    whole = over(units >= 0)
    whole.pop("trained_tokens", None)  # a count, and no estimate
    left_out = [over(units != unit) for unit in range(units.max() + 1)] if units.any() else [whole]
    names = sorted(whole, key=lambda name: name != "loss")
    return {name: Figure(np.array([x[name] for x in left_out]), whole[name]) for name in names}
