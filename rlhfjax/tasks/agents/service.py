"""Answering any number of clients, for as long as they ask. Nothing is kept of a request once it has its reply."""

import dataclasses
import secrets
from collections import deque
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from rlhfjax.core.protocols import Params, Policy
from rlhfjax.sampling import Sampler, Sampling, Weights
from rlhfjax.sampling.calls import Call, OpenSchedule
from rlhfjax.sampling.waiting import to_the_end
from rlhfjax.tasks.agents.chats import ChatCodec
from rlhfjax.tasks.agents.client import Client, Limits
from rlhfjax.tasks.agents.server import Bell, Exchange, Inbox
from rlhfjax.tasks.agents.wire import ApiError

SAMPLERS_KEPT = 4
"""Each choice of temperature, top-p, top-k and top_logprobs compiles one."""


class Service:
    """The sampler's `Callers`. Requests with other settings than those under way wait until these are answered."""

    def __init__(
        self,
        policy: Policy,
        params: Params,
        sampling: Sampling,
        codec: ChatCodec,
        limits: Limits,
        slots: int,
        bell: Bell,
    ) -> None:
        self._sampling, self._codec, self._limits, self._slots, self._bell = sampling, codec, limits, slots, bell
        self._sampler = lru_cache(SAMPLERS_KEPT)(lambda sampling, top: Sampler(policy, sampling, top_tokens=top))
        self._current = sampling, 0
        self._weights, self._ring = self._sampler(*self._current).prepared(Weights(params)), bell.next_ring()
        self._clients: list[Client] = []
        self.inbox: Inbox = deque()

    def run(self) -> None:
        while True:
            self._bell.ring()
            sampler = self._sampler(*self._current)
            to_the_end(OpenSchedule(sampler, self._weights, self, self._slots, self._limits.prompt, 0, False).steps())
            self._current = self._settings(self.inbox[0])

    def take(self) -> list[Call]:
        self._ring, calls = self._bell.next_ring(), []
        for client in [*self._clients]:
            client.deliver()
            if not client.pending:
                client.close(ApiError(503, "The server has stopped."))
                self._clients.remove(client)
        while self.inbox and self._settings(self.inbox[0]) == self._current:
            calls += self._ask(self.inbox.popleft())
        return calls

    def awaited(self) -> list[Future[Any]]:
        must_change = self.inbox and not self._clients and self._settings(self.inbox[0]) != self._current
        return [] if must_change else [self._ring]

    def _settings(self, exchange: Exchange) -> tuple[Sampling, int]:
        return dataclasses.replace(self._sampling, **exchange.request.sampling), exchange.request.top_logprobs

    def _ask(self, exchange: Exchange) -> list[Call]:
        seed = secrets.randbits(32) if exchange.request.seed is None else exchange.request.seed % 2**32
        client = Client(self._codec, self._limits, np.asarray(jax.random.PRNGKey(np.uint32(seed))), streams=True)
        try:
            replies = client.ask(exchange)
        except ApiError as error:
            exchange.send(error)
            return []
        self._clients.append(client)
        return [reply.call for reply in replies]
