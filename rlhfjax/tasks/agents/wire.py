"""OpenAI's chat completions as they travel: what a request may hold, and the shapes of replies and errors."""

import json
import time
from typing import Any, Literal, NamedTuple

from openai.types import CompletionUsage, ErrorObject
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatCompletionFunctionToolParam,
    ChatCompletionNamedToolChoiceParam,
    ChatCompletionStreamOptionsParam,
)
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rlhfjax.data.reading.messages import Message

Json = dict[str, Any]
PASSED_OVER = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
"""They change no reply."""
NEUTRAL: Json = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "logit_bias": {}}
NEUTRAL |= {"response_format": {"type": "text"}, "modalities": ["text"]}
"""The values at which these ask for nothing. Any other is refused, as is any other parameter."""
_TOOLS = TypeAdapter(list[ChatCompletionFunctionToolParam])


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = (
            status,
            {"error": ErrorObject(message=message, type=kind, code=code, param=param).to_dict()},
        )


def too_long(limit: int, found: str) -> ApiError:
    """In the words by which frameworks know it."""
    message = (
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {found} tokens."
    )
    return ApiError(400, f"{message} Please reduce the length of the messages.", "context_length_exceeded", "messages")


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[Json] = Field(min_length=1)
    model: str = ""
    tools: list[Json] = []
    """As they came, since a template writes their keys in order."""
    tool_choice: Literal["auto", "none", "required"] | ChatCompletionNamedToolChoiceParam = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    stop: str | list[str] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    return_token_ids: bool = False
    stream: bool = False
    stream_options: ChatCompletionStreamOptionsParam = Field(default_factory=ChatCompletionStreamOptionsParam)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def sampling(self) -> Json:
        """Those of the sampler's settings that it gives."""
        given = {
            "temperature": self.temperature and round(self.temperature, 6),
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),
        }
        return {name: value for name, value in given.items() if value is not None}


def read_request(body: bytes) -> ChatRequest:
    try:
        fields = TypeAdapter(Json).validate_json(body)
        request = ChatRequest.model_validate({name: value for name, value in fields.items() if value is not None})
        _TOOLS.validate_python(request.tools)
    except ValidationError as error:
        place = (["tools"] if error.title.startswith("list") else []) + list(map(str, error.errors()[0]["loc"]))
        message = f"{'.'.join(place) or 'The body'}: {error.errors()[0]['msg']}."
        raise ApiError(400, message, "invalid_value", place[0] if place else None) from None
    for name, value in (request.model_extra or {}).items():
        if name not in PASSED_OVER and value != NEUTRAL.get(name):
            raise ApiError(400, f"Unsupported parameter: {name!r} cannot be honoured.", "unsupported_parameter", name)
    if len(request.stops) > 16 or any(len(text) > 256 for text in request.stops):
        raise ApiError(400, "stop: give at most 16 texts, of up to 256 characters.", "invalid_value", "stop")
    return request


class Choice(NamedTuple):
    message: Message
    finish_reason: str
    token_ids: list[int]
    logprobs: list[Json]


class Answer(NamedTuple):
    choices: list[Choice]
    prompt_token_ids: list[int]
    cached_tokens: int


class Delta(NamedTuple):
    """The start of a choice's message, while it is still being sampled."""

    choice: int
    message: Message


class Writer:
    """Of one request's reply, whole or in chunks."""

    def __init__(self, request: ChatRequest, identifier: str, model: str) -> None:
        self._request, self._sent = request, dict[int, Message]()
        self._header = {"id": f"chatcmpl-{identifier}", "created": int(time.time()), "model": request.model or model}

    def completion(self, answer: Answer) -> Json:
        choices = [self._ending(i, x) | {"message": _message(x.message)} for i, x in enumerate(answer.choices)]
        fields = self._header | self._prompt(answer) | {"choices": choices, "usage": _usage(answer)}
        return ChatCompletion.model_validate(fields | {"object": "chat.completion"}).to_dict()

    def chunks(self, event: Delta | Answer) -> list[Json]:
        if isinstance(event, Delta):
            delta = self._unsent(*event)
            return [self._chunk({"index": event.choice, "delta": delta, "finish_reason": None})] if delta else []
        chunks = []
        for i, x in enumerate(event.choices):
            rest = {"index": i, "delta": self._unsent(i, x.message), "finish_reason": None}
            chunks += [self._chunk(rest, **self._prompt(event)), self._chunk(self._ending(i, x) | {"delta": {}})]
        if self._request.stream_options.get("include_usage"):
            chunks.append(self._chunk(usage=_usage(event)))
        return chunks

    def _unsent(self, index: int, message: Message) -> Json:
        sent, delta = self._sent.setdefault(index, {}), Json()
        for name, value in _message(message).items():
            if name == "tool_calls":
                delta[name] = [call | {"index": i} for i, call in enumerate(value)]
            elif rest := (value or "")[len(sent.get(name, "")) :]:
                delta[name], sent[name] = rest, value
        return delta

    def _chunk(self, *choices: Json, **others: Any) -> Json:
        fields = self._header | {"object": "chat.completion.chunk", "choices": choices} | others
        return ChatCompletionChunk.model_validate(fields).to_dict()

    def _ending(self, index: int, choice: Choice) -> Json:
        logprobs = {"content": choice.logprobs} if self._request.logprobs else None
        ids = {"token_ids": choice.token_ids} if self._request.return_token_ids else {}
        return {"index": index, "finish_reason": choice.finish_reason, "logprobs": logprobs} | ids

    def _prompt(self, answer: Answer) -> Json:
        return {"prompt_token_ids": answer.prompt_token_ids} if self._request.return_token_ids else {}


def _message(message: Message) -> Json:
    """Reasoning goes under both names by which clients look for it."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    fields = {"role": "assistant", "content": message["content"] or (None if calls else "")}
    optional = dict.fromkeys(("reasoning_content", "reasoning"), message.get("reasoning_content")) | {
        "tool_calls": calls
    }
    return fields | {name: value for name, value in optional.items() if value}


def _usage(answer: Answer) -> Json:
    prompt, sampled = len(answer.prompt_token_ids), sum(len(x.token_ids) for x in answer.choices)
    counts = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
    return CompletionUsage.model_validate(
        counts | {"prompt_tokens_details": {"cached_tokens": answer.cached_tokens}}
    ).to_dict()
