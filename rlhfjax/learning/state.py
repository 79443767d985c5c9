"""All that training changes is one pytree; all that it never changes is another."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlhfjax.core.protocols import Params
from rlhfjax.learning.moments import Moments
from rlhfjax.models.lora import overlay
from rlhfjax.sampling.slots import Weights

SAMPLING_STREAM, SHUFFLING_STREAM = range(2)
Metrics = dict[str, jax.Array]
_OUR_METRICS = """
step step_seconds learning_rate bucket tokens trained_tokens loss grad_norm skipped updates policy_loss value_loss
value_clipfrac explained_variance approx_kl ratio ratio_error start_ratio_error importance_weight reward reward_std
start_approx_kl failed masked_share sampler_approx_kl sampler_ratio_error staleness restarted reward_seconds
learner_wait_seconds sampler_wait_seconds calls sequences continued equal_groups
group_reward_std reward_truncated unfiltered_reward sampling_rounds kl kl_stderr kl_exact kl_coef token_kl entropy
logprob ref_logprob response_length ended accuracy chosen_reward rejected_reward margin sft_loss unscored turns
tool_calls tool_errors tool_timeouts tool_seconds observations_cut out_of_turns out_of_tokens
router_aux_loss router_disagreement expert_load_max experts_unused
sampling_seconds scoring_seconds update_seconds tokens_per_second peak_device_bytes new_objective
"""


def named_apart(metrics: Metrics) -> Metrics:
    """The metrics of a user's loss. One that has the name of one of ours is logged as loss/NAME."""
    return {f"loss/{name}" if name in _OUR_METRICS.split() else name: x for name, x in metrics.items()}


class TrainState(struct.PyTreeNode):
    """`train_step` takes over this state's memory: use only the state that it returns."""

    params: Params
    """The trained weights: the model's under "model", and PPO's under "value_head" and "critic"."""
    opt_state: optax.OptState
    key: jax.Array
    """Raw key data. It never changes: each use folds in the step."""
    step: jax.Array
    updates: jax.Array
    """Optimiser updates applied, which is where a schedule stands."""


class OnlineState(TrainState):
    kl_coef: jax.Array
    score_moments: Moments | None = None


PPOState = OnlineState


class Frozen(struct.PyTreeNode):
    reference: Params = None
    """The model's trained weights as they started, or another model's; None if the algorithm needs none."""
    base: Params = None
    """With LoRA, the weights under the adapter. Policy and reference share them."""
    critic_base: Params = None
    """With LoRA, the weights under a separate critic's adapter."""

    def under(self, trained: Params) -> Params:
        """The whole model's weights, given its trained ones."""
        return overlay(self.base, trained)


def sampling_weights(state: OnlineState, frozen: Frozen) -> Weights:
    """With the value head, if it reads the policy's hidden states."""
    head = None if "critic" in state.params else state.params.get("value_head")
    return Weights(frozen.under(state.params["model"]), head)


def raw_key(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key


def step_key(key: Any, step: Any, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, step), stream)


@jax.jit
def sampling_keys(key: Any, step: Any, *numbers: Any) -> jax.Array:
    """One for each row, from `numbers`, `[B]` each, that tell it from the step's other rows on all devices."""
    return jax.vmap(lambda *own: reduce(jax.random.fold_in, own, step_key(key, step, SAMPLING_STREAM)))(*numbers)


def initial_fields(key: jax.Array, params: Params, optimizer: optax.GradientTransformation) -> dict[str, Any]:
    """The fields of a new `TrainState`, in memory of their own, since the first step will donate it."""
    params = jax.tree.map(lambda x: jnp.array(x, jnp.promote_types(x.dtype, jnp.float32)), params)
    return {
        "params": params,
        "opt_state": jax.jit(optimizer.init)(params),
        "key": jnp.array(raw_key(key)),
        "step": jnp.zeros((), jnp.int32),
        "updates": jnp.zeros((), jnp.int32),
    }
