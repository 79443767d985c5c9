"""The flags that say what a policy is asked, who answers it, and how it is scored."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.prompts import ColumnsEncoder, KeepPrompt, PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.errors import require, require_positive
from rlhfjax.rewards.options import RewardOptions
from rlhfjax.tasks.stop_texts import StopOptions
from rlhfjax.tasks.tools import ToolSource

AGENT_PROMPT_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    tools: ToolSource | tuple[ToolSource, ...] | list[ToolSource] | None = None
    """A Python file whose public functions the model may call, or file.py:function. A turn with no call is the last."""
    environment: str | Callable[..., Any] | None = None
    """A class that answers the model's turns and may reward them, as file.py:Class or openenv:MODULE:CLASS. Each
    episode has an instance."""
    agent: str | Callable[..., Any] | None = None
    """A function(base_url, api_key, **columns), as file.py:name, that calls the model as it would OpenAI's. It returns
    a reward, or None to leave that to --reward."""
    max_calls: int = 100
    """The most replies that an agent may ask for in one episode. If it asks for more, it has no score."""
    max_turns: int = 8
    """The most turns of the model in an episode. --max-new-tokens limits the whole episode, observations included."""
    max_turn_tokens: int | None = None
    """The most tokens in one turn. A turn that is cut there is answered as it stands."""
    max_observation_tokens: int | None = None
    """Cut a tool's result, or a message of the environment, to this many tokens. By default it is read whole."""
    tool_timeout: float | None = 60.0
    """Seconds after which a call is ended. The model reads an error for a tool; a late step leaves no score, and so
    does an agent that is silent for as long."""

    def __post_init__(self) -> None:
        require_positive(self, "max_calls", "max_turns", "max_turn_tokens", "max_observation_tokens", "tool_timeout")
        require(
            self.has_episodes or not self.max_turn_tokens, "--max-turn-tokens needs --tools, --environment or --agent."
        )
        require(
            not (self.agent and self.has_toolbox), "An --agent runs its own tools. Leave out --tools and --environment."
        )

    @property
    def has_toolbox(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def has_episodes(self) -> bool:
        return self.has_toolbox or bool(self.agent)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(EpisodeOptions, StopOptions, RewardOptions, DataOptions):
    max_prompt_tokens: int | None = None
    """Cut longer prompts to this many tokens; none cuts no prompt. An agent's longer ones are refused, by default
    above 4,096 or half of the model's context."""
    keep_prompt: KeepPrompt = "auto"
    """Which end of a long prompt stays. auto keeps the start for T5 or a column named text, and otherwise the end."""

    def __post_init__(self) -> None:
        EpisodeOptions.__post_init__(self)
        StopOptions.__post_init__(self)
        RewardOptions.__post_init__(self)
        require_positive(self, "max_prompt_tokens")

    @property
    def prompt_limit(self) -> int:
        return self.max_prompt_tokens or sys.maxsize

    def prompt_encoder(self, tokenizer: Any, renderer: Renderer, tool_schemas: list[Any]) -> PromptEncoder:
        if self.agent:
            return ColumnsEncoder(tokenizer, renderer, self.prompt_limit)
        options = {"tools": tool_schemas} if tool_schemas else {}
        return PromptEncoder(tokenizer, renderer, self.prompt_limit, self.keep_prompt, options)


def with_agents_limit(options: Any, positions: int) -> Any:
    """An agent's prompts are not known ahead, so the cache needs a limit on them."""
    if not options.agent or options.max_prompt_tokens:
        return options
    room = positions - (getattr(options, "max_new_tokens", None) or 0)
    return dataclasses.replace(options, max_prompt_tokens=max(min(AGENT_PROMPT_TOKENS, positions // 2, room), 1))
