"""With only a model, data and a reward: what a run chooses, and what `eval` and `generate` then take from it."""

import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from rlhfjax.cli import main
from rlhfjax.cli.flags import parse
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.parallel.devices import default_dtype
from rlhfjax.plan import measure
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.defaults import response_tokens
from rlhfjax.runs import memory
from rlhfjax.runs.as_trained import as_trained
from rlhfjax.runs.generate import Generator
from rlhfjax.runs.offline import OfflineJob
from rlhfjax.runs.online import OnlineJob
from rlhfjax.runs.saved_models import SavedModel
from rlhfjax.training import DPOSettings, EvalSettings, GenerateSettings, GRPOSettings, SFTSettings, evaluate, train_sft
from tests.tiny import EOS, edit_json, read_jsonl, save_tiny_family, write_jsonl

pytestmark = pytest.mark.usefixtures("one_device")
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}END{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
)
LONG = "The film is " * 400


def is_a_chat(prompts, responses):
    return [float(prompt.startswith("[system]Hi[user]")) for prompt in prompts]


def with_template(source, folder, end="<|endoftext|>"):
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("END", end))
    return folder


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """It has 8,192 positions."""
    folder = tmp_path_factory.mktemp("chat")
    edit_json(save_tiny_family(folder / "base", "llama", layers=1) / "config.json", max_position_embeddings=8192)
    return with_template(folder / "base", folder / "chat")


@pytest.fixture
def job(chat_model, tmp_path):
    """What a run would do. Nothing is compiled."""

    def job(rows, kind=GRPOSettings, **given):
        usual = {"model": chat_model, "data": write_jsonl(tmp_path / "rows.jsonl", rows), "out": "", "batch_size": 8}
        usual |= {"reward": is_a_chat} if kind is GRPOSettings else {"batch_size": 2}
        return (OnlineJob if kind is GRPOSettings else OfflineJob)(RECIPES[kind.command], kind(**usual | given))

    return job


def first_text(job):
    tokens = job.tables["train"].take(np.array([0]))["tokens"][0]
    return job.model.tokenizer.decode(tokens if isinstance(job, OnlineJob) else tokens[0])


def test_a_chat_model_gets_its_template_a_whole_prompt_and_room_to_end(job, capsys):
    found = job([{"question": LONG}])
    assert first_text(found) == f"[user]{LONG}<|endoftext|>[assistant]"
    assert found.chosen == {
        "dtype": "float32",
        "chat": True,
        "max_new_tokens": 512,
        "microbatch_size": 8,
        "rollout_slots": 8,
    }
    said = capsys.readouterr().err
    assert "--chat --max-new-tokens 512 --microbatch-size 8 --rollout-slots 8" in said and "from 'question'" in said
    assert first_text(job([{"question": "It"}], chat=False)) == "It"
    assert first_text(job([{"question": "It"}], model=found.settings.model.with_name("base"))) == "It"


@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.5", "float32"), ("8.0", "bfloat16"), ("12.0", "bfloat16"), ("gfx942", "float32")]
)
def test_an_accelerator_multiplies_in_bfloat16_if_it_has_it(capability, dtype):
    assert default_dtype(SimpleNamespace(platform="gpu", compute_capability=capability)) == dtype
    assert (default_dtype(SimpleNamespace(platform="tpu")), default_dtype(jax.devices()[0])) == ("bfloat16", "float32")


def test_a_run_records_the_type_of_its_devices_and_keeps_it_on_others(tiny_model, tmp_path, monkeypatch):
    def sampled_type(**given):
        network = Generator(GenerateSettings(model=tmp_path, **given)).model.network
        return network.for_decoding.args[0].dtype

    settings = SFTSettings(model=tiny_model, data=[{"text": "It is"}] * 2, out=tmp_path, batch_size=2, steps=1)
    with monkeypatch.context() as accelerator:
        for module in ("runs.job", "hub.load"):
            accelerator.setattr(f"rlhfjax.{module}.default_dtype", lambda device: "bfloat16")
        train_sft(settings)
        assert (sampled_type(), sampled_type(dtype="float32")) == ("bfloat16", "float32")
    assert len(train_sft(dataclasses.replace(settings, steps=2))) == 2
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["dtype"] == "bfloat16"
    assert sampled_type() == "float32"
    with pytest.raises(UserError, match="its --dtype is bfloat16, not float32"):
        train_sft(dataclasses.replace(settings, dtype="float32"))


def test_offline_rows_are_whole_and_in_the_template(job):
    found = job([{"prompt": LONG, "chosen": "A", "rejected": "B"}], DPOSettings)
    assert first_text(found) == f"[user]{LONG}<|endoftext|>[assistant]A<|endoftext|>"
    assert len(found.model.tokenizer.encode(LONG)) > 1024


@pytest.mark.parametrize(
    ("given", "positions", "longest", "expected"),
    [
        ({}, 1024, 700, 324),
        ({"tools": "t.py"}, 8192, 700, 2048),
        ({"environment": "e.py:E"}, 1024, 24, 500),
        ({"max_new_tokens": 7}, 1024, 1000, 7),
        ({"min_new_tokens": 600}, 1024, 10, 600),
    ],
)
def test_a_response_has_what_the_context_leaves(given, positions, longest, expected):
    assert response_tokens(GRPOSettings(model="", data="", out="", **given), positions, longest) == expected


def test_a_prompt_that_leaves_no_room_is_refused_and_not_cut(job):
    with pytest.raises(UserError, match=r"longest prompt has .* 8,192 positions"):
        job([{"question": "It"}, {"question": LONG * 8}])


def test_a_turn_ends_where_the_template_or_the_teacher_ends_it(job, chat_model, tmp_path):
    model, _ = load_policy(chat_model)
    model.tokenizer.add_special_tokens({"additional_special_tokens": ["is"]})  # one that is embedded already
    end, base = model.tokenizer.convert_tokens_to_ids("is"), with_template(chat_model, tmp_path / "base", "is")
    model.tokenizer.backend_tokenizer.save(str(base / "tokenizer.json"))
    teacher = shutil.copytree(base, tmp_path / "teacher")
    edit_json(teacher / "generation_config.json", eos_token_id=[EOS, end])

    assert not job([{"prompt": "It"}], model=base).settings.chat
    assert job([{"prompt": "It"}], model=base).exported_model.eos_tokens == (EOS,)
    assert job([{"prompt": "It"}], model=base, chat=True).model.network.eos_tokens == (EOS, end)
    data = write_jsonl(tmp_path / "answers.jsonl", [{"prompt": "It", "completion": "A"}])
    train_sft(SFTSettings(model=base, data=data, out=tmp_path / "run", chat=True, steps=1, batch_size=1))
    assert all(job([{"prompt": "It"}], model=tmp_path / x).settings.chat for x in ("run", "run/checkpoints/1"))
    assert Generator(GenerateSettings(model=base, chat=True)).model.network.eos_tokens == (EOS, end)
    assert job([{"prompt": "It"}], model=base, reference=teacher, reward=None).settings.chat
    student = job([{"prompt": "It"}], model=chat_model.with_name("base"), reference=teacher, reward=None)
    assert student.model.network.eos_tokens == (EOS, end)


def test_eval_and_generate_take_a_runs_rendering_and_lengths(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("t.jinja").write_text(TEMPLATE.replace("END", ""))
    write_jsonl(Path("q.jsonl"), [{"question": "It"}])
    flags = f"--model {tiny_model} --data q.jsonl --reward {__file__}:is_a_chat --out run --steps 1 --batch-size 8"
    rendering = "--chat --chat-template t.jinja --system-prompt Hi --max-new-tokens 3 --max-prompt-tokens 50"
    assert main(["grpo", *flags.split(), *rendering.split(), "--no-reference"]) == 0
    assert read_jsonl("run/metrics.jsonl")[0]["reward"] == 1

    result = evaluate(EvalSettings(model="run", data="q.jsonl", reward=is_a_chat, samples=0))["models"][0]["greedy"]
    assert (result["reward"]["mean"], result["response_length"]["mean"]) == (1, 3)
    generator = Generator(GenerateSettings(model="run/checkpoints/1"))
    generator.fit_responses_to(10)
    assert (generator.settings.chat, generator.settings.system_prompt, generator.settings.max_new_tokens) == (
        True,
        "Hi",
        3,
    )
    plain = Generator(GenerateSettings(model="run", chat=False, max_new_tokens=5)).settings
    assert (plain.chat, plain.system_prompt, plain.max_new_tokens) == (False, None, 5)
    start = as_trained(EvalSettings(model="", data=""), SavedModel(tiny_model), generator.model, [SavedModel("run")])
    assert (start.settings.system_prompt, start.settings.max_prompt_tokens, start.response_tokens) == ("Hi", 50, 3)

    assert start.settings.chat_template == "t.jinja"

    recorded = json.loads(Path("run/config.json").read_text())["settings"]
    assert (recorded["microbatch_size"], recorded["rollout_slots"]) == (8, 8)
    again = parse(GRPOSettings, "grpo", ["--config=run/config.json", "--batch-size=24", "--no-chat"])
    assert (again.microbatch_size, again.rollout_slots, again.chat) == (None, None, False)


def test_the_microbatch_shrinks_until_the_compiled_step_fits_and_a_row_that_cannot_is_refused(job, monkeypatch):
    rows, compile_phase, needs = [{"text": "The film is " * 12}], measure.compile_phase, []

    def recorded(*call):
        needs.append(compile_phase(*call))
        return needs[-1]

    monkeypatch.setattr(measure, "compile_phase", recorded)
    monkeypatch.setattr(memory, "device_capacity", lambda: 6_000_000)
    assert job(rows, SFTSettings, batch_size=16).chosen["microbatch_size"] in (1, 2, 4, 8)
    assert needs[0][1] > 6_000_000 * memory.WORKING_SHARE["cpu"] > needs[-1][1]
    monkeypatch.setattr(memory, "device_capacity", lambda: needs[0][1])
    with pytest.raises(UserError, match=r"does not fit .* longest rows, of \d+ tokens.* smaller --microbatch-size"):
        job(rows, SFTSettings, batch_size=16, microbatch_size=16)
    job([*rows, *[{"text": "It"}] * 3], SFTSettings, batch_size=16, microbatch_size=16)


def test_slots_and_microbatch_are_chosen_apart_and_shared_among_the_devices(job, monkeypatch):
    def compiled(function, arguments):
        """The largest programs are the prefill and the reference pass."""
        rows = {"prefill": sizes[-1].rollout_slots, "reference": sizes[-1].microbatch_size}
        return "", 10**6 * rows.get(function, 1)

    def programs(s, *_):
        sizes.append(s)
        return dataclasses.replace(outline, phases={name: (name, ()) for name in outline.phases})

    sizes, outline = (
        [],
        memory.make_programs(
            job([{"prompt": "It"}], max_prompt_tokens=32, max_new_tokens=4).settings, memory.make_mesh("fsdp=1")
        ),
    )
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    monkeypatch.setattr(memory, "make_programs", programs)
    monkeypatch.setattr(measure, "compile_phase", compiled)
    monkeypatch.setattr(memory, "device_capacity", lambda: 200 * 10**6)
    chosen = job([{"prompt": "It"}], batch_size=96).chosen
    assert (chosen["rollout_slots"], chosen["microbatch_size"]) == (48, 8)
    outline.sampling_bytes["decoding weights"] = 10**7
    chosen = job([{"prompt": "It"}], batch_size=96).chosen
    assert (chosen["rollout_slots"], chosen["microbatch_size"]) == (32, 8)


def test_a_preset_applies_or_is_refused():
    plain = GRPOSettings(model="m", data="d", out="o")
    with pytest.raises(UserError, match="'dapo' would change nothing"):
        dataclasses.replace(plain, preset="dapo")
    dapo = dataclasses.replace(GRPOSettings(model="m", data="d", out="o", preset="dapo"), clip_high=0.3)
    assert (dapo.preset, dapo.group_size, dapo.clip_high, dapo.max_prompt_tokens) == ("dapo", 16, 0.3, None)
    with pytest.raises(UserError, match="'gspo' would change nothing"):
        dataclasses.replace(dapo, preset="gspo")
