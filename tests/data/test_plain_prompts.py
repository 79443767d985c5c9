"""With `chat`, a plain row is the chat that it stands for, in every command."""

import sys

import datasets
import pytest

from rlhfjax.data.reading.columns import ChatOptions, DataOptions
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.errors import UserError
from tests.data.chats import EOS, LATE_SYSTEM, TEXT_ONLY, THINKS, Prepared, bot, chat_tokenizer, user

ASKED = "<|user|>Q<|end|><|assistant|>"
ANSWERS = {
    "grpo": {},
    "sft": {"completion": " A"},
    "kto": {"completion": " A"},
    "dpo": {"chosen": " A", "rejected": " B"},
    "reward": {"chosen": " A", "rejected": " B"},
}


def prepared(command, row, template=TEXT_ONLY, **options):
    row = row | ({"label": True} if command == "kto" else {})
    return Prepared(datasets.Dataset.from_list([row]), command, template, **options)


@pytest.mark.parametrize("command", ANSWERS)
def test_a_plain_row_has_the_tokens_of_its_chat(command):
    plain = {"question": "Q"} | ANSWERS[command]
    chat = {"question": [user("Q")]} | {name: [bot(text.strip())] for name, text in ANSWERS[command].items()}
    found = prepared(command, plain, chat=True)
    assert found.texts == prepared(command, chat).texts
    assert found.texts[0].startswith(ASKED) and found.table.has_conversations
    assert "prompt from 'question'" in found.summary and "sent as user messages" in found.summary
    for chat in (None, False):
        left = prepared(command, plain, chat=chat)
        assert "<|user|>" not in left.texts[0] and not left.table.has_conversations


@pytest.mark.parametrize("command", ANSWERS)
def test_a_prompt_with_the_templates_markers_is_left_alone(command):
    row = {"prompt": ASKED} | ANSWERS[command]
    found = prepared(command, row, chat=True)
    assert found.table.digest == prepared(command, row).table.digest
    assert "1 with the template's markers already" in found.summary


@pytest.mark.parametrize(
    ("command", "row", "expected"),
    [
        ("grpo", {"text": "Q"}, ASKED),
        ("grpo", {"prompt": "Is <think> a tag?"}, ASKED.replace("Q", "Is <think> a tag?")),
        ("grpo", {"chosen": "It is A", "rejected": "It is B"}, "It is"),
        ("dpo", {"chosen": "It is A", "rejected": "It is B"}, f"It is⟦ A{EOS}⟧"),
        ("sft", {"text": "A"}, f"{EOS}⟦A{EOS}⟧"),
        ("sft", {"prompt": "Q", "completion": "  return"}, f"{ASKED}⟦  return<|end|>{EOS}⟧"),
    ],
)
def test_only_a_request_becomes_a_message(command, row, expected):
    assert prepared(command, row, chat=True).texts[0] == expected


@pytest.mark.parametrize("command", ["grpo", "sft", "kto", "dpo"])
def test_the_rows_template_options_apply_and_a_malformed_tools_cell_is_refused(command):
    row = {"prompt": "Q", "enable_thinking": False} | ANSWERS[command]
    assert prepared(command, row, THINKS, chat=True).texts[0].startswith(f"{ASKED}<think></think>")
    with pytest.raises(UserError, match=r"row 1: 'tools' holds .*--tools-column"):
        prepared(command, row | {"tools": '[{"name": "tide"'}, THINKS, chat=True)


def test_a_bare_prompt_and_an_encoder_that_insists():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = TEXT_ONLY
    renderer = Renderer.for_data(tokenizer, ChatOptions(chat=True))
    assert renderer.prompt("", "Q") == renderer.prompt("", ASKED) == ASKED
    encoder = PromptEncoder(tokenizer, Renderer(tokenizer), sys.maxsize, "auto", {"tools": []})
    assert ASKED in prepare(datasets.Dataset.from_dict({"prompt": ["Q"]}), encoder, DataOptions()).summary
    with pytest.raises(UserError, match="tools cannot be added"):
        prepare(datasets.Dataset.from_dict({"prompt": [ASKED]}), encoder, DataOptions())


@pytest.mark.parametrize(
    ("template", "token"),
    [
        (TEXT_ONLY, "<|end|>"),
        (TEXT_ONLY + "{{ eos_token if not add_generation_prompt }}", "<|end|>"),
        (TEXT_ONLY.replace("<|end|>", "<|tool|><|end|>\n"), "<|end|>"),
        (LATE_SYSTEM, EOS),
        (TEXT_ONLY.replace("<|end|>", "\n"), None),
        ("{{ 1 + 'a' }}", None),
        ("{% if %}", None),
        ({"rag": TEXT_ONLY}, None),
        (None, None),
    ],
)
def test_the_end_of_turn(template, token):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = template
    assert Renderer(tokenizer).end_of_turn == tokenizer.get_vocab().get(token)
    assert tokenizer.chat_template == template
