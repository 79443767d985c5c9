"""The one host loop: step, log, checkpoint, evaluate, export."""

import dataclasses
import math
import threading
from collections.abc import Callable
from contextlib import chdir, closing, nullcontext
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from rlhfjax.errors import UserError, require
from rlhfjax.parallel import hosts
from rlhfjax.recipes.offline import check_max_length
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.reports import held_out
from rlhfjax.reports.console import progress, say
from rlhfjax.reports.trackers import check_installed, tracking
from rlhfjax.runs.branches import Parent
from rlhfjax.runs.checkpoints import Checkpoints
from rlhfjax.runs.job import Job, Record, StepResult, Stopwatch
from rlhfjax.runs.journal import Journal, on_host
from rlhfjax.runs.machine import (
    enable_compilation_cache,
    explaining_out_of_memory,
    make_deterministic,
    peak_device_bytes,
    profiled,
)
from rlhfjax.runs.offline import OfflineJob
from rlhfjax.runs.online import OnlineJob
from rlhfjax.runs.run_folder import RunFolder
from rlhfjax.runs.saved_models import SavedModel, with_adapter_rank
from rlhfjax.runs.starting_weights import kept_copies, missing_copies
from rlhfjax.tasks.interrupts import deferred_interrupt

WATCHED = {"response_length": "length {:.0f}", "cut_off": "cut off {:.0%}", "entropy": "entropy {:.2f}"}
WATCHED |= {"equal_groups": "equal groups {:.0%}"}
"""In the progress line of any run that logs them."""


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
    state, in_flight = checkpoints.restore(state) if folder.has_checkpoints() else (state, None)
    if s.branch_from is not None and int(state.step) == 0:
        parent = parent or Parent(s, folder.config, job.steps)  # its first checkpoint was never finished
        state = parent.restore(state)
        folder.inherit(parent)
        say(parent.summary)
    folder.resume(int(state.step), job.steps, None if s.eval_data is None else job.evaluation_conditions())
    if parent and parent.step:  # so that the branch can resume when its parent has moved on
        checkpoints.save(state, {}, [])
    job.start(state, in_flight)
    with tracking(s.log_with if hosts.is_leader() else (), folder.path, folder.config, int(state.step)) as track:
        journal = Journal(job, folder, checkpoints, track)
        if s.eval_data is not None and int(state.step) == 0:
            journal.evaluate_baseline(state)
        with deferred_interrupt() as interrupted:
            state = _train(job, state, folder, journal, checkpoints, interrupted)
            is_unevaluated = s.eval_data is not None and not any(name.startswith("eval_") for name in journal.line)
            # A held-out loss can stop the export. A reward that fails on held-out prompts must not.
            if is_unevaluated and isinstance(job, OfflineJob):
                journal.evaluate(state)
            if refusal := journal.refusal(state):
                folder.report()
                raise UserError(refusal)
            for name, write in job.exports(state).items():
                folder.export(name, write, job.steps)
        if is_unevaluated and isinstance(job, OnlineJob):
            journal.evaluate(state)
    if s.best:
        best_step = checkpoints.best_step
        say(f"--keep-best: {s.best.metric} was best at step {best_step - 1}.")
        folder.export("best", job.exports(checkpoints.restore(state, best_step)[0])["model"], best_step)
    folder.report()
    lines = list(folder.each_line())
    where = f"The model is in {folder.name}/model, and its curves in {folder.name}/report.html."
    warning = journal.health.warning(journal.way_back())
    for news in filter(None, (held_out.summary(lines, job.recipe.headline), where, warning)):
        say(news)
    return lines


def _train(
    job: Job, state: Any, folder: RunFolder, journal: Journal, checkpoints: Checkpoints, interrupted: threading.Event
) -> Any:
    """The whole schedule. While the devices run a step, the host makes the next batch and logs the step before."""
    s, start, batch_at = job.settings, int(state.step), lru_cache(1)(job.prepare)
    traced = min(start + 2, job.steps - 1) if s.profile and hosts.is_leader() else None  # earlier steps compile

    def meanwhile(next_step: int) -> None:
        if next_step < job.steps:
            batch_at(next_step)
        journal.catch_up()

    try:
        with progress(s.command, start, job.steps) as advance:
            for step in range(start, job.steps):
                _stop_if_asked(journal, state, interrupted)
                watch = Stopwatch(advance.phase)
                with profiled(folder.path / "profile") if step == traced else nullcontext():
                    state, line, result = _timed_step(job, state, step, batch_at, partial(meanwhile, step + 1), watch)
                journal.add(line, result)
                is_finite = math.isfinite(line["loss"])
                saves, evaluates = _what_is_due(job, step + 1, is_finite)
                if step == start or saves or evaluates or not is_finite:
                    journal.catch_up()
                advance(figures(line, job.recipe.headline))
                if journal.health.has_lost_its_weights:
                    raise UserError(journal.refusal(state))
                if evaluates:
                    journal.evaluate(state)
                if s.best and (evaluates or not s.best_is_held_out):
                    known = journal.line
                    require(s.best.metric in known, f"--keep-best {s.keep_best} is none of: {', '.join(known)}.")
                if saves or (evaluates and s.best_is_held_out and checkpoints.is_best_yet(journal.line)):
                    journal.save(state)
    except BaseException as error:
        if jax.process_count() == 1 or isinstance(error, UserError | Stopped):  # else the hosts are out of step
            is_hurried = type(error) is KeyboardInterrupt and getattr(s, "overlaps", False)  # saving waits for tools
            if is_hurried or isinstance(error, OSError):  # after which nothing more can be written
                checkpoints.wait()
            else:
                journal.wind_up(state)
        raise
    checkpoints.wait()
    return state


def _stop_if_asked(journal: Journal, state: Any, interrupted: threading.Event) -> None:
    """All hosts stop together: after a signal to any of them, or on the first one's verdict."""
    flags = np.array([[interrupted.is_set(), hosts.is_leader() and journal.health.must_stop]])
    is_interrupted, must_stop = hosts.all_gather_hosts(flags).any(0)
    if is_interrupted:
        raise Stopped
    if must_stop:
        raise UserError(journal.refusal(state))


def _timed_step(
    job: Job, state: Any, step: int, batch_at: Callable[[int], Any], meanwhile: Callable[[], None], watch: Stopwatch
) -> tuple[Any, Record, StepResult]:
    """Waits for the step, and also returns its line of metrics.jsonl."""
    rate = float(job.schedule(int(state.updates)))
    state, result = job.step(state, batch_at(step), meanwhile, watch)
    line = {"step": step, **on_host(result.metrics), "learning_rate": rate}
    watch.lap("update")
    line |= {"step_seconds": sum(watch.seconds.values()), **watch.seconds}
    line["tokens_per_second"] = job.tokens(line) / line["step_seconds"]
    line |= {"peak_device_bytes": peak} if (peak := peak_device_bytes()) else {}
    return state, line, result


def _what_is_due(job: Job, steps_done: int, is_finite: bool) -> tuple[bool, bool]:
    """Whether the run now saves a checkpoint, and whether it evaluates."""
    s, is_last = job.settings, steps_done == job.steps
    saves = is_last or (is_finite and steps_done % s.checkpoint_every == 0)
    evaluates = bool(s.eval_every and steps_done % s.eval_every == 0) or (saves and s.best_is_held_out)
    # A held-out loss alone can show what the last update did, and so whether an earlier checkpoint stays.
    return saves, evaluates or (is_last and s.eval_data is not None and isinstance(job, OfflineJob))


def figures(line: Record, names: tuple[str, ...]) -> str:
    values = line | {"cut_off": 1 - line.get("ended", math.nan)}
    forms = {name: f"{name} {{:.3f}}" for name in names} | WATCHED
    known = (name for name in forms if name == "loss" or not math.isnan(values.get(name, math.nan)))
    skipped = [f"skipped {line['skipped']}"] if line.get("skipped") else []
    return "  ".join([*(forms[name].format(values[name]) for name in known), *skipped])
