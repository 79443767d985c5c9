"""The shapes that data sets come in, each read into one `Example`."""

import os
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from rlhfjax.data.reading.cells import Cells
from rlhfjax.data.reading.columns import TEMPLATE_PARTS, DataOptions, find_columns, list_columns, plain_name
from rlhfjax.data.reading.messages import SYSTEM_ROLES, Content, Messages, as_messages, continued
from rlhfjax.data.reading.text_files import Record
from rlhfjax.data.reading.tools import short_repr
from rlhfjax.errors import UserError

Need = Literal["prompts", "completions", "labelled", "pairs", "columns"]
PROMPT_PARTS = ("prompt", "instruction", "messages")
PAIR = ("chosen", "rejected")

# For each need, the sets of parts that can meet it, best first.
_WITH_COMPLETION = [("prompt", "completion"), ("instruction", "completion"), ("messages", "completion"), ("messages",)]
_PAIRS = [*((part, *PAIR) for part in PROMPT_PARTS), PAIR]
_LAYOUTS: dict[Need, list[tuple[str, ...]]] = {
    "prompts": [*((part,) for part in PROMPT_PARTS), ("text",), PAIR],
    "completions": [*_WITH_COMPLETION[:2], *_PAIRS, *_WITH_COMPLETION[2:], ("text",)],
    "labelled": [(*parts, "label") for parts in [*_WITH_COMPLETION, ("text",)]],
    "pairs": _PAIRS,
}
_REMEDIES: dict[Need, str] = {
    "prompts": "found no prompts. Name their column with --prompt-column.",
    "completions": "found nothing to train on. Pass --prompt-column and --completion-column, or --text-column.",
    "labelled": "found no labelled completions. Pass --prompt-column, --completion-column and --label-column; "
    "or, for chosen and rejected pairs, --unpair.",
    "pairs": "found no preference pairs. Pass --prompt-column, --chosen-column and --rejected-column.",
}
AFTER_LAST_REPLY = "with messages after the last trained reply left out"
Wraps = Callable[[str, set[str]], bool]
"""Whether a plain prompt is to become a user's message. It may add a note on the row to the set."""
_JOINING_SPACE = re.compile(r"\A (?=\S)")  # more than one is an indent
_ASSISTANT_TURN = re.compile(r"(?:^|\s)Assistant:")


@dataclass(frozen=True)
class Example:
    """The prompt and the completions are all text or all messages."""

    where: str
    prompt: Content
    completions: tuple[Content, ...] = ()
    """None, one, or the chosen and the rejected."""
    label: bool | None = None
    margin: float = 0.0
    other_columns: dict[str, Any] = field(default_factory=dict)
    template_options: dict[str, Any] = field(default_factory=dict)
    """The row's tools, and its keyword arguments for the chat template."""
    notes: frozenset[str] = frozenset()
    """What the row holds and the example does not, for the summary."""
    unfinished: tuple[int, ...] = ()
    """Which of the completions had not ended when sampling stopped."""


@dataclass(frozen=True)
class Shape:
    need: Need
    parts: tuple[str, ...]
    """What every row must have."""
    columns: dict[str, str]
    options: DataOptions
    first_keys: frozenset[str]
    wraps: Wraps | None = None
    _columns_by_keys: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict, compare=False)
    """For the last row read. Most rows have the keys of the one before."""

    @classmethod
    def of(cls, first: Record, need: Need, options: DataOptions, wraps: Wraps | None = None) -> "Shape":
        """The best layout that the row has, among those with the columns that the user named."""
        where, row = first
        columns = find_columns(where, row, options)
        named = {part for part, name in options.named_columns().items() if name} - {*TEMPLATE_PARTS, "history"}
        if need == "prompts":
            named &= {*PROMPT_PARTS, "text"}
        layouts = (parts + _optional_parts(need, parts, columns, named) for parts in _LAYOUTS[need])
        parts = next((parts for parts in layouts if named <= set(parts) <= set(columns)), None)
        if parts is None:
            given = f"with {' and '.join(f'--{part}-column' for part in sorted(named))}, " if named else ""
            raise UserError(f"{where}: {given}{_REMEDIES[need]} {list_columns(row)}")
        if options.system_prompt and parts[0] == "text" and need != "prompts":
            raise UserError(f"{where}: plain text has no prompt for --system-prompt to stand before. Leave it out.")
        return cls(need, parts, columns, options, frozenset(map(plain_name, row)), wraps)

    @property
    def opens_text(self) -> bool:
        """Whether prompts are the openings of texts, rather than requests that matter most at their end."""
        return self.parts == ("text",) or self.columns.get(self.parts[0]) == "text"

    def describe(self, first: Record) -> str:
        styles = {"instruction": "Alpaca", "chosen": "implicit prompt"}
        cells, example = self._cells(first), self.read(first)
        chat = "plain prompts, sent as user messages" if isinstance(self._split(cells)[0], str) else "conversational"
        kinds = ["plain" if isinstance(example.prompt, str) else chat, styles.get(self.parts[0])]
        used = [part for part in self._used(cells, example.prompt) if part in self.columns]
        columns = (part if self.columns[part] == part else f"{part} from {self.columns[part]!r}" for part in used)
        unused = ", ".join(map(repr, self._unused(cells, example.prompt)))
        others = f"; {'for the reward' if self.need == 'prompts' else 'not used'}: {unused}" if unused else ""
        return f"{' + '.join(columns)} ({', '.join(filter(None, kinds))}){others}"

    def _used(self, cells: Cells, prompt: Content) -> tuple[str, ...]:
        """The parts that every row has, and then those that a row may have or lack."""
        extras = {"text": (), "instruction": ("system", "history", "input")}.get(self.parts[0], ("system",))
        history = ("history",) if self._has_history(cells) else ()
        return self.parts + extras + history + (() if isinstance(prompt, str) else TEMPLATE_PARTS)

    def _unused(self, cells: Cells, prompt: Content) -> list[str]:
        flags = {f"{self.columns[part]}_ended" for part in self._answers}
        return [name for name in cells.without(*self._used(cells, prompt)) if plain_name(name) not in flags]

    @property
    def _answers(self) -> list[str]:
        return [part for part in self.parts if part in ("completion", *PAIR)]

    def _has_history(self, cells: Cells) -> bool:
        """Beside a plain prompt, a list of this name makes a chat. Prose there is something else, as a patient's."""
        return self.parts[0] == "prompt" and cells.has_list("history") and isinstance(cells.value("prompt"), str)

    def _cells(self, record: Record) -> Cells:
        """JSON rows differ in their keys, so a later one can have parts that the first had not."""
        keys = tuple(record[1])
        if keys not in self._columns_by_keys:
            self._columns_by_keys.clear()
            self._columns_by_keys[keys] = find_columns(*record, self.options) | self.columns
        cells = Cells(record, self._columns_by_keys[keys])
        for part in _optional_parts(self.need, self.parts, ("label", "margin"), ()):
            if part not in self.parts and cells.has(part):
                raise cells.refuse(part, "is here, but not in the first row. Give it in every row or in none.")
        return cells

    def read(self, record: Record) -> Example:
        cells = self._cells(record)
        prompt, completions = self._split(cells)
        if self.options.system_prompt and self.parts[0] == "chosen" and isinstance(prompt, str):
            raise cells.refuse("chosen", "is plain text with no prompt column. Add one, or leave out --system-prompt.")
        if isinstance(prompt, str) and self._is_request(prompt) and self.wraps and self.wraps(prompt, cells.notes):
            prompt, completions = _as_exchange(prompt, completions)
        system = cells.optional_text("system") if self.parts[0] != "text" else ""
        if system or self.options.system_prompt:
            prompt, completions = as_messages(prompt, "user"), [as_messages(c, "assistant") for c in completions]
            prompt = self._with_system(cells, prompt, system)
        # Beside a prompt that stays plain, columns such as `tools` can only be a reward's own.
        options = {} if isinstance(prompt, str) else cells.template_options()
        if self.need != "prompts" and not self.first_keys.issuperset(map(plain_name, record[1])):
            later = (name for name in self._unused(cells, prompt) if plain_name(name) not in self.first_keys)
            cells.notes.update(f"with the unused column {short_repr(name)}" for name in later)
        return Example(
            cells.where,
            prompt,
            () if self.need == "prompts" else tuple(completions),
            cells.label() if "label" in self.parts else None,
            cells.number("margin") if "margin" in self.parts else 0.0,
            cells.without(self.parts[0]) if self.need == "prompts" else {},
            options,
            frozenset(cells.notes),
            tuple(index for index, part in enumerate(self._answers) if not cells.has_ended(part)),
        )

    def _with_system(self, cells: Cells, prompt: Messages, column: str) -> Messages:
        """A system message comes before the system column, and that before --system-prompt."""
        system, first_role = column or self.options.system_prompt, prompt[0]["role"] if prompt else None
        if first_role not in (("system",) if column else SYSTEM_ROLES):
            prompt = [{"role": "system", "content": system}, *prompt]
        if column and prompt[0]["content"] != column:
            cells.notes.add("with a system message in place of the system column")
        if self.options.system_prompt and prompt[0]["content"] != self.options.system_prompt:
            cells.notes.add("with their own system message in place of --system-prompt")
        return prompt

    def _is_request(self, prompt: str) -> bool:
        """The shared start of a pair is not one, and offline neither is the empty prompt of a bare text."""
        return self.parts[0] != "chosen" and (bool(prompt) or self.need == "prompts")

    def _split(self, cells: Cells) -> tuple[Content, list[Any]]:
        answers = [cells.content(part) for part in self._answers]
        prompt: Content
        match self.parts[0]:
            case "text":
                return (cells.text("text"), []) if self.need == "prompts" else ("", [cells.text("text")])
            case "chosen":
                return _implicit_prompt(cells, *answers)
            case "instruction":
                request = "\n\n".join(filter(None, [cells.text("instruction"), cells.optional_text("input")]))
                prompt = [*cells.exchanges("history"), {"role": "user", "content": request}]
            case "messages" if not answers:
                return self._split_conversation(cells, "messages")
            case "messages":
                prompt = cells.messages("messages")
            case _:
                prompt = cells.content("prompt")
        if isinstance(prompt, str) and all(isinstance(answer, str) for answer in answers):
            texts = list(map(str, answers))
            repeated = len(texts) == 2 and all(text.startswith(prompt) for text in texts)
            texts = [text.removeprefix(prompt) if repeated else text for text in texts]
            if not self._has_history(cells):
                return prompt, texts
            asked, replies = _as_exchange(prompt, texts)
            return [*cells.exchanges("history"), *asked], replies
        if self._has_history(cells):
            prompt = [*cells.exchanges("history"), *as_messages(prompt, "user")]
        given, replies = as_messages(prompt, "user"), [as_messages(answer, "assistant") for answer in answers]
        if replies and given[-1]["role"] == "assistant" and all(reply[0]["role"] == "assistant" for reply in replies):
            cells.notes.add("with a prefilled reply")
            return given[:-1], [[continued(given[-1], reply[0]), *reply[1:]] for reply in replies]
        if not replies or replies[0][0]["role"] == "assistant":
            return given, replies

        # The answers are whole conversations, which may repeat some or all of the prompt.
        own: Any
        own, replies = (
            _implicit_prompt(cells, *replies) if replies[1:] else self._split_conversation(cells, "completion")
        )
        said = {message["content"].strip() for message in own} - {""}
        return [*takewhile(lambda message: message["content"].strip() not in said, given), *own], replies

    def _split_conversation(self, cells: Cells, part: str) -> tuple[Messages, list[Messages]]:
        """SFT learns every reply. A label judges the last, and PPO writes the last anew."""
        messages = cells.messages(part)
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if self.need == "prompts":
            return messages[:-1] if replies[-1:] == [len(messages) - 1] else messages, []
        if not replies:
            raise cells.refuse(part, "has no assistant message to train on. Remove the row.")
        if replies[-1] < len(messages) - 1:
            cells.notes.add(AFTER_LAST_REPLY)
        start = replies[-1] if "label" in self.parts else replies[0]
        return messages[:start], [messages[start : replies[-1] + 1]]


def _optional_parts(
    need: Need, parts: tuple[str, ...], present: Container[str], named: Container[str]
) -> tuple[str, ...]:
    # Beside plain text a label is usually a class, as in a sentiment data set; beside an answer it is a verdict.
    is_verdict = "label" in named or not {"text", "chosen"} & set(parts)
    if need == "completions" and "label" in present and is_verdict:
        return ("label",)
    return ("margin",) if need == "pairs" and "margin" in present else ()


def _as_exchange(prompt: str, answers: list[str]) -> tuple[Messages, list[Any]]:
    """The template writes its own space before a reply."""
    return as_messages(prompt, "user"), [as_messages(_JOINING_SPACE.sub("", text), "assistant") for text in answers]


def _implicit_prompt(cells: Cells, chosen: Content, rejected: Content) -> tuple[Content, list[Any]]:
    """The prompt is what both sides start with, up to the last assistant's turn or else the last whole word."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])
        turns = [turn.end() for turn in _ASSISTANT_TURN.finditer(shared)]
        length = turns[-1] if turns else max(shared.rfind(" "), shared.rfind("\n"), 0)
    elif isinstance(chosen, list) and isinstance(rejected, list):
        pairs = list(zip(chosen, rejected, strict=False))
        length = next((i for i, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
    else:
        raise cells.refuse("chosen", "and its rejected answer must be both text or both messages.")
    return chosen[:length], [chosen[length:], rejected[length:]]


class AnyShape:
    """An agent makes its own prompts, so it gets each row as it is."""

    def describe(self, first: Record) -> str:
        return f"for the agent: {', '.join(map(repr, first[1]))}"

    def read(self, record: Record) -> Example:
        return Example(record[0], [], other_columns=record[1])
