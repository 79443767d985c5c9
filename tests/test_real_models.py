"""Known figures of distilgpt2 and the SST-2 classifier, which download on the first run."""

import jax
import numpy as np
import optax
import pytest
from pytest import approx

import rlhfjax as rl
from rlhfjax.algorithms import PPOConfig, make_ppo
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from rlhfjax.models.scoring import hidden_before
from rlhfjax.training import ClassifierReward, encode_prompts
from tests.tiny import DISTILGPT2, SST2

GOOD, BAD = "A wonderful, moving film.", "A dull, lifeless mess."


@pytest.fixture(scope="module")
def distilgpt2():
    return load_policy(DISTILGPT2)


@pytest.fixture(scope="module")
def sentiment():
    return ClassifierReward(SST2, "POSITIVE")


def summed_logprob(model, params, pads):
    ids = model.tokenizer.encode("The plot was thin but the cast was great")
    tokens = np.array([[model.tokenizer.eos_token_id] * pads + ids])
    token_indices = np.arange(pads + 1, tokens.size)

    @jax.jit
    def score(params):
        hidden, _ = hidden_before(
            model.network, params, tokens, np.arange(tokens.size)[None] >= pads, token_indices, pads + 1
        )
        return rl.token_logprobs(model.network.logits(params, hidden), tokens[0, token_indices]).sum()

    return score(params)


@pytest.mark.parametrize("pads", [0, 5])
def test_left_padding_does_not_shift_positions(distilgpt2, pads):
    assert summed_logprob(*distilgpt2, pads) == approx(-44.776, abs=1e-3)


def test_bfloat16_keeps_logits_near_minus_100_precise():
    assert summed_logprob(*load_policy(DISTILGPT2, dtype="bfloat16"), 0) == approx(-44.776, abs=0.2)


@pytest.mark.parametrize("temperature", [0.1, pytest.param(0.7, marks=pytest.mark.slow)])
def test_at_step_0_kl_and_ratio_error_are_rounding(distilgpt2, temperature):
    """The checkpoint's config asks for dropout, which would also fail this."""
    model, params = distilgpt2
    ppo = make_ppo(model.network, optax.sgd(0.0), PPOConfig(max_new_tokens=8, ppo_epochs=1, temperature=temperature))
    state, frozen = ppo.init(jax.random.key(0), params)
    prompts = encode_prompts(
        model.tokenizer, ["I", "This movie was", "Before<|endoftext|>After all of that, we", ""], 9
    )
    _, metrics = ppo.train_step(state, frozen, ppo.rollout(state, frozen, prompts), np.arange(4))
    assert max(abs(metrics[name]) for name in ("kl", "kl_exact", "start_ratio_error")) < 1e-3


def test_the_label_is_picked_by_name(sentiment):
    assert sentiment(["A wonderful,", ""], [" moving film.", BAD]) == approx([4.688, -3.751], abs=1e-3)
    assert ClassifierReward(SST2, "negative").label_index == 0
    with pytest.raises(UserError, match=r"no label 'GOOD'.*NEGATIVE, POSITIVE"):
        ClassifierReward(SST2, "GOOD")


def test_a_score_does_not_depend_on_its_batch(sentiment):
    texts = [BAD * 15, GOOD, *[BAD] * 40, ""]
    assert sentiment([""] * 43, texts)[1:-1] == approx([4.688, *[-3.751] * 40], abs=1e-3)


def test_text_past_the_classifiers_positions_loses_its_start_and_is_counted(sentiment):
    kept = "film " * 504 + GOOD  # 512 tokens, with [CLS] and [SEP]
    whole, cut = sentiment(["", "awful "], [kept, kept])
    assert cut == whole
    assert sentiment.truncated == 1
