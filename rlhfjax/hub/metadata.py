"""An export's config and tokenizer: the source's own files, with only what has changed, for transformers 4.57 and 5."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlhfjax.hub.files import PROCESSOR_FILES, VOCABULARY_FILES
from rlhfjax.hub.source import Source

Json = dict[str, Any]
ROPE_BASES = {
    "full_attention": {"modernbert": "global_rope_theta", "gpt_neox": "rotary_emb_base"},
    "sliding_attention": {"modernbert": "local_rope_theta", "gemma3_text": "rope_local_base_freq"},
}
"""transformers 4's names, where they are not rope_theta."""


def config_file(config: Any, source: Source | None, dtype: str) -> bytes:
    if source is None:
        stored = json.loads(config.to_json_string())
    else:
        before, now = (json.loads(x.to_json_string(use_diff=False)) for x in (source.original_config, config))
        stored = _with_changes(source.stored_config, before, now)
    for part in filter(None, (stored, stored.get("text_config"))):
        part.pop("auto_map", None)  # it names the source's own code, which an export neither has nor needs
        part |= {name: dtype for name in ("dtype", "torch_dtype") if name in part}
        part |= _older_rope_options(part) | part
        if part.get("model_type") == "qwen3_moe" and "num_local_experts" in part:
            part["num_experts"] = part["num_local_experts"]  # the only name that transformers 4 reads
    return _encoded(stored)


def _with_changes(stored: Json, before: Json, now: Json) -> Json:
    """`stored`, with what differs between the two readings of it."""
    changed = {name: value for name, value in now.items() if value != before.get(name)}
    if "text_config" in changed:
        changed["text_config"] = _with_changes(stored.get("text_config", {}), before["text_config"], now["text_config"])
    return {name: value for name, value in stored.items() if name in now or name not in before} | changed


def _older_rope_options(config: Json) -> Json:
    """transformers 4 ignores `rope_parameters` without a word, and would take its defaults."""
    given, model_type, found = config.get("rope_parameters"), config.get("model_type", ""), {}
    if not given or model_type.startswith(("gemma4", "qwen3_5")):  # which transformers 4 does not know
        return {}
    full = dict(given.get("full_attention", given))
    found[ROPE_BASES["full_attention"].get(model_type, "rope_theta")] = full.pop("rope_theta", None)
    if name := ROPE_BASES["sliding_attention"].get(model_type):
        found[name] = given["sliding_attention"]["rope_theta"]
    if "partial_rotary_factor" in full:
        found["rotary_pct" if model_type == "gpt_neox" else "partial_rotary_factor"] = full.pop("partial_rotary_factor")
    if (kind := full.pop("rope_type", "default")) != "default":
        is_phi = model_type == "phi3"  # whose config took exactly three keys
        scaling = (
            {name: full[name] for name in ("short_factor", "long_factor")} if is_phi else full | {"rope_type": kind}
        )
        found["rope_scaling"] = scaling | {"type": kind} if is_phi else scaling
    return {name: value for name, value in found.items() if value is not None}


def tokenizer_files(tokenizer: Any, source: Source | None) -> dict[str, bytes]:
    files = _saved(tokenizer)
    if source is not None and source.has_tokenizer_files:
        own, before = source.tokenizer_checkpoint, _saved(source.tokenizer())
        if _vocabulary(files) == _vocabulary(before):
            files |= own.contents(*VOCABULARY_FILES)
            options = (json.loads(x["tokenizer_config.json"]) for x in (before, files))
            stored = _with_changes(own.json("tokenizer_config.json"), *options)
            if files.get("chat_template.jinja") != before.get("chat_template.jinja"):
                stored.pop("chat_template", None)
            files["tokenizer_config.json"] = _encoded(stored)
            special = own.json("special_tokens_map.json")  # which would override the config
            changed = {name: x for name, x in stored.items() if x != own.json("tokenizer_config.json").get(name)}
            if special:
                files["special_tokens_map.json"] = _encoded(special | {x: changed[x] for x in special if x in changed})
        files = source.base.contents(*PROCESSOR_FILES) | files
    files["tokenizer_config.json"] = _encoded(_with_older_names(json.loads(files["tokenizer_config.json"])))
    return files


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {x.relative_to(folder).as_posix(): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def _vocabulary(files: dict[str, bytes]) -> Json:
    """Without the settings of the tokenizer's last call."""
    return json.loads(files.get("tokenizer.json", b"{}")) | {"truncation": None, "padding": None}


def _with_older_names(options: Json) -> Json:
    """Those that both versions read, without any code of the source's own."""
    options.pop("auto_map", None)
    if options.get("tokenizer_class") == "TokenizersBackend":
        options["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(options.get("extra_special_tokens"), list):
        options["additional_special_tokens"] = options.pop("extra_special_tokens")
    return options


def _encoded(content: Json) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
