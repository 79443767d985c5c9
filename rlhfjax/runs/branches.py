"""A new run that goes on from another run's checkpoint, with other settings."""

import shlex
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhfjax.errors import UserError, flag, require
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.runs import identity
from rlhfjax.runs.checkpoints import State, find_checkpoint, find_run, load_state
from rlhfjax.storage.locations import Location, is_address, locate

FIXED_SETTINGS = ("lora_rank", "lora_alpha", "lora_targets", "quantize", "optimizer", "scale_by_weights")
"""They decide which arrays the state has, and what those mean."""
FIXED_MODELS = ("model", "reference", "critic")
UPDATE_SETTINGS = ("ppo_epochs", "batch_size", "minibatch_size")
LOSS_SETTINGS = ("loss", "beta", "sft_coef", "label_smoothing", "router_aux_coef")
ROLLOUT_SETTINGS = ("max_new_tokens", "max_turns", "temperature", "top_p", "top_k")
REWARD_SETTINGS = ("reward", "reward_weights", "reward_label", "reward_text", "environment", "tools", "agent")
PENALTY_SETTINGS = ("missing_eos_penalty", "overlong_share")


def check_command(folder: Location, stored: identity.Config, command: str) -> None:
    require(
        stored["command"] == command,
        f"--branch-from {folder} is a {stored['command']} run. To start {command} from its weights, give one of its "
        "checkpoints as --model.",
    )


class Parent:
    """The run that --branch-from names. Making one checks that the new run can go on from it."""

    def __init__(self, settings: RunSettings, config: identity.Config, steps: int) -> None:
        self.folder, stored, named = find_run(str(settings.branch_from), "--branch-from ")
        check_command(self.folder, stored, settings.command)
        self.config, self._new, self._settings = identity.with_added_settings(stored, type(settings)), config, settings
        for name in (*FIXED_SETTINGS, *FIXED_MODELS):
            is_model = name in FIXED_MODELS
            require(
                stored["digests"].get(name) == config["digests"].get(name) if is_model else not self._changes(name),
                f"A branch keeps its run's {flag(name)}, which was {self.config['settings'].get(name)}"
                f"{', with the same weights' if is_model else ''}. To change it, start a new run with one of the "
                "checkpoints as --model.",
            )
        wanted = named if settings.branch_step is None else settings.branch_step
        self.step = 0 if wanted == 0 else int(find_checkpoint(self.folder, wanted).name)
        require(self.step < steps, f"The branch starts at step {self.step}, so give more --steps than {steps}.")

    def _changes(self, *names: str) -> bool:
        return any(self.config["settings"].get(name) != self._new["settings"].get(name) for name in names)

    @property
    def has_another_objective(self) -> bool:
        """Then its losses, rewards or lengths cannot be compared with the branch's."""
        has_other_data = self.config["digests"]["data"] != self._new["digests"]["data"]
        return has_other_data or self._has_other_rewards or self._changes(*LOSS_SETTINGS, *ROLLOUT_SETTINGS)

    @property
    def _has_other_rewards(self) -> bool:
        before, now = self.config["digests"], self._new["digests"]
        of_rewards = (name for name in before if name.startswith(("reward", "environment", "agent")))
        return self._changes(*REWARD_SETTINGS) or any(before[name] != now.get(name) for name in of_rewards)

    @property
    def summary(self) -> str:
        text = f"Branching from {self.folder} at step {self.step}."
        if self.step and self._changes("batch_size", "group_size", "seed"):
            text += " With another batch or seed, it goes on at another place in the data: some rows repeat or wait."
        return text

    def restore(self, fresh: State) -> State:
        """Its state, but for the parts that hold a setting which the branch changes."""
        if not self.step:
            return fresh
        renewed: dict[str, Any] = {}
        if self._changes("seed"):
            renewed["key"] = fresh.key
        if self._changes("kl_coef", "kl_target", "no_reference"):
            renewed["kl_coef"] = vars(fresh)["kl_coef"]
        if vars(fresh).get("score_moments") and (self._has_other_rewards or self._changes(*PENALTY_SETTINGS)):
            renewed["score_moments"] = vars(fresh)["score_moments"]
        renewed = jax.tree.map(jnp.copy, renewed)  # loading takes over the memory of `fresh`
        try:
            state = load_state(self.folder / "checkpoints" / str(self.step), fresh, {})[0].replace(**renewed)
        except UserError as error:
            raise UserError(f"{error} Choose another --branch-step.") from error
        return (
            _at_update(state, self.step * self._settings.updates_per_step) if self._changes(*UPDATE_SETTINGS) else state
        )


def _at_update(state: State, count: int) -> State:
    """A schedule counts updates, so with another number of them per step it must be moved to the same step."""

    def is_schedule(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    def moved(node: Any) -> Any:
        return node._replace(count=node.count * 0 + count) if is_schedule(node) else node

    opt_state = jax.tree.map(moved, state.opt_state, is_leaf=is_schedule)
    return state.replace(updates=state.updates * 0 + count, opt_state=opt_state)


def way_back(settings: RunSettings, config: identity.Config, step: int, has_run_away: bool) -> str:
    """How to go on from that checkpoint at a lower rate, and after a runaway KL with a higher weight on it."""
    run = str(settings.out).rstrip("/") if is_address(settings.out) else str(locate(settings.out))
    run = str(Path(run).resolve()) if Path(run).name in ("", "..") or run.startswith("-") else run
    rate = min(settings.peak_rate / 10, settings.usual_rate * (10 if settings.lora_rank else 1))
    changes = {
        "branch_from": run,
        "branch_step": step,
        "out": f"{run}-branch-{step}",
        "learning_rate": float(f"{rate:.3g}"),
    }
    if has_run_away and (kl_coef := vars(settings).get("kl_coef")):
        changes["kl_coef"] = 4 * kl_coef
    start = f"Checkpoint {step} is from before it, and is kept. To go on from there" if step else "To start again"
    if identity.holds_python_objects(config):
        return f"{start} at a lower rate, set {', '.join(f'{name}={value!r}' for name, value in changes.items())}."
    words = [f"{flag(name)} {shlex.quote(str(x))}" for name, x in changes.items()]
    words += ["--distributed"] if settings.distributed else []
    joining = ", with each host's --coordinator, --num-processes and --process-id" if settings.coordinator else ""
    return f"{start} at a lower rate{joining}:\n  rlhfjax {settings.command} {' '.join(words)}"
