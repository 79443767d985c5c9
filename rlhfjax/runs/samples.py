"""The lines of samples.jsonl."""

from typing import Any

import numpy as np

from rlhfjax.data.reading.messages import Messages
from rlhfjax.generation import Responses
from rlhfjax.rewards.responses import Scores
from rlhfjax.runs.episodes import Row
from rlhfjax.runs.job import Record
from rlhfjax.runs.text import decode_rollout, token_texts

SAMPLES_LOGGED = 8


def transcript(row: Row) -> Messages:
    """An episode's messages, with the environment's reward on each of the model's turns that earned one."""
    rewards = iter(row.episode.rewards)
    return [m | {"reward": x} if m["role"] == "assistant" and (x := next(rewards)) else m for m in row.messages]


def sample_records(
    tokenizer: Any, rollout: Responses, own: np.ndarray, scores: Scores, episodes: dict[int, Messages], token_kl: Any
) -> list[Record]:
    """Of the first of this host's rows. `own` are their places in the global batch, which the other arguments use."""
    samples: list[Record] = [
        {"prompt": prompt, "response": response, "reward": float(scores.values[row])}
        | {name: float(x[row]) for name, x in scores.figures.items()}
        | ({"episode": episodes[row]} if row in episodes else {})
        for prompt, response, row in zip(*decode_rollout(tokenizer, rollout), own[:SAMPLES_LOGGED], strict=False)
    ]
    for name, cells in scores.notes.items():
        for sample, cell in zip(samples, cells, strict=False):
            sample.setdefault("notes", {})[name] = cell
    if token_kl is not None:
        for sample, pieces, kl in zip(
            samples, token_texts(tokenizer, rollout), np.asarray(token_kl)[own], strict=False
        ):
            sample["tokens"] = pieces
            sample["kl"] = [round(x, 3) if np.isfinite(x) else None for x in kl[: len(pieces)].tolist()]
    return samples
