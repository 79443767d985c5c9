"""Rows for PPO: a prompt's tokens, and the row's other columns for the reward."""

import pickle
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.messages import UNTRAINED, Messages
from rlhfjax.data.reading.shapes import Example, Need, Shape
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.shortening import SHORTENED, TOO_LONG, shortened
from rlhfjax.data.tokenizing.table import Row, excerpt
from rlhfjax.data.tokenizing.tokens import PromptTokenizer, feeds_encoder
from rlhfjax.errors import UserError, require

KeepPrompt = Literal["auto", "start", "end"]


class PromptSource(NamedTuple):
    content: Messages | None
    """The messages that the model saw, or None for a plain prompt."""
    template_options: dict[str, Any]


def _tool_names(template_options: dict[str, Any]) -> set[str]:
    return {str(tool.get("function", tool).get("name")) for tool in template_options["tools"] or ()}


class PromptEncoder:
    need: Need = "prompts"
    # Other columns can differ in type from row to row, which an Arrow column cannot.
    schema = pa.schema(
        {"tokens": pa.list_(pa.int32()), "length": pa.int32(), "other_columns": pa.binary(), "source": pa.binary()}
    )

    def __init__(
        self,
        tokenizer: Any,
        renderer: Renderer,
        limit: int,
        keep: KeepPrompt = "auto",
        template_options: dict[str, Any] | None = None,
    ) -> None:
        self._options = template_options or {}
        self._tokenizer, self._renderer, self._limit, self._keep = tokenizer, renderer, limit, keep
        self._tokenize = PromptTokenizer(tokenizer)
        self.other_columns: dict[str, str] = {}
        """The spelling first seen of each other column, by its plain name."""

    def wraps(self, prompt: str, notes: set[str]) -> bool:
        return self._renderer.wraps(prompt, notes, has_tools="tools" in self._options)

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        opens = shape.opens_text or feeds_encoder(self._tokenizer)
        keep_start = opens if self._keep == "auto" else self._keep == "start"
        sources = list(map(self._source, examples))
        texts = [self._checked_text(example, source, counts) for example, source in zip(examples, sources, strict=True)]
        rows = []
        for example, source, tokens in zip(examples, sources, self._tokenize(texts), strict=True):
            if len(tokens) > self._limit:
                if source.content or not shape.opens_text:  # a text is meant to be cut to its opening
                    counts.add_cut_prompt("--max-prompt-tokens", len(tokens))
                if source.content:
                    source, tokens = self._shortened(example.where, source, len(tokens))
                    counts[SHORTENED if tokens else TOO_LONG] += 1
                else:
                    tokens = self._tokenize.cut(tokens, self._limit, keep_start)
                    counts[f"cut to their {'first' if keep_start else 'last'} {self._limit} tokens"] += 1
            if tokens:
                others, packed = self._pack(example.other_columns), pickle.dumps(tuple(source))
                rows.append({"tokens": tokens, "length": len(tokens), "other_columns": others, "source": packed})
        return rows

    def _checked_text(self, example: Example, source: PromptSource, counts: Counts) -> str:
        if source.content is None:
            return str(example.prompt)
        notes: set[str] = set()
        text = self._renderer.prompt(example.where, source.content, source.template_options, notes)
        counts.add_notes(notes)
        return text

    def _shortened(self, where: str, source: PromptSource, length: int) -> tuple[PromptSource, list[int]]:
        """With no tokens if the chat cannot be made to fit."""

        def encode(messages: Messages) -> list[int]:
            return self._tokenize([self._renderer.prompt(where, messages, source.template_options)])[0]

        whole, keep_start = source.content or [], self._keep == "start"
        messages = shortened(self._tokenizer, whole, length, self._limit, lambda m: len(encode(m)), keep_start)
        return source._replace(content=messages), encode(messages) if messages else []

    def _source(self, example: Example) -> PromptSource:
        prompt, options = example.prompt, self._options | example.template_options
        if "tools" in self._options and (missing := _tool_names(options) - _tool_names(self._options)):
            raise UserError(
                f"{example.where}: the row describes the tool {min(missing)!r}, which the run cannot call. Add it to "
                '--tools, or pass --tools-column "" to describe only the run\'s own.'
            )
        if isinstance(prompt, str):
            remedy = "Give it as messages, or as the bare question in a prompt column."
            require("tools" not in options, f"{example.where}: tools cannot be added to this prompt's text. {remedy}")
            return PromptSource(None, options)
        options = self._renderer.with_thinking(example.where, prompt[-1:], options, set())  # for a prefilled reply
        return PromptSource([{k: v for k, v in message.items() if k != UNTRAINED} for message in prompt], options)

    def sources(self, packed: list[bytes]) -> list[PromptSource]:
        """From a batch's "source" column."""
        return [PromptSource(*pickle.loads(row)) for row in packed]

    def show(self, row: Row) -> str:
        return f"  first prompt: {excerpt(self._tokenizer.decode(row['tokens']))}"

    def _pack(self, columns: dict[str, Any]) -> bytes:
        for name in columns:
            self.other_columns.setdefault(plain_name(name), name)
        return pickle.dumps(sorted({plain_name(name): value for name, value in columns.items()}.items()), protocol=5)

    def unpack(self, packed: list[bytes]) -> dict[str, list[Any]]:
        """A batch's other columns, with None where a row lacks one."""
        rows = [dict(pickle.loads(row)) for row in packed]
        return {name: [row.get(plain) for row in rows] for plain, name in self.other_columns.items()}


class ColumnsEncoder(PromptEncoder):
    """For an agent, whose prompts are not known ahead. Each may be as long as the limit."""

    need: Need = "columns"

    def encode(self, examples: list[Example], shape: Shape, counts: Counts) -> list[Row]:
        row = {"tokens": [], "length": self._limit, "source": pickle.dumps((None, {}))}
        return [row | {"other_columns": self._pack(x.other_columns)} for x in examples]

    def show(self, row: Row) -> str:
        return f"  first row: {excerpt(str(dict(pickle.loads(row['other_columns']))))}"
