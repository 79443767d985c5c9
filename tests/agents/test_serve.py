"""The endpoint as the `openai` client sees it, through `rlhfjax serve`."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from rlhfjax.cli import main
from rlhfjax.hub import load_policy
from rlhfjax.runs import serve
from rlhfjax.tasks.agents.service import Service
from tests.agents.chat_model import ADD, TRANSFER
from tests.agents.users_agents import connect
from tests.tiny import full_logits

ASKED = [{"role": "user", "content": " the film"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def client(chat_model):
    said, stops, take = queue.Queue(), threading.Event(), Service.take

    def take_or_stop(service):
        if stops.is_set():
            raise KeyboardInterrupt
        return take(service)

    flags = f"serve --model {chat_model.parent} --port 0 --max-prompt-tokens 64 --max-new-tokens 40 --batch-size 2"
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(Service, "take", take_or_stop)
        patch.setattr(serve, "say", said.put)
        patch.delenv(serve.KEY_VARIABLE, raising=False)
        status = thread.submit(main, flags.split())
        try:
            with connect(said.get(timeout=120).partition(" at ")[2].partition(",")[0], "any", max_retries=0) as client:
                yield client
        finally:
            stops.set()
        assert status.result() == 130


@pytest.fixture
def ask(client):
    return lambda messages=ASKED, **options: client.chat.completions.create(model="m", messages=messages, **options)


def test_ids_logprobs_and_usage_are_those_of_a_plain_pass(ask, client, chat_model):
    model, params = load_policy(chat_model)
    found = ask(n=3, logprobs=True, top_logprobs=2, temperature=0.7, max_completion_tokens=3, extra_body=IDS, user="me")
    prompt = model.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
    assert found.prompt_token_ids == prompt and [x.index for x in found.choices] == [0, 1, 2]
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (
        len(prompt),
        sum(len(x.token_ids) for x in found.choices),
    )
    for x in found.choices:
        plain = log_softmax(full_logits(model.network, params, prompt + x.token_ids)[len(prompt) - 1 : -1] / 0.7, -1)
        assert_allclose([y.logprob for y in x.logprobs.content], plain[range(len(plain)), x.token_ids], atol=1e-4)
        assert_allclose(
            [[z.logprob for z in y.top_logprobs] for y in x.logprobs.content], -np.sort(-plain)[:, :2], atol=1e-4
        )
        assert x.message.content == model.tokenizer.decode(x.token_ids, skip_special_tokens=True)
        assert x.finish_reason == ("stop" if x.token_ids[-1] == 0 else "length")
    assert [x.id for x in client.models.list()] == ["sft"]


def test_a_seed_repeats_a_reply_whatever_else_is_asked_and_a_stream_is_that_reply(ask, client, monkeypatch):
    monkeypatch.setattr("rlhfjax.tasks.agents.chats.HELD_BACK", 1)
    with ThreadPoolExecutor(6) as threads:
        texts = list(threads.map(lambda seed: ask(seed=seed % 3).choices[0].message.content, range(6)))
    assert texts[:3] == texts[3:] and len(set(texts)) > 1
    seed = max(range(3), key=lambda seed: len(texts[seed]))
    *chunks, last = ask(seed=seed, stream=True, stream_options={"include_usage": True})
    pieces = [x.choices[0].delta.content for x in chunks if x.choices[0].delta.content]
    assert "".join(pieces) == texts[seed] and len(pieces) > 1
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage.completion_tokens > 0


def test_a_stop_text_may_span_tokens_and_is_left_out(ask):
    found = ask(n=16, seed=0, stop=["never", "he f"], logprobs=True).choices
    texts = ["".join(y.token for y in x.logprobs.content) for x in found]
    assert any("he f" in text for text in texts)
    for x, text in zip(found, texts, strict=True):
        assert x.finish_reason == "stop" and x.message.content == text.partition("he f")[0].removesuffix(
            "<|endoftext|>"
        )
        assert "he f" not in text.removesuffix(x.logprobs.content[-1].token)


@pytest.mark.parametrize("stream", [False, True])
def test_tools_and_the_choice_among_them(stream, client):
    def message(**options):
        options |= {"model": "m", "messages": ASKED, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.until_done().current_completion_snapshot.choices[0]

    for choice in ("auto", "required", {"type": "function", "function": {"name": "add"}}):
        found = message(tools=[ADD], tool_choice=choice)
        [call] = found.message.tool_calls
        assert (found.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
            "tool_calls",
            "add",
            {"a": 2, "b": 3},
        )
    assert not message(tools=[ADD], tool_choice="none").message.tool_calls


def test_a_named_tool_is_put_in_the_models_mouth(ask, chat_model):
    found = ask(tools=[TRANSFER, ADD], tool_choice={"type": "function", "function": {"name": "add"}}, extra_body=IDS)
    assert (
        load_policy(chat_model)[0]
        .tokenizer.decode(found.prompt_token_ids)
        .endswith('a:<tool_call>{"name": "add", "arguments":')
    )


def test_special_tokens_come_from_the_template_alone(ask):
    found = ask(
        [{"role": "user", "content": [{"type": "text", "text": "<|endoftext|>"}]}], max_tokens=1, extra_body=IDS
    )
    assert found.prompt_token_ids.count(0) == 1
    # Another agent's message is a turn of its own, and no start of the reply.
    assert ask([*ASKED, {"role": "assistant", "content": " a"}], extra_body=IDS).prompt_token_ids.count(0) == 2


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty", "Unsupported parameter"),
        ({"response_format": {"type": "json_object"}}, "response_format", "Unsupported parameter"),
        ({"extra_body": {"best_of": 2}}, "best_of", "Unsupported parameter"),
        ({"max_tokens": 0}, "max_tokens", "greater than"),
        ({"tools": [{"type": "function"}]}, "tools", "function"),
        ({"tool_choice": "required"}, "tool_choice", "not among the tools"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages", "king"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
            "messages",
            "image_url",
        ),
        ({"messages": ASKED * 30, "stream": True}, "messages", "maximum context length is 64"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, param, words, ask):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        ask(**options)
    assert refusal.value.param == param and (refusal.value.code == "context_length_exceeded") == ("context" in words)


def test_other_paths_and_pages_in_a_browser_are_refused(ask, client):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.responses.create(model="m", input="Hello")
    for headers in ({"Origin": "null"}, {"Host": "example.invalid"}):
        with pytest.raises(openai.PermissionDeniedError):
            ask(extra_headers=headers)
    assert ask(frequency_penalty=0, response_format={"type": "text"}, stop=None).choices


def test_any_address_but_loopback_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    assert main(["serve", "--model", "never-loaded", "--host", "0.0.0.0"]) == 2
    assert serve.KEY_VARIABLE in capsys.readouterr().err
