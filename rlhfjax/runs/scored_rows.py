"""A step's scored trajectories: how DAPO refills them, what the learner gets of them, and what is logged."""

import json
from typing import Any, NamedTuple

import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from rlhfjax.data.reading.messages import Messages
from rlhfjax.parallel.hosts import all_gather_bytes
from rlhfjax.rewards.responses import Scores
from rlhfjax.runs.job import Record
from rlhfjax.sampling.trajectories import TokenRecord, Trajectory
from rlhfjax.tasks.task import Collected
from rlhfjax.tasks.text import decode_rows, token_ids, token_texts

SAMPLES_LOGGED = 8


class Row(NamedTuple):
    trajectory: Trajectory
    transcript: Messages | None
    turn_rewards: list[list[Any]]
    """The environment's for all turns but the last, each after the place of its turn's last token."""


def _from_all_hosts(rows: dict[int, Row]) -> dict[int, Row]:
    """A transcript travels as JSON, since a model may write numbers and characters that msgpack cannot hold."""
    fields = {
        str(place): [list(x.response), [x.prompt, x.prompt_routing, None, *x[3:]], json.dumps(rest)]
        for place, (x, *rest) in rows.items()
    }
    return {
        int(place): Row(Trajectory(*others)._replace(response=TokenRecord(*response)), *json.loads(rest))
        for data in all_gather_bytes(msgpack_serialize(fields))
        for place, (response, others, rest) in msgpack_restore(data).items()
    }


class Scored(NamedTuple):
    rows: list[Row]
    """This host's."""
    scores: Scores
    """Of the global batch."""
    width: int

    @classmethod
    def of(cls, collected: Collected, scores: Scores) -> "Scored":
        rows = [Row(trajectory, None, []) for trajectory in collected.trajectories]
        for i, x in enumerate(collected.episodes):
            rewards = [[end - 1, reward] for (_, end), reward in zip(x.spans[:-1], x.episode.rewards, strict=False)]
            rows[i] = Row(rows[i].trajectory, x.transcript(), rewards)
        return cls(rows, scores, collected.batch.width)

    def token_scores(self, own: np.ndarray, max_new_tokens: int) -> np.ndarray:
        """`[B, T]`. A turn's reward lies on its last token, and the rest of the score on the last turn's."""
        scores = np.zeros((len(own), max_new_tokens), np.float32)
        for on_tokens, total, row in zip(scores, np.nan_to_num(self.scores.values[own]), self.rows, strict=True):
            for place, reward in row.turn_rewards:
                on_tokens[place] = reward
            on_tokens[len(row.trajectory.response.tokens) - 1] = total - on_tokens.sum()
        return scores

    def has_signal(self, group_size: int) -> np.ndarray:
        """For each group, whether its scores differ. NaN is no score."""
        groups = self.scores.values.reshape(-1, group_size)
        return np.fmax.reduce(groups, 1) > np.fmin.reduce(groups, 1)

    def refilled(self, other: "Scored", own: np.ndarray, group_size: int) -> "Scored":
        """DAPO's dynamic sampling (Yu et al. 2025): a group whose scores are all equal gives way to one of `other`.

        `own` are this host's places in the global batch. The rewards' notes are dropped.
        """
        wanting, offered = np.flatnonzero(~self.has_signal(group_size)), np.flatnonzero(other.has_signal(group_size))
        count, by_group = min(len(wanting), len(offered)), np.full(len(self.scores.values), -1).reshape(-1, group_size)
        by_group[wanting[:count]] = offered[:count, None] * group_size + np.arange(group_size)
        sources, absent = by_group.ravel(), np.full(by_group.size, np.nan, np.float32)
        moved = _from_all_hosts({place: row for place, row in zip(own, other.rows, strict=True) if place in sources})

        def chosen(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(sources < 0, old, new[sources])

        old, new = self.scores.figures, other.scores.figures
        figures = {name: chosen(old.get(name, absent), new.get(name, absent)) for name in old | new}
        rows = [moved.get(source, row) for source, row in zip(sources[own].tolist(), self.rows, strict=True)]
        return Scored(
            rows, Scores(chosen(self.scores.values, other.scores.values), figures), max(self.width, other.width)
        )

    def samples(self, tokenizer: Any, own: np.ndarray, token_kl: Any) -> list[Record]:
        """The lines of samples.jsonl, for the first of this host's rows."""
        samples, rows = [], self.rows[:SAMPLES_LOGGED]
        ids, kl = token_ids(row.trajectory for row in rows), None if token_kl is None else np.asarray(token_kl)
        for i, (prompt, response) in enumerate(zip(*decode_rows(tokenizer, ids), strict=True)):
            sample: Record = {"prompt": prompt, "response": response, "reward": float(self.scores.values[own[i]])}
            sample |= {name: float(x[own[i]]) for name, x in self.scores.figures.items()}
            if rows[i].transcript is not None:
                sample["episode"] = rows[i].transcript
            if notes := {name: cells[i] for name, cells in self.scores.notes.items() if i < len(cells)}:
                sample["notes"] = notes
            if kl is not None:
                sample["tokens"] = token_texts(tokenizer, *ids[i])
                sample["kl"] = [round(x, 3) if np.isfinite(x) else None for x in kl[own[i], : len(ids[i][1])].tolist()]
            samples.append(sample)
        return samples
