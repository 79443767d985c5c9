"""The settings that PPO and GRPO share. Defaults are those of TRL 0.11.4, but for the length."""

from dataclasses import dataclass
from typing import Literal, get_args

from rlhfjax.core.aggregation import Aggregation, check_aggregation
from rlhfjax.core.corrections import Correction
from rlhfjax.core.loss_functions import (
    POLICY_LOSSES,
    LossFunction,
    above_entropy_threshold,
    policy_loss_function,
    usual_aggregation,
)
from rlhfjax.errors import require, require_between, require_choice_or_function, require_not_negative, require_positive
from rlhfjax.learning.update import UpdateConfig
from rlhfjax.sampling.settings import Sampling

KLPenalty = Literal["k1", "k2", "k3", "abs", "exact", "kl", "mse", "full"]
TRL_SPELLINGS = {"kl": "k1", "mse": "k2", "full": "exact"}
CENTERED_TOKENS = 8
"""Score centering reads that many of the sampler's likeliest tokens at each place, as in TRL."""


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(Sampling, UpdateConfig):
    """How an online algorithm samples, is held to its reference, and updates."""

    minibatch_size: int | None = None
    """Rows per update, over all devices; none takes the whole batch."""
    rollout_slots: int | None = None
    """The most responses that decode at once, over all devices. It changes memory, and not the samples."""
    ppo_epochs: int = 4
    """Passes over each rollout."""

    no_reference: bool = False
    """Train without a reference model: none is held in memory or run, and no KL is penalised or logged."""
    kl_penalty: KLPenalty = "k1"
    """The estimator of KL per token. Only k1 optimises reward minus KL. TRL calls k1, k2 and exact kl, mse and full."""
    kl_coef: float = 0.2
    """The KL penalty's coefficient at the start."""
    kl_target: float | None = 6.0
    """Target KL per response for the adaptive controller; none keeps the coefficient fixed."""
    kl_horizon: float = 10_000.0
    """The controller's horizon: over this many responses, the coefficient changes by at most about a fifth."""

    loss: str | LossFunction = "ppo"
    """The policy loss: ppo, gspo, cispo, sapo, or your own function, as file.py:name."""
    loss_aggregation: Aggregation | None = None
    """Average the loss over all tokens; or within each response first; or divide by rows x --max-new-tokens."""
    clip: float = 0.2
    """PPO's epsilon: the ratio is clipped to [1 - clip, 1 + clip]."""
    clip_high: float | None = None
    """A separate epsilon for the upper bound, as in DAPO. CISPO caps its importance weight at 1 + this."""
    dual_clip: float | None = None
    """Dual-clip PPO: caps the ratio where the advantage is negative."""
    sapo_temperatures: tuple[float, float] = (1.0, 1.05)
    """The temperatures of SAPO's gate, for positive and for negative advantages."""
    importance_cap: float | None = None
    """For stale tokens or another sampler's: weight each one's loss by min(policy / sampler, this). It costs a pass."""
    ratio_mask: tuple[float, float] | None = None
    """LOW HIGH. Weight each token's loss by policy / sampler, and leave out the tokens where that is outside these."""
    score_centering: bool = False
    """Take away the drift that a capped or masked weight gives the gradient, as TRL's asynchronous trainer does."""
    top_entropy_quantile: float = 1.0
    """Give the policy loss only this share of a batch's tokens: those of the highest entropy."""
    entropy_coef: float = 0.0
    """The coefficient of the entropy bonus."""
    early_stop_kl: float | None = None
    """Drop a rollout's remaining updates once a minibatch's approx_kl passes this."""
    ratio_threshold: float | None = 10.0
    """Skip an update whose mean probability ratio passes this."""

    mask_truncated: bool = False
    """Leave out of the loss the responses that reached their limit without ending. Their scores still count."""
    missing_eos_penalty: float = 0.0
    """Subtracted from the score of a response that reached its limit without ending."""
    overlong_share: float = 0.0
    """DAPO's soft length penalty: over this last share of the length limit, the score falls linearly by 1."""

    token_kl: bool = False
    """Also return each token's penalised KL, `[B, T]`, among the metrics."""

    @property
    def responses_per_prompt(self) -> int:
        return 1

    @property
    def kl_in_loss(self) -> bool:
        """Whether the KL penalty is a term of the loss, and not of the reward."""
        return False

    @property
    def kl_times_ratio(self) -> bool:
        return False

    @property
    def correction(self) -> Correction:
        return Correction(self.importance_cap, self.ratio_mask, self.score_centering)

    @property
    def top_tokens(self) -> int:
        return CENTERED_TOKENS * self.score_centering

    @property
    def aggregation(self) -> Aggregation:
        return self.loss_aggregation or usual_aggregation(self.loss)

    @property
    def loss_function(self) -> LossFunction:
        clips = {name: getattr(self, name) for name in ("clip", "clip_high", "dual_clip", "sapo_temperatures")}
        loss = policy_loss_function(self.loss, **clips)
        return above_entropy_threshold(loss) if self.top_entropy_quantile < 1 else loss

    def __post_init__(self) -> None:
        Sampling.__post_init__(self)
        UpdateConfig.__post_init__(self)
        require(self.temperature > 0, "--temperature must be above 0 in training: greedy choices have no gradient.")
        require_positive(self, "minibatch_size", "ppo_epochs", "kl_target", "kl_horizon", "clip", "clip_high")
        require_positive(self, "early_stop_kl", "rollout_slots")
        require_not_negative(self, "kl_coef", "entropy_coef", "missing_eos_penalty")
        require_between(self, 1, float("inf"), "dual_clip", "ratio_threshold", "importance_cap")
        require_between(self, 0, 1, "overlong_share", "top_entropy_quantile")
        require_positive(self, "top_entropy_quantile")
        self._check_loss()
        self._check_kl()
        self._check_correction()

    def _check_loss(self) -> None:
        require_choice_or_function(self, "loss", POLICY_LOSSES)
        check_aggregation(self.aggregation)
        require(min(self.sapo_temperatures) > 0, "--sapo-temperatures must be above 0.")
        require(self.dual_clip is None or self.loss in ("ppo", "gspo"), "--dual-clip needs --loss ppo or gspo.")
        require(
            not (self.mask_truncated and self.ignore_eos and not (self.stop_tokens or getattr(self, "stop", None))),
            "With --ignore-eos no response ends by itself, so --mask-truncated would leave nothing to train on.",
        )

    def _check_correction(self) -> None:
        if (bounds := self.ratio_mask) is not None:
            holds_one = len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]
            require(holds_one, f"--ratio-mask must be LOW HIGH with 0 <= LOW < 1 < HIGH, such as 0.5 5; not {bounds}.")
            object.__setattr__(self, "ratio_mask", tuple(bounds))
        require(
            self.correction.importance_cap or self.ratio_mask or not self.score_centering,
            "--score-centering corrects the weights of --importance-cap or --ratio-mask. Give one of them.",
        )

    def _check_kl(self) -> None:
        known = get_args(KLPenalty)
        require(self.kl_penalty in known, f"--kl-penalty must be one of {', '.join(known)}, not {self.kl_penalty!r}.")
        object.__setattr__(self, "kl_penalty", TRL_SPELLINGS.get(self.kl_penalty, self.kl_penalty))
        if self.no_reference:
            require(
                self.kl_coef in (0, type(self).kl_coef),
                f"--kl-coef {self.kl_coef} needs a reference. Leave out that flag or --no-reference.",
            )
            object.__setattr__(self, "kl_coef", 0.0)


def check_slots(slots: int | None, shards: int) -> None:
    require(
        slots is None or slots % shards == 0,
        f"--rollout-slots {slots} cannot be shared among {shards} devices. Use a multiple of {shards}.",
    )
