"""Pairs for training a reward model."""

from os.path import commonprefix
from typing import Any

from rlhfjax.data.reading.messages import Content, Messages
from rlhfjax.data.reading.shapes import Example, Need, Shape
from rlhfjax.data.tokenizing.completions import SCHEMA, are_alike, show_row, table_row
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.reward_text import REWARD_TEXT_KEY, RewardFormat, RewardText, as_chat
from rlhfjax.data.tokenizing.sequences import Sequence
from rlhfjax.data.tokenizing.table import Row
from rlhfjax.data.tokenizing.tokens import special_counts
from rlhfjax.errors import UserError, require


class ScoredPairEncoder:
    """For reward models: unless they are cut, the tokens that the same texts would get from `--reward`."""

    need: Need = "pairs"
    schema = SCHEMA

    def __init__(self, tokenizer: Any, renderer: Renderer, max_length: int, form: RewardText | None = None) -> None:
        self._tokenizer, self._renderer, self._asked, self._form = tokenizer, renderer, form, form
        lead, self._closing = special_counts(tokenizer)
        require(max_length > lead + self._closing + 1, f"--max-length {max_length} leaves no room for text.")
        self.cutter = Cutter(max_length, lead)
        # A closing [SEP] is where the score is read, so it goes back on after a cut.
        self._inner = Cutter(max_length - self._closing, lead, closing=self._closing)

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._asked != "joined" and self._renderer.wraps(prompt, notes)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        if self._form is None:
            is_chat = isinstance(examples[0].prompt, list) or self._tokenizer.init_kwargs.get(REWARD_TEXT_KEY) == "chat"
            self._form = "chat" if is_chat else "joined"
        reader = RewardFormat(self._tokenizer, self._form)
        counts.has_conversations |= self._form == "chat"
        texts = []
        for e in examples:
            if isinstance(e.prompt, list) and self._form == "joined" and self._asked is None:
                raise UserError(
                    f"{e.where}: this row is a chat, and the first was plain text. Pass --reward-text chat."
                )
            notes: set[str] = set()
            texts += [reader.text(e.where, e.prompt, answer, e.template_options, notes) for answer in e.completions]
            counts.add_notes(notes)
        encoded = reader.tokens(texts)
        rows = []
        for example, *pair in zip(examples, encoded[::2], encoded[1::2], strict=True):
            cut = self._fitted(reader, example, pair, counts)
            if cut and not are_alike(cut, counts):
                closed = [sequence.tokens + pair[0][len(pair[0]) - self._closing :] for sequence in cut]
                sides = [Sequence(ids, [False] * len(ids)) for ids in closed]
                rows.append(table_row(example, sides, counts, joined=self._form != "chat"))
        return rows

    def _fitted(self, reader: RewardFormat, example: Example, pair: list[list[int]], counts: Counts) -> list[Sequence]:
        """Without the closing tokens. To the cutter, the part that is not the prompt is trained."""

        def split(sides: list[list[int]], start: int) -> list[Sequence]:
            bodies = (ids[: len(ids) - self._closing] for ids in sides)
            return [Sequence(ids, [i >= start for i in range(len(ids))]) for ids in bodies]

        def tokens(prompt: Messages, replies: tuple[Content, ...]) -> list[list[int]]:
            return reader.tokens([reader.text(example.where, prompt, x, example.template_options) for x in replies])

        def measure(prompt: Messages) -> int:
            return len(commonprefix(tokens(prompt, ("A", "B"))))

        def encode(prompt: Messages) -> list[Sequence]:
            return split(tokens(prompt, example.completions), measure(prompt))

        has_template = self._form == "chat" or (self._form == "stripped" and isinstance(example.prompt, list))
        if not has_template or max(map(len, pair)) <= self.cutter.max_length:
            shared = len(commonprefix([ids[: len(ids) - self._closing] for ids in pair]))
            return self._inner.plain(split(pair, shared), counts)
        prompt = as_chat(example.prompt)
        return self._inner.chat(self._tokenizer, prompt, split(pair, measure(prompt)), measure, encode, counts)

    def show(self, row: Row) -> str:
        return show_row(self._tokenizer, row)
