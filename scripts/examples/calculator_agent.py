"""The calculator's loop as an ordinary agent, which runs against any server that speaks OpenAI's chat completions."""

import json
from typing import Any

import openai
from transformers.utils import get_json_schema
from word_problems import calc

TOOLS: Any = [get_json_schema(calc)]


def solve(base_url: str, api_key: str, prompt: str) -> None:
    """It returns no reward, so the run's rewards read its last reply."""
    messages: list[Any] = [{"role": "user", "content": prompt}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                break
            messages.append(reply)
            for call in reply.tool_calls:
                try:
                    result = str(calc(**json.loads(call.function.arguments)))
                except (TypeError, ValueError, ZeroDivisionError) as error:
                    result = f"Error: {error}"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
