"""What TRL's files come to. tests/parity/test_trl_files.py gives some to TRL itself."""

import json
from pathlib import Path

import pytest

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from tests.tiny import read_jsonl, timeless, write_jsonl

PLACES = "model_name_or_path: m\ndataset_name: d\noutput_dir: o\n"
RECIPE = """
dataset_prompt_column: problem
use_peft: true
lora_r: 8
lora_alpha: 24
lora_dropout: 0.1
lora_target_modules: [q_proj, up_proj]
optim: paged_adamw_8bit
warmup_ratio: 0.05
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 2.0e-7}
push_to_hub: true
hub_model_id: somebody/something
report_to: [wandb, mlflow]
save_steps: 0.25
"""


def picked(settings, expected):
    return {name: getattr(settings, name) for name in expected}


def blamed(error):
    return {line.split(":")[0].strip() for line in str(error.value).splitlines()[1:-1]}


def test_a_file_in_the_style_of_the_published_recipes_is_accepted(parsed, capsys):
    expected = {"prompt_column": "problem", "chat": True, "lora_rank": 8, "lora_alpha": 24, "optimizer": "adamw"}
    expected |= {"lora_targets": ("q_proj", "up_proj"), "warmup_ratio": 0.05, "schedule": "cosine"}
    expected |= {"min_rate_ratio": pytest.approx(0.2), "log_with": ("wandb",)}
    assert picked(parsed("grpo", PLACES + RECIPE), expected) == expected
    said = capsys.readouterr().err
    assert "no effect here: push_to_hub, hub_model_id, save_steps." in said
    assert all(f"Unlike TRL's {name}" in said for name in ("lora_dropout", "optim", "report_to"))


def test_reward_functions_by_name_wait_for_a_reward(parsed):
    text = PLACES + RECIPE + "reward_funcs: [accuracy, format]\nreward_weights: [1.0, 1.0]\ncode_language: cpp"
    with pytest.raises(UserError, match="give --reward in its place") as error:
        parsed("grpo", text)
    assert blamed(error) == {"reward_funcs", "code_language"}
    assert parsed("grpo", text, "--reward=math").reward_sources == ("math",)
    weighted = parsed("grpo", text.replace("1.0]", "0.2]"), "--reward=math", "--reward=pattern:x")
    assert weighted.reward_weights == (1.0, 0.2)


def test_one_message_blames_all_the_options_at_fault_and_no_others(parsed):
    faults = "sync_ref_model: true\nscale_rewards: batch\nrepetition_penalty: 1.2\nlerning_rate: 1\nloss_type: kto\n"
    faults += "use_dora: true\ngradient_accumulation_steps: many\nfp16: true\nmodel_revision: old\n"
    innocent = "per_device_train_batch_size: 2\nref_model_sync_steps: 8\ntorch_dtype: float16\n"
    with pytest.raises(UserError) as error:
        parsed("grpo", PLACES + RECIPE + innocent + faults)
    assert blamed(error) == {line.partition(":")[0] for line in faults.splitlines()}


def test_what_a_file_leaves_out_is_as_in_trl_only_if_the_file_is_trls(parsed):
    expected = {"learning_rate": 1e-6, "epochs": 3, "schedule": "linear", "seed": 42, "max_grad_norm": 1.0}
    expected |= {"batch_size": 32, "no_reference": True, "chat": False, "lora_alpha": 32, "lora_targets": ("qv",)}
    assert picked(parsed("grpo", PLACES + "use_peft: true"), expected) == expected
    ours = parsed("grpo", "model: m\ndata: d\nout: o\nlora_rank: 16")
    assert ours == training.GRPOSettings(model="m", data="d", out="o", lora_rank=16)


@pytest.mark.parametrize(
    ("command", "text", "flags", "expected"),
    [
        ("sft", "lr_scheduler_type: constant\nwarmup_ratio: 0.1", "", {"warmup_ratio": None, "warmup_steps": 0}),
        ("sft", "warmup_steps: 0.1", "", {"warmup_ratio": 0.1, "warmup_steps": 0}),
        ("sft", "warmup_steps: 5\nwarmup_ratio: 0.1", "", {"warmup_ratio": None, "warmup_steps": 5}),
        ("sft", "warmup_ratio: 0.1", "--warmup-steps=5", {"warmup_ratio": None, "warmup_steps": 5}),
        ("sft", "max_length: null\nmax_grad_norm: 0", "", {"max_length": None, "max_grad_norm": None}),
        ("sft", "max_steps: 40\nsave_steps: 0.25", "", {"checkpoint_every": 10}),
        ("sft", "lora_r: 8\nlora_alpha: 16", "", {"lora_rank": 0, "lora_alpha": None}),
        ("sft", "use_peft: true\nuse_rslora: true", "", {"lora_rank": 16, "lora_alpha": 128}),
        ("sft", "use_peft: true", "--lora-rank 0", {"lora_rank": 0, "lora_alpha": None, "lora_targets": ()}),
        ("sft", "fp16: true\noptim: lion_8bit", "--dtype=float32 --optimizer=lion", {"optimizer": "lion"}),
        ("dpo", "dataset_train_split: prefs\nmax_prompt_length: 9", "", {"data": "d:prefs", "eval_data": None}),
        ("dpo", "eval_strategy: steps\neval_steps: 7", "", {"eval_data": "d:test", "eval_every": 7}),
        ("dpo", "eval_strategy: steps\neval_steps: 7", "--data=mine.csv", {"eval_data": None, "eval_every": None}),
        ("grpo", "importance_sampling_level: sequence", "", {"loss": "gspo", "loss_aggregation": "token"}),
        ("grpo", "chat_template_kwargs: {thinking: false}", "", {"chat_template_kwargs": '{"thinking": false}'}),
        ("grpo", "", "--preset=dapo", {"max_new_tokens": 3072, "warmup_steps": 20, "seed": 42}),
        ("grpo", "", "--kl-coef=0.1", {"no_reference": False, "kl_coef": 0.1}),
        ("ppo", "init_kl_coef: 0.1", "", {"schedule": "constant", "batch_size": 128, "kl_coef": 0.1}),
    ],
)
def test_options_that_depend_on_each_other(parsed, command, text, flags, expected):
    assert picked(parsed(command, PLACES + text, *flags.split()), expected) == expected


def test_trls_grpo_options_are_translated_for_four_devices(parsed, capsys):
    text = """learning_rate: 1e-6\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 2\nbeta: 0.04
steps_per_generation: 8\nnum_generations: 4\nloss_type: cispo\nepsilon_high: 5.0\nscale_rewards: none\nbf16: true
use_peft: true\nlora_r: 8\nlogging_steps: 1\nuse_vllm: true\npush_to_hub: false\nreport_to: [tensorboard]\nmax_steps: 28
num_iterations: 2
warmup_steps: 16
top_k: null
eval_strategy: no
eval_steps: 5
adam_epsilon: 1e-8\nmax_completion_length: 64\nweight_decay: 0.1"""
    s = parsed("grpo", PLACES + text, "--max-new-tokens=9")
    expected = {"model": "m", "learning_rate": 1e-6, "batch_size": 64, "minibatch_size": 16, "microbatch_size": 8}
    expected |= {"kl_coef": 0.04, "kl_as": "loss", "kl_penalty": "k3", "importance_weighted_kl": True, "steps": 4}
    expected |= {"warmup_steps": 2, "eval_every": None, "top_k": training.GRPOSettings.top_k}
    expected |= {"group_size": 4, "loss": "cispo", "clip_high": 4.0, "advantages": "unscaled", "dtype": "bfloat16"}
    expected |= {"lora_rank": 8, "log_with": ("tensorboard",), "max_new_tokens": 9, "optimizer": "adamw"}
    assert {name: getattr(s, name) for name in expected} == expected
    assert "no effect here: logging_steps, use_vllm, push_to_hub, eval_strategy, eval_steps" in capsys.readouterr().err


def test_one_name_means_what_it_does_in_each_trainer(parsed):
    assert parsed("grpo", PLACES + "beta: 0.0").no_reference
    assert parsed("grpo", PLACES + "beta: 0.0", "--kl-coef=0.05").kl_coef == 0.05
    assert parsed("kto", PLACES + "loss_type: kto\ndtype: auto").dtype is None
    s = parsed("dpo", PLACES + "beta: 0.3\nloss_type: [ipo]\nrpo_alpha: 1.0\nper_device_train_batch_size: 2")
    assert (s.beta, s.loss, s.sft_coef, s.batch_size) == (0.3, "ipo", 1.0, 8)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("bf16: false", "float32"),
        ("bf16: null", None),
        ("dtype: float32", None),
        ("bf16: true\ntorch_dtype: float16", "bfloat16"),
        ("bf16: true\ntorch_dtype: float32", "bfloat16"),
        ("bf16: true\ndtype: float32", "bfloat16"),
        ("torch_dtype: bfloat16\nbf16: false", "bfloat16"),
        ("dtype: bfloat16\nbf16: false", "bfloat16"),
    ],
)
def test_products_have_the_type_that_they_have_in_trl(parsed, text, dtype):
    assert parsed("sft", PLACES + text).dtype == dtype


def test_rows_per_device_are_not_guessed_before_hosts_have_joined(parsed):
    text = PLACES + "per_device_train_batch_size: 2"
    with pytest.raises(UserError, match="per_device_train_batch_size: 2"):
        parsed("sft", text, "--distributed")
    assert parsed("sft", text, "--distributed", "--batch-size=64").batch_size == 64
    with pytest.raises(UserError, match=r"8 by default. \(give --batch-size"):
        parsed("sft", PLACES, "--distributed")
    assert parsed("sft", PLACES + "batch_size: 64", "--distributed").batch_size == 64


def test_a_run_resumes_and_branches_with_what_it_recorded_and_not_with_trls_defaults(
    tiny_model, tmp_path, monkeypatch, one_device, capsys
):
    """The run is begun as an earlier release began it from this file: with our defaults for all that it leaves out."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "It", "completion": " is"}])
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    options = {"model_name_or_path": str(tiny_model), "dataset_name": "rows.jsonl", "output_dir": "run"}
    options |= {"use_peft": True, "lora_r": 2, "chat_template": template, "max_steps": 2}
    Path("trl.yaml").write_text(json.dumps(options))
    shared = {"model": tiny_model, "data": "rows.jsonl", "lora_rank": 2, "chat_template": template, "chat": True}
    whole = training.train_sft(training.SFTSettings(**shared, out="whole", steps=2))
    assert "It|⟦is" in capsys.readouterr().err
    training.train_sft(training.SFTSettings(**shared, out="run", steps=1))
    config = json.loads(Path("run/config.json").read_text())
    for name in ("lora_alpha", "lora_targets", "warmup_from_zero", "warmup_ratio", "adam_betas", "min_rate_ratio"):
        del config["settings"][name]
    Path("run/config.json").write_text(json.dumps(config))

    assert main(["sft", "--config=trl.yaml", "--branch-from=run", "--out=branch"]) == 0
    assert main(["sft", "--config=trl.yaml"]) == 0
    assert "Resuming at step 1." in capsys.readouterr().err
    for run in ("run", "branch"):
        assert timeless(read_jsonl(Path(run, "metrics.jsonl"))[1]) == timeless(whole[1])
