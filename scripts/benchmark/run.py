"""Times rlhfjax and TRL on one workload, one after the other, each in a process of its own.

    python scripts/benchmark/run.py short --data sst2_train.jsonl

docs/benchmarks.md describes the workloads and the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from limit import needed_flops, product_rate
from transformers import AutoTokenizer

from rlhfjax.errors import flag
from rlhfjax.reports.logs import read_log

Settings = dict[str, Any]
Result = dict[str, Any]

MODEL = "distilbert/distilgpt2"
PEERS = {
    "classic": ("TRL 0.11.4", ["trl==0.11.4", "transformers==4.45.2", "accelerate<1.2", "rich"]),
    "current": ("TRL 1.20", ["trl==1.20.0", "peft"]),
}
SHORT = {
    "model": MODEL,
    "command": "ppo",
    "reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reward_label": "POSITIVE",
    "batch_size": 32,
    "minibatch_size": 16,
    "ppo_epochs": 4,
    "max_prompt_tokens": 8,
    "max_new_tokens": 16,
    "learning_rate": 1.41e-5,
    "kl_coef": 0.2,
    "steps": 5,
}
SMOLLM = SHORT | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "ignore_eos": True, "steps": 3}
SMOLLM |= {"no_chat": True, "batch_size": 16, "minibatch_size": 8, "ppo_epochs": 2}
GRPO = SHORT | {"command": "grpo", "minibatch_size": None, "ppo_epochs": 1, "group_size": 8}
GRPO |= {"kl_as": "loss", "kl_penalty": "k3", "kl_coef": 0.04}
SMALL = SHORT | {"batch_size": 4, "minibatch_size": None, "microbatch_size": 4, "ppo_epochs": 1, "steps": 3}
SMALL |= {"max_new_tokens": 8, "ignore_eos": True}
CHAT = {
    "model": SMOLLM["model"],
    "command": "grpo",
    "chat": True,
    "reward": f"{Path(__file__).with_name('digits.py')}:digit_share",
    "batch_size": 16,
    "group_size": 8,
    "microbatch_size": 4,
    "ppo_epochs": 1,
    "max_prompt_tokens": 256,
    "max_new_tokens": 256,
    "kl_as": "loss",
    "kl_penalty": "k3",
    "kl_coef": 0.05,
    "learning_rate": 1e-6,
    "steps": 5,
}
LEARNING = SHORT | {"ppo_epochs": 2, "learning_rate": 1e-4, "kl_coef": 0.05, "steps": 30}
RECIPE = LEARNING | {"command": "grpo", "minibatch_size": None, "ppo_epochs": 1, "kl_coef": None, "steps": 20}
WITHOUT_PEER: dict[str, Settings] = {
    **{name: RECIPE | {"preset": name} for name in ("dapo", "dr-grpo", "gspo", "cispo")},
    "critic": LEARNING | {"critic": MODEL, "steps": 20},
    "distillation": RECIPE | {"reference": "openai-community/gpt2", "reward": None, "reward_label": None},
    "smollm-lora": SMOLLM | {"lora_rank": 8},
    "smollm-qlora": SMOLLM | {"lora_rank": 8, "quantize": "nf4"},
}
WORKLOADS: dict[str, Settings] = WITHOUT_PEER | {
    "chat": CHAT,
    "chat-top-p": CHAT | {"top_p": 0.95},
    "short": SHORT,
    "long": SHORT | {"batch_size": 16, "minibatch_size": 8, "max_prompt_tokens": 128, "max_new_tokens": 32, "steps": 4},
    "learning": LEARNING,
    "grpo": GRPO,
    "grpo-learning": GRPO | {"kl_as": "reward", "kl_penalty": "k1", "learning_rate": 1e-4, "steps": 30},
    "small": SMALL,
    "batch-x10": SMALL | {"batch_size": 40},
    "length-x10": SMALL | {"max_prompt_tokens": 80, "max_new_tokens": 80},
    "t5": SHORT | {"model": "google-t5/t5-small", "ignore_eos": True, "ppo_epochs": 2, "steps": 4},
    "smollm": SMOLLM,
    "kto": {
        "model": MODEL,
        "command": "kto",
        "batch_size": 16,
        "max_length": 128,
        "learning_rate": 2e-5,
        "beta": 0.1,
        "steps": 20,
    },
}


def peer_python(folder: Path, name: str) -> Path:
    venv = folder / name
    if not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "torch==2.13.0", *PEERS[name][1]], check=True)
        (venv / "ready").touch()
    return venv / "bin/python"


def full_prompts(model: str, data: str, tokens: int, path: Path) -> str:
    """Keeps the texts that fill a prompt, so that neither side pads."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (json.loads(line)["text"] for line in Path(data).read_text("utf-8").split("\n") if line)
    kept = (text for text in texts if len(tokenizer.encode(text, verbose=False)) >= tokens)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in kept))
    return str(path)


def questions(data: str, path: Path) -> str:
    rows = (json.loads(line) for line in Path(data).read_text("utf-8").split("\n") if line)
    path.write_text("".join(json.dumps({"prompt": row["question"]}) + "\n" for row in rows))
    return str(path)


def mean_chat_prompt(settings: Settings) -> float:
    chats = [[{"role": "user", "content": row["prompt"]}] for row in read_log(Path(settings["data"]))]
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    return statistics.mean(
        map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))
    )


def prepared(workload: str, data: str, scratch: Path) -> Settings:
    """The workload's settings, with its prompts written under `scratch`."""
    settings, path = WORKLOADS[workload], scratch / "prompts.jsonl"
    if "chat" in settings:
        data = questions(data, path)
    elif settings["command"] != "kto":
        data = full_prompts(settings["model"], data, settings["max_prompt_tokens"], path)
    return settings | {"data": data}


def command_line(settings: Settings, out: Path) -> list[str]:
    given = {name: value for name, value in settings.items() if name != "command" and value is not None}
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in given.items()]
    return [settings["command"], f"--out={out}", *flags]


def measure(command: list[Any], out: Path, **environment: str) -> tuple[list[dict[str, float]], float]:
    """The lines that the process logged, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-4000:])
    return read_log(out / "metrics.jsonl"), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def warm_steps(lines: list[dict[str, float]]) -> list[dict[str, float]]:
    """Those whose shape has been compiled before."""
    shapes = [line.get("bucket") for line in lines]
    return [line for i, line in enumerate(lines) if shapes[i] in shapes[:i]]


def summary(lines: list[dict[str, float]], peak_gb: float) -> Result:
    warm = [line["step_seconds"] for line in warm_steps(lines)]
    result = {
        "median_s": statistics.median(warm),
        "mean_s": statistics.mean(warm),
        "first_s": lines[0]["step_seconds"],
        "total_s": sum(line["step_seconds"] for line in lines),
        "shapes": len(lines) - len(warm),
        "peak_gb": peak_gb,
    }
    for name in ("updates", "skipped", "response_length"):
        if name in lines[0]:
            result[name] = statistics.mean(line[name] for line in lines)
    if "response_length" in lines[0]:
        result["row_tokens_a_second"] = sum(line["response_length"] for line in warm_steps(lines)) / sum(warm)
    for name in ("reward", "kl", "kl_exact"):
        if lines[0].get(name) is not None:
            result[f"first_{name}"] = lines[0][name]
            result[f"last_ten_{name}"] = statistics.mean(line[name] for line in lines[-10:])
    return result | {name: lines[-1][name] for name in ("eval_auc",) if name in lines[-1]}


def run_ours(settings: Settings, scratch: Path, once: bool) -> Result:
    """The real command, with its checkpoint and export. First with an empty compilation cache, then from the cache."""

    def run(out: Path, **changes: Any) -> tuple[list[dict[str, float]], float]:
        command = [sys.executable, "-m", "rlhfjax", *command_line(settings | changes, out)]
        return measure(command, out, JAX_COMPILATION_CACHE_DIR=str(scratch / "cache"))

    lines, peak_gb = run(scratch / "cold")
    cold = summary(lines, peak_gb)
    phases = [name for name in ("sampling", "scoring", "update") if f"{name}_seconds" in lines[0]]
    cold |= {f"{name}_s": statistics.mean(x[f"{name}_seconds"] for x in warm_steps(lines)) for name in phases}
    has_other_passes = settings.keys() & {"preset", "critic", "reference"}
    if (settings["model"] == MODEL or "chat" in settings) and not has_other_passes:
        if "chat" in settings:
            settings = settings | {"max_prompt_tokens": mean_chat_prompt(settings)}
        rate, flops = product_rate(), needed_flops(settings, warm_steps(lines))
        cold |= {"needed_tflop": flops / 1e12, "gflop_a_second": rate / 1e9, "share": flops / rate / cold["mean_s"]}
    if once:
        return cold
    return cold | {"first_cached_s": run(scratch / "cached", steps=1, eval_data=None)[0][0]["step_seconds"]}


def run_peer(python: Path, settings: Settings, out: Path) -> Result:
    script = Path(__file__).with_name("trl_peer.py")
    return summary(*measure([python, script, json.dumps(settings | {"out": str(out)})], out))


def show(name: str, result: Result) -> None:
    print(json.dumps({"library": name} | {key: round(value, 3) for key, value in result.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", required=True, help="a JSONL file")
    parser.add_argument("--eval-data", help="a held-out JSONL file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"), help="where TRL is, or will be, installed")
    parser.add_argument("--alone", action="store_true", help="leave out TRL")
    parser.add_argument("--once", action="store_true", help="leave out the start from the cache, and any second peer")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        settings = prepared(arguments.workload, arguments.data, scratch)
        settings |= {"eval_data": arguments.eval_data, "seed": arguments.seed}
        ours = run_ours(settings, scratch, arguments.once)
        show("rlhfjax", ours)
        peers = {"ppo": ["classic"], "grpo": ["current"], "kto": list(PEERS)}[settings["command"]]
        is_alone = arguments.alone or arguments.workload in WITHOUT_PEER
        for peer in [] if is_alone else peers[: 1 if arguments.once else None]:
            theirs = run_peer(peer_python(arguments.peers, peer), settings, scratch / peer)
            ratios = {f"{kind}_ratio": theirs[f"{kind}_s"] / ours[f"{kind}_s"] for kind in ("median", "mean")}
            if "chat" in settings:  # whose responses differ in length from step to step
                ratios = {"token_rate_ratio": ours["row_tokens_a_second"] / theirs["row_tokens_a_second"]}
            show(PEERS[peer][0], theirs | ratios)


if __name__ == "__main__":
    main()
