"""An update on the tokens of other weights, against a plain pass over whole rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from rlhfjax import algorithms as rl
from rlhfjax.errors import UserError
from tests.tiny import assert_same_gradient, ragged_prompts, recording, response_hidden, scaled, tiny_gpt2

LOW, HIGH = 0.7, 1.5


@pytest.mark.parametrize("centers", [False, True])
def test_the_gradient_is_that_of_masked_weights_less_their_mean_score(centers):
    policy, old = tiny_gpt2(vocab_size=20)
    new, signs = scaled(old, 1.15), np.resize([1.0, -0.5, 2.0], 8)[:, None]
    options = {"ratio_mask": (LOW, HIGH), "score_centering": centers, "microbatch_size": 4, "temperature": 0.9}
    config = rl.OnlineConfig(max_new_tokens=5, no_reference=True, ppo_epochs=1, **options)
    algorithm = rl.make_online(policy, recording(optax.sgd(0.1)), config, advantages=lambda batch: signs * batch.mask)
    rollout = algorithm.rollout(*algorithm.init(jax.random.key(0), old), ragged_prompts(8, 4, 20))
    state, metrics = algorithm.train_step(*algorithm.init(jax.random.key(0), new), rollout, np.zeros(8))

    def logprobs(params):
        hidden = response_hidden(policy, params, rollout.prompts, rollout.tokens, rollout.lengths)
        return jax.nn.log_softmax(policy.logits(params, hidden.reshape(40, -1)).reshape(8, 5, 20) / 0.9)

    p, q = np.exp(logprobs(new)), np.exp(logprobs(old))
    is_token, is_top = np.eye(20)[rollout.tokens], np.argsort(np.argsort(-q)) < 8
    is_kept = (p >= LOW * q) & (p <= HIGH * q)
    # Outside its eight likeliest tokens, the sampler is taken to be the policy times one factor.
    tail_ratio = (p * ~is_top).sum(-1, keepdims=True) / (q * ~is_top).sum(-1, keepdims=True)
    mean_weights = p * np.where(is_top, is_kept, (tail_ratio >= LOW) & (tail_ratio <= HIGH))
    factors = is_token * is_kept * p / q - centers * mean_weights

    expected = jax.grad(lambda x: -jnp.mean(signs * (factors * logprobs(x)).sum(-1), where=rollout.mask))(new)
    assert_same_gradient(state.opt_state[0]["model"], expected)
    masked = 1 - (is_token * is_kept).sum(-1)[np.asarray(rollout.mask)].mean()
    assert 0.05 < masked < 0.95
    assert_allclose(metrics["masked_share"], masked, atol=1e-6)

    if centers:
        foreign = rl.Rollout.of(rollout.prompts, rollout.tokens, rollout.lengths)
        with pytest.raises(UserError, match="likeliest tokens"):
            algorithm.train_step(*algorithm.init(jax.random.key(0), new), foreign, np.zeros(8))
