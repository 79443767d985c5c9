"""Every algorithm's step lowers for a GPU, through JAX's own checks on what cuDNN accepts. Nothing runs."""

import jax
import jax.numpy as jnp
import optax
import pytest

from rlhfjax import algorithms as rl
from rlhfjax.models import Prompts, Sequences
from rlhfjax.models.networks.gpt2 import GPT2Config, gpt2_classifier, gpt2_policy, init_gpt2
from rlhfjax.models.networks.llama import init_llama, llama_policy
from rlhfjax.models.networks.llama_block import LlamaConfig
from rlhfjax.models.networks.rope import Rope
from rlhfjax.models.networks.stacks import LayerKind
from tests.pretend import pretend

SIZES = {"vocab_size": 64, "max_positions": 256, "hidden_size": 128, "inner_size": 64, "layers": 1, "heads": 2}
GPT2 = GPT2Config(**SIZES, dtype=jnp.bfloat16)
KINDS = (LayerKind(64, 1, 64, Rope((1.0,) * 32)),)
LLAMA = LlamaConfig(**SIZES, dtype=jnp.bfloat16, kinds=KINDS, remat="attention")


@pytest.fixture(autouse=True)
def an_ampere_gpu(monkeypatch):
    pretend(monkeypatch, "gpu", "NVIDIA A100-SXM4-80GB")


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def start(algorithm, init, *arguments):
    return jax.eval_shape(lambda key: algorithm.init(key, init(key, *arguments)), jax.random.key(0))


def shaped(*shape):
    return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, bool, bool)]


@pytest.mark.parametrize(("name", "prompt"), [("ppo", 128), ("grpo", 128), ("grpo", 131)])
def test_online_steps(name, prompt):
    make, config = {"ppo": (rl.make_ppo, rl.PPOConfig), "grpo": (rl.make_grpo, rl.GRPOConfig)}[name]
    algorithm = make(llama_policy(LLAMA), optax.adam(0.1), config(max_new_tokens=16, top_p=0.9, microbatch_size=4))
    arguments = *start(algorithm, init_llama, LLAMA), Prompts(*shaped(8, prompt)[:2])
    assert "cudnn$fmha" in for_cuda(algorithm.rollout, *arguments)
    rollout = jax.eval_shape(algorithm.rollout, *arguments)
    assert "SoftmaxBackward" in for_cuda(algorithm.train_step, *arguments[:2], rollout, jnp.zeros(8))


@pytest.mark.parametrize("width", [143, 144])
@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward"])
def test_offline_steps(name, width):
    network = gpt2_classifier(GPT2, ("REWARD",)) if name == "reward" else gpt2_policy(GPT2)
    config = {"sft": rl.SFTConfig, "dpo": rl.DPOConfig, "kto": rl.KTOConfig, "reward": rl.RewardConfig}[name]()
    algorithm = getattr(rl, f"make_{name}")(network, optax.adam(0.1), config)
    sequences = Sequences(*(shaped(4, 2, width) if name in ("dpo", "reward") else shaped(4, width)))
    batch = rl.Batch(sequences, labels=jnp.ones(4, bool), mismatched=sequences if name == "kto" else None)
    state, frozen = start(algorithm, init_gpt2, GPT2, 1 if name == "reward" else None)
    assert "SoftmaxBackward" in for_cuda(algorithm.train_step, state, frozen, batch)


@pytest.mark.parametrize(
    ("policy", "init", "config", "is_exact"),
    [
        (gpt2_policy, init_gpt2, GPT2, True),
        (llama_policy, init_llama, LlamaConfig(**SIZES, kinds=KINDS), True),
        (llama_policy, init_llama, LLAMA, False),
    ],
)
def test_the_output_projection_keeps_every_bit_in_float32_and_for_gpt2(policy, init, config, is_exact):
    params = jax.eval_shape(lambda: init(jax.random.key(0), config))
    lowered = for_cuda(policy(config).logits, params, jnp.ones((4, 128)))
    assert ("precision = [HIGHEST, HIGHEST]" in lowered and "bf16" not in lowered) == is_exact
    assert "-> tensor<4x64xf32>" in lowered
