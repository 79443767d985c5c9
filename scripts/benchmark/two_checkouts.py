"""Compares this checkout's speed with another's, such as a release's, on a machine whose speed drifts.

    python scripts/benchmark/two_checkouts.py short --data sst2_train.jsonl --other ../released

Both run the real command, and take turns of a tenth of a second, so both meet the same drift. Only the ratio counts.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import WORKLOADS, command_line, prepared, warm_steps

from rlhfjax.reports.logs import METRICS, read_log

TURN_SECONDS = 0.1


def take_turns(processes: dict[Path, subprocess.Popen[bytes]]) -> None:
    """Until all have ended. One that has compiled its first step waits for the other, so that warm steps overlap."""
    for process in processes.values():
        process.send_signal(signal.SIGSTOP)
    while any(process.poll() is None for process in processes.values()):
        compiling = [x for out, x in processes.items() if x.poll() is None and not read_log(out / METRICS)]
        for process in compiling or processes.values():  # the turn of one that has ended stays empty
            process.send_signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            process.send_signal(signal.SIGSTOP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True, help="a JSONL file")
    parser.add_argument("--other", type=Path, required=True, help="the folder that holds the other `rlhfjax` package")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if not (arguments.other / "rlhfjax").is_dir():
        parser.error(f"{arguments.other} holds no rlhfjax package.")

    with tempfile.TemporaryDirectory() as folder:
        settings = prepared(arguments.workload, str(arguments.data.resolve()), Path(folder))
        checkouts = {Path(folder, "this"): Path(__file__).parents[2], Path(folder, "other"): arguments.other}
        command, settings["steps"] = [sys.executable, "-m", "rlhfjax"], arguments.steps
        processes = {
            out: subprocess.Popen(command + command_line(settings, out), cwd=checkout, stdout=sys.stderr)
            for out, checkout in checkouts.items()
        }
        try:
            take_turns(processes)
        finally:
            for process in processes.values():
                process.kill()
        if any(process.returncode for process in processes.values()):
            sys.exit("A run failed. Its output is above.")
        # The first warm step's clock runs on while its process waits for the other to compile.
        this, other = (warm_steps(read_log(out / METRICS))[1:] for out in checkouts)

    def ratio(name: str) -> float:
        return round(statistics.median(x[name] / y[name] for x, y in zip(this, other, strict=True)), 3)

    names = [name for name in this[0] if name.endswith(("_seconds", "_per_second")) and name in other[0]]
    print(json.dumps({"workload": arguments.workload} | {f"{name}_ratio": ratio(name) for name in names}))


if __name__ == "__main__":
    main()
