"""`rlhfjax eval`."""

from typing import Any

import jax

from rlhfjax.errors import require
from rlhfjax.parallel.batch_axis import check_split
from rlhfjax.parallel.devices import Devices
from rlhfjax.runs.evaluation.offline import evaluate_completions
from rlhfjax.runs.evaluation.online import evaluate_responses
from rlhfjax.runs.evaluation.settings import EvalSettings
from rlhfjax.runs.machine import enable_compilation_cache
from rlhfjax.runs.saved_models import SavedModel


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Evaluates each of `settings.model` on `settings.data`, and compares each later one with the first.

    Returns:
        What `rlhfjax eval --json` prints. `result["models"][i][SECTION][NAME]` has a "mean" and a "stderr".
        `result["differences"][i - 1][SECTION][NAME]` has the "mean" of model i minus model 0, and the "low" and
        "high" ends of its 95% interval. With rewards or episodes, SECTION is "greedy" or "sampled"; otherwise it is
        "offline".

    Example::

        settings = EvalSettings(model=["runs/sft", "runs/grpo"], data="test.jsonl", reward="math")
        gain = evaluate(settings)["differences"][0]["greedy"]["reward"]
    """
    enable_compilation_cache()
    require(jax.process_count() == 1, "Evaluation runs on the devices of one host. Start it in a single process.")
    devices = Devices(settings.mesh)
    check_split(devices.count, batch=settings.batch_size)
    models = [SavedModel(name) for name in settings.model_names]
    return (evaluate_responses if settings.samples_responses else evaluate_completions)(settings, models, devices)
