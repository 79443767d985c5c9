"""Whole runs on T5 and Llama, with adapters, and a run's check of itself."""

import dataclasses

import datasets
import jax
import numpy as np
import pytest
from pytest import approx

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.models import Sampling
from rlhfjax.recipes import loading
from rlhfjax.runs.job import Job
from tests.tiny import EOS, flat

PAIRS = datasets.Dataset.from_list([{"prompt": f"{i}: it is", "chosen": " the", "rejected": " a"} for i in range(8)])
SMALL = {"data": PAIRS, "batch_size": 8, "learning_rate": 0.02}


def train_ppo(model, out, **settings):
    def reward(prompts, responses):
        return [text.count("e") for text in responses]

    settings = {"steps": 1, "max_new_tokens": 4, "ppo_epochs": 1, "reward": reward} | SMALL | settings
    return training.train_ppo(training.PPOSettings(model=model, out=out, **settings))


@pytest.mark.slow
def test_qlora_ppo_starts_at_an_sft_adapter_and_keeps_that_reference_over_a_resume(tiny_family, tmp_path, capsys):
    lora = {"lora_rank": 2, "quantize": "nf4"}
    training.train_sft(training.SFTSettings(model=tiny_family("llama"), out=tmp_path / "sft", steps=3, **SMALL, **lora))
    adapter = tmp_path / "sft/adapter"
    assert np.abs(load_policy(adapter)[1]["blocks"]["up"]["lora_up"]).max() > 0.01

    whole = train_ppo(adapter, tmp_path / "whole", steps=3, quantize="nf4")
    assert whole[0]["kl_exact"] == approx(0, abs=1e-5)
    assert whole[2]["kl_exact"] > 1e-3
    assert "Self-check passed" in capsys.readouterr().err
    train_ppo(adapter, tmp_path / "resumed", steps=2, quantize="nf4")
    assert train_ppo(adapter, tmp_path / "resumed", steps=3, quantize="nf4")[2]["kl_exact"] == whole[2]["kl_exact"]
    assert (
        flat(load_policy(tmp_path / "resumed/adapter")[1]) == flat(load_policy(tmp_path / "whole/adapter")[1])
    ).all()
    with pytest.raises(UserError, match="an adapter of rank 2"):
        train_ppo(adapter, tmp_path / "other", lora_rank=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "settings", "first_loss"),
    [
        (training.train_dpo, training.DPOSettings, np.log(2)),
        (training.train_kto, lambda **s: training.KTOSettings(unpair=True, lora_rank=2, **s), 0.5),
    ],
)
def test_t5_learns_from_feedback(train, settings, first_loss, tiny_family, tmp_path, capsys):
    lines = train(settings(model=tiny_family("t5"), out=tmp_path, steps=7, **SMALL))
    assert lines[0]["loss"] == approx(first_loss, abs=1e-5)
    assert lines[-1]["margin"] > 0.1
    assert "Self-check passed" in capsys.readouterr().err


def test_an_encoder_gets_the_prompt_with_its_own_eos_and_the_decoder_the_last_reply(tiny_family):
    tokenizer = load_policy(tiny_family("t5"))[0].tokenizer
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    for row, source, target in [
        ({"prompt": "It was ", "completion": "good<|endoftext|>"}, "It was", "good"),
        ({"text": "good"}, "", "good"),
        ({"messages": turns}, "User: a\n\nAssistant: b<|endoftext|>\n\nUser: c\n\nAssistant:", " d"),
    ]:
        found = training.encode_batch("sft", tokenizer, [row], 64).sequences
        assert found.tokens[found.mask & ~found.trained].tolist() == tokenizer.encode(source)
        assert found.tokens[found.trained].tolist() == tokenizer.encode(target)
    for keep_start in (True, False):
        assert training.encode_prompts(tokenizer, ["a b c d e f"], 3, keep_start=keep_start).tokens[0, -1] == EOS


@pytest.mark.slow
def test_a_llama_reward_adapter_scores_as_its_merged_weights_do(tiny_family, tmp_path, one_device):
    settings = training.RewardSettings(model=tiny_family("llama"), out=tmp_path, steps=3, lora_rank=2, **SMALL)
    training.train_reward(settings)
    adapter, merged = (
        training.ClassifierReward(tmp_path / x)(["1: it is"] * 2, [" the", " a"]) for x in ("adapter", "model")
    )
    assert adapter == approx(merged, abs=1e-5)
    assert adapter[0] > adapter[1]


@pytest.mark.slow
@pytest.mark.usefixtures("own_programs")
def test_the_self_check_stops_at_a_sampler_that_disagrees_and_a_wrong_reference(
    tiny_model, tmp_path, monkeypatch, one_device
):
    load, fresh_state = loading.load_for_text, Job.fresh_state

    def with_faulty_decoding(*arguments, **options):
        model, params = load(*arguments, **options)
        decode = model.network.decode
        network = dataclasses.replace(
            model.network, decode=lambda params, cache, tokens: decode(params, cache, 0 * tokens)
        )
        return dataclasses.replace(model, network=network), params

    def with_other_reference(job):
        state = fresh_state(job)
        job.frozen = jax.tree.map(lambda x: 1.5 * x, job.frozen)
        return state

    monkeypatch.setattr(loading, "load_for_text", with_faulty_decoding)
    monkeypatch.setattr(Job, "fresh_state", with_other_reference)
    with pytest.raises(UserError, match=r"Self-check FAILED.*the full pass disagree.*reference is another model"):
        train_ppo(tiny_model, tmp_path / "ppo")
    with pytest.raises(UserError, match="reference is another model"):
        training.train_dpo(training.DPOSettings(model=tiny_model, out=tmp_path / "dpo", steps=1, **SMALL))
    assert not [*tmp_path.glob("*/checkpoints/*"), *tmp_path.glob("*/model")]


def test_what_cannot_be_trained_or_replayed_is_refused_with_the_reason(tiny_model, tmp_path, capsys):
    with pytest.raises(UserError, match="Add --lora-rank"):
        train_ppo(tiny_model, tmp_path, quantize="nf4")
    with pytest.raises(UserError, match="--repetition-penalty is not offered: it reshapes"):
        Sampling(repetition_penalty=1.2)
    assert main(["ppo", "--num-beams", "4"]) == 2
    assert "draws them from no distribution" in capsys.readouterr().err
