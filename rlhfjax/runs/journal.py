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
from rlhfjax.reports.held_out import BASELINE
from rlhfjax.reports.trackers import Log
from rlhfjax.runs.branches import way_back
from rlhfjax.runs.checkpoints import Checkpoints
from rlhfjax.runs.job import Job, Record, StepResult
from rlhfjax.runs.run_folder import RunFolder
from rlhfjax.runs.saved_batches import save_batch

MOST_BATCHES_SAVED = 5  # of spikes, and as many that are not finite


def on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


class Journal:
    def __init__(self, job: Job, folder: RunFolder, checkpoints: Checkpoints, track: Log) -> None:
        self._job, self._folder, self._checkpoints, self._track = job, folder, checkpoints, track
        self.health = Health(vars(job.settings), folder.each_line())
        """Only the first host has the earlier lines, so its verdicts count."""
        self.line: Record = {}
        """The latest step's, with any evaluation after it."""
        self._unlogged: StepResult | None = None
        self._saved: Counter[bool] = Counter()
        self._recent: deque[Record] = deque(maxlen=20)
        self._baseline: Record = {}
        self._is_checked = False

    def add(self, line: Record, result: StepResult) -> None:
        """The step waits for `catch_up`, so that the host can log it while the devices run the next."""
        self.line, self._unlogged = line, result

    def catch_up(self) -> None:
        result, self._unlogged = self._unlogged, None
        if result:
            self.record(self.line, result)

    def record(self, line: Record, result: StepResult) -> None:
        if not self._is_checked and (verdict := self._job.self_check(line)):
            self._is_checked = True
            say(verdict)
        line = line | {"new_objective": 1} if line["step"] == self._folder.config.get("new_objective_at") else line
        logged = line | (self._baseline if line["step"] == 0 else {})
        self._folder.log(logged, result.samples())
        self._track(line["step"], logged)
        for diagnosis in self.health.see(logged):
            remedy = f" {self.way_back()}" if diagnosis in self.health.collapses else ""
            say(f"{diagnosis.name} at step {diagnosis.step}. {diagnosis.advice}{remedy}")
        is_spike = math.isfinite(line["loss"] + line["grad_norm"])
        if self._saved[is_spike] < MOST_BATCHES_SAVED and (reason := accident(line, self._recent)):
            self._saved[is_spike] += 1
            self._keep_batch(line["step"], result.batch, reason)
        self._recent.append(line)

    def save(self, state: Any) -> None:
        self._folder.flush()
        is_finished = int(state.step) == self._job.steps and bool(are_finite(state.params))
        sound_steps = self.health.steps_to_keep(is_finished)
        self._checkpoints.save(state, self.line, hosts.from_leader(sound_steps), self._job.in_flight())

    def wind_up(self, state: Any) -> None:
        """After an error or an interrupt, keeps what can be kept. A run that went wrong needs its report the most."""
        self.catch_up()
        # The state may be donated, ahead of the log, or diverged. Then the last checkpoint stands.
        is_logged = self._recent and not state.step.is_deleted() and int(state.step) == self._recent[-1]["step"] + 1
        if is_logged and not self.health.has_lost_its_weights:
            self.save(state)
        self._checkpoints.wait()
        if self._recent:
            self._folder.report()

    def refusal(self, state: Any) -> str | None:
        """The first host's verdict on these weights: see `Health.refusal`."""
        last_step = self._job.steps if int(state.step) == self._job.steps else None
        return hosts.from_leader(self.health.refusal(self.way_back(), bool(are_finite(state.params)), last_step))

    def way_back(self) -> str:
        step = self._checkpoints.latest_up_to(self.health.last_sound_step)
        has_run_away = any(collapse.name == "Runaway KL" for collapse in self.health.collapses)
        return way_back(self._job.settings, self._folder.config, step, has_run_away)

    def evaluate_baseline(self, state: Any) -> None:
        """Before the first update. The figures wait for the line of step 0, so that the log has one line per step."""
        self._baseline = self._evaluated(state, BASELINE)

    def evaluate(self, state: Any) -> None:
        metrics = self._evaluated(state, "eval_")
        self._folder.add_to_last_metrics(metrics)
        self.health.see_evaluation(metrics)
        self._track(int(state.step) - 1, metrics)
        self.line = self.line | metrics

    def _evaluated(self, state: Any, prefix: str) -> Record:
        metrics = {prefix + name: value for name, value in on_host(self._job.evaluate(state)).items()}
        say("  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
        return metrics

    def _keep_batch(self, step: int, batch: dict[str, Any], reason: str) -> None:
        whole, name = self._job.devices.all_rows(to_host(batch)), f"batch-{step}.npz"
        self._folder.publish(name, lambda path: save_batch(path, whole))
        say(f"Step {step} had {reason}. Its batch is in {self._folder.name}/{name}.")
