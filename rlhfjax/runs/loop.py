"""The one host loop: step, log, checkpoint, evaluate, export."""

import dataclasses
import math
import threading
from contextlib import chdir, closing, nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from rlhfjax.errors import UserError, require
from rlhfjax.parallel import hosts
from rlhfjax.recipes.offline import check_max_length
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.reports.console import progress, say
from rlhfjax.reports.report import write_report
from rlhfjax.reports.trackers import check_installed, tracking
from rlhfjax.runs.branches import Parent
from rlhfjax.runs.checkpoints import Checkpoints
from rlhfjax.runs.compilation_cache import enable_compilation_cache
from rlhfjax.runs.evaluation.baseline import before_and_after, record_conditions
from rlhfjax.runs.job import Job, Record, StepResult
from rlhfjax.runs.journal import Journal, figures, on_host
from rlhfjax.runs.machine import explaining_out_of_memory, make_deterministic, peak_device_bytes
from rlhfjax.runs.offline import OfflineJob
from rlhfjax.runs.online import OnlineJob
from rlhfjax.runs.phases import Stopwatch, profiled
from rlhfjax.runs.run_folder import RunFolder
from rlhfjax.runs.saved_models import SavedModel, with_adapter_rank
from rlhfjax.runs.starting_weights import kept_copies, missing_copies
from rlhfjax.tasks.interrupts import deferred_interrupt


class Stopped(KeyboardInterrupt):
    """All hosts have agreed to stop, between two steps."""


def run(recipe: Any, settings: Any) -> list[Record]:
    """Trains to the last step, from the folder's checkpoint if it has one.

    Returns the lines of metrics.jsonl on the first host, and none on any other.
    """
    if settings.deterministic:
        make_deterministic()
    hosts.join(settings)
    check_installed(settings.log_with)
    copies = kept_copies(settings)
    settings = with_adapter_rank(settings, SavedModel(copies.get("model", settings.model)))
    folder = RunFolder(settings)
    s = dataclasses.replace(settings, **folder.kept | copies)
    require(
        not s.best or s.best.sign,
        f"--keep-best {s.keep_best}: say which way is better, as {s.keep_best}:min or {s.keep_best}:max.",
    )
    enable_compilation_cache()
    # A user's function may leave the folder that the caller's paths are relative to.
    with explaining_out_of_memory(s), chdir("."):
        job = OnlineJob(recipe, s) if isinstance(s, OnlineSettings) else OfflineJob(recipe, s)
        folder.record_choices(job.chosen, job.tables["train"].has_conversations, job.exported_model.eos_tokens)
        is_new, parent = not folder.has_checkpoints(), None
        if is_new and s.branch_from is not None:
            parent = Parent(s, folder.config | {"digests": job.digests}, job.steps)
        elif is_new:
            check_max_length(getattr(s, "max_length", None), job.model.network.max_positions)
        with folder.claimed(job.digests) as digests, closing(job):
            for name, write in missing_copies(settings, job.loaded_models).items():
                folder.export(name, write)
            return _run_in(folder, job, digests, parent)


def _run_in(folder: RunFolder, job: Job, digests: dict[str, str], parent: Parent | None) -> list[Record]:
    s, state = job.settings, job.fresh_state()
    checkpoints = Checkpoints(folder.checkpoints, s.keep_checkpoints, s.best, digests, state)
    state = checkpoints.restore(state) if folder.has_checkpoints() else state
    if s.branch_from is not None and int(state.step) == 0:
        parent = parent or Parent(s, folder.config, job.steps)  # its first checkpoint was never finished
        state = parent.restore(state)
        folder.inherit(parent)
        say(parent.summary)
    conditions = None if s.eval_data is None else job.evaluation_conditions()
    notes = record_conditions(folder, int(state.step), conditions if int(state.step) <= job.steps else None)
    for note in folder.resume(int(state.step), job.steps) + notes:
        say(note)
    if parent and parent.step:  # so that the branch can resume when its parent has moved on
        checkpoints.save(state, {}, [])
    job.start(state)
    with tracking(s.log_with if hosts.is_leader() else (), folder.path, folder.config, int(state.step)) as track:
        journal = Journal(job, folder, checkpoints, track)
        if s.eval_data is not None and int(state.step) == 0:
            journal.evaluate_baseline(state)
        with deferred_interrupt() as interrupted:
            state, line = _train(job, state, folder, journal, checkpoints, interrupted)
            is_unevaluated = s.eval_data is not None and not any(name.startswith("eval_") for name in line)
            # A held-out loss can stop the export. A reward that fails on held-out prompts must not.
            if is_unevaluated and isinstance(job, OfflineJob):
                journal.evaluate(state)
            if ruin := journal.ruin(state):
                _report(folder)
                raise UserError(ruin)
            for name, write in job.exports(state).items():
                folder.export(name, write, job.steps)
        if is_unevaluated and isinstance(job, OnlineJob):
            journal.evaluate(state)
    if s.best:
        best_step = checkpoints.best_step
        say(f"--keep-best: {s.best.metric} was best at step {best_step - 1}.")
        folder.export("best", job.exports(checkpoints.restore(state, best_step))["model"], best_step)
    _report(folder)
    lines = list(folder.each_line())
    where = f"The model is in {folder.name}/model, and its curves in {folder.name}/report.html."
    for news in filter(None, (before_and_after(lines, job.recipe.headline), where, journal.warning())):
        say(news)
    return lines


def _report(folder: RunFolder) -> None:
    folder.flush()
    folder.publish("report.html", lambda path: write_report(folder.path, out=path) if hosts.is_leader() else None)


def _train(
    job: Job, state: Any, folder: RunFolder, journal: Journal, checkpoints: Checkpoints, interrupted: threading.Event
) -> tuple[Any, Record]:
    s, start, non_finite = job.settings, int(state.step), 0
    line: Record = {}
    logged, batches = start, {}
    unlogged: list[tuple[Record, StepResult]] = []

    def log() -> None:
        nonlocal logged
        while unlogged:
            journal.record(*unlogged.pop())
            logged += 1

    def prepare_and_log(next_step: int) -> None:
        if next_step < job.steps:
            batches[next_step] = job.prepare(next_step)
        log()

    traced = min(start + 2, job.steps - 1) if s.profile and hosts.is_leader() else None  # earlier steps compile
    try:
        with progress(s.command, start, job.steps) as advance:
            for step in range(start, job.steps):
                flags = np.array([[interrupted.is_set(), journal.is_hopeless]])
                is_interrupted, is_hopeless = hosts.all_gather_hosts(flags).any(0)
                if is_interrupted:
                    raise Stopped
                if is_hopeless:
                    raise UserError(journal.ruin(state))
                with profiled(folder.path / "profile") if step == traced else nullcontext():
                    watch, rate = Stopwatch(), float(job.schedule(int(state.updates)))
                    batch = batches.pop(step) if step > start else job.prepare(step)
                    state, result = job.step(state, batch, partial(prepare_and_log, step + 1), watch)
                    line = {"step": step, **on_host(result.metrics), "learning_rate": rate}
                    watch.lap("update")
                line |= {"step_seconds": sum(watch.seconds.values()), **watch.seconds}
                line["tokens_per_second"] = job.tokens(line) / line["step_seconds"]
                line |= {"peak_device_bytes": peak} if (peak := peak_device_bytes()) else {}
                unlogged.append((line, result))
                non_finite = 0 if math.isfinite(line["loss"]) else non_finite + 1
                is_due = ((step + 1) % s.checkpoint_every == 0 and not non_finite) or step + 1 == job.steps
                evaluates = (s.eval_every and (step + 1) % s.eval_every == 0) or (is_due and s.best_is_held_out)
                # A held-out loss alone can show what the last update did, and so whether an earlier checkpoint stays.
                evaluates = evaluates or (
                    step + 1 == job.steps and s.eval_data is not None and isinstance(job, OfflineJob)
                )
                if step == start or non_finite or is_due or evaluates:  # otherwise while the next step runs
                    log()
                advance(figures(line, job.recipe.headline))
                if non_finite > 1:
                    raise UserError(journal.ruin(state))
                if evaluates:
                    line = line | journal.evaluate(state)
                if s.best and (evaluates or not s.best_is_held_out):
                    require(s.best.metric in line, f"--keep-best {s.keep_best} is none of: {', '.join(line)}.")
                if is_due or (evaluates and s.best_is_held_out and checkpoints.is_best_yet(line)):
                    journal.save(state, line)
    except BaseException as error:
        if jax.process_count() == 1 or isinstance(error, UserError | Stopped):  # else the hosts are out of step
            if not isinstance(error, OSError):
                log()
            # The state may be donated, ahead of the log, or diverged. Then the last checkpoint stands.
            is_sound = logged > start and non_finite <= 1 and not state.step.is_deleted() and int(state.step) == logged
            if is_sound and not isinstance(error, OSError):
                journal.save(state, line)
            checkpoints.wait()
            if logged > start and not isinstance(error, OSError):  # a run that went wrong needs its report the most
                _report(folder)
        raise
    checkpoints.wait()
    return state, line
