"""Agents as people write them. They know nothing of rlhfjax."""

import json
import random
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import openai

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them takes longer than a tiny episode


def connect(base_url, api_key, **options):
    own = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=own, **options)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def with_the_client(base_url, api_key, question):
    messages = [{"role": "user", "content": question}]
    with connect(base_url, api_key) as client:
        for _ in range(3):
            reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
            messages.append(reply)
            if not reply.tool_calls:
                return len(reply.content)
            for call in reply.tool_calls:
                result = sum(json.loads(call.function.arguments).values())
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return 0


async def with_a_hand_off(base_url, api_key, question):
    import agents

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("any", client)
        adder = agents.Agent(name="Adder", model=model, tools=[agents.function_tool(add)])
        result = await agents.Runner.run(agents.Agent(name="Desk", model=model, handoffs=[adder]), question)
    return len(result.final_output)


def with_langchain(base_url, api_key, question):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=base_url, api_key=api_key, temperature=0.2, stream_usage=True)
    messages, adder = [HumanMessage(question)], tool(add)
    for _ in range(3):
        first, *rest = model.bind_tools([adder]).stream(messages)
        reply = sum(rest, first)
        if not reply.tool_calls:
            return len(reply.content)
        messages += [reply, *map(adder.invoke, reply.tool_calls)]
    return 0


def forking(base_url, api_key, question):
    """It asks two things at once, goes on from the first reply in three ways, and ends with a summary."""

    def ask(messages):
        time.sleep(random.random() / 30)
        reply = client.chat.completions.create(model="any", messages=messages, max_tokens=6).choices[0].message
        return [*messages, {"role": "assistant", "content": reply.content}]

    def said(text):
        return [{"role": "user", "content": text}]

    with connect(base_url, api_key) as client, ThreadPoolExecutor(3) as threads:
        start, aside = threads.map(ask, [said(question), said(" the film" * 8)])
        forks = threads.map(ask, [start + said(word) for word in (" is", " a", " the film")])
        texts = [x[-1]["content"] for x in (aside, *forks)]
        return len(ask(said("".join(texts)[:8]))[-1]["content"]) + len(texts[1]) / 7
