"""Which column plays which part."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from rlhfjax.errors import UserError, first_line, require

REQUEST_COLUMN = "responses_create_params"
"""NeMo Gym's, which holds a request in the form of OpenAI's Responses API."""
# The names recognised for each part, best first.
NAMES = {
    "prompt": (REQUEST_COLUMN, "prompt", "question", "query"),
    "completion": ("completion", "response", "output", "answer"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "margin": ("margin",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
}
TEMPLATE_PARTS = ("tools", "chat_template_kwargs", "enable_thinking")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How a prompt reaches the model."""

    chat: bool | None = None
    """Send each plain prompt as a user's message, through the chat template. By default, a chat model gets that."""
    chat_template: str | None = None
    """A Jinja file, or its text, that replaces the model's chat template."""
    chat_template_kwargs: str | dict[str, Any] | None = None
    """Variables for the chat template, as JSON such as {"enable_thinking": false}. A row's own override them."""
    system_prompt: str | None = None
    """The system message of every row that has none. With it, plain prompts go through the chat template."""

    def template_options(self) -> dict[str, Any]:
        """--chat-template-kwargs, as a dictionary."""
        options = self.chat_template_kwargs or {}
        try:
            options = json.loads(options) if isinstance(options, str) else options
        except (ValueError, RecursionError) as error:
            raise UserError(f"--chat-template-kwargs is not valid JSON: {first_line(error)}") from error
        example = '{"enable_thinking": false}'
        require(isinstance(options, dict), f"--chat-template-kwargs must be a JSON object, such as {example}.")
        return dict(options)


@dataclass(frozen=True, kw_only=True)
class DataOptions(ChatOptions):
    """How to read the data. Columns with the usual names need no flag; an empty name hides such a column."""

    prompt_column: str | None = None
    """The prompt, as text or messages."""
    completion_column: str | None = None
    """The answer to the prompt."""
    chosen_column: str | None = None
    """The better answer of a pair."""
    rejected_column: str | None = None
    """The worse answer of a pair."""
    label_column: str | None = None
    """Whether the answer is good: true, false, 1, 0, yes or no."""
    messages_column: str | None = None
    """A whole conversation."""
    text_column: str | None = None
    """Plain text, with no prompt."""
    tools_column: str | None = None
    """The JSON schemas of the tools that a conversation may call, for the chat template."""
    history_column: str | None = None
    """The exchanges before a plain prompt or an instruction, as [question, answer] pairs or as messages."""
    csv_quotes: Literal["cells", "text"] | None = None
    """Whether the quotes of a CSV or TSV file enclose cells or are text. Needed only where either could be meant."""
    encoding: str | None = None
    """Of text files that are neither UTF-8 nor UTF-16."""
    subset: str | None = None
    """The configuration of a hub data set."""

    def named_columns(self) -> dict[str, str]:
        return {part: name for part in NAMES if (name := getattr(self, f"{part}_column", None)) is not None}


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """So that "Best Answer " and "best_answer" name one column."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def find_columns(where: str, columns: Iterable[str], options: DataOptions) -> dict[str, str]:
    """The plain name of the column for each part that has one."""
    present = [plain_name(column) for column in columns]
    named = {part: plain_name(name) for part, name in options.named_columns().items()}
    for part, name in named.items():
        if name and name not in present:
            given = options.named_columns()[part]
            raise UserError(f"{where}: there is no column {given!r} (--{part}-column). {list_columns(columns)}")
    free = set(present) - set(named.values())
    usual = {part: next((name for name in names if name in free), "") for part, names in NAMES.items()}
    found = {part: name for part, name in (usual | named).items() if name}
    if "input" in found and not {"prompt", "instruction", "messages", "text"} & {*found, *named}:
        found["prompt"] = found.pop("input")
    for name in found.values():
        require(present.count(name) == 1, f"{where}: two columns are named {name!r}, but for case or spaces.")
    return found


def list_columns(columns: Iterable[str]) -> str:
    return f"The columns are: {', '.join(repr(column[:40]) for column in columns) or 'none'}."
