"""What the examples share."""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def flags(description: str | None, model: str, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=model)
    parser.add_argument("--out", type=Path, default=Path("runs") / out)
    return parser


def read_rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]


def openers(rows: list[dict[str, Any]], words: int = 4) -> list[str]:
    return [" ".join(row["text"].split()[:words]) for row in rows]


def summarise(lines: list[dict[str, float]]) -> None:
    first, last = (mean(line["reward"] for line in part) for part in (lines[:5], lines[-5:]))
    lowest = min(lines, key=lambda line: line["kl"])
    print(
        f"Reward {first:.2f} over the first five steps and {last:.2f} over the last five. KL {lines[-1]['kl']:.2f} "
        f"at the end, and at its lowest {lowest['kl']:.3f} (standard error {lowest['kl_stderr']:.3f})."
    )
