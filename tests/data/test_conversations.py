"""A reply is trained in the context that sampling gives it, and what a row holds is used, counted or refused."""

import json
import re

import datasets
import pytest
from transformers import AutoTokenizer

from rlhfjax.errors import UserError
from rlhfjax.runs.batches import encode_batch
from tests.data.chats import (
    EOS,
    LATE_SYSTEM,
    MARKED,
    STRIPS,
    TEXT_ONLY,
    THINKS,
    TOOLS_AND_CALLS,
    Prepared,
    bot,
    chat_tokenizer,
    system,
    user,
)
from tests.tiny import DISTILGPT2, write_jsonl

ASKED = "<|user|>Q<|end|><|assistant|>"
END = f"<|end|>{EOS}"
THOUGHT = "<think>\nhm\n</think>\n\n"
TIDE = {"name": "tide", "parameters": {"type": "object"}}
SHOWN_TIDE = f"<|tools|>{json.dumps(TIDE)}<|end|>"
CALL = {"name": "tide", "arguments": '{"port": "Hull"}'}
CALLED = [user("Q"), bot(None, tool_calls=[{"id": "1", "function": CALL}]), {"role": "tool", "content": "6"}, bot("A")]


@pytest.fixture
def prepared(tmp_path):
    def make(command, template, *rows, **options):
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        return Prepared(write_jsonl(tmp_path / "rows.jsonl", rows), command, template, **options)

    return make


@pytest.mark.parametrize(
    "reply",
    [
        bot("A", reasoning_content="hm"),
        bot("A", thinking="hm"),
        bot(THOUGHT + "A"),
        bot([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A"}]),
        {"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "A"}]},
    ],
)
def test_reasoning_is_trained_however_the_row_and_the_template_hold_it(prepared, reply):
    row = [user("Q"), reply]
    assert prepared("sft", THINKS, row).texts == [f"{ASKED}⟦<think>hm</think>A{END}⟧"]
    assert prepared("sft", TEXT_ONLY, row).texts == [f"{ASKED}⟦{THOUGHT}A{END}⟧"]
    stripped = prepared("sft", STRIPS, row)
    assert stripped.texts == [f"{ASKED}<think>\n⟦hm\n</think>\n\nA{END}⟧"]
    assert "1 with a reply written as it would be sampled" in stripped.summary


def test_both_sides_of_a_pair_close_the_block_that_the_prompt_opens(prepared):
    pair = prepared("dpo", STRIPS, {"prompt": [user("Q")], "chosen": [bot(THOUGHT + "A")], "rejected": [bot("B")]})
    assert pair.texts == [f"{ASKED}<think>\n⟦hm\n</think>\n\nA{END}⟧", f"{ASKED}<think>\n⟦\n</think>\n\nB{END}⟧"]
    assert "1 with no reasoning" in pair.summary


def test_a_history_that_the_template_rewrites_is_split_and_counted(prepared):
    messages = [user("Q"), bot("A", reasoning_content="hm"), user("Q"), bot("B", reasoning_content="so")]
    split = prepared("sft", THINKS, messages)
    assert split.texts == [f"{ASKED}⟦<think>hm</think>A{END}⟧", f"{ASKED}A<|end|>{ASKED}⟦<think>so</think>B{END}⟧"]
    assert "1 rows read, 2 used; 1 split into several sequences" in split.summary
    assert "1 with reasoning that the template drops from the history" in split.summary

    whole = prepared("dpo", THINKS, {"prompt": messages[:1], "chosen": messages[1:], "rejected": [bot("C")]})
    assert whole.texts[0] == f"{ASKED}⟦<think>hm</think>A<|end|>⟧{ASKED}⟦<think>so</think>B{END}⟧"
    assert "1 with earlier replies kept as they were sampled" in whole.summary
    assert encode_batch("sft", whole.tokenizer, [{"messages": messages}], 64).sequences.tokens.shape == (1, 64)


def test_a_system_message_that_moves_is_where_sampling_has_it(prepared):
    found = prepared("sft", LATE_SYSTEM, [system("S"), user("Q"), bot("A"), user("R"), bot("B")])
    assert found.texts == [f"[S Q]⟦A{EOS}⟧", f"[Q]A{EOS}[S R]⟦B{EOS}⟧"]


def test_every_end_of_turn_is_trained_though_the_eos_is_another_token(prepared):
    found = prepared("sft", THINKS, [user("Q"), bot("A"), user("Q"), bot("B")])
    assert found.texts == [f"{ASKED}⟦A<|end|>⟧{ASKED}⟦<think></think>B{END}⟧"]


def test_a_turn_that_ends_by_opening_the_next_trains_that_token(prepared):
    found = prepared("sft", TEXT_ONLY.replace("<|end|>", ""), [user("Q"), bot("A"), user("R"), bot("B")])
    assert found.texts == [f"<|user|>Q<|assistant|>⟦A<|user|>⟧R<|assistant|>⟦B{EOS}⟧"]


def test_generation_markers_give_the_mask_of_transformers(prepared):
    messages = [user("Q"), bot("A"), user("R"), bot("B")]
    found = prepared("sft", MARKED, messages)
    theirs = found.tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert found.rows["tokens"][0][0][:-1] == theirs["input_ids"]
    assert found.rows["trained"][0][0][:-1] == list(map(bool, theirs["assistant_masks"]))
    assert found.texts[0].startswith("<|user|>Q<|end|>⟦<|assistant|>A<|end|>⟧")


@pytest.mark.parametrize(("header", "reply"), [(":\n\n", "Yes"), (":\n", "\nYes"), (": ", "Yes")])
def test_a_chat_prompt_has_the_tokens_that_sampling_gives_it(prepared, header, reply):
    template = f"{{% for m in messages %}}{{{{ m.role + {header!r} + m.content + eos_token }}}}{{% endfor %}}"
    template += f"{{{{ 'assistant' + {header!r} if add_generation_prompt }}}}"
    gpt2, row = AutoTokenizer.from_pretrained(DISTILGPT2), [user("Q"), bot(reply)]
    prompt = prepared("grpo", template, row, tokenizer=gpt2).rows["tokens"][0]
    rows, sampled = prepared("sft", template, row, tokenizer=gpt2).rows, gpt2.encode(reply + EOS)
    assert rows["tokens"] == [[prompt + sampled]]
    assert rows["trained"] == [[[False] * len(prompt) + [True] * len(sampled)]]


@pytest.mark.parametrize("flag", [{"loss_mask": 0}, {"weight": 0}, {"train": False}, {"loss": "no"}, {"masked": True}])
def test_a_flagged_reply_is_only_context(prepared, flag):
    found = prepared(
        "sft", TEXT_ONLY, [user("Q"), bot("41", **flag), user("Q"), bot("42")], [user("Q"), bot("A", **flag)]
    )
    assert found.texts == [f"{ASKED}41<|end|>{ASKED}⟦42{END}⟧"]
    assert "1 with a reply flagged as not to be trained; 1 dropped with nothing to train on" in found.summary


def test_a_prefilled_reply_is_left_open_and_continued(prepared):
    prompt = [user("Q"), bot("My pick is")]
    assert prepared("grpo", TEXT_ONLY, {"prompt": prompt}).texts == [f"{ASKED}My pick is"]
    for completion in (" a pear", [bot(" a pear")]):
        found = prepared("sft", TEXT_ONLY, {"prompt": prompt, "completion": completion})
        assert found.texts == [f"{ASKED}My pick is⟦ a pear{END}⟧"]
        assert "1 with a prefilled reply" in found.summary


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CALLED, "tools": [{"type": "function", "function": TIDE}]},
        {
            "messages": [user("Q"), bot(None, function_call=CALL), {"role": "function", "content": "6"}, bot("A")],
            "functions": [TIDE],
        },
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in [
                    ("human", "Q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "6"),
                    ("gpt", "A"),
                ]
            ],
            "tools": json.dumps([TIDE]),
        },
        {
            "messages": [
                user("Q"),
                bot([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": "6"}]),
                bot("A"),
            ],
            "tools": [{"name": "tide", "input_schema": TIDE["parameters"]}],
        },
    ],
)
def test_tool_calls_are_trained_and_their_results_are_not(prepared, row):
    found = prepared("sft", TOOLS_AND_CALLS, row)
    assert found.texts == [f'{SHOWN_TIDE}{ASKED}⟦tide{{"port": "Hull"}}<|end|>⟧<|tool|>6<|end|><|assistant|>⟦A{END}⟧']
    assert "not used" not in found.summary
    assert "none cut or dropped" in found.summary


def test_the_nulls_that_arrow_adds_do_not_reach_the_template_and_those_of_json_do(prepared):
    def row(**arguments):
        return {"messages": [user("Q"), bot("", tool_calls=[{"name": "tide", "arguments": arguments}])]}

    from_arrow = Prepared(datasets.Dataset.from_list([row(port=1), row(day=2)]), "sft", TOOLS_AND_CALLS)
    assert from_arrow.texts == [f'{ASKED}⟦tide{{"port": 1}}{END}⟧', f'{ASKED}⟦tide{{"day": 2}}{END}⟧']
    assert prepared("sft", TOOLS_AND_CALLS, row(port=None)).texts == [f'{ASKED}⟦tide{{"port": null}}{END}⟧']


def test_template_options_come_from_the_flag_or_the_row(prepared):
    plain, off = {"prompt": [user("Q")]}, f"{ASKED}<think></think>"
    by_column = prepared("grpo", THINKS, plain | {"chat_template_kwargs": {"enable_thinking": False}}, plain)
    assert by_column.texts == [off, ASKED]
    assert "for the reward" not in by_column.summary
    flag = '{"enable_thinking": false}'
    assert prepared("grpo", THINKS, plain, plain | {"enable_thinking": True}, chat_template_kwargs=flag).texts == [
        off,
        ASKED,
    ]
    assert prepared("grpo", THINKS, {"prompt": "Q", "chat_template_kwargs": flag}, chat=True).texts == [off]
    unthinking = prepared("sft", THINKS, [user("Q"), bot(THOUGHT + "A")], chat_template_kwargs=flag)
    assert unthinking.texts == [f"{off}⟦A{END}⟧"]
    assert "1 with reasoning not trained, as thinking was turned off" in unthinking.summary


def test_typed_parts_and_the_developer_role(prepared):
    typed = [user([{"type": "text", "value": "Q"}]), bot([{"type": "text", "value": "A"}])]
    messages = [{"role": "developer", "content": "S"}, *typed]
    assert prepared("sft", TEXT_ONLY, messages).texts == [f"<|system|>S<|end|>{ASKED}⟦A{END}⟧"]
    knows_it = "{% set roles = ['developer'] %}" + TEXT_ONLY
    assert prepared("sft", knows_it, messages).texts[0].startswith("<|developer|>S")


def test_openais_preference_shape(prepared):
    request = {"messages": [user("Q")], "tools": [TIDE], "parallel_tool_calls": True}
    row = {"input": request, "preferred_output": [bot("A")], "non_preferred_output": [bot("B")]}
    found = prepared("dpo", TOOLS_AND_CALLS, row)
    assert found.texts == [f"{SHOWN_TIDE}{ASKED}⟦{answer}{END}⟧" for answer in "AB"]
    assert "1 with the unused request key 'parallel_tool_calls'" in found.summary


def test_the_system_prompt_goes_before_rows_that_have_none(prepared):
    found = prepared("grpo", TEXT_ONLY, {"prompt": "Q"}, {"prompt": [system("Own"), user("Q")]}, system_prompt="S")
    assert found.texts == [f"<|system|>{text}<|end|>{ASKED}" for text in ("S", "Own")]
    assert found.encoder.sources(found.rows["source"])[0].content == [system("S"), user("Q")]
    assert "1 with their own system message in place of --system-prompt" in found.summary
    with pytest.raises(UserError, match="plain text has no prompt for --system-prompt"):
        prepared("sft", TEXT_ONLY, {"text": "A"}, system_prompt="S")


def test_verls_rows_keep_their_columns_for_the_reward(tmp_path):
    others = {"data_source": "sums", "ability": "math", "reward_model": {"ground_truth": "4"}, "extra_info": {"i": 0}}
    datasets.Dataset.from_list([{"prompt": [user("Q")]} | others]).to_parquet(tmp_path / "rows.parquet")
    found = Prepared(tmp_path / "rows.parquet", "grpo", TEXT_ONLY)
    assert found.texts == [ASKED]
    assert found.encoder.unpack(found.rows["other_columns"]) == {name: [value] for name, value in others.items()}


def test_a_tools_column_that_holds_no_schemas_is_the_rewards_or_can_be_hidden(prepared):
    plain = prepared("grpo", TEXT_ONLY, {"prompt": "Q", "tools": "a saw"})
    assert plain.encoder.unpack(plain.rows["other_columns"]) == {"tools": ["a saw"]}
    row = {"prompt": [user("Q")], "tools": {"saw": 1}}
    assert prepared("grpo", TEXT_ONLY, row, tools_column="").texts == [ASKED]
    with pytest.raises(UserError, match=r"'tools' holds .*saw.*, not the JSON schema.*--tools-column"):
        prepared("grpo", TEXT_ONLY, row)


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("sft", {"prompt": "Q", "completion": ""}),
        ("sft", [user("Q"), bot(" ")]),
        ("kto", {"prompt": "Q", "completion": "", "label": True}),
        ("dpo", {"prompt": "Q", "chosen": " A", "rejected": ""}),
    ],
)
def test_an_empty_completion_is_counted(prepared, command, row):
    assert "1 used; 1 with an empty completion" in prepared(command, TEXT_ONLY, row).summary


@pytest.mark.parametrize(
    ("template", "row", "note"),
    [
        (TEXT_ONLY, [user("Q", mood="calm"), bot("A")], "the unused message key 'mood'"),
        (TEXT_ONLY, [user("Q", weight=1), bot("A")], "a flag to train on a user message"),
        (TEXT_ONLY, [user("Q"), bot("A"), user("R")], "messages after the last trained reply left out"),
        (TEXT_ONLY, {"messages": [user("Q"), bot("A")], "tools": [TIDE]}, "tools that the template does not show"),
        (TEXT_ONLY, {"messages": [user("Q"), bot("A")], "enable_thinking": 0}, "the option 'enable_thinking'"),
        (TEXT_ONLY, {"messages": [system("S"), user("Q"), bot("A")], "system": "T"}, "a system message in place of"),
    ],
)
def test_what_is_not_used_is_counted(prepared, template, row, note):
    assert f"; 1 with {note}" in prepared("sft", template, row).summary


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (TEXT_ONLY, CALLED, "leaves out a tool call"),
        (
            TOOLS_AND_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
            CALLED,
            "leaves out a tool's result",
        ),
        (TEXT_ONLY, [user([{"type": "image_url"}]), bot("A")], "a part of type 'image_url'"),
        (TEXT_ONLY, [user("Q"), bot("A", weight=1, train=False)], "one flag to train on it and another not to"),
        (TEXT_ONLY, [user("Q"), bot("", function_call=CALL | {"arguments": "{"})], "are not a JSON object"),
        (TEXT_ONLY, [user("Q"), bot("A", reasoning="\ud800")], "not valid Unicode"),
        (TEXT_ONLY, {"messages": [user("Q"), bot("A")], "chat_template_kwargs": "on"}, "not a JSON object"),
        (
            TEXT_ONLY,
            {"messages": [user("Q"), bot("A")], "chat_template_kwargs": {"messages": 1}},
            "cannot be an option",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(prepared, template, row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        prepared("sft", template, row)


LONG = [system("S"), user("old " * 9), bot("A"), user("x " * 40 + "How many?")]
WELL_FORMED = r"<\|system\|>S<\|end\|><\|user\|>[x ]+How many\?<\|end\|><\|assistant\|>"


def test_a_long_prompt_stays_a_chat_and_the_warning_names_a_limit_that_fits(prepared):
    found = prepared("grpo", TEXT_ONLY, {"prompt": LONG}, limit=32)
    assert re.fullmatch(WELL_FORMED, found.texts[0])
    assert found.rows["length"][0] <= 32
    seen = found.encoder.sources(found.rows["source"])[0].content
    assert found.tokenizer.apply_chat_template(seen, tokenize=False, add_generation_prompt=True) == found.texts[0]
    needed = int(re.search(r"Warning: 1 of 1 prompts .* --max-prompt-tokens (\d+) would fit", found.summary)[1])
    assert "none cut or dropped" in prepared("grpo", TEXT_ONLY, {"prompt": LONG}, limit=needed).summary
    assert "1 with the prompt shortened" in prepared("grpo", TEXT_ONLY, {"prompt": LONG}, limit=needed - 1).summary


def test_a_long_prompt_of_a_pair_stays_one_chat_for_both_sides(prepared):
    found = prepared("dpo", TEXT_ONLY, {"prompt": LONG, "chosen": "A", "rejected": "B B B"}, limit=40)
    (prompt, chosen), (other, rejected) = (text.split("⟦") for text in found.texts)
    assert re.fullmatch(WELL_FORMED, prompt)
    assert (other, chosen, rejected) == (prompt, f"A{END}⟧", f"B B B{END}⟧")
    assert re.search(r"--max-length \d+ would fit", found.summary)


@pytest.mark.parametrize("command", ["grpo", "sft"])
def test_a_row_whose_system_message_cannot_fit_is_dropped_and_counted(prepared, command):
    too_long = [system("x " * 40), user("Q"), bot("A")]
    found = prepared(command, TEXT_ONLY, too_long, [user("Q"), bot("A")], limit=32)
    assert "2 rows read, 1 used; 1 dropped with a prompt that no shortening would fit" in found.summary
    with pytest.raises(UserError, match=r"has no rows to train on.*would fit them all"):
        prepared(command, TEXT_ONLY, too_long, limit=32)


def test_the_completion_makes_room_for_a_system_message(prepared):
    text = "x" * 20
    assert len(chat_tokenizer().encode(text)) > 48 // 4
    found = prepared("sft", TEXT_ONLY, [system(text), user("Q"), bot("y " * 50)], limit=48)
    assert found.texts[0].startswith(f"<|system|>{text}<|end|>{ASKED}⟦y y")
    assert "1 with the completion's end cut" in found.summary


def test_an_empty_reasoning_block_is_trained_as_it_was_written(prepared):
    row = [user("Q"), bot("<think>\n\n</think>\n\nA")]
    assert prepared("sft", STRIPS, row).texts == [f"{ASKED}<think>\n⟦\n</think>\n\nA{END}⟧"]


def test_the_items_of_openais_responses_are_messages(prepared):
    items = [
        user("Q", type="message"),
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": "6"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        bot("A"),
    ]
    expected = prepared("sft", TOOLS_AND_CALLS, [*CALLED[:-1], bot("A", reasoning="hm")])
    read = prepared("sft", TOOLS_AND_CALLS, items)
    assert (read.texts, read.summary) == (expected.texts, expected.summary)


def test_the_keys_of_a_part_are_counted_or_refused(prepared):
    assert "key 'lang'" in prepared("sft", TEXT_ONLY, [user([{"text": "Q", "lang": "en"}]), bot("A")]).summary
    with pytest.raises(UserError, match="one part of a reply"):
        prepared("sft", TEXT_ONLY, [user("Q"), bot([{"text": "No.", "train": False}, {"text": "A"}])])


def test_a_column_of_tools_names_is_counted(prepared):
    named = prepared("grpo", TOOLS_AND_CALLS, {"prompt": [user("Q")], "tools": ["tide"]})
    assert named.texts == [ASKED] and "1 with no JSON schema in 'tools'" in named.summary


def test_a_system_prompt_cannot_make_a_chat_of_an_implicit_prompt(prepared):
    with pytest.raises(UserError, match="leave out --system-prompt"):
        prepared("dpo", TEXT_ONLY, {"chosen": "It is blue", "rejected": "It is red"}, system_prompt="S")
