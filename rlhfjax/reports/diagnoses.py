"""What a run's metrics say has gone wrong, with the likely cause and the flag to try."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean, median
from typing import Any, NamedTuple

from rlhfjax.reports.logs import Line

WINDOW = 5
SPIKE = 10
FEW_ROWS = 16
SHORTEST_WAIT = 1.0
"""In seconds. Less in a step earns no advice."""
MOST_STALENESS_ADVISED = 4


class Diagnosis(NamedTuple):
    name: str
    step: int
    advice: str


class Watch:
    """Sees a run's lines in order. Each diagnosis is given once, at the first step that earns it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self._opening: Line = {}
        self.latest: deque[Line] = deque(maxlen=2 * WINDOW)
        self._given: set[str] = set()

    def see(self, line: Line) -> list[Diagnosis]:
        line = {name: math.nan if value is None else value for name, value in line.items()}
        # A branch to another objective is judged from its own start, unless that has diverged already.
        if not self._opening or ("new_objective" in line and not divergence(self)):
            self._opening = line
            self.latest.clear()
        # A step with no scored response has null figures, so each one starts at its first value.
        self._opening = {**line, **{name: x for name, x in self._opening.items() if x == x or name == "loss"}}
        self.latest.append(line)
        rules = {name: rule for name, (needs, rule) in RULES.items() if needs in line and name not in self._given}
        found = [Diagnosis(name, line["step"], advice) for name, rule in rules.items() if (advice := rule(self))]
        self._given |= {diagnosis.name for diagnosis in found}
        return found

    def last(self, name: str, steps: int = WINDOW) -> list[float]:
        """NaN while there are too few steps, so that no comparison holds."""
        return ([math.nan] * steps + [line.get(name, math.nan) for line in self.latest])[-steps:]

    def first(self, name: str) -> float:
        return self._opening.get(name, math.nan)


def diagnose(lines: Iterable[Line], settings: Mapping[str, Any]) -> list[Diagnosis]:
    watch = Watch(settings)
    return [diagnosis for line in lines for diagnosis in watch.see(line)]


def _negative_kl(w: Watch) -> str | None:
    if w.latest[-1].get("staleness"):  # on another policy's tokens, the estimate may well be below 0
        return None
    # A standard error from a few rows is itself noisy, so there one step is not enough.
    steps = 1 if w.settings.get("batch_size", FEW_ROWS) >= FEW_ROWS else 3
    for kl, stderr, length in zip(
        *(w.last(name, steps) for name in ("kl", "kl_stderr", "response_length")), strict=True
    ):
        if stderr == 0 or not kl < -(4 * stderr + 1e-3 * length):  # the second term is rounding
            return None
    remedy = (
        "Try --dtype float32" if w.settings.get("dtype") == "bfloat16" else "Try JAX_DEFAULT_MATMUL_PRECISION=highest"
    )
    return (
        f"The sampled KL is {kl:.3f}, over four standard errors ({stderr:.3f}) below 0, while the exact KL is "
        f"{w.latest[-1]['kl_exact']:.3f}. Tokens are not being drawn from the distribution that scores them. "
        f"{remedy}, and --debug."
    )


def usual_loss(w: Watch) -> float:
    """At least 1, since the first batch may have been an easy one."""
    return max(abs(w.first("loss")), 1)


def usual_kl(w: Watch) -> float:
    return float(w.settings.get("kl_target") or 6)


def kl_per_token_gained(w: Watch, steps: int) -> list[float]:
    first = w.first("kl_exact") / max(w.first("response_length"), 1)
    pairs = zip(w.last("kl_exact", steps), w.last("response_length", steps), strict=True)
    return [kl / max(length, 1) - first for kl, length in pairs]


def is_far_above(loss: float, usual: float) -> bool:
    return loss > 10 * usual + 50


def divergence(w: Watch) -> str | None:
    """What shows that the latest weights have diverged. A policy's loss lies about 0, so there the KL is judged."""
    line, usual = w.latest[-1], usual_loss(w)
    if len(w.latest) > 1 and not any(map(math.isfinite, w.last("loss", 2))):
        return f"Steps {line['step'] - 1} and {line['step']} had no finite loss."
    if "updates" in line:
        gains = kl_per_token_gained(w, 3)
        if all(gain > 5 for gain in gains) and not fmean(w.last("reward", 3)) > w.first("reward"):
            return f"The KL per token grew by {gains[-1]:.3g}, and the reward did not rise."
    elif is_far_above(line["loss"], usual) or all(loss > 2 * usual + 5 for loss in w.last("loss", 3)):
        return f"The loss went from {w.first('loss'):.3g} to {line['loss']:.3g}."
    return None


def _divergence(w: Watch) -> str | None:
    return (evidence := divergence(w)) and f"{evidence} Steps are too large: branch at a lower --learning-rate."


def _runaway_kl(w: Watch) -> str | None:
    history, target = w.last("kl_exact", 2 * WINDOW), usual_kl(w)
    before, now = (fmean(part) - w.first("kl_exact") for part in (history[:WINDOW], history[WINDOW:]))
    if not (now > max(3 * target, 1.1 * before) and fmean(w.last("reward")) > w.first("reward")):
        return None
    return (
        f"The KL has grown by {now:.1f} and keeps growing as the reward rises. The policy is probably exploiting the "
        "reward: read the samples, and raise --kl-coef."
    )


def _entropy_collapse(w: Watch) -> str | None:
    if not (now := fmean(w.last("entropy"))) < w.first("entropy") / 4:
        return None
    return (
        f"Entropy fell from {w.first('entropy'):.2f} to {now:.2f}: the policy gives nearly one answer, and has stopped "
        "exploring. Lower --learning-rate, or raise --kl-coef or --entropy-coef."
    )


def _length_collapse(w: Watch) -> str | None:
    if not (now := fmean(w.last("response_length"))) < w.first("response_length") / 3:
        return None
    return (
        f"Responses shrank from {w.first('response_length'):.1f} tokens to {now:.1f}. Ending early saves KL, and the "
        "reward does not mind. Set --min-new-tokens, or reward length."
    )


def _large_rewards(w: Watch) -> str | None:
    mean, std = w.latest[-1]["reward"], w.latest[-1]["reward_std"]
    if math.isnan(w.latest[-1].get("response_length", 0)):  # no response was scored
        return None
    if not (abs(mean) < 1e17 and std < 1e17):
        return "The scores' variance overflows float32, so their statistics are lost. Scale the reward down to about 1."
    if abs(mean) > 1e5 and std < 1e-6 * abs(mean):
        return (
            f"Scores lie near {mean:.3g}, where float32 rounds away differences below {abs(mean) * 1e-7:.2g}. "
            "Subtract the constant part of the reward, or scale it down to about 1."
        )
    return None


def _constant_rewards(w: Watch) -> str | None:
    is_distillation = w.settings.get("reference") and not (w.settings.get("reward") or w.settings.get("agent"))
    if is_distillation or _large_rewards(w):
        return None
    spread = "group_reward_std" if "group_reward_std" in w.latest[-1] else "reward_std"
    if not all(std <= 1e-6 * abs(mean) for std, mean in zip(w.last(spread, 3), w.last("reward", 3), strict=True)):
        return None
    return (
        "For three steps the responses that are compared all got one reward, so nothing can be learnt. The reward is "
        "too hard or too easy, or ignores the response. Check --reward and --reward-label, or raise --temperature."
    ) + " With --max-staleness it runs on a thread, where an alarm fails." * bool(w.settings.get("max_staleness"))


def _skipped_updates(w: Watch) -> str | None:
    line = w.latest[-1]
    if not line["skipped"] > 0 or (w.settings.get("early_stop_kl") and line["updates"]):
        return None
    if ("reward_std" in line and _large_rewards(w)) or (line.get("unscored") and math.isfinite(line["grad_norm"])):
        return None
    if w.settings.get("mask_truncated") and line["ended"] < 0.5 and math.isfinite(line["loss"] + line["grad_norm"]):
        return (
            f"Only {line['ended']:.0%} of responses ended by themselves, so --mask-truncated left nothing for "
            f"{line['skipped']} of this step's updates. Raise --max-new-tokens."
        )
    cause = "a gradient that is not finite"
    if "updates" in line:
        cause = f"a ratio past --ratio-threshold, or {cause}"
    return f"{line['skipped']} of this step's updates met {cause}. Steps are too large: lower --learning-rate."


def _z0_at_zero(w: Watch) -> str | None:
    means = w.last("z0_unclamped", 2 * WINDOW)
    if not (all(mean < 0 for mean in means) and fmean(means) < -0.5):
        return None
    return (
        f"z0 has been clamped at 0 for ten steps (unclamped, {means[-1]:.2f}): completions are getting less likely "
        f"whatever the prompt. That does harm if good ones fall too, and their reward is "
        f"{fmean(w.last('desirable_reward')):.2f}. If so, raise --desirable-weight, or lower --learning-rate."
    )


def _truncated_responses(w: Watch) -> str | None:
    s = w.settings
    is_meant = s.get("ignore_eos") or s.get("shortest_limit") or s.get("min_new_tokens") == s.get("max_new_tokens")
    if is_meant or _out_of_tokens(w) or not (ended := fmean(w.last("ended"))) < 0.5:
        return None
    return (
        f"{1 - ended:.0%} of responses are cut off at their limit, so the reward judges unfinished text. Raise "
        "--max-new-tokens; or if a fixed length is meant, set --min-new-tokens to it."
    )


def _truncated_for_reward(w: Watch) -> str | None:
    if not (count := w.latest[-1]["reward_truncated"]) > 0:
        return None
    return f"{count} texts were too long for the reward model, and lost their start. Lower --max-prompt-tokens."


def _unscored(w: Watch) -> str | None:
    if not (count := w.latest[-1]["unscored"]) > 0:
        return None
    return (
        f"{count} responses have no score, so they are left out of training: a reward gave None, or the environment or "
        "the checker failed, which `failed` counts. If that is not meant, return a number, or mend what failed."
    )


def _share_of_calls(w: Watch, name: str) -> float:
    """Unreadable calls fail too. They are not in tool_calls, but each takes a turn."""
    calls, turns, errors, timeouts = (fmean(w.last(x)) for x in ("tool_calls", "turns", "tool_errors", "tool_timeouts"))
    answered = turns - 1 if calls or w.settings.get("tools") else turns  # with tools, the last turn makes no call
    attempts = max(calls, answered, errors + timeouts)
    return fmean(w.last(name)) / attempts if attempts else 0.0


def _failing_calls(w: Watch) -> str | None:
    if not (share := _share_of_calls(w, "tool_errors")) > 0.5:
        return None
    return (
        f"{share:.0%} of calls end in an error, so the policy seldom sees a result. Read the errors in the samples. If "
        "your code raises, mend it; if the calls are malformed, first train on some good ones with rlhfjax sft."
    )


def _slow_calls(w: Watch) -> str | None:
    if not (share := _share_of_calls(w, "tool_timeouts")) > 0.5:
        return None
    return (
        f"{share:.0%} of calls time out, so the policy seldom sees a result. Raise --tool-timeout; or, if a batch's "
        "calls overload a service, lower --batch-size."
    )


def _out_of_turns(w: Watch) -> str | None:
    if not (share := fmean(w.last("out_of_turns"))) > 0.5:
        return None
    return (
        f"{share:.0%} of episodes are stopped at their last turn, so the reward judges unfinished work. Raise "
        "--max-turns; or if a fixed number is meant, have the environment end the episode with None."
    )


def _out_of_tokens(w: Watch) -> str | None:
    if not (share := fmean(w.last("out_of_tokens"))) > 0.5:
        return None
    return (
        f"{share:.0%} of episodes have no room for their next observation, so the reward judges unfinished work. Raise "
        "--max-new-tokens, which counts observations too; or lower --max-observation-tokens or --max-turn-tokens."
    )


def _tool_seconds(w: Watch) -> float:
    return fmean(w.last("tool_seconds")) if "tool_seconds" in w.latest[-1] else 0


def _waiting_for_the_host(w: Watch) -> str | None:
    step, rewards, scoring = (fmean(w.last(f"{name}_seconds")) for name in ("step", "reward", "scoring"))
    # Rounds of partial rollouts follow one another, so no staleness hides their tools.
    waited = min(rewards, scoring) + (0 if w.settings.get("partial_rollout_tokens") else _tool_seconds(w))
    if not waited > max(step / 2, SHORTEST_WAIT):
        return None
    staleness = w.settings.get("max_staleness", 0)
    enough = min(math.ceil((staleness + 1) * step / max(step - waited, step / 100)) - 1, MOST_STALENESS_ADVISED)
    if enough <= staleness:
        return None
    return (
        f"The devices wait for rewards or tools in {waited / step:.0%} of each step. With --max-staleness {enough}, "
        "later batches would be sampled and scored meanwhile. Branch with it, or start a new run."
    )


def _uneven_split(w: Watch) -> str | None:
    step, learner, sampler = (fmean(w.last(f"{name}_seconds")) for name in ("step", "learner_wait", "sampler_wait"))
    learner = max(learner - _tool_seconds(w), 0)
    if not w.settings.get("sampler_devices") or not abs(learner - sampler) > max(step / 3, SHORTEST_WAIT):
        return None
    if not w.settings.get("max_staleness"):
        return "The sampler and the learner only take turns. Give --max-staleness 1, or leave out --sampler-devices."
    side, change, waited = ("learner", "more", learner) if learner > sampler else ("sampler", "fewer", sampler)
    return f"The {side} waits in {waited / step:.0%} of each step. Resume with {change} --sampler-devices."


def _broken_prefix(w: Watch) -> str | None:
    if not (share := fmean(w.last("continued"))) < 0.5:
        return None
    return (
        f"Only {share:.0%} of the calls that hold an earlier reply continue it, so the others are read and trained as "
        "new sequences, which is slower. Unless that is meant, have the agent send each reply back as it came, with "
        "its reasoning, and leave the earlier messages and the tools as they were."
    )


def _masked_tokens(w: Watch) -> str | None:
    if not (share := fmean(w.last("masked_share"))) > 0.1:
        return None
    return (
        f"--ratio-mask leaves out {share:.0%} of the tokens, so the policy moves far before they are trained on. Lower "
        "--max-staleness or --learning-rate, or raise --partial-rollout-tokens."
    )


# Each applies to the runs that log its metric.
RULES: dict[str, tuple[str, Callable[[Watch], str | None]]] = {
    "Divergence": ("loss", _divergence),
    "Negative KL": ("kl_stderr", _negative_kl),
    "Runaway KL": ("kl_exact", _runaway_kl),
    "Entropy collapse": ("entropy", _entropy_collapse),
    "Length collapse": ("response_length", _length_collapse),
    "Rewards too large": ("reward_std", _large_rewards),
    "Constant rewards": ("reward_std", _constant_rewards),
    "Skipped updates": ("skipped", _skipped_updates),
    "z0 stuck at 0": ("z0_unclamped", _z0_at_zero),
    "Truncated responses": ("ended", _truncated_responses),
    "Unscored responses": ("unscored", _unscored),
    "Truncated for the reward": ("reward_truncated", _truncated_for_reward),
    "Failing calls": ("tool_errors", _failing_calls),
    "Slow calls": ("tool_timeouts", _slow_calls),
    "Out of turns": ("out_of_turns", _out_of_turns),
    "Out of tokens": ("out_of_tokens", _out_of_tokens),
    "Waiting for the host": ("reward_seconds", _waiting_for_the_host),
    "Uneven split": ("learner_wait_seconds", _uneven_split),
    "Broken prefix": ("continued", _broken_prefix),
    "Masked tokens": ("masked_share", _masked_tokens),
}


def accident(line: Line, before: Iterable[Line]) -> str | None:
    """Why this step's batch is worth keeping. PPO's loss lies about 0, so a spike is one of the gradient."""
    if not math.isfinite(line["loss"] + line["grad_norm"]):
        return "a loss or gradient that is not finite"
    norms = [earlier["grad_norm"] for earlier in before if 0 < earlier["grad_norm"] < math.inf]
    if len(norms) >= WINDOW and line["grad_norm"] > SPIKE * median(norms):
        return f"a gradient {line['grad_norm'] / median(norms):.0f} times its usual size"
    return None
