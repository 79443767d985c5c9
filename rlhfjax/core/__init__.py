"""Arrays in, arrays out: masks, sampling, logprobs, KL, advantages and losses."""

from rlhfjax.core.advantages import gae, soft_length_penalty, token_rewards
from rlhfjax.core.aggregation import aggregate_loss
from rlhfjax.core.corrections import masked_importance_weights, score_centering, truncated_importance_weights
from rlhfjax.core.groups import group_advantages, leave_one_out_advantages
from rlhfjax.core.kl import adapt_kl_coef, kl_abs, kl_exact, kl_k1, kl_k2, kl_k3, token_entropy
from rlhfjax.core.kto import kto_loss, kto_reference_point
from rlhfjax.core.masks import masked_mean, masked_whiten
from rlhfjax.core.pairs import bradley_terry_loss, dpo_loss, ipo_loss, odds_ratio_loss, simpo_loss
from rlhfjax.core.policy_losses import cispo_loss, gspo_loss, ppo_policy_loss, sapo_loss
from rlhfjax.core.sampling import allowed_tokens, sample_tokens, token_logprobs
from rlhfjax.core.values import ppo_value_loss

__all__ = [
    "adapt_kl_coef",
    "aggregate_loss",
    "allowed_tokens",
    "bradley_terry_loss",
    "cispo_loss",
    "dpo_loss",
    "gae",
    "group_advantages",
    "gspo_loss",
    "ipo_loss",
    "kl_abs",
    "kl_exact",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "kto_loss",
    "kto_reference_point",
    "leave_one_out_advantages",
    "masked_importance_weights",
    "masked_mean",
    "masked_whiten",
    "odds_ratio_loss",
    "ppo_policy_loss",
    "ppo_value_loss",
    "sample_tokens",
    "sapo_loss",
    "score_centering",
    "simpo_loss",
    "soft_length_penalty",
    "token_entropy",
    "token_logprobs",
    "token_rewards",
    "truncated_importance_weights",
]
