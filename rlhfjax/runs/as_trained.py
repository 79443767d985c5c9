"""`eval` and `generate` ask a run's model as its training did, unless a flag says otherwise."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhfjax.hub import Pretrained
from rlhfjax.recipes.defaults import uses_chat
from rlhfjax.runs.saved_models import SavedModel
from rlhfjax.storage.locations import is_same_place

RENDERING = ("system_prompt", "chat_template_kwargs")
LENGTHS = ("max_prompt_tokens", "keep_prompt", "max_observation_tokens", "stop")


class AsTrained(NamedTuple):
    settings: Any
    response_tokens: int | None
    """The run's --max-new-tokens, which may not fit in the context beside other prompts."""


def as_trained(s: Any, saved: SavedModel, model: Pretrained[Any], beside: Sequence[SavedModel] = ()) -> AsTrained:
    """A model that is compared with a run gets that run's lengths; and if the run started from it, its rendering."""
    runs = [x.run for x in (saved, *reversed(beside)) if x.run]
    rendered = saved.run or next((run for run in runs if is_same_place(run["settings"]["model"], saved.name)), None)
    sampled: dict[str, Any] = next((run["settings"] for run in runs if "max_new_tokens" in run["settings"]), {})
    recorded = {name: sampled.get(name) for name in (*LENGTHS, *["max_turn_tokens"] * getattr(s, "has_episodes", 0))}
    if rendered and s.chat is not False:
        recorded |= {name: rendered["settings"].get(name) for name in RENDERING}
        recorded["chat"] = rendered["settings"]["chat"] or rendered["has_conversations"]
        recorded["chat_template"] = None if saved.run else rendered["settings"]["chat_template"]  # a run has it already
    left_open = {name: x for name, x in recorded.items() if x is not None and getattr(s, name, "") in (None, "auto")}
    s = dataclasses.replace(s, **left_open)
    chat = uses_chat(s, model.tokenizer, model.eos_tokens)
    return AsTrained(dataclasses.replace(s, chat=chat), sampled.get("max_new_tokens"))
