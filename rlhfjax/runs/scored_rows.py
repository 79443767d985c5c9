"""A step's scored trajectories: how DAPO refills them, what the learner gets of them, and what is logged."""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from rlhfjax.data.reading.messages import Messages
from rlhfjax.parallel.hosts import all_gather_bytes, all_gather_hosts
from rlhfjax.rewards.responses import Scores
from rlhfjax.runs.job import Record
from rlhfjax.sampling.trajectories import Trajectory
from rlhfjax.tasks.attempts import Collected
from rlhfjax.tasks.row_facts import numbers, reference_answer
from rlhfjax.tasks.text import decode_rows, token_ids, token_texts

SAMPLES_LOGGED = 8


class Row(NamedTuple):
    trajectories: list[Trajectory]
    """One, unless an agent has several sequences."""
    transcript: Messages | None
    turn_rewards: list[list[Any]]
    """The environment's for all turns but the last, each after the place of its turn's last token."""
    notes: dict[str, Any]
    """The rewards', for samples.jsonl."""
    answer: str | None = None
    """The data's, for samples.jsonl too."""
    columns: Any = None
    """For the loss."""


def _from_all_hosts(rows: dict[int, Row]) -> dict[int, Row]:
    """A transcript travels as JSON, since a model may write numbers and characters that msgpack cannot hold."""
    fields = {str(place): [[x.saved() for x in own], json.dumps(rest)] for place, (own, *rest) in rows.items()}
    return {
        int(place): Row(list(map(Trajectory.from_saved, own)), *json.loads(rest))
        for data in all_gather_bytes(msgpack_serialize(fields))
        for place, (own, rest) in msgpack_restore(data).items()
    }


class Scored(NamedTuple):
    rows: list[Row]
    """This host's."""
    scores: Scores
    """Of the global batch."""
    width: int

    @classmethod
    def of(
        cls, collected: Collected, scores: Scores, own: np.ndarray, answers: Sequence[str], for_loss: Sequence[str]
    ) -> "Scored":
        """`own` are this host's places in the global batch. Rows that another host has sampled come here.

        `answers` and `for_loss` are names of columns.
        """
        rows = {}
        for i, (place, attempt) in enumerate(zip(collected.places.tolist(), collected.attempts, strict=True)):
            assert attempt.trajectory
            notes = {name: cells[i] for name, cells in scores.notes.items() if i < len(cells)}
            turns = zip(x.spans[:-1], x.episode.rewards, strict=False) if (x := attempt.runner) else ()
            rewards = [[end - 1, reward] for (_, end), reward in turns]
            facts = reference_answer(attempt.columns, answers), numbers(attempt.columns, for_loss)
            rows[place] = Row([attempt.trajectory, *attempt.forks], attempt.transcript(), rewards, notes, *facts)
        rows |= _from_all_hosts({place: rows[place] for place in rows.keys() - set(own.tolist())})
        return cls([rows[place] for place in own.tolist()], scores, collected.width)

    def staleness(self, step: int, own: np.ndarray) -> np.floating:
        """The mean number of steps between a scored token's weights and that step's."""
        scored = (x for row in compress(self.rows, ~np.isnan(self.scores.values[own])) for x in row.trajectories)
        ages = np.concatenate([[], *(step - x.versions[x.response.mask] for x in scored)])
        total, count = all_gather_hosts(np.array([[ages.sum(), len(ages)]], np.int32)).sum(0)
        return np.float32(total / count if count else np.nan)

    def token_scores(self, own: np.ndarray, max_new_tokens: int) -> np.ndarray:
        """`[B, T]`. A turn's reward lies on its last token, and the rest of the score on the last turn's."""
        scores = np.zeros((len(own), max_new_tokens), np.float32)
        for on_tokens, total, row in zip(scores, np.nan_to_num(self.scores.values[own]), self.rows, strict=True):
            for place, reward in row.turn_rewards:
                on_tokens[place] = reward
            on_tokens[len(row.trajectories[0].response.tokens) - 1] = total - on_tokens.sum()
        return scores

    def has_signal(self, group_size: int) -> np.ndarray:
        """For each group, whether its scores differ. NaN is no score."""
        groups = self.scores.values.reshape(-1, group_size)
        return np.fmax.reduce(groups, 1) > np.fmin.reduce(groups, 1)

    def refilled(self, other: "Scored", own: np.ndarray, group_size: int) -> "Scored":
        """DAPO's dynamic sampling (Yu et al. 2025): a group whose scores are all equal gives way to one of `other`.

        `own` are this host's places in the global batch.
        """
        wanting, offered = np.flatnonzero(~self.has_signal(group_size)), np.flatnonzero(other.has_signal(group_size))
        count, by_group = min(len(wanting), len(offered)), np.full(len(self.scores.values), -1).reshape(-1, group_size)
        by_group[wanting[:count]] = offered[:count, None] * group_size + np.arange(group_size)
        sources, absent = by_group.ravel(), np.full(by_group.size, np.nan, np.float32)
        moved = _from_all_hosts(
            {place: x for place, x in zip(own.tolist(), other.rows, strict=True) if place in sources}
        )

        def chosen(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(sources < 0, old, new[sources])

        old, new = self.scores.figures, other.scores.figures
        figures = {name: chosen(old.get(name, absent), new.get(name, absent)) for name in old | new}
        rows = [moved.get(source, row) for source, row in zip(sources[own].tolist(), self.rows, strict=True)]
        values, seconds = chosen(self.scores.values, other.scores.values), self.scores.seconds + other.scores.seconds
        return Scored(rows, Scores(values, figures, seconds=seconds), max(self.width, other.width))

    def samples(self, tokenizer: Any, own: np.ndarray, token_kl: Any) -> list[Record]:
        """The lines of samples.jsonl, for the first of this host's rows."""
        samples, rows = [], self.rows[:SAMPLES_LOGGED]
        ids, kl = token_ids(row.trajectories[0] for row in rows), None if token_kl is None else np.asarray(token_kl)
        for i, (prompt, response) in enumerate(zip(*decode_rows(tokenizer, ids), strict=True)):
            sample: Record = {"prompt": prompt, "response": response, "reward": float(self.scores.values[own[i]])}
            sample |= {name: float(x[own[i]]) for name, x in self.scores.figures.items()}
            sample |= {"length": len(ids[i][1]), "ended": all(x.ended for x in rows[i].trajectories)}
            if rows[i].answer is not None:
                sample["answer"] = rows[i].answer
            if rows[i].transcript is not None:
                sample["episode"] = rows[i].transcript
            if rows[i].notes:
                sample["notes"] = rows[i].notes
            if kl is not None:
                sample["tokens"] = token_texts(tokenizer, *ids[i])
                sample["kl"] = [round(x, 3) if np.isfinite(x) else None for x in kl[own[i], : len(ids[i][1])].tolist()]
            samples.append(sample)
        return samples
