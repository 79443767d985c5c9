"""What the recipes of PPO and GRPO share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rlhfjax.algorithms import OnlineConfig
from rlhfjax.core.corrections import Correction
from rlhfjax.core.loss_functions import POLICY_LOSSES
from rlhfjax.core.sections import section
from rlhfjax.errors import flag, require, require_between, require_not_negative, require_positive
from rlhfjax.learning.config import check_slots
from rlhfjax.parallel.batch_axis import check_split
from rlhfjax.recipes.defaults import EPISODE_TOKENS, RESPONSE_TOKENS
from rlhfjax.recipes.loading import Loader, Models, policy_alone
from rlhfjax.recipes.recipe import Recipe
from rlhfjax.recipes.self_check import check_rollout
from rlhfjax.recipes.settings import RunSettings
from rlhfjax.sampling import Sampling
from rlhfjax.tasks.options import TaskOptions

SAMPLING_OF_EVALUATION = ("temperature", "top_p", "top_k", "max_new_tokens")
STALE_CAP = 5.0
"""Of the corrections in docs/estimators.md, it has the least bias among those whose variance stays low."""


@dataclass(frozen=True, kw_only=True)
class EvalSampling:
    """How a run samples on --eval-data. None of it changes the weights."""

    eval_temperature: float | None = None
    """The sampling temperature on --eval-data; 0 is greedy."""
    eval_top_p: float | None = None
    """Nucleus sampling on --eval-data."""
    eval_top_k: int | None = None
    """Top-k sampling on --eval-data; 0 keeps all tokens."""
    eval_max_new_tokens: int | None = None
    """The most tokens in a response on --eval-data."""
    eval_samples: int | None = None
    """Responses per prompt on --eval-data."""

    def __post_init__(self) -> None:
        require_positive(self, "eval_top_p", "eval_max_new_tokens", "eval_samples")
        require_not_negative(self, "eval_temperature", "eval_top_k")
        require_between(self, 0, 1, "eval_top_p")

    @property
    def evaluates_differently(self) -> bool:
        return section(self, EvalSampling) != EvalSampling()


@dataclass(frozen=True, kw_only=True)
class OverlapOptions:
    """Sampling while training. Counts of steps and tokens decide everything, so a run still repeats and resumes."""

    max_staleness: int = 0
    """Sample each batch with the weights of this many steps before, so that its tools and rewards overlap with them."""
    partial_rollout_tokens: int | None = None
    """Pause a response after this many tokens, and go on with it under newer weights. It then holds up no step."""
    sampler_devices: int | None = None
    """This many devices only sample, and the others only train. --mesh is then that of the others."""

    def __post_init__(self) -> None:
        require_not_negative(self, "max_staleness")
        require_positive(self, "partial_rollout_tokens")
        require(
            self.sampler_devices is None or self.sampler_devices > 0,
            f"--sampler-devices {self.sampler_devices} leaves the sampler no device. With none, all devices sample.",
        )

    @property
    def overlaps(self) -> bool:
        """Whether a step leaves work for later ones, and so trains on stale tokens."""
        return bool(self.max_staleness or self.partial_rollout_tokens)


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(OverlapOptions, EvalSampling, OnlineConfig, TaskOptions, RunSettings):
    usual_rate: ClassVar[float] = 1.41e-5

    reference: str | Path | None = None
    """The model that the KL is measured from, with the policy's vocabulary. Without --reward, it is distilled."""
    batch_size: int = 128
    """Responses per step, over all devices."""
    loss_columns: tuple[str, ...] = ()
    """Columns of numbers in the data, which a --loss of your own reads as batch.columns[NAME]."""
    shortest_limit: int | None = None
    """Give each prompt its own length limit, drawn uniformly from this up to --max-new-tokens."""

    def __post_init__(self) -> None:
        OverlapOptions.__post_init__(self)
        OnlineConfig.__post_init__(self)
        TaskOptions.__post_init__(self)
        RunSettings.__post_init__(self)
        require_between(self, 1, self.max_new_tokens or float("inf"), "shortest_limit")
        require(not (self.reference and self.no_reference), "--reference and --no-reference exclude each other.")
        require(not self.distils or self.kl_coef, "Distillation needs a --kl-coef above 0.")
        require(not isinstance(self.loss_columns, str), "loss_columns must be a list of names.")
        require(not self.loss_columns or self.loss not in POLICY_LOSSES, "--loss-columns needs a --loss of your own.")
        EvalSampling.__post_init__(self)
        for name, value in vars(section(self, EvalSampling)).items():
            require(value is None or self.eval_data is not None, f"{flag(name)} needs --eval-data.")
        require_between(self, self.min_new_tokens, float("inf"), "eval_max_new_tokens")

    @property
    def eval_sampling(self) -> Sampling:
        given = {name: getattr(self, f"eval_{name}") for name in SAMPLING_OF_EVALUATION}
        return section(self, Sampling, **{name: value for name, value in given.items() if value is not None})

    @property
    def eval_responses_per_prompt(self) -> int:
        return self.eval_samples or (1 if self.eval_temperature == 0 else self.responses_per_prompt)

    @property
    def distils(self) -> bool:
        return bool(self.reference and not (self.reward or self.environment or self.agent))

    @classmethod
    def automatic_defaults(cls) -> dict[str, str]:
        return super().automatic_defaults() | {
            "reference": "the policy as it starts",
            "clip_high": "--clip",
            "importance_cap": f"{STALE_CAP:g} if tokens can be stale and there is no --ratio-mask, and else none",
            "max_new_tokens": f"{RESPONSE_TOKENS}, or {EPISODE_TOKENS} for an episode, within the model's context",
            "rollout_slots": "as many as fit in memory",
            **{f"eval_{name}": flag(name) for name in SAMPLING_OF_EVALUATION},
            "eval_samples": "as in training, or 1 if greedy",
            "loss_aggregation": "sequence for gspo and sapo, and otherwise token",
        }

    @property
    def updates_per_step(self) -> int:
        return self.ppo_epochs * self.batch_size // (self.minibatch_size or self.batch_size)

    @property
    def parts_of_a_batch(self) -> dict[str, int | None]:
        return {"minibatch": self.minibatch_size, "microbatch": self.microbatch_size}

    @property
    def rollouts_per_step(self) -> int:
        """At most."""
        return 1

    @property
    def correction(self) -> Correction:
        asked = super().correction
        takes_default = self.overlaps and self.importance_cap is None and self.ratio_mask is None
        return asked._replace(importance_cap=STALE_CAP) if takes_default else asked

    @property
    def samples_across_updates(self) -> bool:
        """Whether a batch may still need its weights after the next update, as when it waits for a tool."""
        return self.max_staleness > 0 and (self.has_episodes or self.rollouts_per_step > 1)

    @property
    def rounds_at_once(self) -> int:
        """The most batches that hold weights and a cache at one time."""
        return self.max_staleness + 1 if self.samples_across_updates else 1

    def total_steps(self, rows: int) -> int:
        return super().total_steps(rows * self.responses_per_prompt)

    def check_devices(self, devices: int, row_shards: int) -> None:
        check_split(1, batch=self.batch_size, group=self.responses_per_prompt)
        require(
            not (self.sampler_devices and self.batch_size % devices),
            f"--sampler-devices {self.sampler_devices} leaves {devices} devices to train, which cannot share "
            f"--batch-size {self.batch_size}. Change one of them.",
        )
        super().check_devices(devices, row_shards)
        check_slots(self.rollout_slots, row_shards)


def policy_and_reference(s: OnlineSettings, loader: Loader) -> Models:
    return policy_alone(s, loader) | ({"reference": loader.policy(s.reference, "checkpoint")} if s.reference else {})


def _self_check(s: OnlineSettings, line: dict[str, Any]) -> str | None:
    return check_rollout(line, s, s.dtype, starts_as_reference=not (s.reference or s.no_reference))


@dataclass(frozen=True, kw_only=True)
class OnlineRecipe(Recipe):
    load: Any = policy_and_reference
    headline: tuple[str, ...] = ("reward", "kl")
    self_check: Any = _self_check
