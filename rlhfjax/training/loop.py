"""The one host loop: step, log, checkpoint, evaluate, export."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from rlhfjax.algorithms.state import Metrics
from rlhfjax.training.checkpoints import Checkpoints
from rlhfjax.training.console import progress, say
from rlhfjax.training.job import Job, Record
from rlhfjax.training.report import write_report
from rlhfjax.training.run_folder import METRICS, SAMPLES, RunFolder, read_log
from rlhfjax.training.runtime import enable_compilation_cache, releasing_compiler_memory
from rlhfjax.training.settings import RunSettings


def run(settings: RunSettings, make_job: Callable[[], Job]) -> list[Record]:
    """Trains to the last step, from the folder's checkpoint if it has one. Returns the lines of metrics.jsonl."""
    folder = RunFolder(settings)
    enable_compilation_cache()
    job = make_job()
    with folder.claimed(job.digests), releasing_compiler_memory():
        checkpoints = Checkpoints(folder.path / "checkpoints")
        state = checkpoints.restore(job.fresh_state())
        start = int(state.step)
        folder.rewind(start)
        if start:
            say(f"Resuming at step {start}." if start < job.steps else f"This run has its {start} steps already.")
        job.start(state)

        def evaluate() -> None:
            metrics = {f"eval_{name}": value for name, value in _on_host(job.evaluate(state)).items()}
            folder.add_to_last_metrics(metrics)
            say(_figures(metrics, tuple(metrics)))

        try:
            with _deferred_interrupt() as interrupted, progress(settings.command, start, job.steps) as advance:
                for step in range(start, job.steps):
                    began, rate = time.perf_counter(), job.schedule(int(state.updates))
                    state, metrics, samples = job.step(state, step)
                    line = {"step": step, **_on_host(metrics), "learning_rate": float(rate)}
                    line["step_seconds"] = time.perf_counter() - began
                    folder.append(METRICS, [line])
                    folder.append(SAMPLES, [{"step": step, **sample} for sample in samples])
                    advance(_figures(line, job.headline))
                    if interrupted.is_set():
                        raise KeyboardInterrupt
                    if (step + 1) % settings.checkpoint_every == 0:
                        checkpoints.save(state)
                    if settings.eval_every and (step + 1) % settings.eval_every == 0 and step + 1 < job.steps:
                        evaluate()
        finally:
            _save_if_logged(checkpoints, folder, state)

        folder.export(lambda path: job.export(state, path))
        if settings.eval_data is not None:
            evaluate()
        write_report(folder.path)
        say(f"The model is in {folder.path / 'model'}, and its curves in {folder.path / 'report.html'}.")
        return read_log(folder.path / METRICS)


def _save_if_logged(checkpoints: Checkpoints, folder: RunFolder, state: Any) -> None:
    """After an error the state may be donated, or a step ahead of the log. Then the last checkpoint stands."""
    logged = read_log(folder.path / METRICS)
    if logged and not state.step.is_deleted() and int(state.step) == logged[-1]["step"] + 1:
        checkpoints.save(state)


def _on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


def _figures(line: Record, names: tuple[str, ...]) -> str:
    skipped = f"  skipped {line['skipped']}" if line.get("skipped") else ""
    return "  ".join(f"{name} {line[name]:.3f}" for name in names) + skipped


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Lets the step under way finish after Ctrl-C or a scheduler's SIGTERM. A second signal acts as usual."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}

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
