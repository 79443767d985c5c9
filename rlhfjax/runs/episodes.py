"""Plays a batch of episodes. The devices decode the rows that can go on, while the host answers those that wait."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from rlhfjax import event_loop
from rlhfjax.algorithms.sampler import Sampler, Snapshot
from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.observations import MOST_CHARACTERS_PER_TOKEN, ObservationEncoder
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import markers
from rlhfjax.data.tokenizing.tool_calls import CallParser, Turn
from rlhfjax.generation import Prompts, Responses
from rlhfjax.generation.turns import Given
from rlhfjax.hub import Pretrained
from rlhfjax.parallel import to_host
from rlhfjax.parallel.hosts import all_gather_hosts, fail_together
from rlhfjax.rewards.episodes import Episode, Observation, World
from rlhfjax.runs.text import continuation, end_markers

GRACE_SECONDS = 0.005
"""A tool that answers within this lets its row go on at once."""
HOSTS_WAIT_SECONDS = 0.05
"""All hosts run the token loop together, so one whose rows all wait must not keep the others for long."""


@dataclass
class Row:
    """One episode, as the host sees it."""

    episode: Episode
    source: PromptSource
    prompt: list[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Where each of the model's turns starts and ends in `tokens`."""
    turn_start: int = 0
    messages: Messages = field(default_factory=list)
    """All that follows the prompt."""
    before_call: str | None = None
    """If the latest turn calls a tool, or tries to: what it says apart from that."""

    @property
    def observed(self) -> int:
        return len(self.tokens) - sum(end - start for start, end in self.spans)

    @property
    def last_turn(self) -> tuple[list[int], list[int]]:
        """Its context, and its tokens."""
        start, end = self.spans[-1]
        return self.prompt + self.tokens[:start], self.tokens[start:end]


class Played(NamedTuple):
    rows: list[Row]
    """This host's."""
    tool_seconds: float
    """How long this host had nothing to decode, because every unfinished row was waiting."""


class Player:
    def __init__(self, world: World, model: Pretrained[Any], renderer: Renderer, keeps_tags: bool) -> None:
        self._options, tokenizer = world.options, model.tokenizer
        self._tokenizer, self._hidden = tokenizer, end_markers(model) if keeps_tags else markers(tokenizer)
        limit = world.options.max_observation_tokens
        self._observations = ObservationEncoder(tokenizer, renderer, model.network.eos_tokens, limit)
        self._parser = CallParser(tokenizer, renderer, world.schemas) if world.schemas else None
        if world.schemas:
            self._observations.check("tool", {"tools": world.schemas})

    def opened(self, tokens: list[int], source: PromptSource, opening: str) -> tuple[list[int], PromptSource]:
        """A prompt with the text from an environment's `reset`. As in TRL, it is added to the last user message."""
        if source.content is None:
            return tokens + self._observations.of_text(opening), source
        last = max((i for i, m in enumerate(source.content) if m["role"] == "user"), default=len(source.content) - 1)
        messages = [m | {"content": m["content"] + opening * (i == last)} for i, m in enumerate(source.content)]
        ids = self._observations.of_prompt(source.content, last, opening, source.template_options)
        return ids, source._replace(content=messages)

    def play(self, sampler: Sampler, snapshot: Snapshot, prompts: Prompts, rows: list[Row]) -> tuple[Responses, Played]:
        decoding = sampler.begin(snapshot, (prompts, np.array([self._turn_end(row) for row in rows], np.int32)))
        width, finished, idle = decoding.responses.tokens.shape[-1], np.zeros(len(rows), bool), 0.0
        waiting: dict[int, Future[Observation]] = {}
        given = Given.nothing(finished, width)
        try:
            while not all_gather_hosts(finished).all():
                decoding, progress = sampler.advance(decoding, given)
                tokens, lengths, active = to_host(progress)
                with fail_together():
                    paused = [i for i in np.flatnonzero(~active & ~finished).tolist() if i not in waiting]
                    waiting |= {i: self._ask(rows[i], tokens[i, : lengths[i]].tolist()) for i in paused}
                    wait([waiting[i] for i in paused], GRACE_SECONDS)
                    idle += 0 if active.any() else _wait_for_one(waiting)
                    given = Given.nothing(finished, width)
                    for i in [i for i, future in waiting.items() if future.done()]:
                        ids = self._observe(rows[i], waiting.pop(i).result())
                        finished[i] = given.finished[i] = ids is None
                        if ids is not None:
                            given.tokens[i, : len(ids)], given.counts[i] = ids, len(ids)
                            given.turn_ends[i] = self._turn_end(rows[i])
        finally:
            for future in waiting.values():
                future.cancel()
        with fail_together():
            for finishing in [event_loop.start(row.episode.finish()) for row in rows]:
                finishing.result()
        responses = sampler.finish(decoding)
        is_cut = np.array([row.episode.counts["out_of_tokens"] > 0 or row.before_call is not None for row in rows])
        return responses.replace(ended=to_host(responses.ended) & ~is_cut), Played(rows, idle)

    def _turn_end(self, row: Row) -> int:
        return min(row.turn_start + (self._options.max_turn_tokens or row.limit), row.limit)

    def _ask(self, row: Row, tokens: list[int]) -> Future[Observation]:
        row.tokens = tokens
        row.spans.append((row.turn_start, len(tokens)))
        text = continuation(self._tokenizer, self._hidden, *row.last_turn)
        turn = self._parser.turn(text, *row.last_turn) if self._parser else Turn(text, text)
        row.messages.append(turn.message)
        row.before_call = turn.content if turn.calls else "" if turn.fault else None
        may_go_on = len(row.spans) < self._options.max_turns and len(tokens) + 1 < row.limit
        return event_loop.start(row.episode.answer(turn, may_go_on))

    def _observe(self, row: Row, observation: Observation) -> list[int] | None:
        """The tokens that the row reads next, or None if its episode is over."""
        counts = row.episode.counts
        if observation is None:
            return None
        if len(row.spans) == self._options.max_turns or observation == []:
            counts["out_of_turns" if len(row.spans) == self._options.max_turns else "out_of_tokens"] += 1
            return None
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        for message in messages:
            message["content"], is_cut = self._observations.shortened(message["content"])
            counts["observations_cut"] += is_cut
        if sum(len(m["content"]) for m in messages) > MOST_CHARACTERS_PER_TOKEN * row.limit:  # not worth encoding
            counts["out_of_tokens"] += 1
            return None
        if isinstance(observation, str) and row.source.content is None:
            ids = self._observations.of_text(messages[0]["content"])
        else:
            calls = len(row.messages[-1].get("tool_calls", ()))
            ids = self._observations.of_messages(messages, calls, row.tokens[-1], row.source.template_options)
        if len(row.tokens) + len(ids) >= row.limit:
            counts["out_of_tokens"] += 1
            return None
        row.messages += messages
        row.turn_start = len(row.tokens) + len(ids)
        return ids


def _wait_for_one(waiting: dict[int, Future[Observation]]) -> float:
    """And briefly for the others, which may then share its steps. Returns the seconds that it took."""
    began = time.perf_counter()
    wait(waiting.values(), None if jax.process_count() == 1 else HOSTS_WAIT_SECONDS, FIRST_COMPLETED)
    wait(waiting.values(), GRACE_SECONDS)
    return time.perf_counter() - began
