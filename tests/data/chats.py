"""Messages, chat templates with one habit each, and tables as text."""

from functools import cache
from itertools import groupby
from types import SimpleNamespace

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.tokenizing.prompts import PromptEncoder
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.reward_text import REWARD_TEXT_KEY
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.recipes import RECIPES
from rlhfjax.runs.batches import make_encoder
from tests.tiny import tiny_tokenizer

EOS = "<|endoftext|>"
HEADER = "{{ '<|assistant|>' if add_generation_prompt }}"
TOOLS_AND_CALLS = (
    "{% for tool in tools or [] %}<|tools|>{{ tool.function | tojson }}<|end|>{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|end|>{% endfor %}" + HEADER
)
TEXT_ONLY = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}" + HEADER
# As Qwen 3: only the last reply has a reasoning block, which is empty if it has no reasoning.
THINKS = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or '' }}</think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
    + HEADER
    + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)
# As DeepSeek-R1: the prompt opens the block, and no finished reply keeps it.
STRIPS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{{ '<|assistant|><think>\n' if add_generation_prompt }}"
)
# As Mistral-Nemo: the system message stands in the user's turn, while that is the last.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}<|assistant|>{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}\n{% endfor %}" + HEADER
)


def system(text):
    return {"role": "system", "content": text}


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def bot(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@cache
def chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<|{name}|>" for name in ("system", "user", "assistant", "tool", "end")])
    return tokenizer


class Prepared:
    """`texts` has each sequence or prompt, with what is trained between ⟦ and ⟧."""

    def __init__(self, source, command, template, limit=512, tokenizer=None, unpair=False, **flags):
        self.tokenizer, options = tokenizer or chat_tokenizer(), DataOptions(**flags)
        self.tokenizer.chat_template = template
        self.tokenizer.init_kwargs.pop(REWARD_TEXT_KEY, None)
        renderer = Renderer.for_data(self.tokenizer, options)
        if command == "grpo":
            self.encoder = PromptEncoder(self.tokenizer, renderer, limit)
        else:
            settings = SimpleNamespace(unpair=unpair, reward_text=None)
            self.encoder = make_encoder(RECIPES[command], settings, self.tokenizer, renderer, limit)
        self.table = table = prepare(source, self.encoder, options)
        self.rows, self.summary = table.rows.data.to_pydict(), table.summary
        if command == "grpo":
            self.texts = self.tokenizer.batch_decode(self.rows["tokens"])
        else:
            self.texts = [
                text for row in table.rows.data.to_pylist() for text in map(self._marked, row["tokens"], row["trained"])
            ]

    def _marked(self, tokens, trained):
        stretches = groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
        texts = ((is_trained, self.tokenizer.decode([t for t, _ in pairs])) for is_trained, pairs in stretches)
        return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in texts)
