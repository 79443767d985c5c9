"""Tiny checkpoints of Qwen 3.5 and gpt-oss."""

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tiny import EOS, edit_json, tiny_tokenizer

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 2}
DELTA = SIZES | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
CONFIGS = {
    "qwen3_5_text": DELTA | {"intermediate_size": 32},
    "qwen3_5_moe": {"text_config": DELTA | EXPERTS | {"vocab_size": 320}},
    "qwen3_next": DELTA | EXPERTS,
    "gpt_oss": SIZES | {"intermediate_size": 32, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def random_model(family, dtype="float32", **changes):
    """transformers' config, our policy, and weights that are all far from their starts."""
    import transformers

    from rlhfjax.hub.architectures import ARCHITECTURES

    config = transformers.AutoConfig.for_model(family, **{"vocab_size": 320} | CONFIGS[family] | changes)
    architecture, random = ARCHITECTURES[family], np.random.default_rng(0)
    ours = architecture.config(config, dtype=jax.numpy.dtype(dtype))

    def drawn(path, x):
        is_factor = path[-1].key == "scale" and (ours.norm == "rms" or path[-2].key == "delta_norm")
        return random.normal(is_factor - 2 * (path[-2].key == "decay_log_rate"), 0.15, x.shape).astype(np.float32)

    params = jax.tree.map_with_path(drawn, jax.eval_shape(lambda: architecture.init(jax.random.key(0), ours)))
    return config, architecture.policy(ours, (EOS,)), params


def save_random_model(folder, family, tokenizer=None):
    from rlhfjax.hub import Pretrained, export_model

    config, policy, params = random_model(family, **({"vocab_size": len(tokenizer)} if tokenizer else {}))
    export_model(folder, Pretrained(policy, tokenizer or tiny_tokenizer(), config), params)
    return folder


def pack_in_mxfp4(folder):
    """Gives a gpt-oss random experts, under the names and in the shapes of the published files."""
    random, tensors = np.random.default_rng(0), {}
    for file in sorted(folder.glob("model*")):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = random.integers(120, 125, (experts, outputs, inputs // 32), dtype=np.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


# The habits of gpt-oss's template: reasoning comes from `thinking`, and stays only until a final answer follows.
# A tool needs a description, a call has at most one text before it, and only the first system message is written.
HARMONY = (
    "{% for tool in tools or () %}<|start|>developer<|message|>{{ tool.function.name + tool.function.description }}"
    "<|end|>{% endfor %}{% set state = namespace(tool='') %}{% for m in messages %}"
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('One text only.') }}{% endif %}"
    "{% set later = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list %}"
    "{% if m.thinking and (loop.last or m.tool_calls) and not later %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}{% set state.tool = call.name %}<|start|>assistant "
    "to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ state.tool }} to=assistant<|channel|>commentary<|message|>"
    "{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


def harmony_tokenizer():
    tokenizer, names = tiny_tokenizer(), ("start", "end", "channel", "constrain", "message", "call", "return")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|return|>", HARMONY
    return tokenizer
