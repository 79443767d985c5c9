"""Kills a run with SIGKILL at random moments, and checks that it still ends as an unbroken one does.

    python scripts/pods/kill_and_resume.py -- ppo --model MODEL --data FILE --reward REWARD --steps 200

The run saves at every step. Each kill comes at a random time after the run has logged a new step. With --processes,
that many join on loopback; one of them, drawn at random, is killed first, and the others a moment later.
"""

import argparse
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

from rlhfjax.reports.logs import METRICS, read_log


def is_of_the_machine(metric: str) -> bool:
    """Whether it measures time or memory, and so differs between two runs that are otherwise the same."""
    return metric.endswith("_seconds") or metric in ("tokens_per_second", "peak_device_bytes")


def outcome(run: Path) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    lines = [{name: x for name, x in line.items() if not is_of_the_machine(name)} for line in read_log(run / METRICS)]
    files = [*run.glob("*/*.safetensors"), *run.glob("samples.*")]
    return lines, {str(path.relative_to(run)): path.read_bytes() for path in files}


def start(flags: list[str], out: Path, count: int, log: IO[str]) -> list[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "rlhfjax", *flags, "--checkpoint-every=1", f"--out={out}"]
    if count == 1:
        return [subprocess.Popen(command, stdout=log, stderr=log)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        command += [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num-processes={count}"]
    return [subprocess.Popen([*command, f"--process-id={i}"], stdout=log, stderr=log) for i in range(count)]


def fail(log: IO[str], reason: str) -> None:
    log.seek(0)
    sys.exit(f"{log.read()[-3000:]}\n{reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--within", type=float, default=0.6, help="seconds; should cover a step and its save")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("command", nargs="+", help="an rlhfjax command, without --out")
    arguments, chance = parser.parse_args(), random.Random(0)

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("a+") as log:
        whole, broken, in_saves = Path(folder) / "whole", Path(folder) / "broken", 0

        def finish(out: Path) -> None:
            if {process.wait() for process in start(arguments.command, out, arguments.processes, log)} != {0}:
                fail(log, "The run failed.")

        finish(whole)
        for _ in range(arguments.kills):
            before, processes = (
                len(read_log(broken / METRICS)),
                start(arguments.command, broken, arguments.processes, log),
            )
            while all(x.poll() is None for x in processes) and len(read_log(broken / METRICS)) <= before + 1:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, arguments.within))
            statuses = [process.poll() for process in processes]
            for process in chance.sample(processes, len(processes)):
                process.kill()
                process.wait()
                time.sleep(arguments.within)
            if any(status is not None for status in statuses):
                fail(log, f"The run ended by itself, with the statuses {statuses}.")
            in_saves += any(broken.glob("checkpoints/*tmp*"))
        finish(broken)
        is_same = outcome(broken) == outcome(whole)
        print(f"{arguments.kills} kills, {in_saves} of them during a save. Bit-identical weights and logs: {is_same}.")
        sys.exit(not is_same)


if __name__ == "__main__":
    main()
