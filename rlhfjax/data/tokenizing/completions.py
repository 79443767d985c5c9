"""Rows for the offline algorithms: one or two sequences each, with the tokens to train on."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from rlhfjax.data.reading.messages import PREFILL, UNTRAINED, Content, Messages, characters
from rlhfjax.data.reading.shapes import Example, Need, Shape
from rlhfjax.data.tokenizing.conversations import Rendered
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.cutting import Cutter
from rlhfjax.data.tokenizing.reasoning import split_reasoning
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.sequences import Sequence, SequenceTokenizer
from rlhfjax.data.tokenizing.table import TRAINED_MARKS, Row, excerpt
from rlhfjax.data.tokenizing.tokens import PromptTokenizer, unknown_token

NOTHING_TO_TRAIN = "dropped with nothing to train on"
ALIKE = "dropped with both sides alike"
SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.list_(pa.int32())),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "label": pa.bool_(),
        "margin": pa.float32(),
        "longer_wins": pa.float32(),
    }
)


class CompletionEncoder:
    """For SFT, KTO and DPO."""

    schema = SCHEMA

    def __init__(self, need: Need, tokenizer: Any, renderer: Renderer, max_length: int, unpair: bool = False) -> None:
        self.need: Need = "pairs" if unpair else need
        self._tokenizer, self._renderer, self._unpair = tokenizer, renderer, unpair
        self._tokenize, self._tokenize_prompts = SequenceTokenizer(tokenizer), PromptTokenizer(tokenizer)
        self._is_labelled = need == "labelled"
        self._unknown = unknown_token(tokenizer)
        self.splits_conversations = self.need == "completions"
        """Whether a conversation becomes several rows where the template rewrites its history."""
        # An encoder's task is named at the start of its prompt, so there a cut spares all that it can, and the EOS.
        self.cutter = Cutter(max_length, max_length if self._tokenize.apart else len(self._tokenize.lead))

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._renderer.wraps(prompt, notes)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        parts = [[part for kept in self._select(e, counts) for part in self._render(kept, counts)] for e in examples]
        sequences = iter(self._tokenize([text for own in parts for _, texts in own for text in texts]))
        rows = []
        for own in parts:
            fitted = [(part, self._fitted(part, [next(sequences) for _ in texts], counts)) for part, texts in own]
            if self.need == "pairs" and are_alike([side for _, cut in fitted for side in cut], counts):
                continue
            rows += [self._row(part, cut, counts) for part, cut in fitted if cut]
        return rows

    def _row(self, example: Example, cut: list[Sequence], counts: Counts) -> Row:
        counts["with a completion that had not ended, and is trained with no ending"] += bool(example.unfinished)
        if self._is_labelled:
            counts["with no prompt, so that z0 is not from mismatched pairs"] += not example.prompt
            counts.add_mismatched(self.cutter.max_length - cut[0].prompt_length, cut[0].completion_length)
        counts["with text that the tokenizer does not know"] += any(self._unknown in s.tokens for s in cut)
        return table_row(example, cut, counts, joined=not self._tokenize.apart)

    def show(self, row: Row) -> str:
        return show_row(self._tokenizer, row)

    def _select(self, example: Example, counts: Counts) -> list[Example]:
        if self._unpair:
            return [_side(example, index, label=index == 0) for index in range(2)]
        if self.need != "completions":
            return [example]
        if example.label is False:
            counts["dropped as labelled undesirable"] += 1
            return []
        if example.prompt == "" and not str(example.completions[0]).strip():
            counts[NOTHING_TO_TRAIN] += 1
            return []
        return [example if example.label is None and len(example.completions) == 1 else _side(example, 0, None)]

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
        return [(part, _left_open(part, texts)) for part, texts in parts]

    def _fitted(self, example: Example, whole: list[Sequence], counts: Counts) -> list[Sequence]:
        """No sequences if the row is dropped."""
        where, prompt, options = example.where, example.prompt, example.template_options
        if not all(sequence.completion_length for sequence in whole):
            counts[NOTHING_TO_TRAIN] += 1
            return []
        if isinstance(prompt, str):
            return self.cutter.plain(whole, counts)

        def count(messages: Messages) -> int:
            return len(self._tokenize_prompts([self._renderer.prompt(where, messages, options=options)])[0])

        @cache
        def prefilled() -> int:
            has_prefill = any(PREFILL in side[0] for side in example.completions)
            return max(sequence.prompt_length for sequence in whole) - count(prompt) if has_prefill else 0

        def encode(messages: Messages) -> list[Sequence]:
            texts = [self._renderer.joined(where, messages, side, options) for side in example.completions]
            return self._tokenize(_left_open(example, texts))

        return self.cutter.chat(self._tokenizer, prompt, whole, lambda m: count(m) + prefilled(), encode, counts)


def _side(example: Example, index: int, label: bool | None) -> Example:
    unfinished = (0,) if index in example.unfinished else ()
    return replace(example, completions=(example.completions[index],), label=label, margin=0.0, unfinished=unfinished)


def _left_open(example: Example, texts: list[Rendered]) -> list[Rendered]:
    """A completion that had not ended loses whatever the template wrote after its text."""
    texts = list(texts)
    for index in example.unfinished:
        text, side = texts[index].text, example.completions[index]
        if isinstance(side, list):
            tail = split_reasoning(side[-1]).answer.strip() or split_reasoning(side[-1]).reasoning
            start = texts[index].trained[-1][0]
            text = text[: max(text.rfind(tail) + len(tail), start) if tail else start]
        texts[index] = replace(texts[index], text=text, has_ended=False)
    return texts


def are_alike(sides: list[Sequence], counts: Counts) -> bool:
    """Such a pair teaches nothing, so it is counted as dropped."""
    is_alike = len(sides) == 2 and sides[0].tokens == sides[1].tokens
    counts[ALIKE] += is_alike
    return is_alike


def _part_of(example: Example, text: Rendered) -> Example:
    """The replies of a conversation that one text trains, with all before them as the prompt."""
    messages: Any = [*example.prompt, *example.completions[0]]
    first, last = text.replies[0], text.replies[-1]
    unfinished = example.unfinished if last == len(messages) - 1 else ()
    return replace(example, prompt=messages[:first], completions=(messages[first : last + 1],), unfinished=unfinished)


def _is_empty(completion: Content) -> bool:
    if isinstance(completion, str):
        return not completion.strip()
    replies = (m for m in completion if m["role"] == "assistant" and UNTRAINED not in m)
    return any(not reply["content"].strip() and "tool_calls" not in reply for reply in replies)


def table_row(example: Example, sequences: list[Sequence], counts: Counter[str], joined: bool = True) -> Row:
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
