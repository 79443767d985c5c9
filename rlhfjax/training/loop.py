"""The one host loop: step, log, checkpoint, evaluate, export."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from rlhfjax.algorithms.state import Metrics
from rlhfjax.errors import require
from rlhfjax.training.checkpoints import Checkpoints
from rlhfjax.training.console import progress, say
from rlhfjax.training.job import Job, Record
from rlhfjax.training.loading import Settings, with_adapter_rank
from rlhfjax.training.report import write_report
from rlhfjax.training.run_folder import METRICS, SAMPLES, RunFolder, read_log
from rlhfjax.training.runtime import enable_compilation_cache, releasing_compiler_memory


def run(settings: Settings, make_job: Callable[[Settings], Job]) -> list[Record]:
    """Trains to the last step, from the folder's checkpoint if it has one. Returns the lines of metrics.jsonl."""
    folder = RunFolder(settings)
    enable_compilation_cache()
    job = make_job(with_adapter_rank(settings))
    with folder.claimed(job.digests), releasing_compiler_memory():
        checkpoints = Checkpoints(folder.path / "checkpoints")
        state = checkpoints.restore(job.fresh_state())
        for note in folder.resume(int(state.step), job.steps):
            say(note)
        job.start(state)
        with _deferred_interrupt() as interrupted:
            state = _train(job, state, folder, checkpoints, interrupted)
            for name, write in job.exports(state).items():
                folder.export(name, write)
        if settings.eval_data is not None:
            _evaluate(job, state, folder)
        say(f"The model is in {folder.path / 'model'}, and its curves in {write_report(folder.path)}.")
        return read_log(folder.path / METRICS)


def _train(job: Job, state: Any, folder: RunFolder, checkpoints: Checkpoints, interrupted: threading.Event) -> Any:
    settings, start = job.settings, int(state.step)
    logged, non_finite = start, 0
    try:
        with progress(settings.command, start, job.steps) as advance:
            for step in range(start, job.steps):
                if settings.eval_every and step and step % settings.eval_every == 0:
                    _evaluate(job, state, folder)
                if interrupted.is_set():
                    raise KeyboardInterrupt
                began, rate = time.perf_counter(), job.schedule(int(state.updates))
                state, metrics, samples = job.step(state, step)
                line = {"step": step, **_on_host(metrics), "learning_rate": float(rate)}
                line["step_seconds"] = time.perf_counter() - began
                folder.append(METRICS, [line])
                folder.append(SAMPLES, [{"step": step, **sample} for sample in samples])
                logged += 1
                if step == start and (verdict := job.self_check(line)):
                    say(verdict)
                advance(_figures(line, job.headline))
                non_finite = 0 if math.isfinite(line["loss"]) else non_finite + 1
                require(
                    non_finite <= 1,
                    f"The run diverged: steps {step - 1} and {step} had no finite loss. Lower --learning-rate.",
                )
                if logged % settings.checkpoint_every == 0 and not non_finite:
                    checkpoints.save(state)
    finally:
        # After an error the state may be donated, ahead of the log, or diverged. Then the last checkpoint stands.
        if logged > start and non_finite <= 1 and not state.step.is_deleted() and int(state.step) == logged:
            checkpoints.save(state)
    return state


def _evaluate(job: Job, state: Any, folder: RunFolder) -> None:
    metrics = {f"eval_{name}": value for name, value in _on_host(job.evaluate(state)).items()}
    folder.add_to_last_metrics(metrics)
    say(_figures(metrics, tuple(metrics)))


def _on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


def _figures(line: Record, names: tuple[str, ...]) -> str:
    skipped = f"  skipped {line['skipped']}" if line.get("skipped") else ""
    return "  ".join(f"{name} {line[name]:.3f}" for name in names) + skipped


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Lets the step under way finish after Ctrl-C, SIGTERM or a hang-up. A second signal acts as usual."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    usual = {n: signal.getsignal(n) for n in numbers if on_main_thread and signal.getsignal(n) != signal.SIG_IGN}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def defer(*_: Any) -> None:
        interrupted.set()
        restore()

    for number in usual:
        signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        restore()
