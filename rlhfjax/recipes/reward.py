"""`rlhfjax reward`."""

from dataclasses import dataclass
from typing import ClassVar

from rlhfjax.algorithms import RewardConfig, make_reward
from rlhfjax.data.tokenizing.reward_text import RewardText, check_reward_text
from rlhfjax.data.tokenizing.scored_pairs import ScoredPairEncoder
from rlhfjax.recipes.loading import network_of
from rlhfjax.recipes.offline import OfflineRecipe, OfflineSettings


@dataclass(frozen=True, kw_only=True)
class RewardSettings(RewardConfig, OfflineSettings):
    """Train a reward model on preference pairs."""

    command: ClassVar[str] = "reward"
    usual_rate: ClassVar[float] = 2e-5

    reward_text: RewardText | None = None
    """The form of text that the model learns to read, which its export records. By default, chat for conversations
    and joined for plain text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_reward_text(self.reward_text)


RECIPE = OfflineRecipe(
    settings=RewardSettings,
    load=lambda s, loader: {"model": loader.classifier(s.model, s.storage)},
    encoder=lambda s, tokenizer, renderer, limit: ScoredPairEncoder(tokenizer, renderer, limit, s and s.reward_text),
    algorithm=lambda s, models, optimizer, axis_name: make_reward(network_of(models, "model"), optimizer, s, axis_name),
    has_pairs=True,
    headline=("loss", "accuracy"),
)
