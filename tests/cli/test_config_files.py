import ctypes
import json

import pytest

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.cli.flags import parse
from rlhfjax.errors import UserError
from rlhfjax.recipes import RECIPES
from rlhfjax.runs.identity import new_config

PLACES = "model_name_or_path: m\ndataset_name: d\noutput_dir: o\n"


@pytest.fixture
def parsed(tmp_path):
    def parsed(command, text, *flags, name="config.yaml"):
        (tmp_path / name).write_text(text)
        return parse(RECIPES[command].settings, command, ["--config", str(tmp_path / name), *flags])

    return parsed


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
    assert "no effect here: logging_steps, use_vllm, eval_strategy, eval_steps" in capsys.readouterr().err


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
        ("bf16: true\ntorch_dtype: float32", "bfloat16"),
        ("bf16: true\ndtype: float32", "bfloat16"),
        ("torch_dtype: bfloat16\nbf16: false", "bfloat16"),
        ("dtype: bfloat16\nbf16: false", "bfloat16"),
    ],
)
def test_products_have_the_type_that_they_have_in_trl(parsed, text, dtype):
    assert parsed("sft", PLACES + text).dtype == dtype


def test_all_that_cannot_be_taken_is_listed_at_once(parsed):
    text = "sync_ref_model: true\nscale_rewards: batch\nrepetition_penalty: 1.2\n"
    text += "lora_r: 8\nlora_alpha: 32\nlerning_rate: 1\nloss_type: kto\nwarmup_steps: 0.1"
    with pytest.raises(UserError) as error:
        parsed("grpo", PLACES + text)
    assert all(line.partition(":")[0] in str(error.value) for line in text.splitlines())


def test_rows_per_device_are_not_guessed_before_hosts_have_joined(parsed):
    text = PLACES + "per_device_train_batch_size: 2"
    with pytest.raises(UserError, match="per_device_train_batch_size: 2"):
        parsed("sft", text, "--distributed")
    assert parsed("sft", text, "--distributed", "--batch-size=64").batch_size == 64


@pytest.mark.parametrize("text", ["a: [1", "- 1\n- 2", ""])
def test_a_file_that_holds_no_settings(parsed, text):
    with pytest.raises(UserError, match=r"--config .*config\.yaml"):
        parsed("sft", text)


def test_a_runs_config_gives_back_the_flags_that_overrode_its_preset(parsed):
    flags = "--model m --data d --out o --preset dapo --no-dynamic-sampling --clip-high none --max-new-tokens 32"
    s = parse(training.GRPOSettings, "grpo", flags.split())
    assert (s.dynamic_sampling, s.clip_high, s.max_new_tokens, s.group_size) == (False, None, 32, 16)
    assert parsed("grpo", json.dumps(new_config(s)), name="config.json") == s
    with pytest.raises(UserError, match="--preset would change nothing"):
        parsed("grpo", json.dumps(new_config(s)), "--preset=gspo", name="config.json")


def test_a_kl_coefficient_is_refused_without_a_reference_even_at_its_default(parsed):
    with pytest.raises(UserError, match="--kl-coef needs a reference"):
        parsed("grpo", PLACES, "--no-reference", "--kl-coef=0.05")


@pytest.mark.parametrize(
    ("command", "words"),
    [("dpo", "The peak learning rate. (default: 5e-06, or 5e-05"), ("grpo --preset gspo", "(default: 0.0003)")],
)
def test_help_shows_real_defaults(command, words, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert words in " ".join(capsys.readouterr().out.replace("│", " ").split())


def test_a_library_call_leaves_the_allocator_alone(tiny_model, tmp_path, monkeypatch, one_device):
    opened, load = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *a, **k: opened.append(name) or load(name, *a, **k))
    monkeypatch.setattr("rlhfjax.cli.allocator._glibc", lambda *_: None)  # an earlier test's command may have tuned it
    (tmp_path / "texts.txt").write_text("It is")
    training.train_sft(training.SFTSettings(model=tiny_model, data=tmp_path / "texts.txt", out=tmp_path / "run"))
    assert "libc.so.6" not in opened
