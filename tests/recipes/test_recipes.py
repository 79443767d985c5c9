"""Whole runs with a researcher's own functions, presets, other references and critics."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
from pytest import approx

from rlhfjax import testing, training
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.hub import load_classifier
from rlhfjax.parallel import make_mesh
from rlhfjax.plan.measure import make_plan
from rlhfjax.plan.programs import make_programs
from rlhfjax.recipes import RECIPES
from rlhfjax.reports.diagnoses import diagnose
from rlhfjax.rewards.responses import Scores
from rlhfjax.runs.scored_rows import Row, Scored
from rlhfjax.sampling.trajectories import TokenRecord, Trajectory
from rlhfjax.user_code import code_digest, import_function
from tests.tiny import edit_json, read_jsonl, save_tiny_judge, write_jsonl

OWN_LOSS = Path(__file__).parents[2] / "scripts/examples/own_loss.py"
PROMPTS = datasets.Dataset.from_dict({"prompt": [f"{i} is" for i in range(8)], "number": range(8)})
SMALL = {"batch_size": 16, "max_new_tokens": 4, "max_prompt_tokens": 6, "learning_rate": 0.02, "data": PROMPTS}


def lengths(prompts, responses):
    return list(map(len, responses))


def test_a_new_loss_in_one_file_is_audited_trained_on_a_mesh_resumed_and_planned(
    tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    code = Path(shutil.copy(OWN_LOSS, "mine.py")).read_text()
    assert len(code.splitlines()) < 20 and "rlhfjax." not in code
    audit = testing.audit_policy_gradient(import_function("", "mine.py:gated"), "rloo", 2, "constant")
    assert audit.direction_bias == approx(0, abs=1e-9)

    write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)
    flags = f"grpo --model {tiny_model} --data prompts.jsonl --reward {__file__}:lengths --out run --mesh fsdp=4"
    flags = [*flags.split(), "--batch-size=16", "--max-new-tokens=4", "--ppo-epochs=2", "--learning-rate=0.02"]
    assert main([*flags, "--loss=mine.py:gated", "--steps=1"]) == 0
    assert main([*flags, "--steps=2"]) == 2
    assert "its --loss is mine.py:gated, not ppo" in capsys.readouterr().err
    Path("mine.py").write_text(code + "# A comment changes nothing.\n")
    assert main(["grpo", "--config=run/config.json", "--steps=2"]) == 0
    assert "has changed" not in capsys.readouterr().err
    assert all(0.5 < line["gate"] < 1 for line in read_jsonl(tmp_path / "run/metrics.jsonl"))
    Path("mine.py").write_text(code.replace("WIDTH = 0.5", "WIDTH = 0.25"))
    assert main(["grpo", "--config=run/config.json"]) == 0
    assert "The loss's code has changed" in capsys.readouterr().err

    settings = training.GRPOSettings(**json.loads(Path("run/config.json").read_text())["settings"] | SMALL)
    function, arguments = make_programs(settings, make_mesh("fsdp=4")).phases["step"]
    assert "gate" in function.eval_shape(*arguments)[1]


def test_a_functions_digest_follows_what_it_is_bound_to():
    def scaled(by):
        return lambda batch: by * batch

    functions = [scaled(1), scaled(2), partial(lengths, 1), partial(lengths, 2), lengths]
    assert len(set(map(code_digest, functions))) == 5
    assert code_digest(scaled(1)) == code_digest(scaled(1))


def test_a_digest_sees_attributes_containers_and_the_globals_of_inner_code(monkeypatch):
    class Weighted:
        def __init__(self, weights):
            self.weights = weights

        def __call__(self, batch):
            return self.weights

    kinds = [[1], [2], {"a": 1}, {"a": 2}, {3}, {4}, np.ones(2), np.zeros(2)]
    assert len({code_digest(Weighted(weights)) for weights in kinds}) == len(kinds)

    def nested(batch):
        return [PROMPTS for _ in batch]

    before = code_digest(nested)
    monkeypatch.setitem(globals(), "PROMPTS", ["another"])
    assert code_digest(nested) != before


def test_settings_that_cannot_be_hashed_never_reach_jit(tiny_model, tmp_path, one_device):
    @dataclasses.dataclass
    class Length:
        scale: float

        def __call__(self, prompts, responses):
            return [self.scale * len(text) for text in responses]

    options = SMALL | {"data": datasets.DatasetDict(train=PROMPTS), "log_with": [], "no_reference": True}
    (line,) = training.train_grpo(
        training.GRPOSettings(model=tiny_model, out=tmp_path, reward=Length(2), steps=1, **options)
    )
    assert line["reward"] > 0 and line["entropy"] > 1 and line["kl"] is None


def test_groups_of_equal_scores_give_way_to_the_first_that_differ():
    written = [{"role": "assistant", "content": "\ud83d", "tool_calls": [{"a": 10**20}]}]

    def scored(first_token, scores):
        response = TokenRecord(*[np.ones(2, np.uint8)] * 4, None, None, None)
        rows = [Row([Trajectory([first_token + i], None, response, True)], written, [[0, 0.5]], {}) for i in range(8)]
        return Scored(rows, Scores(np.array(scores)), 1)

    found = scored(0, [1, 1, 0, 1, 2, 2, 3, 3]).refilled(scored(10, [5, 5, 0, 1, 5, 5, 1, 0]), np.arange(8), 2)
    assert [row.trajectories[0].prompt for row in found.rows] == [[12], [13], [2], [3], [16], [17], [6], [7]]
    assert found.rows[0].transcript == written
    assert found.token_scores(np.arange(8), 2).tolist() == [[0.5, x - 0.5] for x in (0, 1, 0, 1, 1, 0, 3, 3)]


@pytest.mark.parametrize("mesh", [None, pytest.param("data=2,fsdp=2", marks=pytest.mark.slow)])
def test_dynamic_sampling_trains_on_groups_that_differ_whatever_the_devices(mesh, tiny_model, tmp_path, request):
    def only_even_prompts(prompts, responses, number):
        return [0 if n % 2 else sum(map(ord, text)) / 1000 for n, text in zip(number, responses, strict=True)]

    def run(out, **changes):
        options = SMALL | {"batch_size": 12, "group_size": 4, "reward": only_even_prompts, "steps": 2} | changes
        settings = training.GRPOSettings(model=tiny_model, out=tmp_path / out, dynamic_sampling=True, **options)
        return training.train_grpo(settings), read_jsonl(tmp_path / out / "samples.jsonl")

    lines, samples = run("four", mesh=mesh)
    assert all(line["sampling_rounds"] > 1 and line["start_ratio_error"] < 1e-4 for line in lines)
    assert all(line["reward"] > line["unfiltered_reward"] for line in lines)
    assert [x["reward"] for x in samples] == approx([sum(map(ord, x["response"])) / 1000 for x in samples])
    request.getfixturevalue("one_device")
    assert [line["grad_norm"] for line in run("one")[0]] == approx([line["grad_norm"] for line in lines], rel=1e-3)


def test_a_preset_gives_defaults_and_no_more():
    def settings(**given):
        return training.GRPOSettings(model="m", data="d", out="o", reward="r", **given)

    dapo = settings(preset="dapo")
    assert (dapo.clip_high, dapo.no_reference, dapo.minibatch_size, dapo.peak_rate) == (0.28, True, 16, 1e-6)
    own = settings(preset="dapo", dynamic_sampling=False, max_new_tokens=32, kl_coef=0.01, batch_size=16)
    assert (own.dynamic_sampling, own.max_new_tokens, own.no_reference, own.minibatch_size) == (False, 32, False, None)
    assert dataclasses.replace(own) == own
    assert {settings(preset="gspo", batch_size=64, microbatch_size=size).minibatch_size for size in (None, 32)} == {16}
    assert settings(preset="gspo", kl_as="loss", kl_penalty="k3").kl_coef == 0.05


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dapo", "dr-grpo", "gspo", "cispo"])
def test_each_preset_learns(preset, tiny_model, tmp_path, one_device):
    options = SMALL | {"batch_size": 32, "steps": 20, "reward": lengths, "preset": preset}
    lines = training.train_grpo(training.GRPOSettings(model=tiny_model, out=tmp_path, **options))
    assert lines[-1]["reward"] > lines[0]["reward"] + 2


@pytest.mark.slow
def test_distillation_lowers_the_kl_to_a_teacher_of_another_architecture(tiny_model, tiny_family, tmp_path, capsys):
    options = SMALL | {"batch_size": 64, "steps": 30, "eval_data": PROMPTS, "reference": tiny_family("llama")}
    settings = training.GRPOSettings(model=tiny_model, out=tmp_path, **options)
    lines = training.train_grpo(settings)
    assert lines[-1]["eval_kl_exact"] < 0.9 * lines[0]["kl_exact"]
    assert not any(words in capsys.readouterr().err for words in ("FAILED", "Constant rewards"))
    for reference, message in ((None, "its --reference is"), (tiny_family("gpt2"), "had other contents")):
        with pytest.raises(UserError, match=message):
            training.train_grpo(
                dataclasses.replace(settings, reference=reference, reward=None if reference else lengths)
            )


@pytest.mark.slow
def test_a_critic_with_lora_resumes_and_is_exported_as_a_reward_model(tiny_model, tiny_family, tmp_path):
    def run(out, steps):
        options = SMALL | {"critic": tiny_family("llama"), "lora_rank": 2, "reward": lengths, "steps": steps}
        lines = training.train_ppo(training.PPOSettings(model=tiny_model, out=tmp_path / out, **options))
        return [line["value_loss"] for line in lines]

    whole = run("whole", 8)
    assert run("parts", 2) == whole[:2] and run("parts", 8) == whole
    assert whole[-1] < whole[0]
    assert np.abs(load_classifier(tmp_path / "whole/critic")[1]["score"]["kernel"]).max() > 0.1
    assert not (tmp_path / "whole/model/value_head.safetensors").exists()


def test_models_that_cannot_serve_are_refused(tiny_model, tmp_path):
    other = Path(shutil.copytree(tiny_model, tmp_path / "other"))
    model = json.loads((other / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(other / "tokenizer.json", model=model)
    for changes, message in [
        ({"reference": other}, "--reference has another vocabulary"),
        ({"critic": save_tiny_judge(tmp_path / "judge"), "reward": lengths}, "--critic has another vocabulary"),
        ({}, "Give a --reward"),
    ]:
        with pytest.raises(UserError, match=message):
            training.train_ppo(training.PPOSettings(model=tiny_model, out=tmp_path / "run", **SMALL | changes))


@pytest.mark.parametrize("figures", [{"reward": 1e25, "reward_std": None}, {"reward": 1e9, "reward_std": 0.0}])
def test_rewards_too_large_for_float32_are_diagnosed_as_that(figures):
    lines = [figures | {"step": step} for step in range(4)]
    assert [diagnosis.name for diagnosis in diagnose(lines, {})] == ["Rewards too large"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("sft", {}),
        ("reward", {"lora_rank": 2}),
        ("dpo", {"loss": "simpo"}),
        ("ppo", {"critic": "gpt2", "reference": "gpt2", "max_new_tokens": 4, "max_prompt_tokens": 12}),
    ],
)
def test_plan_compiles_any_recipe(command, options, tiny_family):
    options = {name: tiny_family(x) if x == "gpt2" else x for name, x in options.items()}
    options |= {} if command == "ppo" else {"max_length": 16}
    options["dtype"] = "float32"
    settings = RECIPES[command].settings(model=tiny_family("llama"), data="", out="", batch_size=4, **options)
    plan = make_plan(settings, make_mesh("fsdp=4"), 10**9)
    assert plan["fits"] and 0.8 < plan["flops"] / plan["needed_flops"] < 2
    assert (plan["resident_bytes"]["frozen"] == 0) == (command in ("sft", "dpo"))
