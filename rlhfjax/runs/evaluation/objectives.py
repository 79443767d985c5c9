"""Which offline command's metrics suit the data and the models, with which settings, and against which reference."""

import dataclasses
from typing import Any, NamedTuple

from jax.sharding import Mesh

from rlhfjax.algorithms.dpo import PAIR_LOSSES
from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions, find_columns, list_columns
from rlhfjax.data.reading.sources import EVAL_SPLITS, records, source_name
from rlhfjax.errors import UserError, flag, require
from rlhfjax.hub import Pretrained
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.offline import OfflineRecipe, OfflineSettings, ReferenceSettings
from rlhfjax.rewards.classifier import _trained_form
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.runs.saved_models import Loaded, SavedModel

LOSS_SETTINGS = {"loss", "beta", "label_smoothing", "simpo_margin", "sft_coef", "margin", "center_coef", "max_length"}
LOSS_SETTINGS |= {"desirable_weight", "undesirable_weight"}


class Objective(NamedTuple):
    """One for all the models, or their differences would mean nothing."""

    recipe: OfflineRecipe
    settings: OfflineSettings
    reference: SavedModel | None
    started_from_it: SavedModel | None
    """The run that chose the reference, unless --reference did."""
    notes: list[str]

    def load_reference(self, s: EvalSettings, mesh: Mesh | None) -> Loaded:
        assert self.reference is not None
        if self.started_from_it and not s.quantize:
            return self.started_from_it.starting_model(s.dtype, mesh)
        return self.reference.policy(s.dtype, s.quantize, mesh)

    def settings_for(self, saved: SavedModel, model: Pretrained[Any]) -> OfflineSettings:
        """A reward model reads the form of text that it was trained on."""
        if not saved.is_classifier:
            return self.settings
        labels = len(model.network.labels)
        require(labels == 1, f"{saved.name} has {labels} labels, and a reward model has one.")
        trained = saved.run["settings"]["reward_text"] if saved.run else None
        trained = trained if saved.is_checkpoint else _trained_form(saved.name, model)
        form: Any = {"reward_text": getattr(self.settings, "reward_text", None) or trained}
        return dataclasses.replace(self.settings, **form)


def choose_objective(s: EvalSettings, models: list[SavedModel]) -> Objective:
    command = _command(s, models)
    recipe, runs = RECIPES[command], [model for model in models if model.run and model.run["command"] == command]
    assert isinstance(recipe, OfflineRecipe)
    kind: Any = recipe.settings
    defaults = {field.name: field.default for field in dataclasses.fields(kind) if field.name in LOSS_SETTINGS}
    stored = runs[-1].run["settings"] if runs and runs[-1].run else {}
    own = {name: stored[name] for name, default in defaults.items() if stored.get(name, default) != default}
    notes = []
    if own.get("loss", "sigmoid") not in PAIR_LOSSES:  # a config file is no reason to run the code that it names
        notes.append(f"The loss is DPO's own, and not {own.pop('loss')}, which {runs[-1].name} was trained with.")
    if stored.get("balance_classes"):
        notes.append(f"The loss leaves out the weights that --balance-classes chose for {runs[-1].name}.")
    own |= {"max_length": s.max_length} if s.max_length else {}
    flags = "".join(f" {flag(name)} {value}" for name, value in own.items())
    own |= {"reward_text": s.reward_text} if command == "reward" else {}
    settings = kind(model="", data=s.data, out="", batch_size=s.batch_size, **own)

    reference, run, against = None, None, ""
    if isinstance(settings, ReferenceSettings) and getattr(settings, "has_reference", True):
        run = None if s.reference else _run_with_shared_start(models)
        reference = run.start() if run else SavedModel(str(s.reference))
        against = f", against {reference.name}"
    require(
        reference or not s.reference, f"The metrics of `{command}{flags}` have no reference. Leave out --reference."
    )
    return Objective(recipe, settings, reference, run, [f"Metrics as in `{command}{flags}`{against}.", *notes])


def _command(s: EvalSettings, models: list[SavedModel]) -> str:
    options = section(s, DataOptions)
    first = next(records(s.data, options, EVAL_SPLITS), None)
    if first is None:
        raise UserError(f"{source_name(s.data)} has no rows.")
    columns = find_columns(*first, options).keys()
    has_pairs, has_answers = {"chosen", "rejected"} <= columns, bool({"completion", "messages"} & columns)
    if classifiers := [model.name for model in models if model.is_classifier]:
        require(len(classifiers) == len(models), f"The reward model {classifiers[0]} cannot be compared with a policy.")
        return "reward"
    require(
        has_pairs or has_answers or "text" in columns,
        f"{first[0]}: found no completions or pairs. To sample responses and score them, give a --reward. "
        + list_columns(first[1]),
    )
    if has_pairs and not s.completion_column:
        return "dpo"
    return "kto" if "label" in columns and (has_answers or s.label_column) else "sft"


def _run_with_shared_start(models: list[SavedModel]) -> SavedModel:
    """Beside a DPO run, the SFT run that it started from has no say."""
    runs = [(model, model.run) for model in models if model.run]
    runs = [(model, run) for model, run in runs if run["command"] in ("dpo", "kto")] or runs
    require(runs, "A policy's metrics on preference data are taken against a reference. Name one with --reference.")
    require(
        any(len({run[part]["model"] for _, run in runs}) == 1 for part in ("digests", "settings")),
        "These runs started from different models. Name one reference for all of them with --reference.",
    )
    return runs[0][0]
