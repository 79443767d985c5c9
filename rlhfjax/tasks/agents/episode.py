"""One run of an agent's function: its key, its thread, its calls, and what is left of them to train on."""

import math
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rlhfjax.errors import error_and_place
from rlhfjax.sampling import Trajectory
from rlhfjax.sampling.calls import Call
from rlhfjax.tasks.agents.client import Client, Reply
from rlhfjax.tasks.agents.server import Endpoint, Exchange
from rlhfjax.tasks.agents.wire import ApiError, ChatRequest
from rlhfjax.tasks.episodes import as_reward
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.workers import Worker
from rlhfjax.user_code import event_loop
from rlhfjax.user_code.credentials import HIDDEN, redacted

Record = dict[str, dict[str, Any]]
"""Saved trajectories, by the names of their replies."""


class AgentEpisode:
    """Only the sampler's thread calls it."""

    def __init__(
        self,
        agent: Callable[[str, str], Any],
        client: Client,
        endpoint: Endpoint,
        options: TaskOptions,
        check: Callable[[ChatRequest], None],
        record: Record,
    ) -> None:
        """`check` may refuse a request. What is in the `record` is answered from there, and not sampled again."""
        self.client, self._endpoint, self._options, self._check, self._record = client, endpoint, options, check, record
        self._key, self._worker = f"sk-{secrets.token_urlsafe(32)}", Worker(None)
        endpoint.admit(self._key, client.inbox)
        self._outcome = self._worker.submit(partial(agent, endpoint.base_url, self._key)).outcome
        self._outcome.add_done_callback(endpoint.bell.ring)
        self._heard_at, self._asked = time.monotonic(), 0
        self.has_ended, self.failure, self.reward = False, "", math.nan

    @property
    def is_resting(self) -> bool:
        """Whether it has ended, or waits only for replies that are paused."""
        is_sampling = any(x.call.trajectory is None for replies in self.client.pending.values() for x in replies)
        return self.has_ended or (bool(self.client.paused) and not is_sampling)

    def record(self) -> Record:
        replies = (x for own in (self.client.replies, *self.client.pending.values()) for x in own)
        return self._record | {x.name: x.trajectory.saved() for x in replies if x.call.trajectory}

    def take(self) -> list[Call]:
        """Its new calls."""
        calls: list[Call] = []
        if self.has_ended:
            return calls
        client, has_returned = self.client, self._outcome.done()
        if client.inbox or client.pending:
            self._heard_at = time.monotonic()
        client.deliver()
        while client.inbox and not self.has_ended:
            calls += self._ask(client.inbox.popleft())
        if has_returned and not self.has_ended:
            self._returned(*self._outcome.result())
        elif time.monotonic() - self._heard_at > (self._options.tool_timeout or math.inf):
            self.end(f"--agent was silent for --tool-timeout {self._options.tool_timeout:g} seconds")
        return calls

    def end(self, failure: str = "") -> None:
        """Its key dies, so an agent that cannot be interrupted fails at its next call."""
        if not self.has_ended:
            self.has_ended, self.failure = True, redacted(failure.replace(self._key, HIDDEN))[:400].removesuffix(".")
            self._endpoint.revoke(self._key)
            self.client.close(ApiError(401, "This key's episode has ended.", "invalid_api_key"))
            self._worker.retire()
            if not self._outcome.done():
                event_loop.start(self._worker.interrupt())

    def _ask(self, exchange: Exchange) -> list[Call]:
        self._asked += exchange.request.n
        if self._asked > self._options.max_calls:
            self.client.inbox.append(exchange)
            self.end(f"--agent asked for more than --max-calls {self._options.max_calls} replies")
            return []
        try:
            self._check(exchange.request)
            replies = self.client.ask(exchange)
        except ApiError as error:
            exchange.send(error)
            return []
        calls = [call for reply in replies for call in self._unless_recorded(reply)]
        self.client.deliver()
        return calls

    def _unless_recorded(self, reply: Reply) -> list[Call]:
        if reply.name not in self._record:
            return [reply.call]
        recorded = Trajectory.from_saved(self._record.pop(reply.name))
        read = recorded.prompt + recorded.response.tokens.tolist() + (recorded.paused.tokens if recorded.paused else [])
        if read[: len(reply.context)] != reply.context:
            return [reply.call]
        reply.call.trajectory = recorded
        return [self.client.go_on(reply)] if recorded.paused else []

    def _returned(self, value: Any, error: BaseException | None) -> None:
        if error is not None:
            return self.end(f"--agent raised {error_and_place(error)}")
        if not self.client.replies:
            self.end("--agent made no call, or had none answered")
        self.end(
            "--agent returned None, and there is no --reward" if value is None and not self._options.reward else ""
        )
        if value is not None:
            value = value.replace(self._key, HIDDEN) if isinstance(value, str) else value
            self.reward = as_reward("--agent: the function", value)
