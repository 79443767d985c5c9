"""Between the sampler's tokens and an episode's messages: a turn is decoded and answered, and the answer encoded."""

import json
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.observations import MOST_CHARACTERS_PER_TOKEN, ObservationEncoder
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import markers
from rlhfjax.data.tokenizing.tool_calls import CallParser, Turn
from rlhfjax.hub import Pretrained
from rlhfjax.sampling import Observation
from rlhfjax.tasks.episodes import Answer, Episode, Toolbox
from rlhfjax.tasks.text import continuation, end_markers
from rlhfjax.user_code import event_loop


class EpisodeCodec:
    """How this model's turns are read, and its observations written."""

    def __init__(self, toolbox: Toolbox, model: Pretrained[Any], renderer: Renderer, keeps_tags: bool) -> None:
        self.options, tokenizer = toolbox.options, model.tokenizer
        self._tokenizer, self._hidden = tokenizer, end_markers(model) if keeps_tags else markers(tokenizer)
        limit = toolbox.options.max_observation_tokens
        self.observations = ObservationEncoder(tokenizer, renderer, model.network.eos_tokens, limit)
        self._parser = CallParser(tokenizer, renderer, toolbox.schemas) if toolbox.schemas else None
        if toolbox.schemas:
            self.observations.check("tool", {"tools": toolbox.schemas})

    def turn(self, context: list[int], tokens: list[int]) -> Turn:
        text = continuation(self._tokenizer, self._hidden, context, tokens)
        return self._parser.turn(text, context, tokens) if self._parser else Turn(text, text)

    def opened(self, tokens: list[int], source: PromptSource, opening: str) -> tuple[list[int], PromptSource]:
        """A prompt with the text from an environment's `reset`. As in TRL, it is added to the last user message."""
        if source.content is None:
            return tokens + self.observations.of_text(opening), source
        last = max((i for i, m in enumerate(source.content) if m["role"] == "user"), default=len(source.content) - 1)
        messages = [m | {"content": m["content"] + opening * (i == last)} for i, m in enumerate(source.content)]
        ids = self.observations.of_prompt(source.content, last, opening, source.template_options)
        return ids, source._replace(content=messages)


@dataclass
class EpisodeRunner:
    """The sampler's `Responder` for one episode. It keeps the transcript, and holds the episode to its limits."""

    codec: EpisodeCodec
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
    def turn_end(self) -> int:
        return min(self.turn_start + (self.codec.options.max_turn_tokens or self.limit), self.limit)

    @property
    def last_turn(self) -> tuple[list[int], list[int]]:
        """Its context, and its tokens."""
        start, end = self.spans[-1]
        return self.prompt + self.tokens[:start], self.tokens[start:end]

    @property
    def is_truncated(self) -> bool:
        """Whether a limit ended it while an observation was due."""
        return self.episode.counts["out_of_tokens"] > 0 or self.before_call is not None

    def end_turn(self, response: list[int]) -> Future[Answer]:
        self.tokens = response
        self.spans.append((self.turn_start, len(response)))
        turn = self.codec.turn(*self.last_turn)
        self.messages.append(turn.message)
        self.before_call = turn.content if turn.calls else "" if turn.fault else None
        may_go_on = len(self.spans) < self.codec.options.max_turns and len(response) + 1 < self.limit
        return event_loop.start(self.episode.answer(turn, may_go_on))

    def observe(self, answer: Answer) -> Observation | None:
        counts, is_last_turn = self.episode.counts, len(self.spans) == self.codec.options.max_turns
        if answer is None:
            return None
        messages = [{"role": "user", "content": answer}] if isinstance(answer, str) else answer
        ids = None if is_last_turn or not messages else self._encoded(messages, isinstance(answer, str))
        if ids is None or len(self.tokens) + len(ids) >= self.limit:
            counts["out_of_turns" if is_last_turn else "out_of_tokens"] += 1
            return None
        self.messages += messages
        self.turn_start = len(self.tokens) + len(ids)
        return Observation(ids, self.turn_end)

    def _encoded(self, messages: Messages, is_text: bool) -> list[int] | None:
        """None if they are too long to be worth encoding."""
        encoder = self.codec.observations
        for message in messages:
            message["content"], is_cut = encoder.shortened(message["content"])
            self.episode.counts["observations_cut"] += is_cut
        if sum(len(m["content"]) for m in messages) > MOST_CHARACTERS_PER_TOKEN * self.limit:
            return None
        if is_text and self.source.content is None:
            return encoder.of_text(messages[0]["content"])
        calls = len(self.messages[-1].get("tool_calls", ()))
        return encoder.of_messages(messages, calls, self.tokens[-1], self.source.template_options)

    def transcript(self) -> Messages:
        """The messages, with the environment's reward on each of the model's turns that earned one."""
        rewards = iter(self.episode.rewards)
        return [m | {"reward": x} if m["role"] == "assistant" and (x := next(rewards)) else m for m in self.messages]

    def record(self) -> str:
        """All that `restore` needs, as JSON. It has nothing of an environment's own state."""
        of_episode = {name: getattr(self.episode, name) for name in ("rewards", "counts", "is_rewarded", "failure")}
        own = {name: getattr(self, name) for name in ("prompt", "spans", "turn_start", "messages", "before_call")}
        return json.dumps([self.source.content, own, of_episode])

    def restore(self, record: str, tokens: list[int]) -> None:
        content, own, of_episode = json.loads(record)
        vars(self).update(own, source=self.source._replace(content=content), tokens=tokens)
        vars(self.episode).update(of_episode, counts=Counter(of_episode["counts"]))
