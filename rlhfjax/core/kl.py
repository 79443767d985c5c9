"""KL(policy || reference) per token: estimates from sampled tokens, the exact sum, and the coefficient's controller."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlhfjax.core._inputs import as_float, as_mask, assert_scalars, masked_inputs
from rlhfjax.core.sampling import entropy_of, log_partition, policy_logits


def _logratios(logprobs: ArrayLike, ref_logprobs: ArrayLike, mask: ArrayLike | None) -> jax.Array:
    _, logprobs, ref_logprobs = masked_inputs(mask, logprobs=logprobs, ref_logprobs=ref_logprobs)
    return logprobs - ref_logprobs


@jax.jit
def kl_k1(logprobs: ArrayLike, ref_logprobs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """The log-ratio: unbiased, and negative for some tokens. As a reward penalty it optimises reward minus KL.

        k1 = log pi - log ref

    All arguments and the result are `[...]`; the result is 0 under the mask.

    >>> kl_k1(jnp.array([-1.0, -3.0]), jnp.array([-2.0, -2.0])).tolist()
    [1.0, -1.0]
    """
    return _logratios(logprobs, ref_logprobs, mask)


@jax.jit
def kl_k2(logprobs: ArrayLike, ref_logprobs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Half the squared log-ratio: biased, never negative.

        k2 = (log pi - log ref)^2 / 2

    All arguments and the result are `[...]`; the result is 0 under the mask.

    >>> kl_k2(jnp.array([-1.0, -4.0]), jnp.array([-2.0, -2.0])).tolist()
    [0.5, 2.0]
    """
    return _logratios(logprobs, ref_logprobs, mask) ** 2 / 2


@jax.jit
def kl_k3(logprobs: ArrayLike, ref_logprobs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Unbiased where the policy covers the reference, and never negative. As a reward penalty it moves the optimum.

        k3 = exp(x) - 1 - x,    x = log ref - log pi

    All arguments and the result are `[...]`; the result is 0 under the mask.

    >>> round(float(kl_k3(jnp.array(-2.0), jnp.array(-1.0))), 3)
    0.718
    """
    x = -_logratios(logprobs, ref_logprobs, mask)
    # Near 0 even expm1(x) - x cancels; there the series is exact to rounding.
    near_zero = jnp.abs(x) < jnp.finfo(x.dtype).eps ** 0.2
    series = x**2 / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))
    return jnp.where(near_zero, series, jnp.expm1(x) - x)


@jax.jit
def kl_abs(logprobs: ArrayLike, ref_logprobs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """The size of the log-ratio: biased upwards, never negative.

        abs = |log pi - log ref|

    All arguments and the result are `[...]`; the result is 0 under the mask.

    >>> kl_abs(jnp.array([-1.0, -3.0]), jnp.array([-2.0, -2.0])).tolist()
    [1.0, 1.0]
    """
    return jnp.abs(_logratios(logprobs, ref_logprobs, mask))


@jax.jit
def kl_exact(
    logits: ArrayLike,
    ref_logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    allowed: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The KL between the two next-token distributions, with no sampling noise.

        kl = sum_v pi(v) (log pi(v) - log ref(v))

    Args:
        logits: `[..., V]`.
        ref_logits: `[..., V]`.
        temperature: applies to both.
        allowed: `[..., V]`, the policy's allowed tokens. The reference is never truncated.
        mask: `[...]`, true at real tokens.

    Returns:
        `[...]`, with 0 under the mask.

    >>> pi, ref = jnp.log(jnp.array([0.99, 0.01])), jnp.log(jnp.array([0.5, 0.5]))
    >>> round(float(kl_exact(pi, ref, allowed=jnp.array([False, True]))), 3)
    0.693
    """
    logits, ref_logits = jnp.asarray(logits), jnp.asarray(ref_logits)
    chex.assert_equal_shape([logits, ref_logits])
    logprobs = _normalised(policy_logits(logits, temperature, allowed, mask))
    ref_logprobs = _normalised(policy_logits(ref_logits, temperature, None, mask))
    return _expectation(logprobs, logprobs - ref_logprobs)


@jax.jit
def token_entropy(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    allowed: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The entropy of the next-token distribution, in nats.

        entropy = -sum_v pi(v) log pi(v)

    Arguments are those of `kl_exact`: `[..., V]` in, `[...]` out, with 0 under the mask.

    >>> round(float(token_entropy(jnp.zeros(2))), 3)
    0.693
    """
    entropy = entropy_of(policy_logits(logits, temperature, allowed, mask))
    return jnp.where(as_mask(mask, entropy.shape), entropy, 0)


def _normalised(logits: jax.Array) -> jax.Array:
    return logits - log_partition(logits)[..., None]


def _expectation(logprobs: jax.Array, x: jax.Array) -> jax.Array:
    probs = jnp.exp(logprobs)
    return (probs * jnp.where(probs == 0, 0, x)).sum(-1)


@jax.jit
def adapt_kl_coef(
    kl_coef: ArrayLike, kl: ArrayLike, *, target: ArrayLike, horizon: ArrayLike, batch_size: ArrayLike
) -> jax.Array:
    """The proportional controller of Ziegler et al. (2019), which steers the KL of a response towards `target`.

        kl_coef * (1 + clip(kl / target - 1, -0.2, 0.2) * batch_size / horizon)

    All arguments and the result are scalars. `horizon` counts rows, as `batch_size` does.

    >>> round(float(adapt_kl_coef(0.2, 12.0, target=6.0, horizon=1000, batch_size=100)), 3)
    0.204
    """
    assert_scalars(kl_coef=kl_coef, kl=kl, target=target, horizon=horizon, batch_size=batch_size)
    error = jnp.clip(as_float(kl) / target - 1, -0.2, 0.2)
    return as_float(kl_coef) * (1 + error * batch_size / horizon)
