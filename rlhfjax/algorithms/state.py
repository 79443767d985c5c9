"""All that training changes is one pytree; all that it never changes is another."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlhfjax.models.lora import overlay
from rlhfjax.models.policy import Params

Metrics = dict[str, jax.Array]


class TrainState(struct.PyTreeNode):
    """`train_step` takes over this state's memory: use only the state that it returns."""

    params: Params
    """The trained weights: the model's under "model", and PPO's value head under "value_head"."""
    opt_state: optax.OptState
    key: jax.Array
    """Raw key data. It never changes: each use folds in the step."""
    step: jax.Array
    updates: jax.Array
    """Optimiser updates applied, which is where a schedule stands."""


class Frozen(struct.PyTreeNode):
    reference: Params = None
    """The model's trained weights as they started, if the algorithm needs them."""
    base: Params = None
    """With LoRA, the weights under the adapter. Policy and reference share them."""

    def under(self, trained: Params) -> Params:
        """The whole model's weights, given its trained ones."""
        return overlay(self.base, trained)


def initial_fields(key: jax.Array, params: Params, optimizer: optax.GradientTransformation) -> dict[str, Any]:
    """The fields of a new `TrainState`, in memory of their own, since the first step will donate it."""
    key = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    params = jax.tree.map(lambda x: jnp.array(x, jnp.promote_types(x.dtype, jnp.float32)), params)
    return {
        "params": params,
        "opt_state": jax.jit(optimizer.init)(params),
        "key": jnp.array(key),
        "step": jnp.zeros((), jnp.int32),
        "updates": jnp.zeros((), jnp.int32),
    }
