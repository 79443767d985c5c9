"""`rlhfjax plan` from its flags to its table, on four CPU devices that stand in for a pod."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from pytest import approx
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from rlhfjax.cli import main
from rlhfjax.cli import plan as command
from rlhfjax.cli.plan_table import plan_table
from rlhfjax.hub import files
from rlhfjax.parallel import make_mesh
from rlhfjax.plan import measure
from rlhfjax.plan.chips import CHIPS
from rlhfjax.plan.hosts import host_needs
from rlhfjax.plan.lengths import with_usual_lengths
from rlhfjax.plan.programs import make_programs
from rlhfjax.plan.proposals import Proposer, as_flags
from rlhfjax.training import GRPOSettings, SFTSettings

SHAPES = Path(__file__).parents[2] / "scripts/pods/shapes"
TEXTS = ["It is", "It is the film", "The film is the film that it is, and it is the film"] * 4
LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 4, "vocab_size": 128, "tie_word_embeddings": True, "dtype": "bfloat16"}
PARAMETERS = 128 * 64 + 64 + 4 * (4 * 64 * 64 + 3 * 64 * 256 + 2 * 64)


@pytest.fixture
def pod(monkeypatch):
    """The CPU's compiler gives no cycles, so each of its matrix products gets a thousand."""
    compile_for_cpu, pod = measure.compile_phase, {"capacity": 2**30, "cycles": ', x={"estimated_cycles":"1000"}'}

    def with_cycles(*call):
        text, working = compile_for_cpu(*call)
        return re.sub(r"( dot\(.*| fusion\(.*)", lambda op: op[1] + pod["cycles"], text), working

    monkeypatch.setattr(measure, "compile_phase", with_cycles)
    monkeypatch.setattr(command, "pod", lambda _: (jax.devices(), pod["capacity"]))
    for module in (measure, command):
        monkeypatch.setattr(module, "chip_of", lambda _: CHIPS["v5e"])
    return pod


@pytest.fixture
def plan(pod, tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))

    def plan(line):
        name, *flags = line.split()
        status = main(["plan", name, f"--model={tiny_model}", "--topology=v5e:2x2", "--batch-size=4", "--json", *flags])
        printed = capsys.readouterr()
        return status, json.loads(printed.out or "null"), printed.err

    return plan


@pytest.mark.slow
def test_real_prompts_give_the_lengths_and_the_time_of_the_run(plan, tiny_model):
    lengths = [len(ids) for ids in AutoTokenizer.from_pretrained(tiny_model)(TEXTS).input_ids]
    flags = "grpo --group-size 2 --max-new-tokens 4 --max-prompt-tokens 40 --mesh fsdp=4"
    status, found, _ = plan(f"{flags} --data texts.txt --epochs 2")
    data, estimates = found["data"], found["estimates"]
    assert status == 0 and (data["longest_tokens"], data["mean_tokens"]) == (max(lengths), approx(sum(lengths) / 12))
    assert list(estimates["phases"]) == ["sampling", "scoring", "update"]
    step = sum(phase["seconds"] for phase in estimates["phases"].values())
    assert (estimates["steps"], estimates["run_seconds"]) == (12, approx(12 * step))
    assert estimates["tokens_per_second"] == approx(4 * 4 / step) and 0 < estimates["mfu"] < 1
    assert all(x in plan_table(found) for x in ("not measured", "bound by", "for 12 steps", "disk of the host"))

    longest = plan(f"{flags} --max-prompt-tokens {max(lengths)}")[1]
    assert longest["peak_bytes"] == found["peak_bytes"] and longest["estimates"]["step_seconds"] > step
    assert "unknown without --steps" in plan_table(longest)


@pytest.mark.slow
def test_a_checkpoint_is_planned_and_its_sizes_are_those_of_the_run(plan, tiny_model, tmp_path):
    assert main(f"sft --model {tiny_model} --data texts.txt --batch-size 4 --steps 1 --out run".split()) == 0
    status, found, said = plan("sft --model run/checkpoints/1 --data missing.txt --max-length 8 --steps 5")
    assert status == 0 and found["data"] is None and "every row is planned as full" in said and "missing.txt" in said
    assert found["estimates"]["tokens_per_second"] == approx(5 * 4 * 8 / found["estimates"]["run_seconds"])
    weights = sum(x.nbytes for x in load_file(tmp_path / "run/model/model.safetensors").values())
    assert found["hosts"]["out_bytes"] == {"exports": weights, "checkpoints": approx(3 * 3 * weights, rel=1e-3)}


def test_a_program_without_cycles_is_an_error(plan, pod):
    pod["cycles"] = ""
    status, _, said = plan("sft --data texts.txt")
    assert status == 2 and "12 rows read" in said and "no op of its HLO has estimated_cycles" in said


@pytest.mark.slow
def test_a_proposal_fits_when_it_is_given_as_flags(plan, pod):
    flags = "sft --batch-size 32 --max-length 48"
    pod["capacity"] = plan(flags)[1]["peak_bytes"] // 2
    status, found, said = plan(f"{flags} --propose")
    assert status == 0 and f"{found['proposal']}: fits" in said and found["proposal"] in plan_table(found)
    assert plan(f"{flags} {found['proposal']}")[1]["peak_bytes"] == found["peak_bytes"] <= pod["capacity"]


@pytest.fixture
def shape(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return {"model": str(tmp_path), "data": "", "out": "", "dtype": "float32"}


def test_every_host_downloads_a_hub_model_and_holds_its_part_of_a_checkpoint(shape, monkeypatch):
    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: shape["model"])
    for model, downloaded in ((shape["model"], 0), ("lab/model", 2 * PARAMETERS)):
        s = SFTSettings(**shape | {"model": model})
        needs = host_needs(s, make_programs(s, make_mesh("fsdp=4")), "v5p", 64, 7)
        assert needs["count"] == 16 and needs["disk_bytes"] == {"downloaded models": downloaded, "tokenised data": 7}
        assert needs["fits_boot_disk"]
        assert needs["memory_bytes"]["saving a checkpoint"] == approx(12 * PARAMETERS, rel=1e-3)
        assert needs["memory_bytes"]["loading"] == 2 * 4 * 4 * 64 * 256


def test_a_70b_model_from_the_hub_is_too_large_for_a_hosts_disk(shape, monkeypatch):
    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: SHAPES / "llama-3-70b")
    s = SFTSettings(**shape | {"model": "lab/model"})
    needs = host_needs(s, make_programs(s, make_mesh("fsdp=4")), "v6e", 256, 0)
    assert not needs["fits_boot_disk"] and needs["disk_bytes"]["downloaded models"] == approx(2 * 70.55e9, rel=1e-3)


def tries(settings, capacity, crowded=()):
    """What is proposed in turn, if the compiler always finds those phases crowded."""
    phases = {name: {"working_bytes": 2 * capacity, "compiled": True, "is_apart": False} for name in crowded}
    plan = {"fits": not crowded, "phases": phases, "resident_bytes": {}, "capacity_bytes": capacity}
    tried = []

    def plan_of(s):
        s.check_devices(4, 4 // make_mesh(s.mesh).shape["tensor"])
        tried.append(as_flags(s))
        return plan | {"peak_bytes": 2 * capacity}

    Proposer(with_usual_lengths(settings), jax.devices(), capacity, CHIPS["v5e"]).propose(plan_of)
    return tried


def test_the_first_guess_shards_and_recomputes_no_more_than_it_must(shape):
    sft = SFTSettings(**shape, batch_size=64, max_length=1024)
    assert tries(sft, 2**30) == ["--mesh fsdp=1 --microbatch-size 16"]  # 2,189 tokens hide a v5e's gathers
    assert tries(sft, 20 * PARAMETERS) == ["--mesh fsdp=2 --microbatch-size 16 --remat-policy full"]
    sizes = {"batch_size": 8, "max_prompt_tokens": 2, "max_new_tokens": 2, "lora_rank": 1}
    assert tries(GRPOSettings(**shape, reward="", **sizes), 5 * PARAMETERS)[0].startswith("--mesh fsdp=1,tensor=2 ")


def test_each_try_relieves_the_crowded_phase_and_keeps_what_was_given(shape):
    sft = SFTSettings(**shape, batch_size=8, max_length=1024, mesh="fsdp=4")
    rest = ["8", "8 --remat-policy full", "4 --remat-policy full"]
    assert tries(sft, 2**30, ["step"]) == [f"--mesh fsdp=4 --microbatch-size {x}" for x in rest]
    grpo = GRPOSettings(**shape, reward="", batch_size=8, microbatch_size=4, remat=True)
    meshes = ["fsdp=1", "fsdp=2", "fsdp=4", "fsdp=2,tensor=2", "fsdp=1,tensor=4"]
    assert tries(grpo, 2**30, ["rollout"]) == [f"--mesh {x} --microbatch-size 4 --remat-policy full" for x in meshes]


def test_a_length_past_the_models_context_is_refused(plan):
    status, _, said = plan("sft --max-length=65")
    assert status == 2 and "--max-length 65 passes the model's 64 positions" in said


def test_the_planned_devices_decide_the_type_and_not_this_machine(plan, monkeypatch):
    chip, planned = SimpleNamespace(platform="tpu"), []
    monkeypatch.setattr(command, "pod", lambda _: ([chip], 2**30))
    monkeypatch.setattr(command, "make_mesh", lambda *_: None)
    monkeypatch.setattr(command, "make_plan", lambda s, *_: planned.append(s.dtype) or {"fits": True})
    plan("sft")
    plan("sft --dtype=float32")
    assert planned == ["bfloat16", "float32"]
