"""Times preparing a KTO file at several multiples of its size, each in a process of its own.

python scripts/benchmark/data_scaling.py --data truthfulqa_kto_train.jsonl
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from transformers import AutoTokenizer

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.recipes import kto
from rlhfjax.runs.batches import make_encoder


def measure(path: Path) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    encoder = make_encoder(kto.RECIPE, None, tokenizer, Renderer(tokenizer), 128)
    began = time.perf_counter()
    rows = len(prepare(path, encoder, DataOptions()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rows": rows, "seconds": round(time.perf_counter() - began, 2), "peak_mb": round(peak / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a JSONL file")
    parser.add_argument("--multiples", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    lines = arguments.data.read_bytes() + b"\n"
    for multiple in arguments.multiples:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            path = Path(folder) / "rows.jsonl"
            with path.open("wb") as file:
                file.writelines([lines] * multiple)
            print(json.dumps(process.submit(measure, path).result()))


if __name__ == "__main__":
    main()
