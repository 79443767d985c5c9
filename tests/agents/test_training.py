"""Whole runs with agents, through real clients on loopback."""

import json
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from rlhfjax import training
from rlhfjax.errors import UserError
from rlhfjax.hub import load_policy
from scripts.pods.kill_and_resume import outcome
from tests.agents import users_agents
from tests.agents.conftest import ROWS
from tests.agents.users_agents import connect, forking, with_the_client
from tests.tiny import flat

slow = pytest.mark.slow
ASKED = [{"role": "user", "content": " the film"}]


def weights_and_metrics(run):
    """An episode's forks are shown in the order in which they came."""
    lines, files = outcome(run)
    return lines, {name: data for name, data in files.items() if name != "samples.jsonl"}


@pytest.mark.parametrize(
    ("name", "calls", "sequences"),
    [
        ("with_the_client", 2, 1),
        pytest.param("with_a_hand_off", 3, 2, marks=slow),
        pytest.param("with_langchain", 2, 1, marks=slow),
    ],
)
def test_an_agent_trains_on_the_very_tokens_that_were_sampled(
    name, calls, sequences, grpo, tmp_path, one_device, capfd, monkeypatch
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    lines = grpo(f"{users_agents.__file__}:{name}")
    for line in lines:
        assert line["start_ratio_error"] < 1e-4 and line["grad_norm"] > 0 and line["failed"] <= 0.25
        assert (line["calls"], line["sequences"]) == pytest.approx((calls, sequences), abs=0.4)
        assert line["continued"] == pytest.approx(1 / sequences, abs=0.15)  # a hand-off changes the tools
    assert "calls <b>add</b>" in (tmp_path / "run/report.html").read_text()
    assert capfd.readouterr().err.count("asks for temperature 0.2") == (name == "with_langchain")


def test_an_episodes_gradient_is_that_of_a_plain_loop_over_its_replies(grpo, chat_model, tmp_path, one_device):
    """The client's own token ids are all that the plain loop knows."""

    def agent(base_url, api_key, question, number):
        def ask(messages, n=1):
            extra = {"return_token_ids": True}
            found = client.chat.completions.create(model="", messages=messages, n=n, max_tokens=5, extra_body=extra)
            turns.extend((found.prompt_token_ids, x.token_ids) for x in found.choices)
            return [*messages, found.choices[0].message]

        turns = []
        with connect(base_url, api_key) as client:
            start = ask([{"role": "user", "content": question}], n=1 + number % 2)
            for word in (" is", " a")[: 1 + number // 2]:
                ask([*ask([*start, {"role": "user", "content": word}]), *ASKED])
        episodes.append((number, reward := sum(sum(x) for _, x in turns) % 17, turns))
        return reward

    episodes = []
    options = {"advantages": "unscaled", "loss_aggregation": "sequence", "no_reference": True, "max_grad_norm": None}
    [line] = grpo(agent, steps=1, learning_rate=1.0, microbatch_size=2, **options)
    model, before = load_policy(chat_model)
    rows = []
    for number, reward, turns in episodes:
        advantage = reward - np.mean([x for other, x, _ in episodes if other == number])
        for context, sampled in turns:
            weights = [0] * len(context) + [advantage / 8 / sum(len(x) for _, x in turns)] * len(sampled)
            rows.append([np.pad(x, (0, 64 - len(x))) for x in (context + sampled, weights)])
    tokens, weights = map(np.array, zip(*rows, strict=True))

    def objective(params):
        hidden = model.network.hidden(params, tokens, tokens >= 0, jnp.arange(tokens.size), 1, None)
        logprobs = jax.nn.log_softmax(model.network.logits(params, hidden)).reshape(*tokens.shape, -1)
        return (weights[:, 1:] * jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], -1)[..., 0]).sum()

    expected = flat(jax.jit(jax.grad(objective))(before))
    assert_allclose(flat(load_policy(tmp_path / "run")[1]) - flat(before), expected, atol=1e-4 * abs(expected).max())
    assert line["sequences"] > 1.5 and line["reward"] == pytest.approx(np.mean([x for _, x, _ in episodes]))
    assert line["response_length"] == sum(len(x) for *_, turns in episodes for _, x in turns) / 8


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"rollout_slots": 4, "top_p": 0.9, "lora_rank": 2, "max_staleness": 1, "sampler_devices": 2}, marks=slow
        ),
        pytest.param(
            {"kind": training.PPOSettings, "minibatch_size": 4, "ppo_epochs": 1, "mesh": "fsdp=2"}, marks=slow
        ),
    ],
    ids=["plain", "overlapping", "ppo"],
)
def test_forks_in_threads_with_random_delays_give_the_same_weights_twice_and_after_a_stop(
    options, grpo, tmp_path, request
):
    if not options:
        request.getfixturevalue("one_device")
    lines = grpo(forking, "whole", steps=3, **options)
    for steps in (1, 3):
        grpo(forking, "broken", steps=steps, **options)
    assert weights_and_metrics(tmp_path / "broken") == weights_and_metrics(tmp_path / "whole")
    assert {(x["calls"], x["sequences"], x["continued"]) for x in lines} == {(6, 5, 1)}
    assert max(x["start_ratio_error"] for x in lines) < 1e-4 and lines[0].get("sampler_ratio_error", 0) < 1e-4
    assert (tmp_path / "whole/report.html").read_text().count("from message 2 of conversation") >= 2 * 8


@slow
def test_caches_that_are_swapped_or_dropped_change_no_bit(grpo, tmp_path, monkeypatch, one_device):
    grpo(forking, "swapped", rollout_slots=2)
    monkeypatch.setattr("rlhfjax.runs.online.swap_bytes", lambda: 0)
    grpo(forking, "dropped", rollout_slots=2)
    assert weights_and_metrics(tmp_path / "dropped") == weights_and_metrics(tmp_path / "swapped")


@slow
def test_a_paused_agent_is_brought_back_by_the_replies_that_it_had(grpo, tmp_path, one_device):
    options = {"partial_rollout_tokens": 9, "max_staleness": 1}
    lines = grpo(with_the_client, "whole", steps=4, **options)
    for steps in (1, 2, 4):
        grpo(with_the_client, "broken", steps=steps, **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert max(x["staleness"] for x in lines) > 1 and not any(x["failed"] for x in lines)


def test_an_agent_that_raises_hangs_loops_or_makes_no_call_has_no_score(grpo, tmp_path, capfd, one_device):
    def agent(base_url, api_key, number):
        keys.append(api_key)
        with connect(base_url, api_key) as client:
            for _ in range({0: 0, 1: 99}.get(number, 1)):
                client.chat.completions.create(model="", messages=[{"role": "user", "content": api_key}], max_tokens=3)
        if number == 2:
            raise RuntimeError(f"no luck with {api_key}")
        return released.wait() if number == 3 else None if number % 2 else 100

    keys, released, data = [], threading.Event(), [{"number": i} for i in range(8)]
    options = {"data": data, "batch_size": 16, "steps": 1, "max_calls": 3, "tool_timeout": 1}
    [line] = grpo(agent, reward=lambda prompts, responses, number: number, **options)
    released.set()
    assert (line["failed"], line["unscored"], line["reward"]) == (0.5, 8, (100 + 5 + 100 + 7) / 4)
    said = capfd.readouterr().err
    for reason in ("had none answered", "--max-calls 3", "no luck with [redacted]", "--tool-timeout 1"):
        assert said.count(reason) == 1
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()) + said.encode()
    assert len(set(keys)) == 16 and not any(key[:20].encode() in written for key in keys)


def test_a_stream_that_the_agent_stops_reading_is_trained_whole(grpo, one_device, monkeypatch):
    def agent(base_url, api_key):
        with connect(base_url, api_key) as client:
            next(client.chat.completions.create(model="", messages=ASKED, stream=True))
        return 1

    monkeypatch.setattr("rlhfjax.tasks.agents.chats.HELD_BACK", 1)
    [line] = grpo(agent, steps=1)
    assert (line["calls"], line["ended"], line["failed"]) == (1, 1, 0)


def test_bad_requests_get_their_errors_and_disturb_no_episode(grpo, tmp_path, one_device):
    def agent(base_url, api_key, question, number):
        if number == 0 and is_rude:
            statuses.append([*rudeness(base_url, api_key)])
        keys.append(api_key)
        return with_the_client(base_url, api_key, question)

    def rudeness(base_url, api_key):
        def status(key, **options):
            with connect(base_url, key, max_retries=0) as client, pytest.raises(openai.APIStatusError) as refusal:
                client.post("/chat/completions", cast_to=object, **options)
            assert refusal.value.body.keys() == {"message", "type", "code", "param"}
            return refusal.value.status_code

        yield from (status(key, body={"messages": ASKED}) for key in ("wrong", spent))
        yield from (status(api_key, content=body) for body in (b'{"messages": [', b"[" * 9999, b" " * (8 * 2**20 + 1)))
        yield status(api_key, body={"messages": ASKED, "top_logprobs": 3})
        address = openai.OpenAI(base_url=base_url, api_key="none").base_url
        body = json.dumps({"messages": ASKED * 2, "n": 3})
        for sent in (body[:9], body):  # it hangs up within its request, and in the packet that ends it
            with socket.create_connection((address.host, address.port)) as connection:
                head = f"Host: x\r\nAuthorization: Bearer {api_key}\r\nContent-Length: {len(body)}"
                connection.sendall(
                    f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{sent}".encode(), socket.MSG_MORE
                )

    keys, statuses, is_rude = [], [], False
    grpo(agent, "polite", steps=1)
    is_rude, spent = True, keys[0]
    grpo(agent, "rude", steps=1)
    assert statuses == [[401, 401, 400, 400, 413, 400]] * 2
    assert outcome(tmp_path / "rude") == outcome(tmp_path / "polite")


@slow
def test_an_agent_in_another_process_is_evaluated(chat_model, one_device):
    def agent(base_url, api_key, question):
        asked = "Request(sys.argv[1], sys.stdin.buffer.read(), {'Authorization': sys.argv[2]})"
        program = f"import sys; from urllib.request import Request, urlopen; print(len(urlopen({asked}).read()))"
        body = json.dumps({"messages": [{"role": "user", "content": question}]}).encode()
        command = [sys.executable, "-c", program, f"{base_url}/chat/completions", f"Bearer {api_key}"]
        return int(subprocess.check_output(command, input=body, env={})) > 100

    result = training.evaluate(training.EvalSettings(model=chat_model, data=ROWS, agent=agent, samples=2))
    [figures] = result["models"]
    assert (
        figures["greedy"]["reward"]["mean"]
        == figures["sampled"]["reward"]["mean"]
        == figures["sampled"]["calls"]["mean"]
        == 1
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"agent": lambda base_url, api_key, answer: 0}, "The columns are: question, number"),
        ({"tools": [users_agents.add]}, "runs its own tools"),
        ({"agent": lambda base_url, api_key: "good"}, "not a finite number"),
        ({"agent": lambda base_url, api_key: 1}, "made no call"),
        ({"agent": lambda base_url, api_key: print(with_the_client(base_url, api_key, " a"))}, "there is no --reward"),
    ],
)
def test_a_mistake_is_named(options, words, grpo, one_device):
    with pytest.raises(UserError, match=words):
        grpo(**{"agent": with_the_client} | options)
    assert "rlhfjax-http" not in [x.name for x in threading.enumerate()]
