"""Tries system, multi-turn, reasoning and tool conversations on every chat template in a folder.

    python scripts/check_templates.py FOLDER [--verbose]

Each conversation is prepared as `rlhfjax sft` prepares it. The tokens and masks are then judged against transformers'
own `apply_chat_template`, with none of rlhfjax's rendering code. It is also prepared as one labelled sequence, as a
prompt and as a reward model's pair. Each must keep every message's text, or be refused. The status is 1 if any is
wrong.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.shapes import Shape
from rlhfjax.data.tokenizing.completions import CompletionEncoder
from rlhfjax.data.tokenizing.counts import Counts
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.scored_pairs import ScoredPairEncoder
from rlhfjax.data.tokenizing.table import Encoder
from rlhfjax.errors import UserError

Message = dict[str, Any]
Row = dict[str, Any]
BOS, EOS = "<|bos|>", "<|eos|>"
LIMIT = 10**5
VERDICTS = ("right", "right, with a note", "refused", "wrong")
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Every text of a conversation is one such word, so that a search for it cannot find anything else.
WORD = re.compile(r"(?:System|Question|Answer|Reason|Argument|Result|Purpose)[A-Z]")
THINKING = re.compile(r"<think>\n(\w+)\n</think>\n\n")


def say(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "PurposeA", "parameters": PARAMETERS}}]


def call(letter: str) -> dict[str, Any]:
    function = {"name": "tide", "arguments": json.dumps({"port": f"Argument{letter}"})}
    return {"id": f"call1234{letter}", "type": "function", "function": function}


def calling(letters: str, text: str = "", **fields: Any) -> list[Message]:
    """A reply with a call for each letter, and their results."""
    results = [say("tool", f"Result{letter}", tool_call_id=call(letter)["id"], name="tide") for letter in letters]
    return [say("assistant", text, tool_calls=list(map(call, letters)), **fields), *results]


def with_tools(*messages: Message) -> Row:
    return {"messages": list(messages), "tools": TOOLS}


ANSWER, LAST = say("assistant", "AnswerA"), say("assistant", "AnswerZ")
FIRST, SECOND = say("user", "QuestionA"), say("user", "QuestionB")
ROWS: dict[str, Row] = {
    "system": {"messages": [say("system", "SystemA"), FIRST, ANSWER]},
    "a later system message": {
        "messages": [say("system", "SystemA"), FIRST, ANSWER, say("system", "SystemB"), SECOND, LAST]
    },
    "multi-turn": {"messages": [FIRST, ANSWER, SECOND, LAST]},
    "two questions in a row": {"messages": [FIRST, SECOND, LAST]},
    "reasoning inline": {"messages": [FIRST, say("assistant", "<think>\nReasonA\n</think>\n\nAnswerA")]},
    "reasoning field, two turns": {
        "messages": [
            FIRST,
            say("assistant", "AnswerA", reasoning_content="ReasonA"),
            SECOND,
            say("assistant", "AnswerB", reasoning_content="ReasonB"),
        ]
    },
    "tools": with_tools(FIRST, *calling("A"), LAST),
    "text beside a call": with_tools(FIRST, *calling("A", "AnswerA"), LAST),
    "reasoning before a call": with_tools(FIRST, *calling("A", reasoning_content="ReasonA"), LAST),
    "two calls at once": with_tools(FIRST, *calling("AB"), LAST),
    "calls in two exchanges": with_tools(
        say("system", "SystemA"), FIRST, *calling("A"), ANSWER, SECOND, *calling("B"), LAST
    ),
}
# For each kind of text, the note that must be in the summary if it is missing from a reply's context.
EXCUSES = {"Purpose": "tools that", "Reason": "drops from the history"}


class Trained(NamedTuple):
    """One stretch of trained text."""

    context: str
    text: str


def character_tokenizer(template: str) -> Any:
    """With a token for each character, masks can be compared exactly and nothing is downloaded."""
    characters = sorted({*template, *map(chr, range(128))})
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(characters)}, []))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template)


def stretches(tokenizer: Any, tokens: list[int], mask: list[Any]) -> Iterator[Trained]:
    context = ""
    for is_trained, pairs in groupby(zip(tokens, mask, strict=True), lambda pair: bool(pair[1])):
        text = tokenizer.decode([token for token, _ in pairs])
        if is_trained:
            yield Trained(context, text)
        context += text


def respelled(message: Message, has_parts: bool, has_json_text: bool, reasoning: str, omits_empty: bool) -> Message:
    message = dict(message)
    if inline := THINKING.match(message["content"]):
        message |= {"content": message["content"][inline.end() :], "reasoning_content": inline[1]}
    if thought := message.pop("reasoning_content", None):
        if reasoning == "field":
            message |= {"reasoning_content": thought, "reasoning": thought}
        elif reasoning != "none":
            message["content"] = reasoning.format(thought) + message["content"]
    if "tool_calls" in message and not has_json_text:
        message["tool_calls"] = [
            one | {"function": one["function"] | {"arguments": json.loads(one["function"]["arguments"])}}
            for one in message["tool_calls"]
        ]
    if omits_empty and not message["content"]:
        del message["content"]
    elif has_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def spellings(messages: list[Message], may_drop_reasoning: bool) -> list[list[Message]]:
    """The conversation in each of the forms that templates expect."""
    both = False, True
    reasoning: tuple[str, ...] = ("field", "<think>\n{}\n</think>\n\n", "[THINK]\n{}\n[/THINK]")
    if may_drop_reasoning:
        reasoning += ("none",)
    forms = [[respelled(message, *form) for message in messages] for form in product(both, both, reasoning, both)]
    return list({json.dumps(form): form for form in forms}.values())


class Reference:
    """What transformers makes of one conversation. A form on which the template fails gives nothing."""

    def __init__(self, tokenizer: Any, row: Row) -> None:
        self._tokenizer, self._tools, self.messages = tokenizer, row.get("tools"), row["messages"]
        self.thinks = False

    def _apply(self, count: int, **options: Any) -> Iterator[Any]:
        options |= {"enable_thinking": True, "thinking": True} if self.thinks else {}
        for messages in spellings(self.messages[:count], "return_assistant_tokens_mask" not in options):
            with suppress(Exception):
                yield self._tokenizer.apply_chat_template(messages, self._tools, **options)

    def texts(self, count: int, open_reply: bool = False) -> list[str]:
        """Of the first `count` messages. A Python list in the text shows that the template reads no typed parts."""
        texts = self._apply(count, tokenize=False, add_generation_prompt=open_reply)
        return [text for text in texts if "[{'type': 'text'" not in text]

    def masks(self) -> list[list[Trained]]:
        encoded = self._apply(len(self.messages), return_dict=True, return_assistant_tokens_mask=True)
        return [list(stretches(self._tokenizer, x["input_ids"], x["assistant_masks"])) for x in encoded]

    def can_be_written(self) -> bool:
        needed = {word for word in words(self.messages) if word[:-1] not in EXCUSES}
        needed |= words([message for message in self.messages if "tool_calls" in message])
        return any(needed <= words(text) for text in self.texts(len(self.messages)))

    def turn_ends(self, index: int) -> set[str]:
        """The first tag after the reply, as the last message or in history."""
        last_word = re.compile(rf".*(?:{'|'.join(words(self.messages[index]))})", re.DOTALL)
        texts = self.texts(index + 1) + self.texts(index + 2)
        rests = [text[found.end() :] for text in texts if (found := last_word.match(text))]
        # Where the template writes nothing after the last reply, the EOS ends it.
        return {found[0] if (found := TAG.search(WORD.split(rest)[0])) else EOS for rest in rests}


def words(value: Any) -> set[str]:
    return set(WORD.findall(value if isinstance(value, str) else json.dumps(value)))


def is_excused(word: str, notes: str) -> bool:
    return word[:-1] in EXCUSES and EXCUSES[word[:-1]] in notes


def faults(reference: Reference, row: Row, trained: list[Trained], notes: str, is_marked: bool) -> Iterator[str]:
    messages = row["messages"]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(trained) != len(replies):
        yield f"{len(trained)} stretches are trained for {len(replies)} replies"
        return
    for index, (context, text) in zip(replies, trained, strict=True):
        own = words(messages[index])
        if foreign := words(text) - own:
            yield f"{min(foreign)} is trained as part of message {index}"
        given = words([messages[:index], row.get("tools")])
        for word in (own - words(text)) | (given - words(context)):
            if word in own or not is_excused(word, notes):
                yield f"{word} is lost at message {index}"
        prompts = [prompt.removeprefix(BOS) for prompt in reference.texts(index, open_reply=True)]
        if is_marked:  # the markers may take in the header, or leave out a part of it
            if not any((context + text).removeprefix(BOS).startswith(p) for p in prompts) and "markers" not in notes:
                yield f"message {index} is not trained after the prompt that sampling gives"
        elif context.removeprefix(BOS) not in prompts:
            yield f"message {index} is not trained from the end of the prompt that sampling gives"
        if not any(end in text for end in reference.turn_ends(index)):
            yield f"the end of turn of message {index} is not trained"
        turn = WORD.split(context)[-1] + text
        if "<think>" in text + context[-9:] and turn.count("<think>") != turn.count("</think>"):
            yield f"the reasoning tags of message {index} are unbalanced"


def encode(encoder: Encoder, row: Row) -> tuple[list[Row], str]:
    """The table's rows, and the summary's notes."""
    shape, counts = Shape.of(("row", row), encoder.need, DataOptions()), Counts()
    return encoder.encode([shape.read(("row", row))], shape, counts), counts.notes()


def losses_in_other_commands(tokenizer: Any, row: Row) -> Iterator[str]:
    messages, renderer, tools = row["messages"], Renderer(tokenizer), {"tools": row.get("tools")}
    start = [message["role"] for message in messages].index("assistant")
    prompt, completion = {"prompt": messages[:start]} | tools, messages[start:]
    trials: dict[str, tuple[Encoder, Row]] = {
        "kto": (CompletionEncoder("labelled", tokenizer, renderer, LIMIT), {"completion": completion, "label": True}),
        "grpo": (PromptEncoder(tokenizer, renderer, LIMIT), {"prompt": messages[:-1]}),
        "reward": (ScoredPairEncoder(tokenizer, renderer, LIMIT), {"chosen": completion, "rejected": "No."}),
    }
    for command, (encoder, columns) in trials.items():
        try:
            [encoded], notes = encode(encoder, prompt | columns)
        except UserError:
            continue
        text = tokenizer.decode(encoded["tokens"] if command == "grpo" else encoded["tokens"][0])
        for word in sorted(words(prompt | columns) - words(text)):
            if not is_excused(word, notes):
                yield f"{word} is lost in {command}"


def agrees(ours: list[Trained], theirs: list[Trained]) -> bool:
    """Apart from the EOS that ends every sequence, and the space before it."""

    def trimmed(trained: list[Trained]) -> list[tuple[str, str]]:
        pairs = [(context.removeprefix(BOS), text) for context, text in trained]
        return [*pairs[:-1], *((context, text.rstrip().removesuffix(EOS).rstrip()) for context, text in pairs[-1:])]

    return trimmed(ours) == trimmed(theirs)


def judge(template: str, row: Row) -> tuple[str, str, bool | None]:
    """The verdict, its cause, and whether the mask is transformers' (None without generation markers)."""
    template = re.sub(
        r"strftime_now\([^)]*\)", "'today'", template
    )  # rlhfjax prints a fixed date, and transformers not
    tokenizer = character_tokenizer(template)
    reference = Reference(tokenizer, row)
    if lost := list(losses_in_other_commands(tokenizer, row)):
        return "wrong", "; ".join(lost), None
    try:
        sequences, notes = encode(CompletionEncoder("completions", tokenizer, Renderer(tokenizer), LIMIT), row)
    except UserError as error:
        return (
            ("wrong", f"refused for no reason: {error}", None)
            if reference.can_be_written()
            else ("refused", str(error), None)
        )
    trained = [found for x in sequences for found in stretches(tokenizer, x["tokens"][0], x["trained"][0])]
    has_markers = re.search(r"\{%[-+]?\s*generation\b", template) is not None
    reference.thinks = "thinking turned on" in notes
    same_mask = any(agrees(trained, theirs) for theirs in reference.masks()) if has_markers else None
    if found := list(faults(reference, row, trained, notes, has_markers)):
        return "wrong", f"{'; '.join(found)}{notes}", same_mask
    return VERDICTS[bool(notes)], notes.removeprefix("; "), same_mask


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the templates, as .jinja files")
    parser.add_argument("--verbose", action="store_true", help="print every refusal and note")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} holds no .jinja file.")
    verdicts: Counter[tuple[str, str]] = Counter()
    masks: Counter[bool | None] = Counter()
    for path, (name, row) in product(paths, ROWS.items()):
        verdict, cause, same_mask = judge(path.read_text("utf-8"), row)
        verdicts.update([(name, verdict), ("all", verdict)])
        masks[same_mask] += 1
        if verdict == "wrong" or same_mask is False or (cause and arguments.verbose):
            print(f"{path.stem}, {name}: {verdict}{' (another mask)' * (same_mask is False)}: {cause}")
    print(f"\n{len(paths)} templates\n\n| Conversation | {' | '.join(VERDICTS)} |\n{'|---' * (len(VERDICTS) + 1)}|")
    for name in [*ROWS, "all"]:
        print(f"| {name} | {' | '.join(str(verdicts[name, verdict]) for verdict in VERDICTS)} |")
    print(f"\nWith generation markers, {masks[True]} of {masks[True] + masks[False]} masks are those of transformers.")
    return int(verdicts["all", "wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
