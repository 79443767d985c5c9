"""A batch of sampled responses in each form that a reward may ask for, and what a reward makes of them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.reading.messages import Messages


class Texts(NamedTuple):
    prompts: list[str]
    """As the model saw them."""
    responses: list[str]


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """Every list has one entry per row."""

    texts: Texts
    """Without special tokens."""
    tagged: Texts
    """With all special tokens but BOS, EOS and padding."""
    response_ids: list[list[int]]
    conversations: list[Messages | None]
    """Each prompt's messages, or None if it is plain text."""
    template_options: list[dict[str, Any]]
    columns: dict[str, list[Any]]
    episodes: list[Messages] | None = None
    """All the messages after each prompt. The responses in `texts` are then each episode's last turn."""
    environments: list[Any] | None = None
    step: int = 0
    total_steps: int = 0

    def __len__(self) -> int:
        return len(self.response_ids)

    def only(self, rows: list[int]) -> "Sampled":
        def taken(cells: list[Any]) -> list[Any]:
            return [cells[row] for row in rows]

        lists: dict[str, Any] = {name: taken(x) for name, x in vars(self).items() if isinstance(x, list)}
        texts, tagged = (Texts(*map(taken, x)) for x in (self.texts, self.tagged))
        columns = {name: taken(cells) for name, cells in self.columns.items()}
        return replace(self, texts=texts, tagged=tagged, columns=columns, **lists)

    def prompts_and_replies(self, texts: Texts) -> tuple[list[Any], list[Any]]:
        """Messages for the rows that are conversations, and `texts` for the others."""
        rows = list(zip(self.conversations, *texts, strict=True))
        prompts = [prompt if messages is None else messages for messages, prompt, _ in rows]
        replies = [text if messages is None else [{"role": "assistant", "content": text}] for messages, _, text in rows]
        for i, episode in enumerate(self.episodes or ()):
            replies[i] = replies[i] if self.conversations[i] is None else episode
        return prompts, replies


@dataclass
class Scores:
    values: np.ndarray
    """`[B]`, with NaN where the reward does not apply."""
    figures: dict[str, np.ndarray] = field(default_factory=dict)
    """Further `[B]` arrays, whose means are logged by name."""
    notes: dict[str, list[Any]] = field(default_factory=dict)
    """Further fields for each row of samples.jsonl."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why the machinery could not score a row, by its index. Unlike where a reward does not apply, no sum is left."""
    seconds: float = 0.0
    """How long the user's functions took."""

    def spread(self, rows: list[int], size: int) -> "Scores":
        """These are the scores of `rows`, in a batch of `size` whose other rows have none."""

        def placed(values: np.ndarray) -> np.ndarray:
            whole = np.full(size, np.nan, np.float32)
            whole[rows] = values
            return whole

        figures = {name: placed(x) for name, x in self.figures.items()}
        by_row = {name: dict(zip(rows, cells, strict=False)) for name, cells in self.notes.items()}
        notes = {name: [cells.get(row) for row in range(size)] for name, cells in by_row.items()}
        return Scores(placed(self.values), figures, notes, {rows[i]: why for i, why in self.failures.items()})


def mean_where_scored(values: np.ndarray) -> np.floating:
    scored = values[~np.isnan(values)]
    return scored.mean() if len(scored) else np.float32("nan")


def lacks_a_term(term: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """The responses that one reward gave None, though it scored another response to the same one of `prompts`.

    It applies to that prompt, then, and a 0 in its place would rank the response against the others.
    """
    return np.isnan(term) & np.isin(prompts, prompts[~np.isnan(term)])
