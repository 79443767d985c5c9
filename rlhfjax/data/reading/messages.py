"""Messages, from the spellings of OpenAI, Anthropic and ShareGPT to one form.

A message always has `role` and `content`, which is text. An assistant's may have `reasoning_content` and `tool_calls`,
and a tool's `name` and `tool_call_id`. Two more keys never reach a template: UNTRAINED and PREFILL.
"""

import re
from typing import Any

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.tools import MalformedError, as_json, from_json, read_calls, short_repr

Message = dict[str, Any]
Messages = list[Message]
Content = str | Messages

UNTRAINED = "untrained"
"""True on a reply that is only context."""
PREFILL = "prefill"
"""The start of the reply, as a message of its own, if the prompt gave one."""
SYSTEM_ROLES = ("system", "developer")
LABELS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": ("system",),
        "developer": ("developer",),
        "user": ("user", "human"),
        "assistant": ("assistant", "gpt", "bot", "model"),
        "call": ("function_call", "tool_call"),
        "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
    }.items()
    for spelling in spellings
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TRAIN_FLAGS = {"weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "has_loss"}
_TRAIN_FLAGS |= {"compute_loss", "train", "training", "trainable", "learn"}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_TEXT_PART_KEYS = {"type", "text", "value", "content", "refusal", "thought"}
# The items of OpenAI's Responses format that have no role.
_ITEM_ROLES = {"function_call": "call", "function_call_output": "tool", "reasoning": "assistant"}
# LLaMA-Factory lets reasoning stand before the JSON of a call, and tags around it.
_CALL_TEXT = re.compile(r"(\s*<think>.*?</think>\s*)?(.*)", re.DOTALL)
_PICTURE_KEYS = {"image", "images", "image_url", "image_path", "video", "videos"}
_PICTURE = re.compile(
    r"\A(?:data:(?:image|video)/|https?://)|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov)(?:\?|\Z)"
    r"|\A(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)",  # how PNG, JPEG, GIF and WebP start in base64
    re.IGNORECASE,
)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_messages(values: list[Any], notes: set[str]) -> Messages:
    """Adds to `notes` whatever it does not use."""
    messages: Messages = []
    follows_reasoning = False
    for value in values:
        if not isinstance(value, dict):
            raise MalformedError(f"holds {short_repr(value)}, not a message with a role and content.")
        fields = {plain_name(str(key)): item for key, item in value.items() if item is not None}
        spelling = _take(fields, "role", "from")
        role = _ROLES.get(plain_name(str(spelling)))
        is_continued, follows_reasoning = follows_reasoning, spelling is None and fields.get("type") == "reasoning"
        if spelling is None and (role := _ITEM_ROLES.get(str(fields.get("type")))):
            fields["content"] = _item_content(fields)
        elif fields.get("type") == "message":
            del fields["type"]
        if role is None:
            raise MalformedError(
                f"has a message with the role {short_repr(spelling)}. Use system, developer, user, assistant or tool."
            )
        content = _take(fields, "content", "value", "parts")
        if not fields and isinstance(content, str) and role != "call" and not is_continued:
            messages.append({"role": role, "content": content})
            continue
        _refuse_pictures(fields)
        is_trained = _train_flag(fields)
        if role != "tool" and isinstance(content, list):
            _check_parts(content, role == "assistant" and is_trained is not False, notes)
        if role in ("assistant", "call"):
            reply = _reply(content, fields, role == "call") | ({UNTRAINED: True} if is_trained is False else {})
            if (role == "call" or is_continued) and messages and messages[-1]["role"] == "assistant":
                reply = _with_more_calls(messages.pop(), reply)
            messages.append(reply)
        else:
            if is_trained:
                notes.add(f"with a flag to train on a {role} message, which is never trained")
            messages += [_result(content, fields)] if role == "tool" else _request(role, content)
        notes.update(f"with the unused message key {short_repr(key)}" for key, item in fields.items() if item != [])
    return messages


def picture_column(row: dict[str, Any]) -> str | None:
    """One that the row's text would be about. Its name cannot tell alone: an `image` may be a container's."""
    return next((name for name, cell in row.items() if plain_name(name) in _PICTURE_KEYS and _is_picture(cell)), None)


def _is_picture(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(_is_picture, cell.values() if isinstance(cell, dict) else cell))
    return bool(_PICTURE.search(cell)) if isinstance(cell, str) else not isinstance(cell, int | float | None)


def continued(prefill: Message, reply: Message) -> Message:
    """One reply, from the start that a prompt ends with and the rest that a completion holds."""
    whole = prefill | reply | {"content": prefill["content"] + reply["content"], PREFILL: prefill}
    if reasoning := prefill.get("reasoning_content", "") + reply.get("reasoning_content", ""):
        whole["reasoning_content"] = reasoning
    return {key: value for key, value in whole.items() if key != UNTRAINED or key in reply}


def as_messages(content: Content, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def characters(content: Content) -> int:
    if isinstance(content, str):
        return len(content)
    return sum(
        len(m["content"]) + len(m.get("reasoning_content", "")) + len(str(m.get("tool_calls", ""))) for m in content
    )


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Removes the first of these keys that is there, so that what remains at the end was not used."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _item_content(fields: dict[str, Any]) -> Any:
    kind = fields.pop("type")
    if kind == "function_call":
        return {key: _take(fields, key) for key in ("name", "arguments", "call_id")}
    if kind == "reasoning":
        return [{"type": kind, "text": _take(fields, "content") or _take(fields, "summary") or ""}]
    return _take(fields, "output")


def _check_parts(parts: list[Any], is_trained: bool, notes: set[str]) -> None:
    for part in (part for part in parts if isinstance(part, dict)):
        fields = {key: item for key, item in part.items() if item is not None and item != []}
        if is_trained and _train_flag(fields) is False:
            raise MalformedError("has a flag not to train on one part of a reply. Flag the whole message, or none.")
        if fields.get("type", "text") in _TEXT_PARTS:
            _refuse_pictures(fields)
            notes.update(f"with the unused message key {short_repr(key)}" for key in fields.keys() - _TEXT_PART_KEYS)


def _refuse_pictures(fields: dict[str, Any]) -> None:
    if key := next((key for key in fields if key in _PICTURE_KEYS and fields[key]), None):
        raise MalformedError(f"has a message with an image or a video, in {key!r}. Only text can be trained on.")


def _train_flag(fields: dict[str, Any]) -> bool | None:
    if "mask" in fields:
        raise MalformedError("has a message with a 'mask', which could mean either. Rename it to train or to masked.")
    verdicts = set()
    for key in sorted(fields.keys() & {*_TRAIN_FLAGS, "masked"}):
        value = fields.pop(key)
        verdict = LABELS.get(str(value).strip().lower())
        if verdict is None:
            raise MalformedError(f"has a message whose {key!r} is {short_repr(value)}. It must be 1, 0, true or false.")
        verdicts.add(verdict != (key == "masked"))
    if len(verdicts) > 1:
        raise MalformedError("has a message with one flag to train on it and another not to. Remove one.")
    return verdicts.pop() if verdicts else None


def _text(value: Any) -> str:
    if value is None:
        raise MalformedError("has a message with no content. Fill it in, or remove the row.")
    if not isinstance(value, str):
        raise MalformedError(f"holds {short_repr(value)}, which is not text. Put it in quotes, or remove the row.")
    return value


def _parts(content: Any, *kinds: str) -> list[tuple[str, Any]]:
    """Each typed part as ("text", its text), or as (its type, itself) if that is among `kinds`."""
    parts: list[tuple[str, Any]] = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        if kind is None:
            parts.append(("text", _text(part)))
        elif part.get("thought") is True and "thinking" in kinds:  # Gemini's
            parts.append(("thinking", part))
        elif kind in _TEXT_PARTS:
            parts.append(("text", _part_text(part, "refusal")))
        elif kind in kinds:
            parts.append((kind, part))
        else:
            raise MalformedError(f"has a message with a part of type {short_repr(kind)}. Only text can be trained on.")
    return parts


def _part_text(part: dict[str, Any], *keys: str) -> str:
    text = next((part[key] for key in (*keys, "text", "value", "content") if part.get(key) is not None), part)
    return _joined(_parts(text)) if isinstance(text, list) else _text(text)


def _joined(parts: list[tuple[str, Any]]) -> str:
    return "".join(part for kind, part in parts if kind == "text")


def _request(role: str, content: Any) -> Messages:
    """Anthropic's format puts tool results into a user's message."""
    parts = _parts(content, "tool_result")
    results = [_result(part.get("content") or "", dict(part)) for kind, part in parts if kind == "tool_result"]
    text = _joined(parts)
    return results if results and not text else [*results, {"role": role, "content": text}]


def _result(content: Any, fields: dict[str, Any]) -> Message:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and any(part["type"] in (*_TEXT_PARTS, "image", "image_url") for part in content):
        content = _joined(_parts(content))
    elif not isinstance(content, str | None):
        content = as_json(content)
    links = {"name": _take(fields, "name"), "tool_call_id": _take(fields, "tool_call_id", "tool_use_id", "call_id")}
    return {"role": "tool", "content": _text(content)} | {key: str(link) for key, link in links.items() if link}


def _reply(content: Any, fields: dict[str, Any], is_call: bool) -> Message:
    given = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    calls = [call for value in given if from_json(value) for call in read_calls(value)]
    # Some servers repeat the reasoning under two keys.
    reasoning = list(dict.fromkeys(_text(fields.pop(key)) for key in _REASONING_KEYS if key in fields))
    if is_call:
        content, called = _split_call(content)
        calls += called
    elif content is None:
        content = _take(fields, "refusal") or ("" if calls or any(reasoning) else None)
    parts = _parts(content, "thinking", "reasoning", "tool_use", "tool_call")
    for kind, part in parts:
        if kind in ("thinking", "reasoning"):
            reasoning.append(_part_text(part, kind))
        elif kind != "text":
            calls += read_calls(part.get("tool_call") or part.get("value") or part)
    extras = {"reasoning_content": "\n\n".join(filter(str.strip, reasoning)), "tool_calls": calls}
    return {"role": "assistant", "content": _joined(parts)} | {key: item for key, item in extras.items() if item}


def _split_call(content: Any) -> tuple[str, list[dict[str, Any]]]:
    """ShareGPT's function_call turn, as the text before its calls and the calls."""
    found = _CALL_TEXT.fullmatch(content) if isinstance(content, str) else None
    if found is None:
        return "", read_calls(content)
    if tagged := _TAGGED_CALL.findall(found[2]):
        return (found[1] or "") + _TAGGED_CALL.sub("", found[2]).strip(), read_calls(tagged)
    return found[1] or "", read_calls(found[2])


def _with_more_calls(reply: Message, call: Message) -> Message:
    """A turn that only calls a tool belongs to the reply just before it, as does one after bare reasoning."""
    whole = continued(reply, call) | {"tool_calls": reply.get("tool_calls", []) + call.get("tool_calls", [])}
    del whole[PREFILL]
    if not whole["tool_calls"]:
        del whole["tool_calls"]
    return whole | ({UNTRAINED: True} if UNTRAINED in reply else {})
