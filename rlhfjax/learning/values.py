"""The value function: a linear head on the policy's hidden states, or on those of a separate critic."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax

from rlhfjax.core.protocols import Classifier, Params, Policy
from rlhfjax.errors import require


@dataclass(frozen=True, kw_only=True)
class ValueFunction:
    """Gives `make_online` values for its advantages, and trains them on the returns."""

    critic: Policy | Classifier | None = None
    """A network of its own. With None, the head reads the policy's hidden states."""
    clip: float | None = 0.2
    """See `ppo_value_loss`."""
    coef: float = 0.1
    """The coefficient of the value loss."""
    rate_multiple: float | None = None
    """The head's learning rate, as a multiple of the other weights'."""

    def __post_init__(self) -> None:
        require(
            self.critic is None or self.critic.hidden is not None,
            "A critic must value a response before it is finished. This classifier reads the whole text at once: "
            "use a decoder, such as a reward model trained from the policy.",
        )

    def initial_params(self, policy: Policy, critic: Params) -> Params:
        """The head starts at 0, unless the critic's weights hold a reward model's head."""
        require(
            (critic is None) == (self.critic is None), "Give `init` a critic's weights if, and only if, it has one."
        )
        width: Any = (self.critic or policy).hidden_size
        head = {"kernel": jnp.zeros(width, jnp.float32), "bias": jnp.zeros((), jnp.float32)}
        if critic is None:
            return {"value_head": head}
        if isinstance(self.critic, Classifier) and "score" in critic:
            labels = critic["score"]["kernel"].shape[1]
            require(labels == 1, f"A critic starts from a classifier with one label, not {labels}.")
            head["kernel"] = critic["score"]["kernel"][:, 0]
            critic = {name: weights for name, weights in critic.items() if name != "score"}
        return {"value_head": head, "critic": critic}

    def with_faster_head(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        """At the policy's rate a new head lags the rising reward, and GAE then favours ending early."""
        if self.rate_multiple is None:
            return optimizer
        faster = optax.masked(optax.scale(self.rate_multiple), lambda params: {x: x == "value_head" for x in params})
        return optax.chain(optimizer, faster)
