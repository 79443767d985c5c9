"""One response or episode from its prompt to its score, which may span several rounds of sampling, and a restart."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.reading.messages import Messages
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.sampling import Request, Trajectory
from rlhfjax.sampling.lanes import Stop
from rlhfjax.tasks.runner import EpisodeRunner


@dataclass(eq=False)
class Attempt:
    prompt: list[int]
    """As the data has it. A `runner` has it with whatever its environment added."""
    source: PromptSource
    columns: dict[str, Any]
    key: np.ndarray
    limit: int | None
    """Its longest response, if not the sampler's."""
    runner: EpisodeRunner | None = None
    trajectory: Trajectory | None = None
    """As far as its latest round of sampling came."""
    record: str | None = None
    """The runner's, at that same point."""
    forks: list[Trajectory] = field(default_factory=list)
    """An agent's further sequences."""

    @property
    def is_finished(self) -> bool:
        return self.trajectory is not None and self.trajectory.paused is None

    @property
    def has_failed(self) -> bool:
        return bool(self.runner and self.runner.episode.failure)

    def request(self, max_new_tokens: int, stop: Stop | None) -> Request:
        if self.runner is None:
            return Request(self.prompt, self.key, self.limit or max_new_tokens, so_far=self.trajectory, stop=stop)
        return Request(self.runner.prompt, self.key, self.runner.turn_end, self.runner, self.trajectory, stop)

    def reach(self, trajectory: Trajectory) -> None:
        ended = bool(trajectory.ended and not (self.runner and self.runner.is_truncated))
        self.trajectory = trajectory._replace(ended=ended, limit=self.limit)
        self.record = self.runner.record() if self.runner else None

    def transcript(self) -> Messages | None:
        return self.runner.transcript() if self.runner else None

    def saved(self) -> list[Any] | None:
        """For msgpack; None if nothing has been sampled."""
        return [self.trajectory.saved(), self.record] if self.trajectory else None

    def load(self, saved: list[Any]) -> None:
        self.trajectory, self.record = Trajectory.from_saved(saved[0]), saved[1]


class Collected(NamedTuple):
    """A batch whose attempts are all finished."""

    attempts: list[Attempt]
    """Those that this host has sampled."""
    places: np.ndarray
    """Theirs in the global batch."""
    table_rows: np.ndarray
    """Of the global batch. Responses to one prompt have the same."""
    width: int
    """What the prompts are padded to."""
    step: int
    total_steps: int

    @property
    def trajectories(self) -> list[Trajectory]:
        return [x.trajectory for x in self.attempts if x.trajectory]

    @property
    def episodes(self) -> list[EpisodeRunner]:
        """Empty without tools or an environment."""
        return [x.runner for x in self.attempts if x.runner]

    @property
    def for_rewards(self) -> dict[str, Any]:
        """The fields of `Sampled` that were known before sampling."""
        names = dict.fromkeys(name for x in self.attempts for name in x.columns)
        columns = {name: [x.columns.get(name) for x in self.attempts] for name in names}
        return {"columns": columns, "step": self.step, "total_steps": self.total_steps}

    @property
    def sequences(self) -> list[list[Trajectory]]:
        return [[x.trajectory, *x.forks] for x in self.attempts if x.trajectory]
