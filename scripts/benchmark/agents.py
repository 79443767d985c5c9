"""The process's memory, threads and open files while many episodes of an agent run at once, step after step.

python scripts/benchmark/agents.py --model A_TINY_CHAT_MODEL
"""

import argparse
import json
import ssl
import tempfile
import threading

import openai
import psutil

from rlhfjax.cli.allocator import tune_allocator
from rlhfjax.training import GRPOSettings, train_grpo

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them would take most of the time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    tune_allocator()
    process, seen = psutil.Process(), []

    def look() -> None:
        seen.append(
            {"mb": process.memory_info().rss >> 20, "threads": threading.active_count(), "files": process.num_fds()}
        )

    all_at_once = threading.Barrier(arguments.episodes, look)

    def agent(base_url: str, api_key: str, prompt: str) -> int:
        messages: list = [{"role": "user", "content": prompt}]
        own = openai.DefaultHttpxClient(verify=NO_CERTIFICATES, trust_env=False)
        with openai.OpenAI(base_url=base_url, api_key=api_key, http_client=own) as client:
            for turn in range(2):
                reply = client.chat.completions.create(model="", messages=messages, max_tokens=8).choices[0].message
                messages += [reply, messages[0]]
                if not turn:
                    all_at_once.wait()
        return len(reply.content or "")

    with tempfile.TemporaryDirectory() as out:
        sizes = {
            "batch_size": arguments.episodes,
            "max_prompt_tokens": 64,
            "max_new_tokens": 32,
            "steps": arguments.steps,
        }
        lines = train_grpo(
            GRPOSettings(model=arguments.model, data=[{"prompt": " the film"}], agent=agent, out=out, **sizes)
        )
    print(json.dumps({"failed": max(x["failed"] for x in lines), "by_step": dict([*enumerate(seen)][4::5])}))


if __name__ == "__main__":
    main()
