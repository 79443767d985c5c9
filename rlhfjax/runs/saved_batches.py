"""The batch of a step that went wrong, kept so that it can be replayed."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from rlhfjax.algorithms import Batch, Rollout
from rlhfjax.errors import UserError, first_line
from rlhfjax.models import Prompts, Sequences
from rlhfjax.runs.checkpoints import named_arrays


def save_batch(path: Path, arguments: dict[str, Any]) -> None:
    with path.open("wb") as file:
        counts = {"rollout.sequences": arguments["rollout"].sequences} if "rollout" in arguments else {}
        np.savez(file, **named_arrays(arguments) | counts)


def load_batch(path: str | Path) -> tuple[Any, ...]:
    """What the step was given, for `algorithm.train_step(state, frozen, *load_batch(path))`."""
    try:
        with np.load(path) as file:
            saved = unflatten_dict({name: jnp.asarray(file[name]) for name in file}, sep=".")
        if rollout := saved.get("rollout"):
            if np.ndim(rollout.get("entropy")) == 1:  # format 1 kept each row's sum
                del rollout["entropy"]
            rollout |= {"prompts": Prompts(**rollout["prompts"]), "sequences": int(rollout.get("sequences", 1))}
            return Rollout(**rollout), saved["scores"]
        fields: Any = {name: Sequences(**x) if isinstance(x, dict) else x for name, x in saved["batch"].items()}
        return (Batch(**fields),)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path} as a saved batch: {first_line(error)}") from error
