"""A TRL script's config file, as our settings: what it says, and TRL's defaults for what it leaves out."""

import math
import shlex
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import jax

from rlhfjax.cli import trl_options as trl
from rlhfjax.cli.spelling import as_flags
from rlhfjax.cli.trl_options import Values
from rlhfjax.data.reading.mixtures import FORMS as MIXTURES
from rlhfjax.errors import flag, require
from rlhfjax.recipes.presets import KL_SETTINGS, PRESET_SETTINGS
from rlhfjax.reports.console import complain
from rlhfjax.sampling.settings import UNREPLAYABLE
from rlhfjax.storage.locations import Location

_TRACKERS = ("wandb", "tensorboard")
_ONLY_LOSSES = {"kto": ("kto",), "sft": ("nll", "chunked_nll")}
_COUNTS_OF_UPDATES = ("max_steps", "warmup_steps", "save_steps", "eval_steps")
_ROLLOUT_OPTIONS = ("steps_per_generation", "generation_batch_size")
_BATCH_OPTIONS = ("per_device_train_batch_size", "mini_batch_size", "gradient_accumulation_steps", *_ROLLOUT_OPTIONS)
_LORA_OPTIONS = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "use_rslora", "use_dora")


def translate(
    path: Location, given: Values, command: str, ours: Values, overridden: set[str], earlier: Values | None
) -> Values:
    """`given`, under the names of `ours`, which has our defaults. One error lists every option that cannot be taken.

    A run that resumes or branches has its `earlier` settings in place of TRL's defaults.
    """
    file = _File(path, given, command, ours, overridden)
    defaults = {name: value for name, value in file.defaults().items() if name not in overridden}
    if earlier is not None:
        defaults = {name: earlier[name] for name in defaults if name in earlier}
    own = {name: value for name, value in given.items() if file.is_ours_alone(name)}
    found, ignored, refused = dict[str, Any](), [], []
    for name in given:
        settings = file.settings_of(name)
        if settings is None and _stand_in(name) not in overridden | own.keys():
            refused.append(_refusal(name, given[name], ours))
        elif not settings and given[name] is not None and file.has_no_effect(name):
            ignored.append(name)
        found |= settings or {}
    if defaults.get("batch_size", 0) is None and given.keys().isdisjoint({"batch_size", *_BATCH_OPTIONS}):
        refused.append(_refusal("per_device_train_batch_size", f"{trl.ROWS_PER_DEVICE} by default", ours))
    require(
        not refused,
        f"--config {path}: this command has no setting for these, or not for their values:\n  "
        + "\n  ".join(refused)
        + "\nRemove them, or give the nearest flags. docs/trl.md lists what is translated, and what is missing.",
    )

    found = {name: value for name, value in (found | own).items() if name not in overridden}
    defaults = {name: value for name, value in defaults.items() if name not in found and value != ours[name]}
    said = {name: value for name, value in found.items() if value is not None}
    complain(f"--config {path}: TRL's options are read as {_spelled(said)}.")
    if defaults:
        source = "the run recorded" if earlier else "in TRL"
        complain(f"  What it leaves out is as {source}: {_spelled(defaults)}.")
    if ignored:
        complain(f"  These have no effect here: {', '.join(ignored)}.")
    for name in filter(file.differs, trl.DIFFERENCES):
        complain(f"  Unlike TRL's {name}: {trl.DIFFERENCES[name]}.")
    return defaults | found


class _File:
    def __init__(self, path: Location, given: Values, command: str, ours: Values, overridden: set[str]) -> None:
        self._path, self._command, self._ours, self._overridden = path, command, ours, overridden
        self._written = given
        self._given = {name: value for name, value in given.items() if value is not None}
        self._named = overridden | self._given.keys()
        self._has_lora = bool(given.get("use_peft")) or "lora_rank" in self._named
        self._is_mixture = any(given.get(name) for name in MIXTURES)
        self._knows_devices = "topology" not in ours and not {"distributed", "coordinator"} & self._named

    def defaults(self) -> Values:
        given, found = self._given, dict(trl.DEFAULTS.get(self._command, {}))
        if found and self._has_lora:
            found |= {"lora_alpha": trl.LORA_ALPHA, "lora_targets": ["qv"]}
        if not found or self._command == "ppo":  # which had no Trainer
            return found
        found["batch_size"] = trl.ROWS_PER_DEVICE * jax.device_count() if self._knows_devices else None
        if given.get("save_strategy", "steps") == "steps":
            found |= {"checkpoint_every": trl.SAVE_STEPS, "keep_checkpoints": trl.ALL_CHECKPOINTS}
        if self._held_out_data:
            found["eval_data"] = self._held_out_data
        if "dataset_prompt_column" in given:  # open-r1's script makes a user's message of it
            found["chat"] = True
        if given.get("lr_scheduler_type") == "constant":  # which has no warm-up, whatever the file says
            found["warmup_steps"] = 0
        if self._command == "grpo" and "beta" not in given and not self._named & KL_SETTINGS:
            found["no_reference"] = True
        if self._command == "grpo" and given.get("importance_sampling_level") == "sequence":
            found["loss_aggregation"] = "token"
        return {name: x for name, x in found.items() if not ("preset" in self._named and name in PRESET_SETTINGS)}

    def is_ours_alone(self, name: str) -> bool:
        """Whether it is a setting of ours that needs no translation. It then wins over any that is translated."""
        return name in self._ours and self.settings_of(name) == {name: self._written[name]}

    def has_no_effect(self, name: str) -> bool:
        given = self._given
        match name:
            case "eval_steps" | "eval_strategy" | "evaluation_strategy" if not self._evaluates:
                return True
            case "save_steps" | "eval_steps":  # a share of a run whose length the data decides
                return (_number(given.get(name)) or 1) < 1 and (_number(given.get("max_steps")) or 0) <= 0
            case "warmup_steps" | "warmup_ratio" if given.get("lr_scheduler_type") == "constant":
                return "schedule" not in self._named
            case "warmup_ratio":
                return bool(_number(given.get("warmup_steps")))
            case "adam_beta1" | "adam_beta2" | "adam_epsilon":
                return given.get("optim") in ("adafactor", "sgd")
            case "dataset_name" | "dataset_config" | "dataset_train_split":
                return self._is_mixture
        return (
            not self._has_lora if name in _LORA_OPTIONS else name not in self._ours and _is_among(name, trl.NO_EFFECT)
        )

    def differs(self, name: str) -> bool:
        value = self._given.get(name)
        match name:
            case "lora_dropout":
                is_off = self._command not in ("sft", "grpo")
                return self._has_lora and value != 0 and not self._given.get("disable_dropout", is_off)
            case "assistant_only_loss":
                return self._command == "sft" and not value
            case "max_prompt_length":
                return value is not None and "max_prompt_tokens" not in self._ours
            case "optim":
                return value in trl.EIGHT_BIT_ADAMW and "optimizer" not in self._overridden
            case "shuffle_dataset":
                return value is False and self._command == "grpo"
            case "report_to":
                return any(tracker not in (*_TRACKERS, "none", None) for tracker in _listed(value))
            case "train_sampling_strategy":
                return value not in (None, "random")
        return value is not None

    def settings_of(self, name: str) -> Values | None:
        """What one option comes to, or None if it cannot be taken."""
        value = self._written[name]
        try:
            if value is None:  # which lifts a limit, and otherwise asks for nothing
                setting = trl.RENAMED[name] if name in ("max_seq_length", "max_completion_length") else name
                return {setting: None} if setting in self._ours else {}
            if self.has_no_effect(name):
                return {}
            found = self._translated(name, value[0] if isinstance(value, list) and len(value) == 1 else value)
        except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError):
            return None
        return found if found is not None and found.keys() <= self._ours.keys() else None

    def _translated(self, name: str, value: Any) -> Values | None:
        given, command = self._given, self._command
        if name in trl.AS_OURS and trl.AS_OURS[name] in (value, _number(value)):
            return {}
        if name in trl.SWITCHES.split() and not value:
            return {}
        if name in _BATCH_OPTIONS:
            return self._batch(name)
        if name in _COUNTS_OF_UPDATES:
            return self._count_of_updates(name, float(value))
        match name:
            case "dataset_name" | "dataset_train_split":
                split = given.get("dataset_train_split", "train")
                return (
                    {"data": given["dataset_name"] + f":{split}" * (split != "train")}
                    if "dataset_name" in given
                    else {}
                )
            case "dataset_configs":
                return {} if self._is_mixture else {"subset": value} if isinstance(value, str) else None
            case "datasets" | "dataset_mixture" | "dataset_mixer":
                return {"data": str(self._path)} if self._path.suffix.lower() in (".yaml", ".yml") else None
            case "dataset_splits" | "test_split_size" if self._is_mixture:
                return {}
            case "dataset_test_split" | "eval_strategy" | "evaluation_strategy":
                return {}
            case "bf16" | "torch_dtype" | "dtype":
                return self._dtype(name)
            case "use_peft" | "lora_r":
                return {"lora_rank": int(given.get("lora_r", trl.LORA_RANK))} if self._has_lora else {}
            case "lora_target_modules":
                return {"lora_targets": [] if value == "all-linear" else _listed(value)}
            case "lora_alpha" | "use_rslora":
                factor = math.sqrt(given.get("lora_r", trl.LORA_RANK)) if given.get("use_rslora") else 1
                return {"lora_alpha": factor * float(given.get("lora_alpha", trl.LORA_ALPHA))}
            case "adam_beta1" | "adam_beta2":
                betas = [float(given.get("adam_beta1", 0.9)), float(given.get("adam_beta2", 0.999))]
                return {} if betas == [0.9, 0.999] else {"adam_betas": betas}
            case "warmup_ratio" if not float(value):
                return {}
            case "lr_scheduler_kwargs":
                return self._floor(value)
            case "max_grad_norm" if not float(value):
                return {"max_grad_norm": None}
            case "report_to":
                trackers = [x for x in _listed(value) if x in _TRACKERS]
                return {"log_with": trackers} if trackers else {}
            case "loss_type" if value in _ONLY_LOSSES.get(command, ()):
                return {}
            case "beta" | "use_bias_correction_kl" if command == "grpo":
                return self._kl_loss()
            case "sapo_temperature_pos" | "sapo_temperature_neg":
                sides = given.get("sapo_temperature_pos", 1.0), given.get("sapo_temperature_neg", 1.05)
                return {"sapo_temperatures": list(sides)}
            case "epsilon_high" if given.get("loss_type") == "cispo":  # there it is the cap itself
                return {"clip_high": float(value) - 1}
            case "importance_sampling_level" if given.get("loss_type") in ("cispo", "sapo"):
                return None
            case "max_tool_calling_iterations":  # the last turn calls none
                return {"max_turns": int(value) + 1}
            case "reward_weights" if "reward_funcs" in given and set(_listed(value)) == {
                1
            }:  # for any number of rewards
                return {}
        if name in self._ours:
            return {name: given[name]}
        if trl.RENAMED.get(name) in self._ours:
            return {trl.RENAMED[name]: value}
        if value in list(trl.CHOICES.get(name, ())):
            return trl.CHOICES[name][value]
        return {} if name in trl.DIFFERENCES and name != "optim" else None

    @property
    def _held_out_data(self) -> str | None:
        """The test split of the file's own data, if the file evaluates and the data can have splits."""
        given = self._given
        if (
            given.get("eval_strategy", given.get("evaluation_strategy")) not in ("steps", "epoch")
            or "data" in self._named
        ):
            return None
        if self._is_mixture:
            return str(self._path)
        name = given.get("dataset_name")
        return f"{name}:{given.get('dataset_test_split', 'test')}" if name and not Path(str(name)).is_file() else None

    @property
    def _evaluates(self) -> bool:
        is_off = self._given.get("eval_strategy", self._given.get("evaluation_strategy")) in ("no", False)
        return not is_off and bool(self._held_out_data or "eval_data" in self._named)

    def _sizes(self) -> Values:
        """TRL counts rows per device, and we count them over all."""
        given = {name: int(self._given[name]) for name in _BATCH_OPTIONS if _is_count(self._given.get(name))}
        per_device = given.get("per_device_train_batch_size") or given.get("mini_batch_size") or trl.ROWS_PER_DEVICE
        microbatch = per_device * jax.device_count()
        update = microbatch * given.get("gradient_accumulation_steps", 1)
        if self._command not in ("ppo", "grpo"):
            return {"batch_size": update, "microbatch_size": microbatch}
        batch = given.get("generation_batch_size") or microbatch * given.get("steps_per_generation", 0) or update
        sizes = {"minibatch_size": update, "microbatch_size": microbatch}
        return sizes if "mini_batch_size" in given else sizes | {"batch_size": batch}

    def _batch(self, name: str) -> Values | None:
        """Before hosts have joined, the number of devices is not known."""
        return self._sizes() if self._knows_devices and _is_count(self._given[name]) else None

    def _count_of_updates(self, name: str, count: float) -> Values:
        """TRL's GRPO counts updates. A step of ours is a rollout with all of its updates."""
        if 0 < count < 1 and name == "warmup_steps":
            return {"warmup_ratio": count}
        count *= float(self._given["max_steps"]) if 0 < count < 1 else 1
        if self._command == "grpo":
            sizes = self._sizes() if self._knows_devices else {}
            count /= (
                int(self._given.get("num_iterations", 1)) * sizes.get("batch_size", 1) / sizes.get("minibatch_size", 1)
            )
        return {trl.RENAMED.get(name, name): math.ceil(count)}

    def _dtype(self, name: str) -> Values | None:
        """TRL multiplies in bfloat16 if it loads the weights so, or if bf16 casts them, as it does by default."""
        given = self._given
        if given.get("bf16") is True or "bfloat16" in (given.get("torch_dtype"), given.get("dtype")):
            return {"dtype": "bfloat16"}
        if name != "bf16" and given[name] not in ("float32", "auto"):
            return {} if given.get("fp16") else None  # fp16 is then at fault
        casts = given.get("bf16", self._command in trl.DEFAULTS.keys() - {"ppo"})
        return {} if casts or given[name] == "auto" else {"dtype": "float32"}

    def _floor(self, options: Values) -> Values | None:
        if self._given.get("lr_scheduler_type") != "cosine_with_min_lr":  # then the schedule may be at fault itself
            return None if self._given.get("lr_scheduler_type", "linear") in trl.CHOICES["lr_scheduler_type"] else {}
        [(name, value)] = options.items()
        peak = float((trl.DEFAULTS[self._command] | self._given)["learning_rate"])
        floor = {"min_lr_rate": float(value), "min_lr": float(value) / peak}[name]
        return {} if "schedule" in self._overridden else {"min_rate_ratio": floor}

    def _kl_loss(self) -> Values:
        if not float(self._given.get("beta", 0)):
            return {} if self._named & KL_SETTINGS else {"no_reference": True}
        weighted = self._given.get("use_bias_correction_kl", True)
        return {"kl_coef": self._given["beta"], "kl_as": "loss", "kl_penalty": "k3", "importance_weighted_kl": weighted}


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns.split())


def _stand_in(name: str) -> str | None:
    return next((setting for patterns, setting in trl.REPLACED_BY.items() if _is_among(name, patterns)), None)


def _refusal(name: str, value: Any, ours: Values) -> str:
    if name in UNREPLAYABLE:
        return f"{name}: {value!r}, since {UNREPLAYABLE[name]}"
    setting = _stand_in(name)
    return f"{name}: {value!r:.100}" + (f" (give {flag(setting)} in its place)" if setting and setting in ours else "")


def _spelled(settings: Values) -> str:
    """A chat template or a system prompt is shown by its start."""
    words = (word for name, value in settings.items() if value != [] for word in as_flags(name, value))
    return " ".join(shlex.quote(word if len(word) < 120 else f"{word[:60]}...") for word in words) or "no flags"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_count(value: Any) -> bool:
    return (_number(value) or 0) >= 1 and float(value).is_integer()


def _number(value: Any) -> float | None:
    """YAML reads 1e-8 as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
