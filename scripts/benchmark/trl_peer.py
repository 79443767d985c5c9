"""Runs one workload in TRL, inside the peer's own environment, and writes a JSON line a step as rlhfjax does.

Usage: trl_peer.py SETTINGS_JSON, where the settings carry the names of rlhfjax's flags.
"""

import json
import random
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import trl

Line = dict[str, float]


def read_rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def ppo(s: SimpleNamespace, tokenizer: Any) -> Iterator[Line]:
    judge = transformers.pipeline("text-classification", s.reward, top_k=None, function_to_apply="none")
    config = trl.PPOConfig(
        batch_size=s.batch_size,
        mini_batch_size=s.minibatch_size,
        ppo_epochs=s.ppo_epochs,
        learning_rate=s.learning_rate,
        init_kl_coef=s.kl_coef,
        seed=s.seed,
    )
    transformers.set_seed(s.seed)
    policy, reference = (trl.AutoModelForCausalLMWithValueHead.from_pretrained(s.model) for _ in range(2))
    trainer = trl.PPOTrainer(config, policy, reference, tokenizer)
    updates = []
    trainer.optimizer.optimizer.register_step_post_hook(lambda *_: updates.append(1))
    prompts = [tokenizer(row["text"]).input_ids[: s.max_prompt_tokens] for row in read_rows(s.data)]
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": s.max_new_tokens,
        "pad_token_id": tokenizer.eos_token_id,
    }

    for _ in range(s.steps):
        queries = [torch.tensor(prompt) for prompt in random.sample(prompts, s.batch_size)]
        updates.clear()
        began = time.perf_counter()
        policy.eval()  # a step leaves dropout on
        responses = trainer.generate(queries, batch_size=s.batch_size, return_prompt=False, **sampling)
        texts = tokenizer.batch_decode(map(torch.cat, zip(queries, responses, strict=True)), skip_special_tokens=True)
        verdicts = judge(texts, batch_size=s.batch_size)
        scores = torch.tensor([next(x["score"] for x in row if x["label"] == s.reward_label) for row in verdicts])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stats = trainer.step(queries, responses, list(scores))
        yield {
            "step_seconds": time.perf_counter() - began,
            "reward": scores.mean().item(),
            "kl": float(stats["objective/kl"]),
            "response_length": sum(map(len, responses)) / s.batch_size,
            "updates": len(updates),
            "skipped": sum("Skipping batch" in str(warning.message) for warning in caught),
        }


def main() -> None:
    settings = SimpleNamespace(**json.loads(sys.argv[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = list({"ppo": ppo}[settings.command](settings, tokenizer))
    Path(settings.out).mkdir(parents=True, exist_ok=True)
    (Path(settings.out) / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
