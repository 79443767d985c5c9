"""The lengths of a run's real rows, read as the run would read them."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from rlhfjax.core.sections import section
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import Table, prepare
from rlhfjax.hub.source import Source
from rlhfjax.recipes import RECIPES
from rlhfjax.recipes.defaults import RESPONSE_TOKENS, response_tokens, uses_chat
from rlhfjax.recipes.offline import OfflineRecipe
from rlhfjax.recipes.online import OnlineSettings
from rlhfjax.reports.console import complain, say
from rlhfjax.tasks.episodes import Toolbox
from rlhfjax.tasks.options import with_agents_limit


class Lengths(NamedTuple):
    """Of an online run's prompts, or of an offline run's sequences, after any truncation."""

    rows: int
    mean_tokens: float
    longest_tokens: int
    table_bytes: int

    def at_longest(self, settings: Any) -> Any:
        """What an environment adds to a prompt is not known, so there the limit stands."""
        limit = getattr(settings, "environment", None) and settings.max_prompt_tokens
        return with_width(settings, limit or self.longest_tokens)

    def at_mean(self, settings: Any) -> Any:
        return with_width(settings, math.ceil(self.mean_tokens))


def with_width(settings: Any, tokens: int) -> Any:
    """For prompts, or offline for sequences, of that many tokens."""
    if isinstance(settings, OnlineSettings):
        return dataclasses.replace(settings, max_prompt_tokens=tokens)
    return dataclasses.replace(settings, max_length=max(tokens, 2))


def model_positions(name: Any) -> int:
    source = Source(name)
    return int(source.architecture.config(source.config).max_positions)


def with_usual_lengths(s: Any) -> Any:
    """Where neither a flag nor the data gives them."""
    positions = model_positions(s.model)
    if not isinstance(s, OnlineSettings):
        return with_width(s, s.max_length or min(2 * RESPONSE_TOKENS, positions))
    s = with_agents_limit(s, positions)
    prompt = s.max_prompt_tokens or min(RESPONSE_TOKENS, positions // 2, max(positions - (s.max_new_tokens or 0), 1))
    return dataclasses.replace(s, max_prompt_tokens=prompt, max_new_tokens=response_tokens(s, positions, prompt))


def token_counts(table: Table) -> np.ndarray:
    """Of each prompt, or offline of each sequence."""
    if "source" in table.rows.column_names:
        return table.column("length")
    tokens = table.rows.data.column("tokens")
    return pc.list_value_length(pc.list_flatten(tokens) if "trained" in table.rows.column_names else tokens).to_numpy()


def read_lengths(s: Any) -> Lengths:
    source = Source(s.model)
    tokenizer, recipe = source.tokenizer(), RECIPES[s.command]
    s = dataclasses.replace(s, chat=uses_chat(s, tokenizer, source.eos_tokens(tokenizer)))
    renderer = Renderer.for_data(tokenizer, s)
    if isinstance(s, OnlineSettings):
        s = with_agents_limit(s, model_positions(s.model))
        encoder = s.prompt_encoder(tokenizer, renderer, Toolbox(s, complain).schemas if s.has_toolbox else [])
    else:
        assert isinstance(recipe, OfflineRecipe)
        limit = s.longest_sequence(model_positions(s.model))
        encoder = recipe.encoder(s, tokenizer, renderer, limit)
    table = prepare(s.data, encoder, section(s, DataOptions))
    say(table.summary)
    lengths = token_counts(table)
    return Lengths(len(table), float(lengths.mean()), int(lengths.max()), table.rows.data.nbytes)
