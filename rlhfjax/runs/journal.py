"""Where each step's figures go: the logs, any trackers, and the diagnoses, which decide what is kept and exported."""

import math
from collections import Counter, deque
from typing import Any

import jax

from rlhfjax.learning.state import Metrics
from rlhfjax.parallel import hosts, to_host
from rlhfjax.parallel.digests import are_finite
from rlhfjax.reports.console import say
from rlhfjax.reports.diagnoses import accident
from rlhfjax.reports.health import Health
from rlhfjax.reports.trackers import Log
from rlhfjax.runs.branches import way_back
from rlhfjax.runs.checkpoints import Checkpoints
from rlhfjax.runs.evaluation.baseline import BASELINE
from rlhfjax.runs.job import Job, Record, StepResult
from rlhfjax.runs.run_folder import RunFolder
from rlhfjax.runs.saved_batches import save_batch

MOST_BATCHES_SAVED = 5  # of spikes, and as many that are not finite


def on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


def figures(line: Record, names: tuple[str, ...]) -> str:
    skipped = f"  skipped {line['skipped']}" if line.get("skipped") else ""
    return (
        "  ".join(f"{name} {line[name]:.3f}" for name in names if name == "loss" or not math.isnan(line[name]))
        + skipped
    )


class Journal:
    def __init__(self, job: Job, folder: RunFolder, checkpoints: Checkpoints, track: Log) -> None:
        self._job, self._folder, self._checkpoints, self._track = job, folder, checkpoints, track
        self._health = Health(vars(job.settings))
        """Only the first host has the earlier lines, so its verdicts count."""
        self._saved: Counter[bool] = Counter()
        self._recent: deque[Record] = deque(maxlen=20)
        self._baseline: Record = {}
        self._is_checked = False
        for line in folder.each_line():
            self._health.see(line)

    def record(self, line: Record, result: StepResult) -> None:
        if not self._is_checked and (verdict := self._job.self_check(line)):
            self._is_checked = True
            say(verdict)
        line = line | {"new_objective": 1} if line["step"] == self._folder.config.get("new_objective_at") else line
        logged = line | (self._baseline if line["step"] == 0 else {})
        self._folder.log(logged, result.samples())
        self._track(line["step"], logged)
        for diagnosis in self._health.see(logged):
            remedy = f" {self._way_back()}" if diagnosis in self._health.collapses else ""
            say(f"{diagnosis.name} at step {diagnosis.step}. {diagnosis.advice}{remedy}")
        is_spike = math.isfinite(line["loss"] + line["grad_norm"])
        if self._saved[is_spike] < MOST_BATCHES_SAVED and (reason := accident(line, self._recent)):
            self._saved[is_spike] += 1
            self._keep_batch(line["step"], result.batch, reason)
        self._recent.append(line)

    def save(self, state: Any, line: Record) -> None:
        self._folder.flush()
        is_finished = int(state.step) == self._job.steps and bool(are_finite(state.params))
        sound_steps = self._health.steps_to_keep(is_finished)
        self._checkpoints.save(state, line, hosts.from_leader(sound_steps))

    @property
    def is_hopeless(self) -> bool:
        """Not before this process has taken a step, since a reward may have been mended."""
        return hosts.is_leader() and bool(self._recent) and self._health.is_hopeless

    def ruin(self, state: Any) -> str | None:
        """Why the model must not be exported, and what to do instead."""
        reason, is_finite = self._health.ruin, are_finite(state.params)
        if not is_finite:
            reason = reason or "The run diverged: its last update left weights that are not finite."
        elif reason and self._health.skips_everything:
            reason += " The diagnoses in report.html give the cause."
        elif reason and int(state.step) == self._job.steps:
            reason += f" If you know better, `rlhfjax export` takes it with --step {self._job.steps}."
        remedy = "" if is_finite and self._health.skips_everything else f" {self._way_back()}"
        message: str | None = hosts.from_leader(reason and f"{reason} Nothing was exported.{remedy}")
        return message

    def warning(self) -> str | None:
        names = ", ".join(f"{x.name} at step {x.step}" for x in self._health.collapses)
        return f"Read the samples before you trust this model: {names}. {self._way_back()}" if names else None

    def _way_back(self) -> str:
        step = self._checkpoints.latest_up_to(self._health.last_sound_step)
        has_run_away = any(collapse.name == "Runaway KL" for collapse in self._health.collapses)
        return way_back(self._job.settings, self._folder.config, step, has_run_away)

    def evaluate_baseline(self, state: Any) -> None:
        """Before the first update. The figures wait for the line of step 0, so that the log has one line per step."""
        self._baseline = self._evaluated(state, BASELINE)

    def evaluate(self, state: Any) -> Record:
        metrics = self._evaluated(state, "eval_")
        self._folder.add_to_last_metrics(metrics)
        self._health.see_evaluation(metrics)
        self._track(int(state.step) - 1, metrics)
        return metrics

    def _evaluated(self, state: Any, prefix: str) -> Record:
        metrics = {prefix + name: value for name, value in on_host(self._job.evaluate(state)).items()}
        say("  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
        return metrics

    def _keep_batch(self, step: int, batch: dict[str, Any], reason: str) -> None:
        whole, name = self._job.devices.all_rows(to_host(batch)), f"batch-{step}.npz"
        self._folder.publish(name, lambda path: save_batch(path, whole) if hosts.is_leader() else None)
        say(f"Step {step} had {reason}. Its batch is in {self._folder.name}/{name}.")
