"""The exact bias and variance of a whole recipe's gradient, from every group that a tiny policy could sample."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.core import corrections
from rlhfjax.core.aggregation import Aggregation, aggregate_loss
from rlhfjax.core.groups import apply_group_advantages
from rlhfjax.core.kl import token_entropy
from rlhfjax.core.loss_functions import LossFunction, PolicyBatch, apply_loss, policy_loss_function, usual_aggregation
from rlhfjax.errors import require
from rlhfjax.testing.oracle import Language, relative_distance

MOST_ORDERED_GROUPS, MOST_GROUPS, GROUPS_AT_ONCE = 100_000, 1_000_000, 25_000


@dataclass(frozen=True)
class PolicyGradientAudit:
    """The gradient is minus that of one group's loss, by the policy's logits. The truth is the expected reward's."""

    gradient_bias: float
    """The distance of the expected gradient from the true one, over the true one's norm."""
    direction_bias: float
    """Their distance after scaling both to norm 1. An optimiser's rate cannot make up for this part."""
    gradient_variance: float
    """Of one group's gradient, summed over the weights."""
    relative_variance: float
    """The variance over the expected gradient's squared norm, which does not depend on the loss's scale."""
    true_gradient: np.ndarray = field(repr=False)
    """`[prefixes, V]`, as are the three arrays below."""
    expected_gradient: np.ndarray = field(repr=False)
    logits: np.ndarray = field(repr=False)
    sampler_logits: np.ndarray = field(repr=False)
    prefixes: list[tuple[int, ...]] = field(repr=False)
    """The tokens before each row of those tables. Token 0 is EOS."""
    rewards: dict[tuple[int, ...], float] = field(repr=False)
    """By sequence."""


def audit_policy_gradient(
    loss: str | LossFunction = "ppo",
    advantages: str | Callable[..., Any] = "normalized",
    group_size: int = 4,
    aggregation: Aggregation | None = None,
    staleness: float = 0.0,
    *,
    importance_cap: float | None = None,
    ratio_mask: tuple[float, float] | None = None,
    score_centering: bool = False,
    columns: Mapping[str, float] | None = None,
    vocab_size: int = 3,
    length: int = 3,
    seed: int = 0,
    **loss_settings: Any,
) -> PolicyGradientAudit:
    """Audits a recipe as `rlhfjax grpo` would train it, on batches of one group. Nothing is sampled; all is float64.

    The policy is a table of standard normal logits, and is its own reference. Each sequence has a standard normal
    reward.

    Args:
        loss: a name or a function of a batch, as `--loss` takes.
        advantages: a name or a function(scores, *, mask), as `--advantages` takes.
        group_size: the responses in a group.
        aggregation: as `--loss-aggregation`. "constant" divides by `length`.
        staleness: the scale of normal noise between the sampler's logits and the policy's. 0 is on-policy.
        importance_cap: as `--importance-cap`.
        ratio_mask: as `--ratio-mask`.
        score_centering: as `--score-centering`, with the expectation over the whole vocabulary.
        columns: the one prompt's values, for a loss that reads `batch.columns`.
        vocab_size: the kinds of token, EOS among them.
        length: the most tokens in a sequence.
        seed: chooses the policy, the sampler and the rewards.
        **loss_settings: for a named loss, `clip`, `clip_high`, `dual_clip` or `sapo_temperatures`.

    Example::

        audit_policy_gradient(advantages="rloo", aggregation="constant").direction_bias  # 0
    """
    require(group_size >= 1 and staleness >= 0, "group_size must be at least 1, and staleness at least 0.")
    language, random = Language(vocab_size, length), np.random.default_rng(seed)
    logits, noise = random.normal(size=(2, *language.shape))
    rewards, sampler_logits = random.normal(size=len(language.mask)), logits + staleness * noise
    function, how = policy_loss_function(loss, **loss_settings), aggregation or usual_aggregation(loss)
    correction = corrections.Correction(importance_cap, ratio_mask, score_centering)

    def gradient(members: jax.Array) -> jax.Array:
        mask, old = jnp.asarray(language.mask)[members], language.logprobs(sampler_logits)[members]
        scores = jnp.asarray(rewards)[members][None]
        per_token = apply_group_advantages(advantages, scores, jnp.ones(scores.shape, bool)).T * mask

        def group_loss(trained: jax.Array) -> jax.Array:
            new, reference = (language.logprobs(table)[members] for table in (trained, logits))
            entropy = token_entropy(language.at_prefixes(trained)[members])
            given = {name: jnp.full(len(members), value) for name, value in (columns or {}).items()}
            batch = PolicyBatch(
                new, reference if correction.is_wanted else old, reference, per_token, mask, entropy, given
            )
            losses, _ = apply_loss(function, batch)
            if correction.is_wanted:
                losses *= corrections.masked_importance_weights(reference, old, **correction.bounds)
            if score_centering:
                both = (language.at_prefixes(jax.nn.log_softmax(x))[members] for x in (trained, sampler_logits))
                losses += per_token * corrections.score_centering(*both, **correction.bounds, mask=mask)
            return aggregate_loss(losses, mask, aggregation=how, max_length=length)[0]

        return -jax.grad(group_loss)(logits)

    with jax.enable_x64():
        groups, orderings = _every_group(len(rewards), group_size)
        gradients_of = jax.jit(lambda groups: jax.lax.map(gradient, groups, batch_size=GROUPS_AT_ONCE))
        gradients = np.asarray(gradients_of(groups))
        require(
            (orderings == 1).all() or np.allclose(gradients, gradients_of(random.permuted(groups, axis=1))),
            "These advantages depend on the order of a group, and there are too many orders to list. Lower group_size.",
        )
        chances = orderings * np.asarray(language.probabilities(sampler_logits))[groups].prod(-1)
        truth = np.asarray(jax.grad(lambda table: language.probabilities(table) @ rewards)(logits))
    expected = np.tensordot(chances, gradients, 1)
    variance, norm = chances @ ((gradients - expected) ** 2).sum((1, 2)), np.linalg.norm(expected)
    sequences = (tuple(tokens[real].tolist()) for tokens, real in zip(language.tokens, language.mask, strict=True))
    return PolicyGradientAudit(
        gradient_bias=relative_distance(expected, truth),
        direction_bias=relative_distance(expected / (norm or 1), truth / np.linalg.norm(truth)),
        gradient_variance=float(variance),
        relative_variance=float(variance / norm**2) if norm else math.inf,
        true_gradient=truth,
        expected_gradient=expected,
        logits=logits,
        sampler_logits=sampler_logits,
        prefixes=language.prefixes,
        rewards=dict(zip(sequences, rewards.tolist(), strict=True)),
    )


def _every_group(sequences: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """`[groups, size]`, and how many ordered groups each stands for. Where those are many, one order stands for all."""
    if sequences**size <= MOST_ORDERED_GROUPS:
        return np.array(list(product(range(sequences), repeat=size))), np.ones(sequences**size)
    count = math.comb(sequences + size - 1, size)
    require(count <= MOST_GROUPS, f"That makes {count:,} groups. Lower group_size, vocab_size or length.")
    groups = np.array(list(combinations_with_replacement(range(sequences), size)))
    # In a sorted group, the k-th copy of a sequence divides the number of orders by k.
    copy_numbers = np.tril(groups[:, :, None] == groups[:, None, :]).sum(-1)
    return groups, np.prod(np.arange(1, size + 1) / copy_numbers, -1).round()
