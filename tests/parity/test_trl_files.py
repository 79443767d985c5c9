"""One config file, given to TRL 1.20 and to us."""

import dataclasses
from pathlib import Path

import datasets
import jax
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
import yaml
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from trl.scripts.utils import DatasetMixtureConfig

from rlhfjax.cli.flags import parse
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import records
from rlhfjax.hub import export_adapter, load_policy
from rlhfjax.models import init_lora
from rlhfjax.models.lora import overlay
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.loading import ModelOptions
from rlhfjax.recipes.optimizer import OptimizerOptions, make_schedule
from rlhfjax.runs.loop import run
from tests.tiny import write_jsonl

FILES = Path(__file__).with_name("trl_files")
CONFIGS = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "grpo": trl.GRPOConfig}
CONFIGS |= {"kto": trl.KTOConfig, "reward": trl.RewardConfig}
PROMPTS = ["The film is", "It was", "I think that this one is", "A"]
ENDINGS = [" good", " not the best of them", " dull and long", " fine film"]
ROWS = {
    "sft": [{"prompt": x, "completion": y} for x, y in zip(PROMPTS, ENDINGS, strict=True)],
    "dpo": [{"prompt": x, "chosen": ENDINGS[i], "rejected": ENDINGS[i - 1]} for i, x in enumerate(PROMPTS)],
    "grpo": [{"prompt": x} for x in PROMPTS[:2]],
}


def settings_of(command, file, *flags):
    return parse(RECIPES[command].settings, command, ["--config", str(file), *map(str, flags)])


def as_trl_reads(command, file, out):
    """transformers 5 has only `warmup_steps`, which takes a share too."""
    options = yaml.safe_load(file.read_text())
    options["warmup_steps"] = options.pop("warmup_ratio")
    (out / "trl.yaml").write_text(yaml.safe_dump(options | {"output_dir": str(out / "trl"), "disable_tqdm": True}))
    return trl.TrlParser((CONFIGS[command], trl.ModelConfig)).parse_args_and_config(["--config", str(out / "trl.yaml")])


def score(completion_ids):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.mark.parametrize("command", ["sft", "dpo", "grpo"])
def test_four_updates_are_trls(command, tiny_family, tmp_path, one_device, monkeypatch):
    """Both start from one adapter, and TRL is given the responses that we sampled. The first update has the rate 0."""
    folder, file, sampled = tiny_family("llama"), FILES / f"{command}.yaml", []

    def recording(prompts, completions, completion_ids, **_):
        sampled.append({x: [y for own, y in zip(prompts, completion_ids, strict=True) if own == x] for x in prompts})
        return score(completion_ids)

    data = write_jsonl(tmp_path / "rows.jsonl", ROWS[command])
    s = settings_of(command, file, "--model", folder, "--data", data, "--out", tmp_path / "ours")
    lines = run(RECIPES[command], dataclasses.replace(s, reward=recording) if command == "grpo" else s)
    model, base = load_policy(folder)
    start = init_lora(jax.random.key(s.seed), base, s.lora_rank, **s.lora_options(model, base))
    export_adapter(tmp_path / "start", model, overlay(base, start), alpha=s.lora_alpha)

    def replay(prompts, trainer):
        responses = [sampled[trainer.state.global_step][prompt].pop() for prompt in prompts]
        ids = [model.tokenizer.encode(prompt) for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": responses, "logprobs": None}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    arguments, adapter = as_trl_reads(command, file, tmp_path)
    online = {"reward_funcs": lambda completion_ids, **_: score(completion_ids), "rollout_func": replay}
    with torch.enable_grad():
        trainer = getattr(trl, f"{command.upper()}Trainer")(
            str(folder),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(ROWS[command]),
            peft_config=trl.get_peft_config(adapter),
            **(online if command == "grpo" else {}),
        )
        before = load_file(tmp_path / "start/adapter_model.safetensors")
        peft.set_peft_model_state_dict(trainer.model, before)
        trainer.train()

    for name in ("learning_rate", "grad_norm", "loss"):
        expected = [float(line[name]) for line in trainer.state.log_history[:-1]]
        assert_allclose([line[name] for line in lines], expected, rtol=1e-4, atol=1e-6, err_msg=name)
    theirs, ours = (
        peft.get_peft_model_state_dict(trainer.model),
        load_file(tmp_path / "ours/adapter/adapter_model.safetensors"),
    )
    assert ours.keys() == theirs.keys()
    changes = [np.concatenate([(x[name] - before[name]).numpy().ravel() for name in ours]) for x in (ours, theirs)]
    error = np.linalg.norm(changes[0] - changes[1]) / np.linalg.norm(changes[1])
    assert np.abs(changes[1]).max() > 1e-3
    assert error < 1e-4
    written = peft.LoraConfig.from_pretrained(tmp_path / "ours/adapter")
    assert (written.r, written.lora_alpha) == (adapter.lora_r, adapter.lora_alpha)


@pytest.mark.parametrize("command", CONFIGS)
def test_a_file_that_spells_out_trls_defaults_means_the_same_as_one_that_leaves_them_out(command, tmp_path):
    def default(field):
        return field.default_factory() if field.default is dataclasses.MISSING else field.default

    fields = (x for kind in (CONFIGS[command], trl.ModelConfig, trl.ScriptArguments) for x in dataclasses.fields(kind))
    every = {x.name: default(x) for x in fields if x.init} | {"gradient_checkpointing": True}
    few = {"model_name_or_path": "m", "dataset_name": "d", "output_dir": "o", "use_peft": True}
    found = []
    for options in (few, every | few):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(options))
        found.append(vars(settings_of(command, tmp_path / "config.yaml")))
    # The whole batch, the usual aggregation, and the column that is found anyway.
    same = {"microbatch_size": 32, "minibatch_size": 32, "loss_aggregation": "token", "text_column": "text"}
    assert {name: x for name, x in found[1].items() if x != found[0][name]}.items() <= same.items()


@pytest.mark.parametrize(
    ("theirs", "floor"), [("linear", 0), ("cosine", 0), ("cosine_with_min_lr", 0.1), ("inverse_sqrt", 0)]
)
def test_a_schedule_is_transformers_at_every_update(theirs, floor, tmp_path):
    warmup = transformers.TrainingArguments(tmp_path, warmup_steps=0.13).get_warmup_steps(30)
    optimizer, options = torch.optim.SGD([torch.zeros(1)], 0.5), {"min_lr_rate": floor} if floor else {}
    [factor] = transformers.get_scheduler(theirs, optimizer, warmup, 30, options).lr_lambdas
    ours = {
        "schedule": theirs.removesuffix("_with_min_lr"),
        "min_rate_ratio": floor,
        "warmup_ratio": 0.13,
        "warmup_from_zero": True,
    }
    schedule = make_schedule(OptimizerOptions(learning_rate=0.5, **ours), steps=10, updates_per_step=3)
    assert_allclose(list(map(schedule, range(30))), [0.5 * factor(n) for n in range(30)], atol=1e-7)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", None), ("t5", None), ("gemma3_text", None), ("gpt2", ["c_proj"]), ("t5", ["SelfAttention.k", "wo"])],
)
def test_targets_choose_the_matrices_that_they_do_in_peft(family, targets, tiny_family, tmp_path):
    model, base = load_policy(tiny_family(family))
    options = ModelOptions(lora_rank=2, lora_targets=targets or ("qv",)).lora_options(model, base)
    export_adapter(tmp_path, model, overlay(base, init_lora(jax.random.key(0), base, 2, **options)))
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    theirs = peft.get_peft_model(kind.from_pretrained(tiny_family(family)), peft.LoraConfig(target_modules=targets))
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(theirs).keys()
    reopened = peft.PeftModel.from_pretrained(kind.from_pretrained(tiny_family(family)), tmp_path)
    assert peft.get_peft_model_state_dict(reopened).keys() == peft.get_peft_model_state_dict(theirs).keys()


def test_a_mixture_has_trls_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("trl.scripts.utils.logger.info", lambda *_: None)
    parts = []
    for name, rows, fraction in (("a", 20, 3), ("b", 5, 1)):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "train.jsonl", [{"text": f"{name}{i}", name: i} for i in range(rows)])
        parts.append({"path": str(tmp_path / name), "columns": ["text"], "fraction": fraction})
    (tmp_path / "mixture.yaml").write_text(yaml.safe_dump({"datasets": parts}))
    ours = [row for _, row in records(tmp_path / "mixture.yaml", DataOptions())]
    assert ours == trl.get_dataset(DatasetMixtureConfig(parts))["train"].to_list()
    assert len(ours) == 20
