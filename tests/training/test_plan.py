"""Plans for CPU devices. Those for a real TPU compiler are in tests/tpu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlhfjax.cli import main
from rlhfjax.parallel import make_mesh
from rlhfjax.training import PPOSettings
from rlhfjax.training.plan.hlo import Program
from rlhfjax.training.plan.measure import make_plan


def test_flops_have_the_turns_of_every_loop_multiplied_in():
    def nested(x):
        def five_products(x):
            return jax.lax.scan(lambda x, _: (x @ x, None), x, length=5)[0]

        with jax.named_scope("open"):
            return jax.lax.while_loop(lambda x: x.sum() < 1, five_products, x) @ jnp.ones((8, 2))

    text = jax.jit(nested).lower(np.ones((8, 8), np.float32)).compile().as_text()
    assert Program(text, {"open": 3}).flops() == 3 * 5 * 2 * 8**3 + 2 * 8 * 8 * 2


@pytest.mark.slow
def test_generation_gathers_no_weights_and_a_crowded_chip_gets_advice(tiny_family):
    sizes = {"batch_size": 4, "max_prompt_tokens": 6, "max_new_tokens": 4, "ppo_epochs": 2}
    plan = make_plan(
        PPOSettings(model=tiny_family("llama"), data="", out="", reward="", **sizes), make_mesh("fsdp=4"), 10**4
    )
    collectives = plan["phases"]["rollout"]["collectives"]
    assert collectives["all-gather"]["bytes"] > 320 * 16 * 4
    assert {kind for kind in collectives if "decoding" in kind} == {"all-reduce while decoding"}
    assert collectives["all-reduce while decoding"]["bytes"] < 100
    assert 0.9 < plan["flops"] / plan["needed_flops"] < 1.5
    assert not plan["fits"]
    assert any("--lora-rank" in text for text in plan["advice"])


@pytest.mark.parametrize(
    ("flags", "message"), [("sft", "Name the algorithm"), ("kto --topology v9", "not of the form")]
)
def test_a_mistake_is_named(flags, message, tiny_model, capsys):
    assert main(["plan", *flags.split(), "--model", str(tiny_model)]) == 2
    assert message in capsys.readouterr().err
