"""For each supported `model_type`: our network's settings, and transformers' names for its weights."""

from rlhfjax.hub.architectures.base import Architecture
from rlhfjax.hub.architectures.bert import BERT, DISTILBERT, ROBERTA
from rlhfjax.hub.architectures.gpt2 import GPT2
from rlhfjax.hub.architectures.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from rlhfjax.hub.architectures.t5 import T5

ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "t5": T5,
    "bert": BERT,
    "roberta": ROBERTA,
    "distilbert": DISTILBERT,
}
