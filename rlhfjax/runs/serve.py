"""`rlhfjax serve`: a model or a run behind the endpoint and the sampler that train agents."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rlhfjax.core.sections import section
from rlhfjax.errors import require, require_positive
from rlhfjax.recipes.defaults import EPISODE_TOKENS, response_tokens
from rlhfjax.reports.console import say
from rlhfjax.runs.generate import GenerateSettings, Generator
from rlhfjax.sampling import Sampling, check_fits
from rlhfjax.tasks.options import AGENT_PROMPT_TOKENS

KEY_VARIABLE = "RLHFJAX_API_KEY"
SHORTEST_KEY = 16


@dataclass(frozen=True, kw_only=True)
class ServeSettings(GenerateSettings):
    """Serve a model or a run through OpenAI's chat completions. A request may give its own sampling settings."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, in the variable RLHFJAX_API_KEY."""
    port: int = 8000
    """0 takes any that is free."""
    max_prompt_tokens: int | None = None
    """A longer prompt is refused. By default 4,096, or more if the run had more, within the model's context."""
    max_new_tokens: int | None = None
    """The most tokens in a reply. By default the run's, or else 2,048, within the model's context."""
    batch_size: int = 8
    """The replies that are sampled at once. Others wait."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_prompt_tokens")


def serve(settings: ServeSettings) -> None:
    """Until it is interrupted."""
    from rlhfjax.tasks.agents.chats import ChatCodec  # these need an extra
    from rlhfjax.tasks.agents.client import Limits
    from rlhfjax.tasks.agents.server import LOOPBACK_NAMES, Endpoint
    from rlhfjax.tasks.agents.service import Service

    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    require(
        key or settings.host in LOOPBACK_NAMES,
        f"--host {settings.host} is open to other machines, so set a key in {KEY_VARIABLE}.",
    )
    require(not key or len(key) >= SHORTEST_KEY, f"{KEY_VARIABLE} must have {SHORTEST_KEY} characters or more.")
    generator = Generator(settings)
    s, model, positions = generator.settings, generator.model, generator.model.network.max_positions
    assert isinstance(s, ServeSettings)
    # A run's limit was on the start of a sequence. Here every request is one, with all of its turns.
    recorded = (s.max_prompt_tokens or 0) + (generator.trained_tokens or 0)
    longest = response_tokens(settings, positions, positions // 2, generator.trained_tokens or EPISODE_TOKENS)
    width = settings.max_prompt_tokens or max(min(max(AGENT_PROMPT_TOKENS, recorded), positions - longest), 1)
    sampling = section(s, Sampling, max_new_tokens=longest)
    check_fits(model.network, sampling, width)
    codec, limits = ChatCodec(model, generator.renderer, width), Limits(width, longest, longest, s.stop or ())
    with closing(Endpoint(Path(s.model).name, s.host, s.port)) as endpoint:
        service = Service(model.network, generator.params, sampling, codec, limits, s.batch_size, endpoint.bell)
        endpoint.admit(key, service.inbox)
        say(f"Serving {s.model} at {endpoint.base_url}, for prompts of {width:,} tokens and replies of {longest:,}.")
        service.run()
