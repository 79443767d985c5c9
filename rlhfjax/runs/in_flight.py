"""The groups that have been drawn and not yet trained on: which step takes which, and what a checkpoint holds of them.

All hosts keep the same lists of groups. An attempt stays on the host that drew it, since its environment cannot move.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from rlhfjax.errors import require
from rlhfjax.parallel.hosts import all_gather_bytes, all_gather_hosts
from rlhfjax.sampling import Sampler, Weights
from rlhfjax.sampling.waiting import Steps
from rlhfjax.tasks.attempts import Attempt, Collected
from rlhfjax.tasks.task import PromptBatch, Task

MOST_UNFINISHED_BATCHES = 4
"""With partial rollouts. At this many nothing more is drawn, and paused rows go on even under the weights they had."""
Draw = tuple[int, int]
"""A batch of prompts: its number in the order of the data, and the round of dynamic sampling."""


class Group(NamedTuple):
    draw: Draw
    first: int
    """The place of its first row in that batch."""


@dataclass
class _Drawn:
    batch: PromptBatch
    attempts: dict[int, Attempt]
    """This host's, by their places, until they have been trained on."""


class InFlight:
    def __init__(
        self,
        task: Task,
        sampler: Sampler,
        prompts: Callable[[Draw], tuple[PromptBatch, np.ndarray]],
        own: np.ndarray,
        step: int,
    ) -> None:
        """`prompts` also gives the rows' keys. `own` are this host's places in a batch, and `step` is the first."""
        self._task, self._sampler, self._prompts, self._own = task, sampler, prompts, own.tolist()
        self._drawn: dict[Draw, _Drawn] = {}
        self._assigned: dict[tuple[int, int], list[Group]] = {}
        """By step and round of dynamic sampling."""
        self._unfinished: dict[Group, int] = {}
        """With partial rollouts, those that no step has yet; each with the version that last sampled it."""
        self._finished: list[Group] = []
        self._next_number = self._next_step = step
        self._has_failed = False

    def collect(self, step: int, round: int, weights: Weights, version: int) -> Steps[Collected]:
        """Several steps may collect at once. What a checkpoint held is not sampled again."""
        if (step, round) not in self._assigned:
            if self._sampler.pause_after and not round:
                yield from self._take_first_finished(step, weights, version)
            else:
                self._assigned[step, round] = self._draw((step, round))
        groups = self._assigned[step, round]
        if len(self._finished_among(groups)) < len(groups):
            yield from self._sample(groups, weights, version, pauses=False)

        drawn = [(self._drawn[x.draw], place) for x in groups for place in self._places(x)]
        own = {row: x.attempts[place] for row, (x, place) in enumerate(drawn) if place in x.attempts}
        attempts, table_rows = [*own.values()], np.array([x.batch.table_rows[place] for x, place in drawn])
        width = self._task.width(attempts, max(x.batch.width for x, _ in drawn), self._sampler.sampling)
        return Collected(attempts, np.array([*own], int), table_rows, width, step, drawn[0][0].batch.total_steps)

    def release(self, step: int) -> None:
        """That step has been trained."""
        groups = [x for key in [*self._assigned] if key[0] == step for x in self._assigned.pop(key)]
        done = [self._drawn[x.draw].attempts.pop(place) for x in groups for place in self._attempts(x)]
        self._task.close_environments(done)  # of any round that was not needed
        self._drawn = {group.draw: self._drawn[group.draw] for group in self.groups}

    @property
    def groups(self) -> list[Group]:
        return [*(group for groups in self._assigned.values() for group in groups), *self._finished, *self._unfinished]

    def _take_first_finished(self, step: int, weights: Weights, version: int) -> Steps[None]:
        """Partial rollouts: rounds of sampling, until a batch of groups has finished."""
        while step > self._next_step:
            require(not self._has_failed, "The sampling of an earlier step has failed.")
            yield []
        batch = self._prompts((self._next_number, 0))[0]
        wanted = len(batch.table_rows) // batch.group
        try:
            while len(self._finished) < wanted:
                may_draw = len(self._unfinished) <= (MOST_UNFINISHED_BATCHES - 1) * wanted
                if may_draw:
                    self._unfinished |= dict.fromkeys(self._draw((self._next_number, 0)), -1)
                    self._next_number += 1
                due = [group for group, last in self._unfinished.items() if last < version or not may_draw]
                yield from self._sample(due, weights, version, pauses=True)
                self._unfinished |= dict.fromkeys(due, version)
                for group in self._finished_among(due):
                    self._finished.append(group)
                    del self._unfinished[group]
        except BaseException:
            self._has_failed = True
            raise
        self._assigned[step, 0], self._finished = self._finished[:wanted], self._finished[wanted:]
        self._next_step += 1

    def _draw(self, draw: Draw) -> list[Group]:
        batch, keys = self._prompts(draw)
        self._drawn[draw] = _Drawn(batch, dict(zip(self._own, self._task.attempts(batch, keys), strict=True)))
        return [Group(draw, first) for first in range(0, len(batch.table_rows), batch.group)]

    def _places(self, group: Group) -> range:
        return range(group.first, group.first + self._drawn[group.draw].batch.group)

    def _attempts(self, group: Group) -> dict[int, Attempt]:
        own = self._drawn[group.draw].attempts
        return {place: own[place] for place in self._places(group) if place in own}

    def _finished_among(self, groups: list[Group]) -> list[Group]:
        flags = [all(x.is_finished for x in self._attempts(group).values()) for group in groups]
        on_all_hosts = all_gather_hosts(np.pad(flags, (0, -len(flags) % 256))[None]).all(0)  # few shapes compile
        return [group for group, is_finished in zip(groups, on_all_hosts, strict=False) if is_finished]

    def _sample(self, groups: list[Group], weights: Weights, version: int, pauses: bool) -> Steps[None]:
        """The oldest rows come first, and each on the device that it would have in a batch of its own."""
        due = {(x.draw, place): y for x in groups for place, y in self._attempts(x).items() if not y.is_finished}
        draws = sorted({group.draw for group in groups})
        batches = [[due.get((draw, place)) for place in self._own] for draw in draws]
        width, size = max(self._drawn[draw].batch.width for draw in draws), self._drawn[draws[0]].batch.group
        return self._task.sample(self._sampler, weights, batches, width, size, version, pauses)

    def saved(self, with_failed: bool) -> bytes:
        """The tokens that were sampled, on all hosts. Prompts are read again, and scores are computed again."""

        def listed(groups: Any) -> list[list[int]]:
            return [[*group.draw, group.first] for group in groups]

        own = [
            [*draw, place, saved]
            for draw, drawn in self._drawn.items()
            for place, x in drawn.attempts.items()
            if (with_failed or not x.has_failed) and (saved := x.saved())
        ]
        fields = {
            "attempts": all_gather_bytes(msgpack_serialize(own)),
            "assigned": [[*key, listed(groups)] for key, groups in self._assigned.items()],
            "unfinished": [listed(self._unfinished), [*self._unfinished.values()]],
            "finished": listed(self._finished),
            "next": [self._next_number, self._next_step],
        }
        return bytes(msgpack_serialize(fields))

    def restore(self, saved: bytes) -> int:
        """On any number of hosts. Returns how many episodes must start again."""

        def groups(listed: list[list[int]]) -> list[Group]:
            return [Group((number, round), first) for number, round, first in listed]

        fields = msgpack_restore(saved)
        self._assigned = {(step, round): groups(listed) for step, round, listed in fields["assigned"]}
        self._unfinished = dict(zip(groups(fields["unfinished"][0]), fields["unfinished"][1], strict=True))
        self._finished, (self._next_number, self._next_step) = groups(fields["finished"]), fields["next"]
        for draw in sorted({group.draw for group in self.groups}):
            self._draw(draw)
            held = (self._attempts(group) for group in self.groups if group.draw == draw)
            self._drawn[draw].attempts = {place: x for attempts in held for place, x in attempts.items()}

        sampled = []
        for number, round, place, own in (x for y in fields["attempts"] for x in msgpack_restore(y)):
            if attempt := self._drawn[number, round].attempts.get(place):
                attempt.load(own)
                sampled.append(attempt)
        return int(all_gather_hosts(np.array([self._task.restore(sampled, self._sampler.sampling)])).sum())
