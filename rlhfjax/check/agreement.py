"""Each fast path against a plain one, on small inputs."""

import dataclasses
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhfjax.algorithms import OnlineConfig, make_online
from rlhfjax.check.models import HEAD_SIZE, as_hybrid, qwen, requests
from rlhfjax.core.sampling import truncate
from rlhfjax.errors import first_line
from rlhfjax.learning.rollouts import Rollout, to_rollout
from rlhfjax.models.attention import trial
from rlhfjax.models.networks.llama import init_llama, llama_policy
from rlhfjax.models.networks.llama_block import LlamaConfig
from rlhfjax.sampling.sampler import Sampler
from rlhfjax.sampling.slots import GPU_BITS_A_PASS, Weights

PROMPT, RESPONSE, VOCABULARY = 120, 16, 2000
CONFIG = OnlineConfig(max_new_tokens=RESPONSE, no_reference=True, ppo_epochs=1, microbatch_size=2)
MOST_LOGPROB_ERROR, MOST_GRADIENT_ERROR = 0.05, 0.05


def agreements(dtype: Any) -> list[dict[str, Any]]:
    small = partial(qwen, 2, 4, 256, VOCABULARY, dtype=dtype, remat="attention")
    dense = cache(partial(_Sampled, small()))
    comparisons: dict[str, tuple[Callable[[], float], float]] = {
        **{name: (partial(f, HEAD_SIZE, dtype), trial.MOST_ERROR) for name, f in trial.COMPARISONS.items()},
        "top-p": (_top_p_error, 1e-4),
        "decoding": (lambda: dense().logprob_error(), MOST_LOGPROB_ERROR),
        "decoding with experts": (lambda: _Sampled(small(experts=4)).logprob_error(), MOST_LOGPROB_ERROR),
        "decoding with a delta net, sinks": (lambda: _Sampled(as_hybrid(small())).logprob_error(), MOST_LOGPROB_ERROR),
        "the update's gradient": (lambda: dense().gradient_error(), MOST_GRADIENT_ERROR),
    }
    return [_verdict(name, *comparison) for name, comparison in comparisons.items()]


def _verdict(name: str, compare: Callable[[], float], allowed: float) -> dict[str, Any]:
    try:
        error = compare()
        failure = None if math.isfinite(error) else "the result is not finite"
    except Exception as raised:  # JAX, XLA and the libraries under them each raise their own
        failure = first_line(raised)
    passed = failure is None and error <= allowed
    return {"name": name, "passed": passed, "error": None if failure else error, "allowed": allowed, "failure": failure}


def _top_p_error() -> float:
    """The most probability on which a row's threshold and a sort disagree."""
    logits = 3 * np.random.default_rng(0).standard_normal((8, VOCABULARY), np.float32)
    logits -= logits.max(-1, keepdims=True)
    kept = jax.jit(lambda x: truncate(x, 0, 0.9, GPU_BITS_A_PASS))(logits)
    probs = np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum(-1, keepdims=True)
    order = np.argsort(-probs)
    likelier = np.take_along_axis(np.take_along_axis(probs, order, -1).cumsum(-1), order.argsort(), -1) - probs
    return float((probs * (np.asarray(kept) != (likelier < 0.9))).sum(-1).max())


class _Sampled:
    """Responses of many lengths from the sampler, beside the same model in float32, which is run on whole rows."""

    def __init__(self, config: LlamaConfig) -> None:
        self.policy, self.exact = llama_policy(config), llama_policy(dataclasses.replace(config, dtype=jnp.float32))
        self.params = jax.jit(partial(init_llama, config=config))(jax.random.key(0))
        asked = requests([PROMPT, 9, 30], [RESPONSE, 1, 7, 12] * 3, VOCABULARY)
        sampled = Sampler(self.policy, CONFIG).sample(Weights(self.params), asked, PROMPT, group=4)
        self.rollout = to_rollout(sampled, PROMPT, RESPONSE, VOCABULARY)

    def logprob_error(self) -> float:
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(self._plain_logprobs)(self.params, self.rollout)
        return float(abs(np.where(self.rollout.mask, expected - self.rollout.logprobs, 0)).max())

    def gradient_error(self) -> float:
        """The largest of any weight, relative to its norm. A step of SGD at rate 1 shows the gradient."""
        signs = np.resize([1.0, -1.0, 0.5], len(self.rollout.mask))[:, None]
        algorithm = make_online(self.policy, optax.sgd(1.0), CONFIG, advantages=lambda batch: signs * batch.mask)
        state, _ = algorithm.train_step(*algorithm.init(jax.random.key(0), self.params), self.rollout, signs[:, 0])

        def objective(params: Any, rollout: Rollout) -> jax.Array:
            return jnp.mean(signs * self._plain_logprobs(params, rollout), where=rollout.mask)

        with jax.default_matmul_precision("highest"):
            expected = jax.jit(jax.grad(objective))(self.params, self.rollout)

        def error(before: Any, after: Any, gradient: Any) -> float:
            return float(np.linalg.norm(after - before - gradient) / np.linalg.norm(gradient))

        trees = jax.device_get((self.params, state.params["model"], expected))
        return float(np.max(jax.tree.leaves(jax.tree.map(error, *trees))))

    def _plain_logprobs(self, params: Any, rollout: Rollout) -> jax.Array:
        tokens = jnp.concatenate([rollout.prompts.tokens, rollout.tokens], 1)
        mask = jnp.concatenate([rollout.prompts.mask, rollout.mask], 1)
        before = jnp.arange(tokens.size).reshape(tokens.shape)[:, PROMPT - 1 : -1].ravel()
        hidden: Any = self.exact.hidden  # a near tie between experts may fall the other way, so it follows the sampler
        states, _ = hidden.routed(params, tokens, mask, before, PROMPT, None, replay=rollout.routing)
        logprobs = jax.nn.log_softmax(self.exact.logits(params, states))
        return logprobs[jnp.arange(len(before)), rollout.tokens.ravel()].reshape(rollout.tokens.shape)
