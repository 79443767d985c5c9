"""Kills a run with SIGKILL at random moments, and checks that it still ends as an unbroken one does.

    python scripts/pods/kill_and_resume.py -- ppo --model MODEL --data FILE --reward REWARD --steps 200

The run saves at every step. Each kill comes at a random time after the process has logged a new step.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def outcome(run: Path) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    lines = [json.loads(line) | {"step_seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]
    return lines, {path.name: path.read_bytes() for path in [*run.glob("model/*.safetensors"), *run.glob("samples.*")]}


def logged(run: Path) -> int:
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--within", type=float, default=0.6, help="seconds; should cover a step and its save")
    parser.add_argument("command", nargs="+", help="an rlhfjax command, without --out")
    arguments, chance = parser.parse_args(), random.Random(0)

    def command(out: Path) -> list[str]:
        return [sys.executable, "-m", "rlhfjax", *arguments.command, "--checkpoint-every=1", f"--out={out}"]

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        whole, broken, in_saves = Path(folder) / "whole", Path(folder) / "broken", 0
        subprocess.run(command(whole), check=True, stderr=log)
        for _ in range(arguments.kills):
            before, process = logged(broken), subprocess.Popen(command(broken), stderr=log)
            while process.poll() is None and logged(broken) <= before + 1:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, arguments.within))
            if process.poll() is not None:
                log.seek(0)
                sys.exit(f"{log.read()[-2000:]}\nThe run ended by itself, with status {process.returncode}.")
            process.kill()
            process.wait()
            in_saves += any(broken.glob("checkpoints/*tmp*"))
        subprocess.run(command(broken), check=True, stderr=log)
        is_same = outcome(broken) == outcome(whole)
        print(f"{arguments.kills} kills, {in_saves} of them during a save. Bit-identical weights and logs: {is_same}.")
        sys.exit(not is_same)


if __name__ == "__main__":
    main()
