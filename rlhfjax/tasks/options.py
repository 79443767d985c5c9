"""The flags that say what a policy is asked, who answers it, and how it is scored."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.prompts import KeepPrompt, PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.errors import require, require_positive
from rlhfjax.rewards.options import RewardOptions
from rlhfjax.tasks.tools import ToolSource


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    tools: ToolSource | tuple[ToolSource, ...] | list[ToolSource] | None = None
    """A Python file whose public functions the model may call, or file.py:function. A turn with no call is the last."""
    environment: str | Callable[..., Any] | None = None
    """A class that answers the model's turns and may reward them, as file.py:Class. Each episode has an instance."""
    max_turns: int = 8
    """The most turns of the model in an episode. --max-new-tokens limits the whole episode, observations included."""
    max_turn_tokens: int | None = None
    """The most tokens in one turn. A turn that is cut there is answered as it stands."""
    max_observation_tokens: int | None = None
    """Cut a tool's result, or a message of the environment, to this many tokens. By default it is read whole."""
    tool_timeout: float | None = 60.0
    """Seconds after which a call is ended. The model reads an error for a tool; a late step leaves no score."""

    def __post_init__(self) -> None:
        require_positive(self, "max_turns", "max_turn_tokens", "max_observation_tokens", "tool_timeout")
        require(self.has_episodes or not self.max_turn_tokens, "--max-turn-tokens needs --tools or --environment.")

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(EpisodeOptions, RewardOptions, DataOptions):
    max_prompt_tokens: int | None = None
    """Cut longer prompts to this many tokens; none cuts no prompt."""
    keep_prompt: KeepPrompt = "auto"
    """Which end of a long prompt stays. auto keeps the start for T5 or a column named text, and otherwise the end."""

    def __post_init__(self) -> None:
        EpisodeOptions.__post_init__(self)
        RewardOptions.__post_init__(self)
        require_positive(self, "max_prompt_tokens")

    @property
    def prompt_limit(self) -> int:
        return self.max_prompt_tokens or sys.maxsize

    def prompt_encoder(self, tokenizer: Any, renderer: Renderer, tool_schemas: list[Any]) -> PromptEncoder:
        options = {"tools": tool_schemas} if tool_schemas else {}
        return PromptEncoder(tokenizer, renderer, self.prompt_limit, self.keep_prompt, options)
