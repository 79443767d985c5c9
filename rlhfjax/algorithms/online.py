"""An online algorithm as its user holds it: the learner's step, and the sampler as pure functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhfjax.algorithms.own_loops import OwnLoop, extend_arguments, rollout_arguments
from rlhfjax.core.protocols import Policy
from rlhfjax.errors import names_function, require
from rlhfjax.learning.config import OnlineConfig
from rlhfjax.learning.epochs import Epochs
from rlhfjax.learning.learner import AdvantageFunction, Learner
from rlhfjax.learning.passes import Passes
from rlhfjax.learning.rollouts import Rollout
from rlhfjax.learning.state import Frozen, Metrics
from rlhfjax.learning.values import ValueFunction
from rlhfjax.parallel.prepared import Prepared


@dataclass(frozen=True)
class OnlineAlgorithm:
    init: Callable[..., tuple[Any, Frozen]]
    """(key, params, base=None, *, reference=None, critic=None, critic_base=None) -> state, frozen."""
    rollout: Callable[..., Rollout]
    """(state, frozen, prompts, key=None). Without a key, the samples follow from the state's seed and step."""
    train_step: Callable[[Any, Frozen, Rollout, Any], tuple[Any, Metrics]]
    """(state, frozen, a rollout of that state, scores `[B]` or `[B, T]`) -> state, metrics."""
    axis_name: str | None
    extend: Any = None
    """(state, frozen, rollout, observations, key=None, max_turn_tokens=None) -> the rollout, with one more turn.

    Each row's observation is a list of token ids, which are appended with a mask of 0; or None, to leave the row.
    """
    score: Any = None
    """(state, frozen, rollout) -> the rollout, with the logprobs and values that this state gives its tokens."""
    logprobs: Any = None
    """(state.params, frozen, rollout) -> `[B, T]`, with 0 under the mask. `jax.grad` by the first works."""
    reference_pass: Any = None
    """(state, frozen, rollout) -> the reference pass, which needs no scores. `train_step` takes it after them."""


def make_online(
    policy: Policy,
    optimizer: optax.GradientTransformation,
    config: OnlineConfig,
    axis_name: str | None = None,
    *,
    advantages: AdvantageFunction,
    values: ValueFunction | None = None,
    reference: Policy | None = None,
    keep_score_moments: bool = False,
) -> OnlineAlgorithm:
    """An online algorithm, from a pure function for its advantages and another, `config.loss`, for its loss.

    `make_ppo` and `make_grpo` are this with their own advantages. Sampling, packing, the reference, the KL controller,
    epochs and devices are all taken care of.

    Args:
        policy: the model to train.
        optimizer: any optax optimiser.
        config: sampling, the KL penalty, the loss and the sizes of updates.
        axis_name: a mapped axis. The functions then take one device's rows: see `parallel.pmap_algorithm`.
        advantages: from a `ScoredBatch` to `[B, T]` advantages, or to `Advantages`.
        values: a value function, to be trained on the returns that `advantages` gives.
        reference: another network with the policy's vocabulary, whose weights go to `init(reference=...)`.
        keep_score_moments: keep the running moments of the scores in the state, and pass them to `advantages`.

    Returns:
        The jitted functions `init`, `rollout` and `train_step`; and for episodes, `extend` and `score`.

    Example, REINFORCE with the batch's mean as its baseline::

        def centred(batch):
            scores, real = batch.rewards, batch.has_response
            return (scores - rlhfjax.masked_mean(scores, real, axis_name=batch.axis_name))[:, None] * batch.mask

        reinforce = make_online(policy, optax.adam(1e-5), OnlineConfig(no_reference=True), advantages=centred)
    """
    require(not (config.no_reference and reference), "--reference and --no-reference exclude each other.")
    for name in ("loss", "advantages"):
        source = getattr(config, name, None)
        require(callable(source) or not names_function(source), f"Give `{name}` the function itself, not {source!r}.")
    passes = Passes(policy, config, reference, values, axis_name)
    optimizer = values.with_faster_head(optimizer) if values else optimizer
    learner = Learner(passes, Epochs(passes, optimizer), advantages, keep_score_moments)
    jitted_step, own_loop = jax.jit(learner.train_step, donate_argnums=0), OwnLoop(passes)

    def train_step(state: Any, frozen: Frozen, rollout: Rollout, scores: Any, *measured: Any) -> tuple[Any, Metrics]:
        return jitted_step(state, frozen, rollout, jnp.asarray(scores, jnp.float32), *measured)

    return OnlineAlgorithm(
        init=learner.init,
        rollout=Prepared(partial(rollout_arguments, config.responses_per_prompt), jax.jit(own_loop.rollout)),
        train_step=train_step,
        axis_name=axis_name,
        extend=Prepared(partial(extend_arguments, policy.vocab_size), jax.jit(own_loop.extend)),
        score=jax.jit(own_loop.score),
        logprobs=jax.jit(passes.logprobs),
        reference_pass=jax.jit(learner.reference_pass),
    )
