"""Between a request's messages and the sampler's tokens. Only the sampler's thread uses the tokenizer."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from rlhfjax.data.reading.messages import Message, Messages, characters, read_messages
from rlhfjax.data.reading.tools import MalformedError
from rlhfjax.data.tokenizing.dialect import ANSWER, ASKED, TEMPLATE_ERRORS, TOOL
from rlhfjax.data.tokenizing.observations import MOST_CHARACTERS_PER_TOKEN, ObservationEncoder
from rlhfjax.data.tokenizing.reasoning import THINK
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tokens import markers
from rlhfjax.data.tokenizing.tool_calls import CallParser
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained
from rlhfjax.sampling import Trajectory
from rlhfjax.tasks.agents.wire import ApiError, ChatRequest, Choice, Json, too_long
from rlhfjax.tasks.stop_texts import PART_OF_A_CHARACTER, Vocabulary
from rlhfjax.tasks.text import continuation
from rlhfjax.user_code.credentials import redacted

TOKENS_OF_CONTEXT = 8
"""Enough to show how a reply's first token is spelt, and whether the template has opened its reasoning."""
HELD_BACK = 16
"""The last characters of a stream, which may yet turn out to be a tag or half of a character."""
LEAST_LOGPROB = -9999.0  # as OpenAI writes that of an excluded token


class Chat(NamedTuple):
    request: ChatRequest
    messages: Messages
    options: Json
    """The template's."""
    opening: list[int]
    """The start of a call, which `tool_choice` puts in the model's mouth."""

    def digest(self, messages: Messages, *others: Any) -> str:
        """Of those messages under these options. Clients rewrite ids and outer spaces, so those do not count."""

        def essence(m: Message) -> list[Any]:
            calls = [call["function"] for call in m.get("tool_calls", ())]
            return [m["role"], m["content"].strip(), m.get("reasoning_content", "").strip(), calls]

        text = json.dumps([self.options, list(map(essence, messages)), others], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def refusing(param: str) -> Iterator[None]:
    """What the template or our readers find wrong is the client's mistake."""
    try:
        yield
    except (MalformedError, *TEMPLATE_ERRORS, RecursionError) as error:
        message = f"{param} {error}" if isinstance(error, MalformedError) else str(error).replace("--tools:", "tools:")
        raise ApiError(400, re.sub(",? or remove the row", "", message), "invalid_value", param) from None


class ChatCodec:
    def __init__(
        self, model: Pretrained[Any], renderer: Renderer, longest_context: int, redact: Callable[[str], str] = str
    ) -> None:
        """`redact` takes out of a client's text what must not reach the tokens."""
        self._redact = redact
        tokenizer = self._tokenizer = model.tokenizer
        require(not model.config.is_encoder_decoder, "Chat completions need a decoder, and this model has an encoder.")
        require(
            tokenizer.chat_template,
            "Chat completions need a chat template, and this model has none. Give --chat-template.",
        )
        self._renderer, self._hidden, self._longest_context = renderer, markers(tokenizer), longest_context
        self._encoder = ObservationEncoder(tokenizer, renderer, model.network.eos_tokens, None)
        self._parser, self.vocabulary = lru_cache(64)(self._new_parser), Vocabulary(model)

    def read(self, request: ChatRequest) -> Chat:
        with refusing("messages"):
            messages = read_messages(request.messages, set())
        if characters(messages) > MOST_CHARACTERS_PER_TOKEN * self._longest_context:
            raise too_long(self._longest_context, "far more")
        names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        for m in messages:
            m |= {"name": names[m["tool_call_id"]]} if m.get("tool_call_id", 0) in names else {}
        given = {"reasoning_effort": request.reasoning_effort, "tools": request.tools}
        options = request.chat_template_kwargs | {name: value for name, value in given.items() if value}
        with refusing("tools"):
            if request.tools:
                self._parser(json.dumps(request.tools))
        with refusing("tool_choice"):
            return Chat(request, messages, options, self._opening(request, options))

    def prompt(self, chat: Chat) -> list[int]:
        messages = without_credentials(chat.messages, self._redact)
        with refusing("messages"):
            self._renderer.check_shown("The request", messages, chat.options)
            return self._encoder.of_chat(messages, chat.options) + chat.opening

    def observation(self, chat: Chat, start: int, last_token: int) -> list[int]:
        """From the end of the reply before the message at `start`, whose last token is given."""
        calls = len(chat.messages[start - 1].get("tool_calls", ()))
        messages = chat.messages[:start] + without_credentials(chat.messages[start:], self._redact)
        with refusing("messages"):
            self._renderer.check_shown("The request", messages, chat.options, start)
            return self._encoder.of_messages(messages[start:], calls, last_token, chat.options) + chat.opening

    def choice(self, chat: Chat, trajectory: Trajectory, start: int, identifier: str) -> Choice:
        """The reply that was sampled from `start` on."""
        request, tokens = chat.request, trajectory.response.tokens.tolist()
        context, turn = self._split(chat, trajectory.prompt + tokens[:start], tokens[start:])
        text = self._text(chat, context, turn)
        message = self._message(context, text)
        if request.tools and request.tool_choice != "none":
            parsed = self._parser(json.dumps(request.tools)).turn(text, context, turn)
            if calls := parsed.calls[: None if request.parallel_tool_calls else 1]:
                # Some templates take only ids of nine letters and digits.
                ids = (hashlib.sha256(f"{identifier} {i}".encode()).hexdigest()[:9] for i in range(len(calls)))
                message["content"] = parsed.content.rpartition(THINK.close)[2].strip()
                message["tool_calls"] = [call | {"id": own} for call, own in zip(calls, ids, strict=True)]
        reason = "tool_calls" if "tool_calls" in message else "stop" if trajectory.ended else "length"
        return Choice(message, reason, tokens[start:], self._logprobs(request, trajectory, start))

    def start_of_message(self, chat: Chat, context: list[int], sampled: list[int]) -> Message:
        """As much as no later token can change. Any text may still prove to be a call."""
        context, turn = self._split(chat, context, sampled)
        held = HELD_BACK + max(map(len, chat.request.stops), default=0)
        message = self._message(context, self._text(chat, context, turn))
        if "reasoning_content" in message and len(message["content"]) <= held:
            message["reasoning_content"] = message["reasoning_content"][:-held].rstrip()
        return message | {"content": "" if chat.request.tools else message["content"][:-held].rstrip()}

    def _split(self, chat: Chat, context: list[int], sampled: list[int]) -> tuple[list[int], list[int]]:
        end = len(context) - len(chat.opening)
        return context[max(end - TOKENS_OF_CONTEXT, 0) : end], context[end:] + sampled

    def _text(self, chat: Chat, context: list[int], turn: list[int]) -> str:
        text = continuation(self._tokenizer, self._hidden, context, turn)
        return text[: min((text.index(x) for x in chat.request.stops if x in text), default=None)]

    def _message(self, context: list[int], text: str) -> Message:
        if not (text.lstrip().startswith(THINK.open) or self._tokenizer.decode(context).rstrip().endswith(THINK.open)):
            return {"role": "assistant", "content": text}
        reasoning, _, content = text.lstrip().removeprefix(THINK.open).partition(THINK.close)
        return {"role": "assistant", "content": content.lstrip(), "reasoning_content": reasoning.strip()}

    def _logprobs(self, request: ChatRequest, trajectory: Trajectory, start: int) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            text = self.vocabulary.texts[token]
            own = None if PART_OF_A_CHARACTER in text else list(text.encode())
            return {"token": text, "logprob": max(float(logprob), LEAST_LOGPROB), "bytes": own}

        def likeliest(place: int) -> list[Json]:
            count = request.top_logprobs
            return list(map(entry, r.top_tokens[place, :count], r.top_logprobs[place, :count])) if count else []

        r = trajectory.response
        places = range(start, len(r.tokens)) if request.logprobs else ()
        return [entry(r.tokens[i], r.logprobs[i]) | {"top_logprobs": likeliest(i)} for i in places]

    def _opening(self, request: ChatRequest, options: Json) -> list[int]:
        """A call as the template writes it: up to its name if any tool will do, and else up to its arguments."""
        if request.tool_choice in ("auto", "none"):
            return []
        names = [tool["function"]["name"] for tool in request.tools]
        if isinstance(request.tool_choice, dict):
            names = [name for name in names if name == request.tool_choice["function"]["name"]]
        require(names, "tool_choice asks for a tool that is not among the tools.")
        call = {"type": "function", "function": {"name": TOOL, "arguments": {ANSWER: ANSWER}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        [written] = self._renderer.sequences("tool_choice", [ASKED], [reply], options, set())
        before, name, after = written.text[written.trained[0][0] :].partition(TOOL)
        require(name, "tool_choice cannot be honoured, since the chat template does not show how a call is written.")
        if len(names) == 1:  # the model might otherwise write a longer name
            before += names[0] + re.split(rf"\s*(?:\{{|<\w|{ANSWER})", after)[0]
        return self._encoder.of_opening(before)

    def _new_parser(self, tools: str) -> CallParser:
        self._encoder.check("tool", {"tools": json.loads(tools)})
        return CallParser(self._tokenizer, self._renderer, json.loads(tools))


def without_credentials(messages: Messages, redact: Callable[[str], str] = redacted) -> Messages:
    return [m if m["role"] == "assistant" else m | {"content": redact(m["content"])} for m in messages]
