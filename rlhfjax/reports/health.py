"""The verdicts on a run: whether it stops, which checkpoints stay, and whether its model may be exported."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlhfjax.reports.diagnoses import (
    Diagnosis,
    Watch,
    divergence,
    is_far_above,
    kl_per_token_gained,
    usual_kl,
    usual_loss,
)
from rlhfjax.reports.logs import Line

MOST_STEPS_SKIPPED, MOST_STEPS_DIVERGED = 10, 20


def _is_diverging(w: Watch) -> bool:
    line = w.latest[-1]
    if not math.isfinite(line["loss"]):
        return True
    return kl_per_token_gained(w, 1)[0] > 1 if "updates" in line else line["loss"] > 1.5 * usual_loss(w) + 1


# A diagnosis takes several steps, and by then the checkpoints from before it may be gone. One line shows these signs.
EARLY_SIGNS: dict[str, Callable[[Watch], bool]] = {
    "Divergence": _is_diverging,
    "Entropy collapse": lambda w: w.last("entropy", 1)[0] < w.first("entropy") / 2,
    "Length collapse": lambda w: w.last("response_length", 1)[0] < w.first("response_length") / 2,
    "Runaway KL": lambda w: w.last("kl_exact", 1)[0] - w.first("kl_exact") > 2 * usual_kl(w),
}


class Health:
    """Sees a run's lines in order. The line of step N measures the weights of checkpoint N."""

    def __init__(self, settings: Mapping[str, Any], earlier: Iterable[Line] = ()) -> None:
        self._watch = Watch(settings)
        self._last_sound = dict.fromkeys(EARLY_SIGNS, 0)
        self.collapses: list[Diagnosis] = []
        self._steps_skipped = self._steps_diverged = self._steps_not_finite = 0
        self._first_held_out_loss = self._held_out_loss = math.nan
        for line in earlier:
            self.see(line)
        # Earlier lines alone stop no run, since a reward may have been mended.
        self._has_stepped, self._steps_not_finite = False, 0

    def see(self, line: Line) -> list[Diagnosis]:
        found = self._watch.see(line)
        for name in EARLY_SIGNS.keys() - {collapse.name for collapse in self.collapses}:
            if not EARLY_SIGNS[name](self._watch) and all(x.name != name for x in found):
                self._last_sound[name] = line["step"]
        for collapse in (diagnosis for diagnosis in found if diagnosis.name in EARLY_SIGNS):
            self.collapses.append(collapse)
            # A divergence that is under way began first. From here on this step stays, since a message names it.
            self._last_sound[collapse.name] = min(self._last_sound[collapse.name], self._last_sound["Divergence"])
        is_skipped = not line["updates"] if "updates" in line else line.get("skipped")
        self._steps_skipped = self._steps_skipped + 1 if is_skipped else 0
        self._steps_diverged = self._steps_diverged + 1 if divergence(self._watch) else 0
        self._steps_not_finite = 0 if math.isfinite(self._watch.latest[-1]["loss"]) else self._steps_not_finite + 1
        self._has_stepped = True
        if "baseline_loss" in line or "new_objective" in line:
            self._first_held_out_loss = line.get("baseline_loss") or math.nan
        self.see_evaluation(line)
        return found

    def see_evaluation(self, metrics: Line) -> None:
        """It follows its step's update, so it alone can show what the run's last update did."""
        self._held_out_loss = metrics.get("eval_loss") or math.nan

    @property
    def _faults(self) -> set[str]:
        return {collapse.name for collapse in self.collapses} | ({"Divergence"} if self.failure else set())

    @property
    def last_sound_step(self) -> int:
        """Before all that has been diagnosed."""
        return min(self._last_sound[name] for name in self._faults or ["Divergence"])

    def steps_to_keep(self, is_finished: bool) -> list[int]:
        """The latest checkpoint up to each of these steps must stay. No step has yet measured the one being saved."""
        if not self._watch.latest:
            return []
        return sorted({step for name, step in self._last_sound.items() if name in self._faults or not is_finished})

    @property
    def failure(self) -> str | None:
        """Why the model, as the last line found it, is no result."""
        if not self._watch.latest:
            return None
        line = self._watch.latest[-1]
        if self._skips_everything:
            return f"Every update of the last {self._steps_skipped} steps was skipped."
        if self._steps_diverged:
            return f"The run diverged. {divergence(self._watch)}"
        if is_far_above(after := self._held_out_loss, abs(before := self._first_held_out_loss)):
            return f"The run diverged. The held-out loss went from {before:.3g} to {after:.3g}."
        return None if math.isfinite(line["loss"]) else f"The run diverged: step {line['step']} had no finite loss."

    @property
    def _skips_everything(self) -> bool:
        line = self._watch.latest[-1] if self._watch.latest else {"step": 0, "loss": 0}
        return self._steps_skipped >= min(MOST_STEPS_SKIPPED, line["step"] + 1) and math.isfinite(line["loss"])

    @property
    def must_stop(self) -> bool:
        is_lasting = self._steps_skipped >= MOST_STEPS_SKIPPED or self._steps_diverged >= MOST_STEPS_DIVERGED
        return self._has_stepped and is_lasting

    @property
    def has_lost_its_weights(self) -> bool:
        """Two steps in a row had no finite loss. Every host finds this alike, since it needs no earlier lines."""
        return self._steps_not_finite > 1

    def refusal(self, way_back: str, is_finite: bool, last_step: int | None) -> str | None:
        """Why the run exports nothing, and what to do instead. `last_step` is None unless it has been reached."""
        if not is_finite:
            reason = self.failure or "The run diverged: its last update left weights that are not finite."
            return f"{reason} Nothing was exported. {way_back}"
        if self._skips_everything:
            return f"{self.failure} The diagnoses in report.html give the cause. Nothing was exported."
        override = f" If you know better, `rlhfjax export` takes it with --step {last_step}." if last_step else ""
        return self.failure and f"{self.failure}{override} Nothing was exported. {way_back}"

    def export_refusal(self, step: int, saved_steps: list[int]) -> str | None:
        """Why `rlhfjax export` takes that checkpoint only if it is named."""
        sound = [x for x in saved_steps if x <= self.last_sound_step and x < step]
        earlier = f"--step {sound[-1]} is from before it, and " if sound else ""
        return self.failure and f"{self.failure} {earlier}--step {step} exports it all the same."

    def warning(self, way_back: str) -> str | None:
        """For the final message of a run that exports in spite of a collapse."""
        names = ", ".join(f"{x.name} at step {x.step}" for x in self.collapses)
        return f"Read the samples before you trust this model: {names}. {way_back}" if names else None
