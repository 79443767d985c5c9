"""Published recipes, as defaults for the flags of `rlhfjax grpo`. docs/recipes.md says where each figure comes from."""

from typing import Any, Literal

import optax

from rlhfjax.errors import require

Preset = Literal["dapo", "dr-grpo", "gspo", "cispo"]

FOR_REASONING = {"max_new_tokens": 3072, "max_grad_norm": 1.0}
_DAPO_SAMPLING = {"group_size": 16, "dynamic_sampling": True, "overlong_share": 0.2}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": _DAPO_SAMPLING | {"clip": 0.2, "clip_high": 0.28, "loss_aggregation": "token", "warmup_steps": 20},
    "dr-grpo": {"advantages": "unscaled", "loss_aggregation": "constant"},
    "gspo": {"loss": "gspo", "clip": 3e-4, "clip_high": 4e-4, "loss_aggregation": "sequence"},
    "cispo": _DAPO_SAMPLING | {"loss": "cispo", "clip_high": 4.0, "loss_aggregation": "token"},
}
PRESET_SETTINGS = {"learning_rate", "no_reference", "minibatch_size"}.union(FOR_REASONING, *PRESETS.values())
KL_SETTINGS = {"reference", "kl_coef", "kl_target", "kl_as", "kl_penalty"}
"""Any of these asks for a reference."""
UPDATES_PER_ROLLOUT = {"dapo": 16, "dr-grpo": 1, "gspo": 4, "cispo": 16}
"""With one update the ratio is 1, and these losses would not differ."""


def preset_settings(given: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """Those of `given["preset"]`, fitted to the other settings that were given."""
    name = given["preset"]
    require(name in PRESETS, f"--preset must be one of {', '.join(PRESETS)}, not {name!r}.")
    settings = FOR_REASONING | PRESETS[name] | {"learning_rate": 1e-5 if given.get("lora_rank") else 1e-6}
    if isinstance(given.get("optimizer"), optax.GradientTransformation):  # it has its own rate
        settings = {name: value for name, value in settings.items() if name not in ("learning_rate", "warmup_steps")}
    settings["no_reference"] = not any(given.get(flag) for flag in KL_SETTINGS)

    # As many updates as the paper's, unless that would leave less than a group in each.
    group = given.get("group_size", settings.get("group_size", 8))
    counts = [count for count in range(2, UPDATES_PER_ROLLOUT[name] + 1) if group and batch_size % (count * group) == 0]
    return settings | ({"minibatch_size": batch_size // counts[-1]} if counts else {})
