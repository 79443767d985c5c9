"""Rows for the offline algorithms: one or two sequences each, with the tokens to train on."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from rlhfjax.data.reading.cells import Content
from rlhfjax.data.reading.messages import PREFILL, UNTRAINED, Messages, characters
from rlhfjax.data.reading.shapes import Example, Need, Shape
from rlhfjax.data.tokenizing.conversations import Rendered
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.sequences import Sequence, SequenceTokenizer
from rlhfjax.data.tokenizing.shortening import SHORTENED, TOO_LONG, shortened
from rlhfjax.data.tokenizing.table import TRAINED_MARKS, Row, excerpt
from rlhfjax.data.tokenizing.tokens import PromptTokenizer, keep_end, unknown_token

NOTHING_TO_TRAIN = "dropped with nothing to train on"
END_CUT = "with the completion's end cut"
SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.list_(pa.int32())),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "label": pa.bool_(),
        "margin": pa.float32(),
        "longer_wins": pa.float32(),
    }
)


@dataclass(frozen=True)
class Cutter:
    max_length: int
    lead: int
    """Special tokens at the start, which a cut spares."""

    def prompt_room(self, completion_length: int) -> int:
        return max(self.max_length - completion_length, self.max_length // 4, 1)

    def __call__(self, sequence: Sequence, completion_length: int) -> Sequence:
        """The prompt loses its start, down to a quarter of the length; only then does the completion lose its end."""
        room, split = self.prompt_room(completion_length), sequence.prompt_length
        tokens, trained = ((keep_end(x[:split], room, self.lead) + x[split:])[: self.max_length] for x in sequence)
        return Sequence(tokens, trained)

    def together(self, whole: list[Sequence], counts: Counter[str]) -> list[Sequence]:
        """Cuts by the longer completion, so that both sides of a pair keep the same prompt."""
        if (
            all(len(sequence.tokens) <= self.max_length for sequence in whole)
            and len({s.prompt_length for s in whole}) == 1
        ):
            return whole
        cut = [self(sequence, max(s.completion_length for s in whole)) for sequence in whole]
        changes = list(zip(whole, cut, strict=True))
        counts[f"with the prompt's {'end' if self.lead >= self.max_length else 'start'} cut"] += any(
            a.prompt_length > b.prompt_length for a, b in changes
        )
        counts[END_CUT] += any(a.completion_length > b.completion_length for a, b in changes)
        return cut


class CompletionEncoder:
    """For SFT, KTO and DPO."""

    schema = SCHEMA

    def __init__(self, need: Need, tokenizer: Any, renderer: Renderer, max_length: int, unpair: bool = False) -> None:
        self.need: Need = "pairs" if unpair else need
        self._tokenizer, self._renderer, self._unpair = tokenizer, renderer, unpair
        self._tokenize, self._tokenize_prompts = SequenceTokenizer(tokenizer), PromptTokenizer(tokenizer)
        self._unknown = unknown_token(tokenizer)
        self.splits_conversations = self.need == "completions"
        """Whether a conversation becomes several rows where the template rewrites its history."""
        # An encoder's task is named at the start of its prompt, so there a cut spares all that it can, and the EOS.
        self.cutter = Cutter(max_length, max_length if self._tokenize.apart else len(self._tokenize.lead))

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._renderer.wraps(prompt, notes)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        selected = (kept for example in examples for kept in self._select(example, counts))
        rendered = [part for example in selected for part in self._render(example, counts)]
        sequences = iter(self._tokenize([text for _, texts in rendered for text in texts]))
        rows = []
        for example, texts in rendered:
            whole = [next(sequences) for _ in texts]
            if not all(sequence.completion_length for sequence in whole):
                counts[NOTHING_TO_TRAIN] += 1
            elif cut := self._fitted(example, whole, counts):
                counts["with no prompt, so that z0 is not from mismatched pairs"] += (
                    example.label is not None and not example.prompt
                )
                counts["with text that the tokenizer does not know"] += any(self._unknown in s.tokens for s in whole)
                rows.append(table_row(example, cut, counts, joined=not self._tokenize.apart))
        return rows

    def show(self, row: Row) -> str:
        return show_row(self._tokenizer, row)

    def _select(self, example: Example, counts: Counts) -> list[Example]:
        if self._unpair:
            verdicts = zip(example.completions, (True, False), strict=True)
            return [
                replace(example, completions=(completion,), label=label, margin=0.0) for completion, label in verdicts
            ]
        if self.need != "completions":
            return [example]
        if example.label is False:
            counts["dropped as labelled undesirable"] += 1
            return []
        if example.prompt == "" and not str(example.completions[0]).strip():
            counts[NOTHING_TO_TRAIN] += 1
            return []
        is_bare = example.label is None and len(example.completions) == 1
        return [example if is_bare else replace(example, completions=example.completions[:1], label=None)]

    def _render(self, example: Example, counts: Counts) -> list[tuple[Example, list[Rendered]]]:
        """The example of each row that this one becomes, with the text of each of its completions."""
        notes: set[str] = set()
        replies = [message for side in example.completions if isinstance(side, list) for message in side]
        options = self._renderer.with_thinking(example.where, replies, example.template_options, notes)
        where, prompt, example = example.where, example.prompt, replace(example, template_options=options)
        if self.splits_conversations:
            texts = self._renderer.sequences(where, prompt, example.completions[0], options, notes)
            parts = [(_part_of(example, text) if text.replies else example, [text]) for text in texts]
        else:
            texts = [self._renderer.joined(where, prompt, side, options, notes) for side in example.completions]
            parts = [(example, texts)] if all(text.trained for text in texts) else []
        if len(parts) > 1:
            notes.add("split into several sequences, as the template rewrites history")
        counts.add_notes(notes if parts else [NOTHING_TO_TRAIN])
        return parts

    def _fitted(self, example: Example, whole: list[Sequence], counts: Counts) -> list[Sequence]:
        """No sequences if the row cannot be made to fit."""
        limit, longest = self.cutter.max_length, max(len(sequence.tokens) for sequence in whole)
        room = self.cutter.prompt_room(max(sequence.completion_length for sequence in whole))
        if longest > limit and max(sequence.prompt_length for sequence in whole) > room:
            counts.add_cut_prompt("--max-length", longest)
            if isinstance(example.prompt, list):
                whole = self._with_shorter_chat(example, example.prompt, whole, room, counts)
        if isinstance(example.prompt, str):
            return self.cutter.together(whole, counts)
        counts[END_CUT] += any(len(sequence.tokens) > limit for sequence in whole)
        return [Sequence(tokens[:limit], trained[:limit]) for tokens, trained in whole]

    def _with_shorter_chat(
        self, example: Example, prompt: Messages, whole: list[Sequence], room: int, counts: Counts
    ) -> list[Sequence]:
        """A system message may need more than the prompt's `room`. The completion then gives up more of its end."""
        where, options, limit = example.where, example.template_options, self.cutter.max_length
        length = max(sequence.prompt_length for sequence in whole)

        def count(messages: Messages) -> int:
            return len(self._tokenize_prompts([self._renderer.prompt(where, messages, options=options)])[0])

        prefilled = length - count(prompt) if any(PREFILL in side[0] for side in example.completions) else 0
        for most in sorted({room, max(room, limit // 2), max(room, 3 * limit // 4)}):
            messages = shortened(
                self._tokenizer, prompt, length - prefilled, most - prefilled, count, self._tokenize.apart
            )
            if messages is prompt:
                return whole
            if messages is not None:
                cut = self._tokenize(
                    [self._renderer.joined(where, messages, side, options) for side in example.completions]
                )
                if all(sequence.prompt_length < limit for sequence in cut):
                    counts[SHORTENED] += 1
                    return cut
        counts[TOO_LONG] += 1
        return []


def _part_of(example: Example, text: Rendered) -> Example:
    """The replies of a conversation that one text trains, with all before them as the prompt."""
    messages: Any = [*example.prompt, *example.completions[0]]
    first, last = text.replies[0], text.replies[-1]
    return replace(example, prompt=messages[:first], completions=(messages[first : last + 1],))


def _is_empty(completion: Content) -> bool:
    if isinstance(completion, str):
        return not completion.strip()
    replies = (m for m in completion if m["role"] == "assistant" and UNTRAINED not in m)
    return any(not reply["content"].strip() and "tool_calls" not in reply for reply in replies)


def table_row(example: Example, sequences: list[Sequence], counts: Counter[str], joined: bool = True) -> Row:
    counts["with both sides alike"] += len(sequences) == 2 and sequences[0] == sequences[1]
    counts["with an empty completion"] += any(map(_is_empty, example.completions))
    if joined and isinstance(prompt := example.prompt, str) and isinstance(answer := example.completions[0], str):
        joint = prompt[-1:] + answer[:1]
        counts["with no space between prompt and completion"] += len(joint) == 2 and joint.split() == [joint]
    lengths = list(map(characters, example.completions))
    return {
        "tokens": [sequence.tokens for sequence in sequences],
        "trained": [sequence.trained for sequence in sequences],
        "label": example.label,
        "margin": example.margin,
        "longer_wins": float(np.sign(lengths[0] - lengths[-1]) + 1) / 2,
    }


def show_row(tokenizer: Any, row: Row) -> str:
    start, end = TRAINED_MARKS
    titles = (
        ["chosen", "rejected"]
        if len(row["tokens"]) == 2
        else [{None: "first row", True: "first row (good)", False: "first row (bad)"}[row["label"]]]
    )
    lines = [f"  trained text stands between {start} and {end}"] if any(row["trained"][0]) else []
    for title, tokens, trained in zip(titles, row["tokens"], row["trained"], strict=True):
        stretches = groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
        texts = (
            (marked, excerpt(tokenizer.decode([token for token, _ in stretch]), 240)) for marked, stretch in stretches
        )
        lines.append(f"  {title}: " + "".join(f"{start}{text}{end}" if marked else text for marked, text in texts))
    return "\n".join(lines)
