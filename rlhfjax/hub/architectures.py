"""For each supported `model_type`: our network's settings, and transformers' names for its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhfjax.errors import require
from rlhfjax.models.bert import BertConfig, bert_classifier, init_bert
from rlhfjax.models.gpt2 import GPT2Config, gpt2_classifier, gpt2_policy, init_gpt2
from rlhfjax.models.layers import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class Architecture:
    config: Callable[..., Any]
    """(transformers' config, dtype=, remat=) -> ours."""
    init: Callable[..., Any]
    classifier: Callable[..., Any]
    classifier_class: str
    policy: Callable[..., Any] | None = None
    policy_class: str | None = None
    prefix: str
    """Starts the names of the backbone's weights, except in a checkpoint of the backbone alone."""
    modules: dict[str, str]
    block: str
    block_modules: dict[str, str]
    blocks_transposed: bool = True
    """torch's Linear stores [out, in]; GPT-2's Conv1D stores [in, out], as we do."""

    def stored_as(self, path: tuple[str, ...]) -> tuple[str, bool]:
        """transformers' name for the weight at `path`, and whether it is stored transposed."""
        in_block = path[0].startswith("block_")
        if in_block:
            module = f"{self.block}.{path[0].removeprefix('block_')}.{self.block_modules[path[1]]}"
        else:
            module = self.modules[path[0]]
        name = f"{module}.{'bias' if path[-1] == 'bias' else 'weight'}"
        return name, path[-1] == "kernel" and (self.blocks_transposed or not in_block)


def _only(config: Any, **supported: Any) -> None:
    for name, value in supported.items():
        found = getattr(config, name, value)
        require(found == value, f"{config.model_type} with {name}={found!r} is not supported, only with {value!r}.")


def _activation(name: str) -> str:
    require(name in ACTIVATIONS, f"The activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}.")
    return name


def _sizes(config: Any, first_position: int = 0) -> dict[str, Any]:
    width, heads = config.hidden_size, config.num_attention_heads
    require(heads > 0 and width % heads == 0, f"config.json: {heads} heads do not divide a width of {width}.")
    return {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings - first_position,
        "hidden_size": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
    }


def _gpt2(config: Any, **compute: Any) -> GPT2Config:
    _only(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return GPT2Config(
        **_sizes(config),
        inner_size=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        epsilon=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        **compute,
    )


def _bert(config: Any, **compute: Any) -> BertConfig:
    _only(config, position_embedding_type="absolute", is_decoder=False)
    first_position = config.pad_token_id + 1 if config.model_type == "roberta" else 0
    return BertConfig(
        **_sizes(config, first_position),
        inner_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        epsilon=config.layer_norm_eps,
        segments=config.type_vocab_size,
        first_position=first_position,
        **compute,
    )


def _distilbert(config: Any, **compute: Any) -> BertConfig:
    activation = _activation(config.activation)
    return BertConfig(
        **_sizes(config), inner_size=config.hidden_dim, activation=activation, pooler_activation="relu", **compute
    )


_BERT_BLOCK = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "attention_out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


def _encoder(
    name: str, config: Callable[..., Any], block: str, block_modules: dict[str, str], pooler: str, score: str
) -> Architecture:
    prefix = f"{name.lower()}."
    return Architecture(
        config=config,
        init=init_bert,
        classifier=bert_classifier,
        classifier_class=f"{name}ForSequenceClassification",
        prefix=prefix,
        modules={
            "tokens": f"{prefix}embeddings.word_embeddings",
            "positions": f"{prefix}embeddings.position_embeddings",
            "segments": f"{prefix}embeddings.token_type_embeddings",
            "embedding_norm": f"{prefix}embeddings.LayerNorm",
            "pooler": pooler,
            "score": score,
        },
        block=prefix + block,
        block_modules=block_modules,
    )


ARCHITECTURES = {
    "gpt2": Architecture(
        config=_gpt2,
        init=init_gpt2,
        classifier=gpt2_classifier,
        classifier_class="GPT2ForSequenceClassification",
        policy=gpt2_policy,
        policy_class="GPT2LMHeadModel",
        prefix="transformer.",
        modules={
            "tokens": "transformer.wte",
            "positions": "transformer.wpe",
            "final_norm": "transformer.ln_f",
            "output": "lm_head",
            "score": "score",
        },
        block="transformer.h",
        block_modules={
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "attention_out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        blocks_transposed=False,
    ),
    "bert": _encoder("Bert", _bert, "encoder.layer", _BERT_BLOCK, "bert.pooler.dense", "classifier"),
    "roberta": _encoder("Roberta", _bert, "encoder.layer", _BERT_BLOCK, "classifier.dense", "classifier.out_proj"),
    "distilbert": _encoder(
        "DistilBert", _distilbert, "transformer.layer", _DISTILBERT_BLOCK, "pre_classifier", "classifier"
    ),
}
