"""`rlhfjax plan` with the real TPU compiler and no TPU: `make tpu-compile`."""

import json
import subprocess
import sys

import pytest

SHAPE = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024, "max_position_embeddings": 1024}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))

    def plan(algorithm, flags):
        command = [sys.executable, "-m", "rlhfjax", "plan", algorithm, "--model", tmp_path, "--topology", "v5e:2x2"]
        done = subprocess.run([*command, *flags.format(tmp_path).split()], capture_output=True, text=True)
        assert done.returncode in (0, 1) and done.stdout, done.stderr[-3000:]
        return done.returncode, done.stdout

    return plan


def test_ppo_compiles_for_a_mesh_with_its_reward_model(plan):
    flags = "--mesh fsdp=2,tensor=2 --batch-size 8 --max-prompt-tokens 128 --max-new-tokens 128 --dtype bfloat16"
    status, output = plan("ppo", flags + " --remat --json --reward {}")
    found = json.loads(output)
    assert (status, found["fits"]) == (0, True)
    assert found["resident_bytes"]["reward model"] > 0
    assert 1 < found["flops"] / found["needed_flops"] < 1.5
    decode = found["estimates"]["decode"]
    assert decode["seconds"] > 0  # the token loop was found, so what follows cannot pass for lack of one
    assert "all-reduce while decoding" in found["phases"]["rollout"]["collectives"]
    assert 0 < found["estimates"]["update"]["mfu"] == found["estimates"]["update"]["mfu_shared_prompts"] < 1
    gathered = found["phases"]["rollout"]["collectives"].get("all-gather while decoding", {"calls": 1, "bytes": 0})
    assert gathered["bytes"] / gathered["calls"] < 256 * 128  # less than any one matrix


def test_grpo_saves_the_hlo_that_its_estimates_come_from(plan, tmp_path):
    flags = "--mesh fsdp=4 --batch-size 16 --group-size 4 --max-prompt-tokens 128 --max-new-tokens 128 --dtype bfloat16"
    status, output = plan("grpo", flags + " --json --save-hlo {}/saved")
    estimates = json.loads(output)["estimates"]
    decode, update = estimates["decode"], estimates["update"]
    assert (status, estimates["chip"]) == (0, "v5e")
    saved = {path.name.split(".")[1] for path in tmp_path.glob("saved.*.hlo")}
    assert saved == {"for_decoding", "prefill", "admit", "rollout", "reference", "step"}
    # Each chip has one prompt and four responses. A token has 3 layers of keys and values, each 2 heads of 64.
    assert decode["live_cache_bytes"] == (128 + 4 * 64) * 3 * 2 * 2 * 64 * 2
    assert 0 < 127 * decode["seconds"] < estimates["rollout_seconds"]
    assert 0 < update["mfu_shared_prompts"] < update["mfu"] < 1
    parts = estimates["rollout_seconds"], estimates["reference_seconds"], update["seconds"]
    assert min(parts) > 0 and sum(parts) == pytest.approx(estimates["step_seconds"])
    assert '"estimated_cycles"' in (tmp_path / "saved.step.hlo").read_text()  # or times would rest on bytes alone


def test_what_does_not_fit_exits_with_1_and_says_what_to_change(plan):
    status, output = plan("kto", "--batch-size 8192 --max-length 1024 --dtype bfloat16")
    assert status == 1
    assert all(words in output for words in ("does not fit", "--microbatch-size 4", "--remat"))


def test_splash_compiles_under_the_highest_global_precision(plan, monkeypatch):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    flags = "--mesh fsdp=4 --batch-size 16 --minibatch-size 8 --rollout-slots 8 --group-size 4 --dtype bfloat16"
    status, output = plan("grpo", flags + " --max-prompt-tokens 128 --max-new-tokens 32 --top-k 20 --json")
    assert status == 0
    assert json.loads(output)["estimates"]["decode"]["widest_sort"] == 0
