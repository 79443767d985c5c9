"""One client's requests as calls of the sampler. One that goes on from an earlier reply extends that reply's tokens."""

import hashlib
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from rlhfjax.data.reading.messages import Message, Messages
from rlhfjax.errors import error_and_place
from rlhfjax.sampling import Observation, Trajectory
from rlhfjax.sampling.calls import Call
from rlhfjax.tasks.agents.chats import Chat, ChatCodec
from rlhfjax.tasks.agents.server import Exchange, Inbox
from rlhfjax.tasks.agents.wire import Answer, ApiError, Delta, too_long

LEAST_ROOM = 1 / 4
"""With less of a sequence's response left for a reply, a new sequence takes the context as its prompt."""


class _Place(NamedTuple):
    prompt: list[int]
    parent: "Reply | None"
    observation: list[int]
    """What follows the parent's tokens."""
    continues: bool


class Limits(NamedTuple):
    prompt: int
    """The tokens that a sequence starts with."""
    response: int
    """All that follow them."""
    turn: int
    stop: tuple[str, ...]


@dataclass(eq=False)
class Reply:
    """One choice of a request."""

    name: str
    """The digest of its request, and how many equal ones came before. Its random key follows from it."""
    chat: Chat
    call: Call
    context: list[int]
    continues: bool
    """Whether the context holds an earlier reply's very tokens."""
    message: Message | None = None

    @property
    def start(self) -> int:
        """Of its sampled tokens, in its sequence's response."""
        return len(self.context) - len(self.call.prompt)

    @property
    def trajectory(self) -> Trajectory:
        assert self.call.trajectory is not None
        return self.call.trajectory

    @property
    def conversation(self) -> Messages:
        assert self.message is not None
        return [*self.chat.messages, self.message]


class Client:
    def __init__(self, codec: ChatCodec, limits: Limits, key: np.ndarray, row: int = 0, streams: bool = False) -> None:
        """Unless it `streams`, even a stream gets nothing of a reply until that is whole."""
        self._codec, self._limits, self._key, self._row, self._streams = codec, limits, key, row, streams
        self.inbox: Inbox = deque()
        self.pending: dict[Exchange, list[Reply]] = {}
        self.replies: list[Reply] = []
        """Those that the client has been sent, in that order."""
        self._by_conversation: dict[str, Reply] = {}

    def ask(self, exchange: Exchange) -> list[Reply]:
        """Raises ApiError."""
        request, limits = exchange.request, self._limits
        chat = self._codec.read(request)
        wanted = min(request.max_completion_tokens or request.max_tokens or limits.turn, limits.turn)
        prompt, parent, observation, continues = self._place(chat, wanted)
        context = prompt + (parent.trajectory.response.tokens.tolist() if parent else []) + observation
        turn = Observation(observation, min(len(context) - len(prompt) + wanted, limits.response))
        stop = self._codec.vocabulary.stop(request.stops + limits.stop)

        digest = chat.digest(chat.messages, chat.opening, wanted, request.stops)
        taken = {x.name for replies in (self.replies, *self.pending.values()) for x in replies}
        replies = self.pending.setdefault(exchange, [])
        for name in islice((name for n in count() if (name := f"{digest} {n}") not in taken), request.n):
            key = np.frombuffer(hashlib.sha256(self._key.tobytes() + name.encode()).digest(), np.uint32)
            report = partial(self._report, exchange, len(replies)) if request.stream and self._streams else None
            call = Call(self._row, prompt, parent.call if parent else None, turn, key[: len(self._key)], stop, report)
            replies.append(Reply(name, chat, call, context, continues))
        return replies

    def deliver(self) -> None:
        """Sends the replies that are whole. One whose client has hung up is forgotten."""
        for exchange, replies in [*self.pending.items()]:
            if exchange.has_hung_up:
                self._drop(self.pending.pop(exchange))
            elif all(x.call.trajectory and not x.call.trajectory.paused for x in replies):
                self._answer(exchange, self.pending.pop(exchange))

    def _answer(self, exchange: Exchange, replies: list[Reply]) -> None:
        try:
            choices = [self._codec.choice(x.chat, x.trajectory, x.start, x.name) for x in replies]
        except Exception as error:  # a client's tools and a model's text may meet in any way, and others must go on
            self._drop(replies)
            return exchange.send(ApiError(500, f"The reply could not be read: {error_and_place(error)}"))
        for reply, choice in zip(replies, choices, strict=True):
            reply.message, reply.call.report = choice.message, None
            self.replies.append(reply)
            self._by_conversation.setdefault(reply.chat.digest(reply.conversation), reply)
        first = replies[0]
        cached = len(first.context) - len(first.call.observation.tokens) if first.call.parent else 0
        exchange.send(Answer(choices, first.context, cached))

    @property
    def paused(self) -> list[Reply]:
        waiting = (x for replies in self.pending.values() for x in replies)
        return [x for x in waiting if x.call.trajectory and x.call.trajectory.paused]

    def go_on(self, reply: Reply) -> Call:
        """With a reply that was paused."""
        assert reply.trajectory.paused
        reply.call = replace(reply.call, parent=reply.call, observation=reply.trajectory.paused, trajectory=None)
        return reply.call

    def close(self, refusal: ApiError) -> None:
        for exchange in [*self.pending, *self.inbox]:
            exchange.send(refusal)
        for replies in (self.replies, *self.pending.values()):
            self._drop(replies)
        self.pending.clear()
        self.inbox.clear()

    def _drop(self, replies: list[Reply]) -> None:
        for reply in replies:
            reply.call.is_dropped, reply.call.report = True, None

    def _place(self, chat: Chat, wanted: int) -> _Place:
        """Where in which sequence a reply of up to `wanted` tokens is sampled."""
        limits, messages = self._limits, chat.messages
        start = max((i + 1 for i, m in enumerate(messages) if m["role"] == "assistant"), default=len(messages))
        parent = self._by_conversation.get(chat.digest(messages[:start])) if start < len(messages) else None
        if parent is None:
            if len(prompt := self._codec.prompt(chat)) > limits.prompt:
                raise too_long(limits.prompt, str(len(prompt)))
            return _Place(prompt, None, [], continues=False)
        prompt, tokens = parent.call.prompt, parent.trajectory.response.tokens.tolist()
        observation = self._codec.observation(chat, start, tokens[-1])
        context = prompt + tokens + observation
        room = limits.response - len(tokens) - len(observation)
        if room < min(wanted, LEAST_ROOM * limits.response) and len(context) <= limits.prompt:
            return _Place(context, None, [], continues=True)
        if room < 1:
            raise too_long(len(prompt) + limits.response, str(len(context)))
        return _Place(prompt, parent, observation, continues=True)

    def _report(self, exchange: Exchange, choice: int, tokens: np.ndarray) -> None:
        reply = self.pending[exchange][choice]
        exchange.send(
            Delta(choice, self._codec.start_of_message(reply.chat, reply.context, tokens[reply.start :].tolist()))
        )
