"""Runs one workload in TRL, inside the peer's own environment, and writes a JSON line a step as rlhfjax does.

Usage: trl_peer.py SETTINGS_JSON, where the settings carry the names of rlhfjax's flags.
"""

import json
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import transformers
import trl
from digits import digit_share

Line = dict[str, float]


def read_rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())

    on_step_end = on_train_begin

    def lines(self) -> list[Line]:
        return [{"step_seconds": end - start} for start, end in pairwise(self.ends)]


def classifier(s: SimpleNamespace) -> Callable[[list[str]], list[float]]:
    judge = transformers.pipeline("text-classification", s.reward, top_k=None, function_to_apply="none")
    return lambda texts: [
        next(x["score"] for x in row if x["label"] == s.reward_label) for row in judge(texts, batch_size=s.batch_size)
    ]


def trainer_options(s: SimpleNamespace) -> dict[str, Any]:
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    sizes = {"max_steps": s.steps, "per_device_train_batch_size": s.batch_size, "learning_rate": s.learning_rate}
    return plain | sizes | {"output_dir": s.out, "seed": s.seed, "lr_scheduler_type": "constant"}


def grpo(s: SimpleNamespace, tokenizer: Any) -> Iterator[Line]:
    is_chat, lengths = getattr(s, "chat", False), []
    judge = None if is_chat else classifier(s)

    def reward(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(prompts))
        if judge is None:
            return digit_share(prompts, [messages[0]["content"] for messages in completions])
        return judge([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])

    rows = getattr(s, "microbatch_size", s.batch_size)
    config = trl.GRPOConfig(
        **trainer_options(s) | {"per_device_train_batch_size": rows},
        gradient_accumulation_steps=s.batch_size // rows,
        num_generations=s.group_size,
        max_completion_length=s.max_new_tokens,
        top_p=getattr(s, "top_p", 1.0),
        beta=s.kl_coef,
        disable_dropout=True,
        model_init_kwargs={"dtype": "float32"},
    )
    if is_chat:
        prompts = [[{"role": "user", "content": row["prompt"]}] for row in read_rows(s.data)]
    else:
        prompts = tokenizer.batch_decode(
            [tokenizer(x["text"]).input_ids[: s.max_prompt_tokens] for x in read_rows(s.data)]
        )
    data, stopwatch = datasets.Dataset.from_dict({"prompt": prompts}), Stopwatch()
    trl.GRPOTrainer(s.model, reward, config, data, processing_class=tokenizer, callbacks=[stopwatch]).train()
    yield from (line | {"response_length": length} for line, length in zip(stopwatch.lines(), lengths, strict=True))


def ppo(s: SimpleNamespace, tokenizer: Any) -> Iterator[Line]:
    judge = classifier(s)
    config = trl.PPOConfig(
        batch_size=s.batch_size,
        mini_batch_size=s.minibatch_size,
        ppo_epochs=s.ppo_epochs,
        learning_rate=s.learning_rate,
        init_kl_coef=s.kl_coef,
        seed=s.seed,
    )
    transformers.set_seed(s.seed)
    is_t5 = transformers.AutoConfig.from_pretrained(s.model).is_encoder_decoder
    kind = trl.AutoModelForSeq2SeqLMWithValueHead if is_t5 else trl.AutoModelForCausalLMWithValueHead
    policy, reference = (kind.from_pretrained(s.model) for _ in range(2))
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
    if getattr(s, "ignore_eos", False):
        sampling["min_new_tokens"] = s.max_new_tokens  # TRL cuts a response at its EOS, so it must not draw one

    for _ in range(s.steps):
        queries = [torch.tensor(prompt) for prompt in random.sample(prompts, s.batch_size)]
        updates.clear()
        began = time.perf_counter()
        policy.eval()  # a step leaves dropout on
        responses = trainer.generate(queries, batch_size=s.batch_size, return_prompt=False, **sampling)
        texts = tokenizer.batch_decode(map(torch.cat, zip(queries, responses, strict=True)), skip_special_tokens=True)
        scores = torch.tensor(judge(texts))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stats = trainer.step(queries, responses, list(scores))
        yield {
            "step_seconds": time.perf_counter() - began,
            "reward": scores.mean().item(),
            "kl": float(stats["objective/kl"]),
            "response_length": sum(map(len, responses)) / s.batch_size - is_t5,
            "updates": len(updates),
            "skipped": sum("Skipping batch" in str(warning.message) for warning in caught),
        }


def kto(s: SimpleNamespace, tokenizer: Any) -> Iterator[Line]:
    # TRL 0.11.4 needs to be told what later releases do by default.
    classic = trl.__version__ == "0.11.4"
    config = trl.KTOConfig(
        **trainer_options(s),
        max_length=s.max_length,
        beta=s.beta,
        **({"max_prompt_length": s.max_length * 3 // 4, "remove_unused_columns": False} if classic else {}),
    )
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    models = [transformers.AutoModelForCausalLM.from_pretrained(s.model, **dropout).float() for _ in range(2)]
    keywords = {"tokenizer" if classic else "processing_class": tokenizer}
    data = datasets.Dataset.from_list(read_rows(s.data))
    trl.KTOTrainer(*models, args=config, train_dataset=data, callbacks=[stopwatch := Stopwatch()], **keywords).train()
    lines = stopwatch.lines()
    if s.eval_data:
        lines[-1]["eval_auc"] = held_out_auc(*models, tokenizer, read_rows(s.eval_data))
    yield from lines


@torch.no_grad()
def held_out_auc(policy: Any, reference: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> float:
    by_label: dict[bool, list[float]] = {True: [], False: []}
    for row in rows:
        ids = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token, return_tensors="pt").input_ids
        targets = ids.clone()
        targets[0, : len(tokenizer(row["prompt"]).input_ids)] = -100
        new, old = (model.eval()(ids, labels=targets).loss for model in (policy, reference))
        by_label[row["label"]].append(float((old - new) * (targets >= 0).sum()))
    leads = torch.tensor(by_label[True])[:, None] - torch.tensor(by_label[False])
    return float((leads.sign().mean() + 1) / 2)


def main() -> None:
    settings = SimpleNamespace(**json.loads(sys.argv[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = list({"ppo": ppo, "grpo": grpo, "kto": kto}[settings.command](settings, tokenizer))
    Path(settings.out).mkdir(parents=True, exist_ok=True)
    (Path(settings.out) / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
