"""Replies that a tiny model cannot be brought to write."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.sampling import Trajectory
from rlhfjax.tasks.agents.chats import ChatCodec
from rlhfjax.tasks.agents.wire import Answer, ApiError, ChatRequest, Delta, Writer
from tests.agents.chat_model import ADD
from tests.data.chats import bot, system, user
from tests.hybrids import harmony_tokenizer
from tests.tasks.chat import chat_tokenizer

TOKENIZER = chat_tokenizer()
MODEL = SimpleNamespace(
    tokenizer=TOKENIZER, network=SimpleNamespace(eos_tokens=(0,)), config=SimpleNamespace(is_encoder_decoder=False)
)
THOUGHT, SAID = "It is the film, or so I would think: café.", "The film is good, and it is not long: 好."
CALLS = "".join(f'<tool_call>{{"name": "add", "arguments": {{"a": {a}}}}}</tool_call>' for a in (1, 2))


@pytest.mark.parametrize(
    ("opened", "text", "options", "expected"),
    [
        ("", f"<think>\n{THOUGHT}\n</think>\n\n{SAID}", {}, (THOUGHT, SAID, 0)),
        ("<think>\n", f"{THOUGHT}</think>{SAID}", {}, (THOUGHT, SAID, 0)),
        ("", f"<think>{THOUGHT}", {}, (THOUGHT, "", 0)),
        ("", f" {SAID} <think>", {}, (None, f" {SAID} <think>", 0)),
        ("", f"<think>{THOUGHT}</think> {SAID}\n{CALLS}", {"tools": [ADD]}, (THOUGHT, SAID, 2)),
        ("", CALLS, {"tools": [ADD], "parallel_tool_calls": False}, (None, None, 1)),
        ("", "<tool_call>{oops", {"tools": [ADD]}, (None, "<tool_call>{oops", 0)),
    ],
)
def test_reasoning_text_and_calls_are_told_apart_whole_and_in_a_stream(opened, text, options, expected):
    codec = ChatCodec(MODEL, Renderer(TOKENIZER), 999)
    chat = codec.read(request := ChatRequest(messages=[{"role": "user", "content": "It"}], **options))
    context, tokens = codec.prompt(chat) + TOKENIZER.encode(opened), TOKENIZER.encode(text)
    trajectory = Trajectory(context, None, SimpleNamespace(tokens=np.array(tokens)), True)
    answer = Answer([codec.choice(chat, trajectory, 0, "name")], context, 0)
    message = Writer(request, "1", "m").completion(answer)["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"], len(message.get("tool_calls", ()))) == expected

    writer, events = (
        Writer(request, "1", "m"),
        [Delta(0, codec.start_of_message(chat, context, tokens[:n])) for n in range(len(tokens))],
    )
    deltas = [chunk["choices"][0]["delta"] for event in (*events, answer) for chunk in writer.chunks(event)]
    for name in ("role", "content", "reasoning_content"):
        assert "".join(x.get(name, "") for x in deltas) == (message.get(name) or "")
    assert len({call["id"] for x in deltas for call in x.get("tool_calls", ())}) == expected[2]
    # Sent back as it came, it is known again.
    again = codec.read(ChatRequest(messages=[*request.messages, message], **options))
    assert again.digest(again.messages) == chat.digest([*chat.messages, answer.choices[0].message])


def test_a_parameter_whose_schema_allows_anything_is_read():
    tool = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": True}}}}
    codec = ChatCodec(MODEL, Renderer(TOKENIZER), 999)
    chat = codec.read(ChatRequest(messages=[{"role": "user", "content": "It"}], tools=[tool]))
    tokens = TOKENIZER.encode("<tool_call><function=add><parameter=a>7</parameter></function></tool_call>")
    found = codec.choice(
        chat, Trajectory(codec.prompt(chat), None, SimpleNamespace(tokens=np.array(tokens)), True), 0, ""
    )
    assert found.message["tool_calls"][0]["function"]["arguments"] == {"a": 7}


ASKED, ANSWERED, LATE = user("It"), bot("Four."), system("Be brief.")
RESULT = {"role": "tool", "content": "3", "tool_call_id": "a"}
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


@pytest.fixture(scope="module")
def harmony():
    tokenizer = harmony_tokenizer()
    return tokenizer, ChatCodec(SimpleNamespace(**vars(MODEL) | {"tokenizer": tokenizer}), Renderer(tokenizer), 999)


def test_harmony_takes_back_a_call_with_reasoning_and_text_and_a_tool_without_a_description(harmony):
    tokenizer, codec = harmony
    reply = bot("Adding.", reasoning_content="hm", tool_calls=[CALL])
    chat = codec.read(
        ChatRequest(messages=[ASKED, reply, RESULT], tools=[{"type": "function", "function": {"name": "add"}}])
    )
    assert "analysis<|message|>hm\n\nAdding.<|end|><|start|>assistant to=functions.add" in tokenizer.decode(
        codec.prompt(chat)
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ASKED, ANSWERED | {"tool_calls": [CALL, CALL | {"id": "b"}]}, RESULT, RESULT], "leaves out a tool call"),
        ([ASKED, ANSWERED, LATE, ASKED], "leaves out the system message 'Be brief.'"),
    ],
)
def test_what_the_template_would_leave_out_is_refused(harmony, messages, cause):
    _, codec = harmony
    with pytest.raises(ApiError, match=cause):
        codec.prompt(codec.read(ChatRequest(messages=messages, tools=[ADD])))


def test_a_call_that_continues_is_checked_only_in_what_it_adds(harmony):
    tokenizer, codec = harmony
    chat, end = (
        codec.read(ChatRequest(messages=[ASKED, ANSWERED, LATE, ASKED, ANSWERED, ASKED])),
        tokenizer.eos_token_id,
    )
    assert tokenizer.decode(codec.observation(chat, 5, end)).endswith("<|message|>It<|end|><|start|>assistant")
    with pytest.raises(ApiError, match="leaves out the system message"):
        codec.observation(chat, 2, end)


def test_harmonys_analysis_is_reasoning(harmony):
    tokenizer, codec = harmony
    chat = codec.read(ChatRequest(messages=[{"role": "user", "content": "It"}]))
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"
    trajectory = Trajectory(codec.prompt(chat), None, SimpleNamespace(tokens=np.array(tokenizer.encode(text))), True)
    assert codec.choice(chat, trajectory, 0, "").message == {
        "role": "assistant",
        "content": "Four.",
        "reasoning_content": "hm",
    }
