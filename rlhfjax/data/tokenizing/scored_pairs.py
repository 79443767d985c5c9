"""Pairs for training a reward model."""

from dataclasses import replace
from typing import Any

from rlhfjax.data.reading.shapes import Example, Need, Shape
from rlhfjax.data.tokenizing.completions import SCHEMA, Cutter, Sequence, show_row, table_row
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.reward_text import REWARD_TEXT_KEY, RewardFormat, RewardText
from rlhfjax.data.tokenizing.table import Row
from rlhfjax.data.tokenizing.tokens import special_counts
from rlhfjax.errors import require


class ScoredPairEncoder:
    """For reward models: unless they are cut, the tokens that the same texts would get from `--reward`."""

    need: Need = "pairs"
    schema = SCHEMA

    def __init__(self, tokenizer: Any, max_length: int, form: RewardText | None = None) -> None:
        self._tokenizer, self._form = tokenizer, form
        self.renderer = Renderer(tokenizer)
        """Decides whether plain rows become chats."""
        lead, self._closing = special_counts(tokenizer)
        require(max_length > lead + self._closing + 1, f"--max-length {max_length} leaves no room for text.")
        self.cutter = Cutter(max_length, lead)

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._form != "joined" and self.renderer.wraps(prompt, notes)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        if self._form is None:
            is_chat = isinstance(examples[0].prompt, list) or self._tokenizer.init_kwargs.get(REWARD_TEXT_KEY) == "chat"
            self._form = "chat" if is_chat else "joined"
        reader = RewardFormat(self._tokenizer, self._form)
        texts = []
        for e in examples:
            notes: set[str] = set()
            texts += [reader.text(e.where, e.prompt, answer, e.template_options, notes) for answer in e.completions]
            counts.add_notes(notes)
        encoded = reader.tokens(texts)
        inner = replace(self.cutter, max_length=self.cutter.max_length - self._closing)
        rows = []
        for example, *pair in zip(examples, encoded[::2], encoded[1::2], strict=True):
            # To the cutter, all that the two sides share is their prompt. The closing [SEP] goes back on afterwards.
            bodies = [ids[: len(ids) - self._closing] for ids in pair]
            shared = next((i for i, (a, b) in enumerate(zip(*bodies, strict=False)) if a != b), min(map(len, bodies)))
            cut = inner.together([Sequence(ids, [i >= shared for i in range(len(ids))]) for ids in bodies], counts)
            if cut[0].prompt_length < shared:
                counts.add_cut_prompt("--max-length", max(map(len, pair)))
            closed = [sequence.tokens + pair[0][len(bodies[0]) :] for sequence in cut]
            rows.append(table_row(example, [Sequence(ids, [False] * len(ids)) for ids in closed], counts))
        return rows

    def show(self, row: Row) -> str:
        return show_row(self._tokenizer, row)
