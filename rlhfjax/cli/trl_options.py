"""TRL's option names in a --config file: translated where we have the same thing, and listed where we do not."""

import math
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

import jax

from rlhfjax.errors import UserError, flag
from rlhfjax.recipes.presets import KL_SETTINGS
from rlhfjax.reports.console import complain
from rlhfjax.sampling.settings import UNREPLAYABLE
from rlhfjax.storage.locations import Location

Values = dict[str, Any]

RENAMED = {
    "model_name_or_path": "model",
    "model_name": "model",
    "dataset_name": "data",
    "dataset_config": "subset",
    "dataset_text_field": "text_column",
    "output_dir": "out",
    "chat_template_path": "chat_template",
    "num_train_epochs": "epochs",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "remat",
    "max_seq_length": "max_length",
    "precompute_ref_log_probs": "precompute_reference",
    "center_rewards_coefficient": "center_coef",
    "rpo_alpha": "sft_coef",
    "simpo_gamma": "simpo_margin",
    "num_generations": "group_size",
    "max_prompt_length": "max_prompt_tokens",
    "max_completion_length": "max_new_tokens",
    "response_length": "max_new_tokens",
    "num_iterations": "ppo_epochs",
    "num_ppo_epochs": "ppo_epochs",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
    "delta": "dual_clip",
    "mask_truncated_completions": "mask_truncated",
    "reward_model_path": "reward",
    "reward_model_name_or_path": "reward",
    "kl_estimator": "kl_penalty",
    "init_kl_coef": "kl_coef",
    "target": "kl_target",
    "horizon": "kl_horizon",
    "cliprange": "clip",
    "cliprange_value": "value_clip",
    "vf_coef": "value_coef",
    "use_score_scaling": "scale_scores",
    "use_score_norm": "center_scores",
}
NO_EFFECT = """
logging_* log_completions* log_level* log_unique_prompts num_completions_to_print run_name disable_tqdm dataloader_*
dataset_num_proc ddp_* remove_unused_columns overwrite_output_dir save_strategy eval_strategy do_train do_eval
per_device_eval_batch_size *vllm* attn_implementation use_liger* gradient_checkpointing_kwargs tf32 use_cache
padding_free pad_to_multiple_of disable_dropout ds3_* torch_compile* torch_empty_cache_steps activation_offloading
cast_lm_head_to_fp32 lora_task_type hub_model_id hub_strategy trust_remote_code
"""
"""These steer torch, its servers or its logs, and not what is learnt."""
AS_OURS = {
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "model_revision": "main",
    "dataset_train_split": "train",
    "lora_target_modules": "all-linear",
    "bnb_4bit_quant_type": "nf4",
    "shuffle_dataset": True,
    "completion_only_loss": True,
    "assistant_only_loss": True,
    "repetition_penalty": 1,
    "top_entropy_quantile": 1,
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "f_divergence_type": "reverse_kl",
    "num_mini_batches": 1,
    "adap_kl_ctrl": True,
    "max_steps": -1,
}
"""The one value of each that is what we do anyway."""
SWITCHES = """
push_to_hub fp16 packing sync_ref_model use_weighting use_adaptive_entropy lora_dropout use_dora use_rslora
warmup_ratio cpo_alpha early_stopping use_bnb_nested_quant load_best_model_at_end load_in_4bit load_in_8bit report_to
"""
"""These ask for nothing when they are false, 0 or empty. No option does when it is null."""

_AGGREGATIONS = {"grpo": "sequence", "dapo": "token", "bnpo": "token", "dr_grpo": "constant"}
CHOICES: dict[str, dict[Any, Values]] = {
    "loss_type": {
        **{name: {"loss_aggregation": aggregation} for name, aggregation in _AGGREGATIONS.items()},
        **{name: {"loss": name} for name in ("cispo", "sapo", "sigmoid", "ipo", "simpo")},
    },
    "importance_sampling_level": {"sequence": {"loss": "gspo"}},
    "scale_rewards": {
        **{value: {"advantages": "normalized"} for value in ("group", True)},
        **{value: {"advantages": "unscaled"} for value in ("none", False)},
    },
    "lr_scheduler_type": {
        name: {"schedule": name.removesuffix("_with_warmup")}
        for name in ("constant", "constant_with_warmup", "linear", "cosine")
    },
    "optim": {
        name: {"optimizer": name.partition("_")[0]} for name in ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd")
    },
    "bf16": {True: {"dtype": "bfloat16"}, False: {"dtype": "float32"}},
    "torch_dtype": {"bfloat16": {"dtype": "bfloat16"}, "float32": {"dtype": "float32"}, "auto": {}},
    "load_in_4bit": {True: {"quantize": "nf4"}},
    "load_in_8bit": {True: {"quantize": "int8"}},
    "adap_kl_ctrl": {False: {"kl_target": None}},
    "report_to": {"wandb": {"log_with": ["wandb"]}, "tensorboard": {"log_with": ["tensorboard"]}, "none": {}},
}
_ONLY_LOSS = {"kto": "kto", "sft": "nll"}
_COUNTS_OF_UPDATES = ("steps", "warmup_steps", "checkpoint_every", "eval_every")
_BATCH_OPTIONS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_ROLLOUT_OPTIONS = ("steps_per_generation", "generation_batch_size")


def translate(path: Location, given: Values, command: str, defaults: Values, overridden: set[str]) -> Values:
    """`given`, under the names in `defaults`. One error lists every option that has no equivalent."""
    own = {name: value for name, value in given.items() if name in defaults}
    rest = {name: value for name, value in given.items() if name not in defaults}
    if not rest:
        return own
    found: Values = {}
    refused: list[str] = []
    # TRL multiplies in bfloat16 if it loads the weights so, or if bf16 casts them.
    is_narrow = given.get("bf16") is True or given.get("torch_dtype") == "bfloat16"
    if own.get("dtype") == "auto" or (is_narrow and own.get("dtype") == "float32"):
        del own["dtype"]
    if 0 < (_number(own.get("warmup_steps")) or 0) < 1:  # a share of the run
        rest["warmup_steps"] = own.pop("warmup_steps")
    ignored = [name for name in rest if _has_no_effect(name, given)]

    def take(names: Any, settings: Callable[[], Values | None]) -> None:
        """Translates those options together, if any of them is there."""
        present = {name: rest[name] for name in names if name in rest}
        try:
            new = settings() if present else {}
        except (TypeError, ValueError, ArithmeticError):
            new = None
        if new is None or not new.keys() <= defaults.keys():
            refused.extend(f"{name}: {value!r}" for name, value in present.items())
        else:
            found.update(new)
        for name in present:
            del rest[name]

    devices_known = "topology" not in defaults and not {"distributed", "coordinator"} & {*overridden, *own}
    take(
        (*_BATCH_OPTIONS, *_ROLLOUT_OPTIONS, "mini_batch_size"),
        lambda: _batch(given, command, devices_known, overridden),
    )
    take(("use_peft", "lora_r", "lora_alpha"), lambda: _lora(given))
    if command == "grpo":
        take(("beta", "use_bias_correction_kl"), lambda: _kl_loss(given, overridden))
        take(("sapo_temperature_pos", "sapo_temperature_neg"), lambda: _sapo_temperatures(given))
    for name in [name for name in rest if name not in ignored]:
        take([name], lambda name=name: _one_option(name, given, command))  # type: ignore[misc]
    if is_narrow:
        found["dtype"] = "bfloat16"
    if own.get("weight_decay"):
        found.setdefault("optimizer", "adamw")

    if refused:
        reasons = [f"{name} is not offered: {UNREPLAYABLE[name]}." for name in given if name in UNREPLAYABLE]
        raise UserError(
            f"--config {path}: this command has no setting for these, or not for their values:\n  "
            + "\n  ".join(refused + reasons)
            + "\nRemove them, or give the nearest flags. docs/trl.md lists what is translated, and what is missing."
        )
    found = {name: value for name, value in found.items() if name not in own}
    if command == "grpo":
        found |= _in_steps(found | {"warmup_steps": own.pop("warmup_steps", None)})
    as_flags = " ".join(f"{flag(name)}={value}" for name, value in found.items() if name not in overridden)
    complain(f"--config {path}: TRL's options are read as {as_flags or 'no flags'}. The rest keep our defaults.")
    if ignored:
        complain(f"  These have no effect here: {', '.join(ignored)}.")
    return found | own


def _has_no_effect(name: str, given: Values) -> bool:
    is_never_used = name == "eval_steps" and given.get("eval_strategy") in ("no", False)
    return given[name] is None or is_never_used or any(fnmatch(name, pattern) for pattern in NO_EFFECT.split())


def _in_steps(found: Values) -> Values:
    """TRL's GRPO counts updates. A step of ours is a rollout with all of its updates."""
    counts = {name: _number(found.get(name)) for name in _COUNTS_OF_UPDATES}
    epochs, batch, minibatch = (
        _number(found.get(name)) or 1 for name in ("ppo_epochs", "batch_size", "minibatch_size")
    )
    return {name: math.ceil(n * minibatch / (epochs * batch)) for name, n in counts.items() if n is not None}


def _one_option(name: str, given: Values, command: str) -> Values | None:
    value = given[name][0] if isinstance(given[name], list) and len(given[name]) == 1 else given[name]
    if name in AS_OURS and AS_OURS[name] in (value, _number(value)):
        return {}
    if name == "loss_type" and value == _ONLY_LOSS.get(command):
        return {}
    if name == "max_tool_calling_iterations":  # the last turn calls none
        return {"max_turns": int(value) + 1}
    if name == "max_steps":
        return {"steps": value}
    if name == "epsilon_high" and given.get("loss_type") == "cispo":  # there it is the cap itself
        return {"clip_high": float(value) - 1}
    if name == "importance_sampling_level" and given.get("loss_type") in ("cispo", "sapo"):
        return None
    if name in RENAMED:
        return {RENAMED[name]: value}
    if value in list(CHOICES.get(name, ())):
        return CHOICES[name][value]
    return {} if name in SWITCHES.split() and not value else None


def _number(value: Any) -> float | None:
    """YAML reads 1e-8 as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _batch(given: Values, command: str, devices_known: bool, overridden: set[str]) -> Values | None:
    """TRL counts rows per device, and we count them over all. Before hosts have joined, their number is not known."""
    if not devices_known:
        return {} if "batch_size" in overridden else None
    per_device = given.get("per_device_train_batch_size") or given.get("mini_batch_size") or 8
    microbatch = int(per_device) * jax.device_count()
    update = microbatch * int(given.get("gradient_accumulation_steps", 1))
    if command not in ("ppo", "grpo"):
        return {"batch_size": update, "microbatch_size": microbatch}
    batch = given.get("generation_batch_size") or microbatch * (given.get("steps_per_generation") or 0) or update
    sizes = {"minibatch_size": update, "microbatch_size": microbatch}
    return sizes if "mini_batch_size" in given else sizes | {"batch_size": batch}


def _lora(given: Values) -> Values | None:
    """Our alpha is the rank."""
    rank = given.get("lora_r", 16)
    if not given.get("use_peft"):  # without it TRL trains every weight, which a file with a rank may not mean
        return {} if "use_peft" in given else None
    return {"lora_rank": rank} if given.get("lora_alpha", rank) == rank else None


def _kl_loss(given: Values, overridden: set[str]) -> Values:
    if not float(given.get("beta", 0)):
        return {} if overridden & KL_SETTINGS else {"no_reference": True}
    weighted = given.get("use_bias_correction_kl", True)
    return {"kl_coef": given["beta"], "kl_as": "loss", "kl_penalty": "k3", "importance_weighted_kl": weighted}


def _sapo_temperatures(given: Values) -> Values:
    return {"sapo_temperatures": [given.get("sapo_temperature_pos", 1.0), given.get("sapo_temperature_neg", 1.05)]}
