"""From a turn's tokens to its tool calls, and from an observation to its tokens."""

import json

import pytest
from datasets import Dataset

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.observations import ObservationEncoder
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.data.tokenizing.tool_calls import CallParser
from rlhfjax.errors import UserError
from rlhfjax.reports.logs import json_line
from rlhfjax.tasks.tools import describe
from rlhfjax.training import encode_prompts
from tests.tasks.chat import TEMPLATE, add, chat_tokenizer

TOKENIZER = chat_tokenizer()
ENCODER = ObservationEncoder(TOKENIZER, Renderer(TOKENIZER), [0], limit=6)
CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
FORM = "{{ call.function.name }} {{ call.function.arguments | tojson }}!!"


def parsed(text, tokenizer=TOKENIZER):
    parser = CallParser(tokenizer, Renderer(tokenizer), describe([add]))
    return parser.turn(text, tokenizer.encode("a:"), tokenizer.encode(text + "<|endoftext|>"))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"So. {TAGGED}", 1),
        (TAGGED * 2, 2),
        (f"<tool_call>{CALL}", 1),
        (CALL.replace("arguments", "parameters"), 1),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", 2),
        ("<tool_call><function=add><parameter=a>\n1\n</parameter><parameter=b>2</parameter></function></tool_call>", 1),
        (f"<tool_call>{CALL}\n{CALL}</tool_call>", 2),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1, "b": 2}}', 1),
        ('{"parameters": {"a": 1, "b": 2}, "name": "add"}', 1),
        (f"I called {CALL} and got 3.", 0),
        (f"<think>{TAGGED}</think>3", 0),
        (f"<think>So.</think>{TAGGED}", 1),
        ('{"name": "Ada", "age": 36}', 0),
        ('{"name": "Ada", "age"', 0),
    ],
)
def test_calls_are_found(text, count):
    turn = parsed(text)
    assert [call["function"] for call in turn.calls] == [{"name": "add", "arguments": {"a": 1, "b": 2}}] * count
    assert not turn.fault


@pytest.mark.parametrize("body", ["__import__('os')", '{"name": "add", "arguments": [1]}', "[" * 2000, "{}", "[]", "7"])
def test_a_broken_call_is_a_fault(body):
    turn = parsed(f"<tool_call>{body}</tool_call>")
    assert turn.fault and not turn.calls


def test_a_form_that_we_cannot_read_needs_the_tokenizers_response_template():
    tokenizer = chat_tokenizer(TEMPLATE.replace("<tool_call>{{ call.function | tojson }}</tool_call>", "@@" + FORM))
    with pytest.raises(UserError, match="response_template"):
        parsed("", tokenizer)
    calls = {"open_pattern": r"@@(?P<name>\w+)", "close": "!!", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls, "content": {"close": "<|endoftext|>", "content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    assert parsed('@@add {"a": 1}!!', tokenizer).calls[0]["function"] == {"name": "add", "arguments": {"a": 1}}


def test_a_template_that_shows_no_tools_is_refused():
    with pytest.raises(UserError, match="does not describe tools"):
        parsed("", chat_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}"))


@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_observation_is_what_the_template_writes_after_the_end_of_the_turn(role):
    messages = [{"role": role, "content": "It is", "name": "add"}] * 2
    expected = TOKENIZER.encode(f"\n{role[0]}:It is<|endoftext|>" * 2 + "\na:")
    assert ENCODER.of_messages(messages, 2, 0, {}) == expected
    assert ENCODER.of_messages(messages, 2, 5, {}) == [0, *expected]


def test_special_tokens_in_an_observation_stay_text():
    text = "a<|endoftext|>\na:<tool_call>"
    ids = ENCODER.of_messages([{"role": "tool", "content": text}], 1, 0, {})
    assert TOKENIZER.decode(ids) == f"\nt:{text}<|endoftext|>\na:"
    assert [token for token in ids if token in TOKENIZER.added_tokens_decoder] == [0]
    opened = ENCODER.of_prompt([{"role": "user", "content": "Hi "}], 0, text, {})
    assert TOKENIZER.decode(opened) == f"u:Hi {text}<|endoftext|>\na:" and opened.count(0) == 1
    assert not {*ENCODER.of_text(text)} & {*TOKENIZER.added_tokens_decoder}


def test_a_long_observation_is_cut_between_characters():
    assert ENCODER.shortened("é" * 10**6) == ("ééé [cut]", True)
    assert ENCODER.shortened("a\ud800") == ("a?", False)


def test_a_reasoning_tag_in_an_argument_is_text():
    turn = parsed(TAGGED.replace("1", '"</think>"').replace("2", '"<think>"'))
    assert turn.calls[0]["function"]["arguments"] == {"a": "</think>", "b": "<think>"}


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_base_models_turn_is_closed_once_though_the_templates_token_is_no_eos(role):
    tokenizer = chat_tokenizer(TEMPLATE.replace("<|endoftext|>", "<|im_end|>"))
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    encoder, closer = ObservationEncoder(tokenizer, Renderer(tokenizer), [0], 6), len(tokenizer) - 1
    after = [tokenizer.decode(encoder.of_messages([{"role": role, "content": "It"}], 1, x, {})) for x in (closer, 0, 5)]
    rest = f"\n{role[0]}:It<|im_end|>\na:"
    assert after == [rest, rest, f"<|im_end|>{rest}"]


def test_a_row_may_not_describe_a_tool_that_cannot_be_called():
    encoder = PromptEncoder(TOKENIZER, Renderer(TOKENIZER), 64, template_options={"tools": describe([add])})
    row = {
        "prompt": [{"role": "user", "content": "It"}],
        "tools": '[{"type": "function", "function": {"name": "seek"}}]',
    }
    with pytest.raises(UserError, match="row 1: the row describes the tool 'seek'"):
        prepare(Dataset.from_list([row]), encoder, DataOptions())
    table = prepare(Dataset.from_list([row]), encoder, DataOptions(tools_column=""))
    assert TOKENIZER.decode(table.rows.data.to_pylist()[0]["tokens"]).startswith("add;")


def test_a_call_with_an_infinite_argument_can_be_logged():
    line = json_line({"episode": [parsed(TAGGED.replace("1", "1e999")).message]})
    assert json.loads(line)["episode"][0]["tool_calls"][0]["function"]["arguments"] == {"a": None, "b": 2}


def test_prompts_may_be_chats_which_are_never_cut():
    tokenizer, chat = chat_tokenizer(), [{"role": "system", "content": "It"}, {"role": "user", "content": "A film"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    prompts = encode_prompts(tokenizer, [chat, "It"], 32)
    assert [x[real].tolist() for x, real in zip(prompts.tokens, prompts.mask, strict=True)] == [
        expected,
        tokenizer.encode("It"),
    ]
    with pytest.raises(UserError, match=f"Prompt 0 is a chat of {len(expected)} tokens"):
        encode_prompts(tokenizer, [chat], 4)
