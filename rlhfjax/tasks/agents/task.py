"""The task of `--agent`: each attempt is one run of the user's function, with a key of its own to the endpoint."""

import copy
import dataclasses
import inspect
import json
import math
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.errors import UserError, flag
from rlhfjax.hub import Pretrained
from rlhfjax.parallel.devices import Devices
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.reports.console import complain
from rlhfjax.rewards.responses import Sampled, Scores
from rlhfjax.sampling import Sampler, Sampling, Trajectory, Weights
from rlhfjax.sampling.calls import Call, OpenSchedule
from rlhfjax.sampling.waiting import Steps
from rlhfjax.tasks.agents.chats import ChatCodec, without_credentials
from rlhfjax.tasks.agents.client import Client, Limits
from rlhfjax.tasks.agents.episode import AgentEpisode, Record
from rlhfjax.tasks.agents.sequences import as_sequences, as_transcript
from rlhfjax.tasks.agents.server import Bell, Endpoint
from rlhfjax.tasks.agents.wire import ApiError, ChatRequest
from rlhfjax.tasks.attempts import Attempt, Collected
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.task import PromptBatch, Task
from rlhfjax.tasks.text import TokenIds, as_sampled
from rlhfjax.user_code import CODE_SUFFIX, code_digest, import_function
from rlhfjax.user_code.credentials import HIDDEN, redacted

MODEL_NAME = "policy"
NARROWEST_TRAINED = 128
"""Padding costs the learner little, and each width compiles it anew."""


class Outcome(NamedTuple):
    """Of an episode that has ended. JSON can hold it."""

    reward: float
    """The agent's own; NaN if it gave none."""
    failure: str
    figures: dict[str, float]
    transcript: Messages
    last_conversation: Messages
    last_reply: TokenIds


@dataclass(eq=False)
class AgentAttempt(Attempt):
    episode: AgentEpisode | None = None
    replies: Record = field(default_factory=dict)
    """Those of an unfinished episode, as far as its latest round came."""
    outcome: Outcome | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.outcome and self.outcome.failure)

    def transcript(self) -> Messages | None:
        return self.outcome.transcript if self.outcome else None

    def saved(self) -> list[Any] | None:
        sequences = [x.saved() for x in (self.trajectory, *self.forks) if x]
        return [sequences, self.replies, json.dumps(self.outcome and self.outcome._asdict())]

    def load(self, saved: list[Any]) -> None:
        sequences, self.replies, outcome = saved
        if sequences:
            self.trajectory, *self.forks = map(Trajectory.from_saved, sequences)
            self.outcome = Outcome(**json.loads(outcome))

    def after_round(self, blank: Trajectory) -> None:
        assert self.episode is not None
        episode, replies = self.episode, self.episode.client.replies
        if not episode.has_ended:
            self.replies = episode.record()
            return
        sequences = as_sequences(replies)
        self.trajectory, *self.forks = (x._replace(limit=self.limit) for x in sequences or [blank])
        later = [float(x.continues) for x in replies if any(m["role"] == "assistant" for m in x.chat.messages)]
        figures = {"calls": len(replies), "sequences": len(sequences), "continued": fmean(later or [math.nan])}
        last: Any = [], ([0], [])
        if replies:
            tokens = replies[-1].context, replies[-1].trajectory.response.tokens[replies[-1].start :].tolist()
            last = without_credentials(replies[-1].conversation), tokens
        self.outcome = Outcome(episode.reward, episode.failure, figures, as_transcript(replies), *last)
        self.episode, self.replies = None, {}


class _Round:
    """The sampler's `Callers`."""

    def __init__(self, episodes: list[AgentEpisode], bell: Bell) -> None:
        self._episodes, self._bell, self._ring = episodes, bell, bell.next_ring()
        self._resumed = [x.client.go_on(reply) for x in episodes for reply in x.client.paused]
        bell.ring()

    def take(self) -> list[Call]:
        self._ring, resumed, self._resumed = self._bell.next_ring(), self._resumed, []
        return resumed + [call for episode in self._episodes for call in episode.take()]

    def awaited(self) -> list[Future[Any]]:
        return [] if all(x.is_resting for x in self._episodes) else [self._ring]


class AgentTask(Task):
    def __init__(self, options: TaskOptions, model: Pretrained[Any], devices: Devices) -> None:
        super().__init__(options, model, devices)
        source: Any = options.agent
        self._agent = import_function("--agent", source) if isinstance(source, str) else source
        self._chats = ChatCodec(model, self._renderer, model.network.max_positions, self._redacted)
        self._endpoint: Endpoint | None = None
        self._running: set[AgentEpisode] = set()
        self._told: set[str] = set()
        self.has_rewards = True

    def close(self) -> None:
        self._end(self._running)
        if self._endpoint:
            self._endpoint.close()
            self._endpoint = None

    def load_rewards(self) -> dict[str, str]:
        columns = [*self.encoder.other_columns.values()]
        try:
            inspect.signature(self._agent).bind("", "", **self._wanted(dict.fromkeys(columns)))
        except TypeError as error:
            form = "function(base_url, api_key, **columns)"
            raise UserError(
                f"--agent cannot be called as {form}: {error}. The columns are: {', '.join(columns)}."
            ) from None
        return super().load_rewards() | {f"agent{CODE_SUFFIX}": code_digest(self._agent)}

    def attempts(self, batch: PromptBatch, keys: np.ndarray) -> list[Attempt]:
        return [AgentAttempt(**vars(x)) for x in super().attempts(batch, keys)]

    def sample(
        self,
        sampler: Sampler,
        prepared: Weights,
        batches: list[list[Any]],
        width: int,
        group: int,
        version: int = 0,
        pauses: bool = False,
    ) -> Steps[None]:
        endpoint = self._endpoint = self._endpoint or Endpoint(MODEL_NAME)
        attempts: dict[AgentAttempt, int] = {x: row for batch in batches for row, x in enumerate(batch) if x}
        for attempt, row in attempts.items():
            attempt.episode = attempt.episode or self._episode(attempt, row, sampler, endpoint)
        episodes = [x.episode for x in attempts if x.episode]
        self._running.update(episodes)
        try:
            callers = _Round(episodes, endpoint.bell)
            schedule = OpenSchedule(sampler, prepared, callers, len(batches[0]), width, version, pauses)
            blank = schedule.blank()
            yield from schedule.steps()
        except BaseException:
            self._end(set(episodes))
            raise
        for attempt in attempts:
            attempt.after_round(blank)
        self._end({x for x in episodes if x.has_ended})

    def width(self, attempts: list[Attempt], of_data: int, sampling: Sampling) -> int:
        lengths = [len(x.prompt) for own in attempts for x in (own.trajectory, *own.forks) if x]
        longest = int(all_gather_hosts(np.array([max(lengths, default=1)])).max())
        return min(1 << (max(longest, NARROWEST_TRAINED) - 1).bit_length(), of_data)

    def _end(self, episodes: set[AgentEpisode]) -> None:
        for episode in episodes:
            episode.end()
            if episode.failure:
                kind = " ".join(episode.failure.split()[:3])
                self._tell_once(kind, f"{episode.failure}. Such an episode has no score; failed counts them.")
        self._running = self._running - episodes

    def _episode(self, attempt: AgentAttempt, row: int, sampler: Sampler, endpoint: Endpoint) -> AgentEpisode:
        o, longest = self._options, attempt.limit or sampler.sampling.max_new_tokens
        limits = Limits(o.prompt_limit, longest, o.max_turn_tokens or longest, o.stop or ())
        # Each gets its own copy of the row, which it may change.
        agent = partial(self._agent, **copy.deepcopy(self._wanted(attempt.columns)))
        client, check = Client(self._chats, limits, attempt.key, row), partial(self._check, sampler)
        return AgentEpisode(agent, client, endpoint, o, check, dict(attempt.replies))

    def _wanted(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Those that the function names, or all with `**`."""
        parameters = [*inspect.signature(self._agent).parameters.values()]
        given = [p.name for p in parameters[:2] if p.kind is not p.VAR_KEYWORD]
        named = {plain_name(p.name): p.name for p in parameters[2:] if p.kind is not p.VAR_KEYWORD}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return {
            named.get(plain_name(name), name): cell
            for name, cell in columns.items()
            if plain_name(name) in named or (takes_all and name not in given)
        }

    def _check(self, sampler: Sampler, request: ChatRequest) -> None:
        """The run's settings define the policy, so a client's are passed over."""
        if request.top_logprobs > sampler.top_tokens:
            problem = f"Unsupported value: this run records {sampler.top_tokens} top_logprobs for each token."
            raise ApiError(400, problem, "unsupported_value", "top_logprobs")
        for name, value in (request.sampling | {"seed": request.seed}).items():
            if value != (own := getattr(sampler.sampling, name, None)):
                rule = "its own --seed" if name == "seed" else f"{flag(name)} {own}"
                self._tell_once(
                    name, f"The agent asks for {name} {value}, and is sampled with {rule}, as the run says."
                )

    def _redacted(self, text: str) -> str:
        if (safe := redacted(text)) != text:
            self._tell_once("redacted", f"A message of the agent holds a credential. The model reads {HIDDEN} for it.")
        return safe

    def _tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            complain(text)

    def _without_rewards(self, collected: Collected) -> Container[int]:
        return {i for i, x in enumerate(_outcomes(collected)) if x.failure or not math.isnan(x.reward)}

    def _as_sampled(self, collected: Collected) -> Sampled:
        """A reward reads the conversation that ended last, and its last reply as the response."""
        outcomes, prompts, episodes = _outcomes(collected), [], []
        for messages in (x.last_conversation for x in outcomes):
            start = next((i for i, m in enumerate(messages) if m["role"] == "assistant"), 0)
            prompts.append(PromptSource(messages[:start] or None, {}))
            episodes.append(messages[start:])
        sampled = as_sampled(self._model, [x.last_reply for x in outcomes], prompts, **collected.for_rewards)
        for i, messages in enumerate(episodes):
            if messages and "tool_calls" in messages[-1]:  # no call can pass for an answer
                sampled.texts.responses[i] = sampled.tagged.responses[i] = messages[-1]["content"]
        return dataclasses.replace(sampled, episodes=episodes)

    def _with_episodes(self, own: Scores, collected: Collected) -> Scores:
        outcomes = _outcomes(collected)
        given = own.figures["reward/agent"] = np.array([x.reward for x in outcomes], np.float32)
        own.values = np.where(np.isnan(given), own.values if self.rewards else np.nan, given)
        own.figures |= {
            name: np.array([x.figures[name] for x in outcomes]) for name in ("calls", "sequences", "continued")
        }
        own.failures |= {i: x.failure for i, x in enumerate(outcomes) if x.failure}
        return own

    def _lacks_a_term(self, figures: dict[str, np.ndarray], prompts: np.ndarray) -> Any:
        return super()._lacks_a_term(figures, prompts) & np.isnan(figures["reward/agent"])


def _outcomes(collected: Collected) -> list[Outcome]:
    return [x.outcome for x in collected.attempts if isinstance(x, AgentAttempt) and x.outcome]
