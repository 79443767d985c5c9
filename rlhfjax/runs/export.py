"""`rlhfjax export`: any of a run's checkpoints, as a model that transformers loads."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
from jax.sharding import Mesh

from rlhfjax.core.protocols import Params
from rlhfjax.errors import UserError, first_line, require
from rlhfjax.hub import Pretrained, export_adapter, export_model
from rlhfjax.hub.export import surviving_share
from rlhfjax.parallel import hosts, make_mesh
from rlhfjax.parallel.digests import are_finite
from rlhfjax.reports.console import say
from rlhfjax.reports.health import Health
from rlhfjax.reports.logs import METRICS, each_line
from rlhfjax.runs.checkpoints import find_checkpoint, find_run, load_part, saved_steps
from rlhfjax.runs.saved_models import SavedModel
from rlhfjax.storage.locations import Location, as_os_error, locate, names_in


@dataclass(frozen=True, kw_only=True)
class ExportOptions(hosts.HostOptions):
    out: str | Path
    """A new or empty folder, or a gs:// address."""
    step: int | None = None
    """The checkpoint; none takes the latest."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the exported weights."""
    adapter: bool = False
    """Of a LoRA run, write the adapter for PEFT, in place of the merged model."""
    mesh: str | None = None
    """Shard a model that is too large for one device, as in fsdp=8."""


def export(run: str | Path, options: ExportOptions) -> None:
    hosts.join(options)
    folder, config, named = find_run(run)
    step = named if options.step is None else options.step
    settings, checkpoint = config["settings"], find_checkpoint(folder, step)
    require(settings["lora_rank"] or not options.adapter, f"{run} trained no adapter. Leave out --adapter.")
    require(options.dtype == "float32" or not options.adapter, "An adapter is written in float32. Leave out --dtype.")
    number = int(checkpoint.name)
    health = Health(settings, takewhile(lambda line: line["step"] <= number, each_line(folder / METRICS)))
    if refusal := health.export_refusal(number, saved_steps(folder)):
        require(step is not None, refusal)
        say(f"Warning: {health.failure}")
    try:
        with hosts.fail_together():
            is_free = not (hosts.is_leader() and names_in(locate(options.out)))
            require(is_free, f"--out {options.out} holds files already. Choose a new or empty folder.")
        saved, mesh = SavedModel(str(checkpoint)), make_mesh(options.mesh) if options.mesh else None
        model, params = saved.as_saved("float32", None, mesh)
        require(are_finite(params), f"{checkpoint} holds weights that are not finite. Choose an earlier --step.")
        with hosts.fail_together(), as_os_error():
            if options.adapter:
                export_adapter(options.out, model, params, alpha=settings.get("lora_alpha"))
            else:
                has_head = config["command"] == "ppo" and not settings.get("critic")
                value_head = _value_head(checkpoint, model.config) if has_head else None
                export_model(options.out, model, params, value_head, dtype=options.dtype)
    except OSError as error:
        raise UserError(f"Cannot write to --out {options.out}: {first_line(error)}") from error
    say(f"Checkpoint {checkpoint.name} is in {options.out}.")
    if options.dtype != "float32":
        say(_what_survives(saved, model, params, options.dtype, mesh))


def _what_survives(saved: SavedModel, model: Pretrained[Any], params: Params, dtype: str, mesh: Mesh | None) -> str:
    try:
        share = surviving_share(model, params, saved.starting_model("float32", mesh)[1], dtype)
    except UserError as error:
        return f"How much of the update survives rounding to {dtype} is not known: {error}"
    if share is None:
        return "Its weights are still those that the run started from."
    remedy = " The rest round back. To keep the whole update, export in float32." if share < 0.9 else ""
    return f"Of the weights that training changed, {share:.0%} survive in {dtype}.{remedy}"


def _value_head(checkpoint: Location, config: Any) -> Any:
    like = {"kernel": jnp.zeros(config.get_text_config().hidden_size), "bias": jnp.zeros(())}
    return load_part(checkpoint, "value_head", like)
