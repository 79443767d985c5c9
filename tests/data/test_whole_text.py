"""Every message's text reaches the tokens, or the row is refused."""

import datasets
import pytest

from rlhfjax.errors import UserError
from rlhfjax.runs.batches import encode_batch
from tests.data.chats import EOS, HEADER, TEXT_ONLY, THINKS, TOOLS_AND_CALLS, Prepared, bot, system, user
from tests.tiny import write_jsonl

ASKED, END = "<|user|>Q<|end|><|assistant|>", f"<|end|>{EOS}"
CALL = {"name": "sky", "arguments": {"town": "Oslo"}}
CALLED = [bot("", tool_calls=[CALL]), {"role": "tool", "content": "Sleet"}, bot("Wet.")]
OFF_BY_DEFAULT = THINKS.replace("enable_thinking is false", "enable_thinking is not true")
# As Gemma 4: a result stands inside the turn that called, before its text, and history lacks the prompt's empty block.
RESULTS_INSIDE = (
    "{% for m in messages if m.role != 'tool' %}"
    "{{ '<|' + m.role + '|>' if not (loop.previtem and loop.previtem.tool_calls) }}"
    "{% set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '<|tool|>' + results if m.tool_calls }}{{ m.content }}{{ '<|end|>' if m.content }}{% endfor %}"
    "{{ '<|assistant|><think></think>' if add_generation_prompt and messages[-1].role != 'tool' }}"
)


def prepared(command, template, prompt, completion, **options):
    columns = {
        "grpo": {"prompt": prompt + completion[:-1]},
        "sft": {"completion": completion},
        "kto": {"completion": completion, "label": True},
    }.get(command, {"chosen": completion, "rejected": [bot("No.")]})
    return Prepared(datasets.Dataset.from_list([{"prompt": prompt} | columns]), command, template, **options)


@pytest.mark.parametrize("command", ["kto", "dpo"])
def test_a_result_inside_the_calling_turn_is_the_next_replys_context(command):
    found = prepared(command, RESULTS_INSIDE, [user("Q")], CALLED)
    assert found.texts[0] == f'{ASKED}<think></think>⟦sky{{"town": "Oslo"}}<|tool|>⟧Sleet⟦Wet.{END}⟧'
    batch = encode_batch("sft", found.tokenizer, [{"messages": [user("Q"), *CALLED]}], 96)
    assert batch.sequences.tokens[batch.sequences.mask].tolist() == found.rows["tokens"][0][0]


@pytest.mark.parametrize("command", ["grpo", "sft", "kto", "dpo", "reward"])
@pytest.mark.parametrize(
    ("template", "prompt", "completion", "cause"),
    [
        (
            TEXT_ONLY.replace("in messages", "in messages if m.role != 'system'"),
            [system("Q"), user("Q")],
            [bot("A")],
            "the system message 'Q'",
        ),
        (TEXT_ONLY.replace("m.content", "m.content[:9]"), [user("Is it wet in Oslo?")], [bot("A")], "the user message"),
        (
            TOOLS_AND_CALLS.replace("m.content", "m.content if not m.tool_calls"),
            [user("Q")],
            [bot("I will look.", tool_calls=[CALL]), *CALLED[1:]],
            "the text beside a tool call",
        ),
        (TOOLS_AND_CALLS.replace("m.content", "m.content | replace('Sleet', '')"), [user("Q")], CALLED, "a tool's"),
    ],
    ids=["system", "user", "beside a call", "result"],
)
def test_a_row_that_loses_text_is_refused(command, template, prompt, completion, cause):
    with pytest.raises(UserError, match=f"row 1: the chat template leaves out {cause}"):
        prepared(command, template, prompt, completion)


def test_a_word_that_the_template_takes_as_a_switch_is_not_lost_text():
    template = TEXT_ONLY.replace("m.content", "m.content | replace(' /no_think', '')")
    assert prepared("grpo", template, [user("Q /no_think")], [bot("A")]).texts == [ASKED]


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize("command", ["sft", "kto", "dpo"])
def test_a_reply_with_reasoning_turns_thinking_on_unless_the_user_turned_it_off(command, switch):
    template, reasoned = OFF_BY_DEFAULT.replace("enable_thinking", switch), [bot("A", reasoning="hm")]
    found = prepared(command, template, [user("Q")], reasoned)
    other_side = [f"{ASKED}⟦<think></think>No.{END}⟧"] * (command == "dpo")
    assert found.texts == [f"{ASKED}⟦<think>hm</think>A{END}⟧", *other_side]
    assert "1 with thinking turned on" in found.summary
    off = prepared(command, template, [user("Q")], reasoned, chat_template_kwargs={switch: False})
    assert off.texts[0] == f"{ASKED}<think></think>⟦A{END}⟧"
    assert off.texts == prepared(command, template, [user("Q")], [bot("A")]).texts


def test_a_prefilled_reply_keeps_its_reasoning():
    found = prepared("grpo", OFF_BY_DEFAULT, [user("Q"), bot("So", reasoning="hm")], [])
    assert found.texts == [f"{ASKED}<think>hm</think>So"]


def test_reasoning_is_refused_where_thinking_cannot_be_turned_on():
    with pytest.raises(UserError, match="has thinking off, and this reply has reasoning"):
        prepared("sft", THINKS.replace(" and enable_thinking is false", ""), [user("Q")], [bot("A", reasoning="hm")])


def test_generation_markers_do_not_open_a_reasoning_block_twice():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}<think>"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}" + HEADER.replace("|>", "|><think>")
    )
    found = prepared("sft", template, [user("Q")], [bot("<think>hm</think>A")])
    assert found.texts == [f"{ASKED}<think>⟦hm</think>A{END}⟧"]


@pytest.mark.parametrize("history", [[["P", "B"]], '[["P", "B"]]', [user("P"), bot("B")]])
@pytest.mark.parametrize(
    ("command", "columns"),
    [
        ("grpo", {}),
        ("sft", {"response": " A"}),
        ("kto", {"response": " A", "label": True}),
        ("dpo", {"chosen": " A", "rejected": " C"}),
        ("reward", {"chosen": " A", "rejected": " C"}),
    ],
)
def test_a_history_is_the_context(command, columns, history):
    rows = datasets.Dataset.from_list([{"query": "Q", "history": history} | columns])
    found = Prepared(rows, command, TEXT_ONLY)
    reply = {"grpo": "", "reward": "A<|end|>"}.get(command, f"⟦A{END}⟧")
    assert found.texts[0] == f"<|user|>P<|end|><|assistant|>B<|end|>{ASKED}{reply}"
    assert "<|user|>" not in Prepared(rows, command, TEXT_ONLY, history_column="").texts[0]


def test_a_column_that_only_a_later_row_has_is_read_or_named(tmp_path):
    first = {"query": "Q", "response": "A"}
    rows = [first, first | {"history": [["P", "B"]]}, first | {"history": "Asthma"}]
    found = Prepared(write_jsonl(tmp_path / "rows.jsonl", rows), "sft", TEXT_ONLY)
    assert found.texts[1:] == [f"<|user|>P<|end|><|assistant|>B<|end|>{ASKED}⟦A{END}⟧", f"Q⟦A{EOS}⟧"]
    assert "1 with the unused column 'history'" in found.summary
    with pytest.raises(UserError, match=r"line 2: 'history' must be a list of .*--history-column"):
        Prepared(write_jsonl(tmp_path / "rows.jsonl", [first, first | {"history": [1]}]), "sft", TEXT_ONLY)


def test_a_chat_after_a_plain_pair_is_not_read_as_joined_text(tmp_path):
    rows = [{"prompt": prompt, "chosen": "A", "rejected": "B"} for prompt in ("Q", [user("Q")])]
    with pytest.raises(UserError, match=r"line 2: this row is a chat.*--reward-text chat"):
        Prepared(write_jsonl(tmp_path / "rows.jsonl", rows), "reward", TEXT_ONLY)
