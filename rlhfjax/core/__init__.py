"""Arrays in, arrays out: masks, sampling, logprobs, KL, advantages and losses."""

from rlhfjax.core.advantages import gae, token_rewards
from rlhfjax.core.groups import group_advantages, leave_one_out_advantages
from rlhfjax.core.kl import adapt_kl_coef, kl_abs, kl_exact, kl_k1, kl_k2, kl_k3, token_entropy
from rlhfjax.core.kto import kto_loss, kto_reference_point
from rlhfjax.core.masks import masked_mean, masked_whiten
from rlhfjax.core.pairs import bradley_terry_loss, dpo_loss
from rlhfjax.core.ppo import ppo_policy_loss, ppo_value_loss
from rlhfjax.core.sampling import allowed_tokens, sample_tokens, token_logprobs

__all__ = [
    "adapt_kl_coef",
    "allowed_tokens",
    "bradley_terry_loss",
    "dpo_loss",
    "gae",
    "group_advantages",
    "kl_abs",
    "kl_exact",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "kto_loss",
    "kto_reference_point",
    "leave_one_out_advantages",
    "masked_mean",
    "masked_whiten",
    "ppo_policy_loss",
    "ppo_value_loss",
    "sample_tokens",
    "token_entropy",
    "token_logprobs",
    "token_rewards",
]
