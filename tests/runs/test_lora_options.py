"""LoRA's alpha and targets, through a run's checkpoints, exports and later runs. tests/parity asks PEFT too."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.hub import export_adapter, load_policy
from rlhfjax.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rlhfjax.models import init_lora
from rlhfjax.models.lora import overlay
from rlhfjax.recipes.loading import ModelOptions
from tests.tiny import edit_json, flat, trained_adapter

ROWS = [{"prompt": "It", "chosen": " is the", "rejected": " a"}]
LORA = {"lora_rank": 2, "lora_alpha": 6, "lora_targets": ("q_proj", "mlp.down_proj")}


def train(model, out, **settings):
    shared = {"data": ROWS, "steps": 2, "batch_size": 4, "learning_rate": 0.02}
    return training.train_dpo(training.DPOSettings(model=model, out=out, **shared | settings))


def written(adapter):
    return json.loads((adapter / ADAPTER_CONFIG).read_text()), load_file(adapter / ADAPTER_WEIGHTS)


def test_alpha_scales_the_product_and_its_gradient(tiny_family):
    base = trained_adapter(load_policy(tiny_family("llama"))[1])
    plain, scaled = (init_lora(jax.random.key(0), base, 2, alpha=alpha) for alpha in (None, 6))
    assert_allclose(flat(overlay(base, scaled)), flat(base), rtol=1e-6)

    def slope(trained):
        return jax.grad(lambda x: overlay(base, x)["blocks"]["up"]["lora_up"].sum())(trained)["blocks"]["up"]["lora_up"]

    assert_array_equal(slope(scaled), 3 * slope(plain))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (("q_proj", "lm_head", "qproj"), "no matrix lm_head or qproj. Choose among down_proj, gate_proj"),
        (("layers.0.self_attn.q_proj",), "no matrix layers.0"),
        (("qv", "k_proj"), "Give it alone"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_named(targets, message, tiny_family):
    with pytest.raises(UserError, match=message):
        ModelOptions(lora_rank=2, lora_targets=targets).lora_options(*load_policy(tiny_family("llama")))


@pytest.mark.slow
def test_they_last_through_a_checkpoint_an_export_and_the_next_run_on_any_layout(tiny_family, tmp_path):
    first = train(tiny_family("llama"), tmp_path / "first", **LORA)
    sharded = train(tiny_family("llama"), tmp_path / "sharded", mesh="fsdp=2,tensor=2", **LORA)
    assert_allclose([x["grad_norm"] for x in sharded], [x["grad_norm"] for x in first], rtol=1e-4)
    config, weights = written(tmp_path / "first/adapter")
    assert (config["lora_alpha"], config["target_modules"]) == (6, ["down_proj", "q_proj"])
    assert main(["export", str(tmp_path / "first"), "--adapter", "--out", str(tmp_path / "exported")]) == 0
    assert written(tmp_path / "exported")[0] == config
    assert_array_equal(flat(written(tmp_path / "exported")[1]), flat(weights))

    for name, start in (("from_adapter", "first/adapter"), ("from_checkpoint", "first/checkpoints/2")):
        train(tmp_path / start, tmp_path / name, steps=1)
        assert train(tmp_path / start, tmp_path / name)[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
        assert written(tmp_path / name / "adapter")[0] == config
    with pytest.raises(UserError, match="Leave out --lora-targets"):
        train(tmp_path / "first/adapter", tmp_path / "other", lora_targets=("qv",))
    with pytest.raises(UserError, match="A branch keeps its run's --lora-alpha"):
        train(
            tiny_family("llama"),
            tmp_path / "branch",
            branch_from=tmp_path / "first",
            steps=3,
            **LORA | {"lora_alpha": 4},
        )


@pytest.mark.slow
def test_a_run_that_recorded_no_alpha_resumes_at_a_scale_of_1_whatever_its_adapter_had(tiny_model, tmp_path):
    model, base = load_policy(tiny_model)
    export_adapter(tmp_path / "adapter", model, trained_adapter(base), alpha=8)
    whole = train(tmp_path / "adapter", tmp_path / "whole", lora_alpha=2)
    train(tmp_path / "adapter", tmp_path / "run", lora_alpha=2, steps=1)
    settings = json.loads((tmp_path / "run/config.json").read_text())["settings"]
    edit_json(tmp_path / "run/config.json", settings={name: x for name, x in settings.items() if name != "lora_alpha"})
    assert train(tmp_path / "adapter", tmp_path / "run")[1]["grad_norm"] == whole[1]["grad_norm"]
