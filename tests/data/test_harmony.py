"""gpt-oss's channels and tool calls, in data and in sampled turns."""

import pytest

from rlhfjax.data.tokenizing.harmony import as_text, parts_of
from rlhfjax.data.tokenizing.observations import ObservationEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tool_calls import UNREADABLE, CallParser
from rlhfjax.tasks.text import decode_rows
from rlhfjax.tasks.tools import describe
from tests.data.chats import Prepared, bot, user
from tests.hybrids import HARMONY, harmony_tokenizer
from tests.tasks.chat import add
from tests.tiny import tiny_tokenizer

TOKENIZER = harmony_tokenizer()
ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
ARGUMENTS = '<|message|>{"a": 1, "b": 2}<|call|>'
CALL = f" to=functions.add<|channel|>commentary json{ARGUMENTS}"
RESULT = '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|><|start|>assistant'
THOUGHT, THINK = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant", "<think>\nhm\n</think>"
FINAL = "<|channel|>final<|message|>"


def test_reasoning_is_trained_in_its_channel_and_a_tools_result_is_not():
    called = bot("", reasoning_content="hm", tool_calls=[ADD])
    messages = [user("Q"), called, {"role": "tool", "content": "3"}, bot("<think>hm</think>A")]
    assert Prepared([{"messages": messages}], "sft", HARMONY, tokenizer=TOKENIZER).texts == [
        f"<|start|>user<|message|>Q<|end|><|start|>assistant⟦{THOUGHT}{CALL}⟧{RESULT}⟦{THOUGHT}{FINAL}A<|return|>⟧"
    ]


def test_every_reply_is_trained_to_return_though_history_ends_it_otherwise():
    row = {"messages": [user("Q"), bot("A"), user("R"), bot("B")]}
    first, second = Prepared([row], "sft", HARMONY, tokenizer=TOKENIZER).texts
    assert first.endswith(f"⟦{FINAL}A<|return|>⟧")
    assert f"assistant{FINAL}A<|end|>" in second and second.endswith(f"⟦{FINAL}B<|return|>⟧")


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [ADD]),
        (THOUGHT + CALL, THINK, [ADD]),
        (f"{THOUGHT}<|channel|>commentary to=functions.add <|constrain|>json{ARGUMENTS}", THINK, [ADD]),
        (f"<|channel|>commentary to=functions.add<|constrain|>json{ARGUMENTS}", "", [ADD]),
        (f"<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant{CALL}", "Adding.", [ADD]),
        (f"<|channel|>analysis to=browser.open code{ARGUMENTS}", "", [ADD | {"name": "browser.open"}]),
        ('<|channel|>analysis<|message|>Say to=functions.add, or {"name": "add", "arguments": {}}', "shown", []),
        (f"{THOUGHT}{FINAL}3<|return|>", "shown", []),
    ],
)
def test_a_call_is_found_wherever_the_header_names_its_tool(text, content, calls):
    turn = parsed(text)
    assert (turn.content, [call["function"] for call in turn.calls], turn.fault) == (content, calls, "")


@pytest.mark.parametrize("body", ['{"a": 1', '{"a": 1, "a": 2}', "[1, 2]", '{"a": 1} {"a": 2}', "print(1)", None])
def test_arguments_that_are_not_one_object_make_no_call(body):
    turn = parsed("<|channel|>commentary to=functions.add" + (f"<|message|>{body}<|call|>" if body else ""))
    assert (turn.calls, turn.fault) == ([], UNREADABLE)


def parsed(text):
    parser = CallParser(TOKENIZER, Renderer(TOKENIZER), describe([add]))
    return parser.turn("shown", TOKENIZER.encode("<|start|>assistant"), TOKENIZER.encode(text))


def test_a_result_follows_its_call_as_the_template_writes_it():
    ends = TOKENIZER.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    encoder = ObservationEncoder(TOKENIZER, Renderer(TOKENIZER), ends, None)
    result = {"role": "tool", "name": "add", "content": "3"}
    assert encoder.of_messages([result], 1, ends[1], {"tools": describe([add])}) == TOKENIZER.encode(RESULT)


@pytest.mark.parametrize(
    ("sampled", "text"),
    [
        (f"{THOUGHT}{FINAL}3<|return|>", f"{THINK}\n\n3"),
        (f"{THOUGHT}<|channel|>fin", f"{THINK}\n\n"),
        ("<|channel|>analysis<|message|>It may be 3", "<think>\nIt may be 3"),
        (f"Well.<|end|><|start|>assistant{FINAL}3", "Well.\n\n3"),
        (THOUGHT + CALL, f'{THINK}\n\nto=add {{"a": 1, "b": 2}}'),
    ],
)
def test_as_text_the_analysis_stands_between_think_tags(sampled, text):
    assert as_text(parts_of(TOKENIZER, TOKENIZER.encode(sampled))) == text


def test_another_models_turn_has_no_parts_even_if_it_spells_out_a_channel():
    plain = tiny_tokenizer()
    assert parts_of(plain, plain.encode(f"{FINAL}3<|endoftext|>")) == []


def test_a_reward_reads_a_response_without_its_channels_names():
    rows = [(TOKENIZER.encode("Q<|start|>assistant"), TOKENIZER.encode(f"{THOUGHT}{FINAL}3<|return|>"))]
    assert decode_rows(TOKENIZER, rows).responses == [f"{THINK}\n\n3"]
