"""From a conversation to the fewest texts in which each reply follows the context that sampling would give it."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from rlhfjax.data.reading.messages import PREFILL, Message, Messages
from rlhfjax.data.tokenizing.dialect import ANSWER, Span, first_piece, shared_start
from rlhfjax.data.tokenizing.omissions import (
    DROPPED_REASONING,
    INLINED,
    MOVED,
    THINKING_OFF,
    holds,
    lost_text,
    omissions,
)
from rlhfjax.data.tokenizing.reasoning import split_reasoning, with_content
from rlhfjax.data.tokenizing.replies import Reply, is_complete, sampled_reply
from rlhfjax.data.tokenizing.templates import Template
from rlhfjax.errors import UserError

LONGEST_EMPTY_BLOCK = 64  # in characters, as "<think>\n\n</think>\n\n"


@dataclass
class Rendered:
    text: str
    trained: list[Span]
    """The start and end of each trained stretch of `text`."""
    replies: list[int] = field(default_factory=list)
    """Where the trained replies stand among the conversation's messages."""
    is_as_sampled: bool = False
    """Whether each trained stretch starts where sampling would take over. No token may span such a place."""
    has_ended: bool = True
    """Whether an EOS follows."""


def render_replies(
    template: Template, messages: Messages, replies: list[int], added_tokens: re.Pattern[str], notes: set[str]
) -> list[Rendered]:
    """One text, unless the template rewrites history: a reply that a later context changes gets a text of its own."""
    if template.dialect.has_markers and (marked := _by_markers(template, messages, replies, notes)):
        return [marked]
    texts: list[Rendered] = []
    for index in reversed(replies):
        reply = sampled_reply(template, messages[:index], messages[index], notes)
        start = len(reply.context)
        end = _end_in_history(template, texts[0], reply, messages[index], added_tokens) if texts else None
        if end is None:
            texts.insert(0, Rendered(reply.context + reply.text, [], is_as_sampled=True))
            end = len(texts[0].text)
        texts[0].trained.insert(0, (start, end))
        texts[0].replies.insert(0, index)
    for rendered in texts:
        last = rendered.replies[-1]
        notes |= omissions(template, messages[:last], rendered.text[: rendered.trained[-1][0]], True)
    return texts


def _end_in_history(
    template: Template, later: Rendered, reply: Reply, message: Message, added_tokens: re.Pattern[str]
) -> int | None:
    """Where the reply ends in a later text, if it stands there in its own context and with nothing lost."""
    if not later.text.startswith(reply.context):
        return None
    start, ending = len(reply.context), template.dialect.ending
    text = reply.text.removesuffix(ending.conversation)
    if not later.text.startswith(text, start):
        # Some templates give only the last reply an empty reasoning block. The model may write it or not.
        parts = split_reasoning(message)
        rests = (text[skipped:] for skipped in range(1, min(len(text), LONGEST_EMPTY_BLOCK)))
        text = next((rest for rest in rests if later.text.startswith(rest, start)), "")
        if parts.reasoning or not (is_complete(text, message, parts) and ending.turn.strip() in text and text):
            return None
    end = start + len(text)
    if not ending.turn.strip() and (next_turn := added_tokens.match(later.text, end)):
        end = next_turn.end()  # the model ends its turn by opening the next, as GLM does
    return min(end, later.trained[0][0])


def _by_markers(template: Template, messages: Messages, replies: list[int], notes: set[str]) -> Rendered | None:
    """What the template's generation markers train, unless that would lose something that sampling's way keeps."""
    if PREFILL in messages[replies[0]]:
        return None
    text, spans = template.marked(messages)
    turns = [index for index in range(replies[0], len(messages)) if messages[index]["role"] == "assistant"]
    contexts = [template.marked(messages[:index], open_reply=True) for index in turns]
    bounds = pairwise([*(len(earlier) for _, earlier in contexts), len(spans)])
    trained, found, end_of_turn, tags = [], set(), template.dialect.ending.turn.rstrip(), template.dialect.tags
    for index, (context, _), (first, after) in zip(turns, contexts, bounds, strict=True):
        if index not in replies:
            continue
        own, message, parts = spans[first:after], messages[index], split_reasoning(messages[index])
        written = "".join(text[start:end] for start, end in own)
        if parts.reasoning and not holds(written, parts.reasoning) and context.rstrip().endswith(tags.close):
            parts = parts._replace(reasoning="")
            found.add(THINKING_OFF)
        if not (own and is_complete(written, message, parts) and holds(written, parts.answer)):
            return None
        if written.lstrip().startswith(tags.open) and text[: own[0][0]].rstrip().endswith(tags):
            return None  # the template has written a reasoning tag already
        if text.startswith(end_of_turn, own[-1][1]) and end_of_turn.strip() not in written:
            own[-1] = own[-1][0], own[-1][1] + len(end_of_turn)
        if not text.startswith(context):
            found.add("with a reply that the template's generation markers train after another prompt than sampling's")
        if "reasoning_content" in message and not template.dialect.reads_reasoning_field:
            found.add(INLINED)
        trained += own
    history = messages[: replies[-1]]
    lost = omissions(template, history, contexts[-1][0], True)
    if MOVED in lost:
        return None
    if not text.startswith(contexts[-1][0]):
        allowed = lost | found | ({DROPPED_REASONING} if THINKING_OFF in found else set())
        try:
            lost = omissions(template, messages, text, False)
        except UserError:  # as where only a prompt shows the system message
            return None
        if not lost <= allowed:
            return None
    notes |= found | lost
    return Rendered(text[: trained[-1][1]], trained, replies)


def in_one_text(template: Template, messages: Messages, texts: list[Rendered]) -> Rendered:
    """For a completion that must be one sequence: each reply stays as it was sampled, and later turns are appended."""
    whole, ending = texts[0], template.dialect.ending
    for later in texts[1:]:
        last, start = whole.replies[-1], later.trained[0][0]
        stand_in, inputs = [*messages[:last], _stand_in(messages[last])], messages[last + 1 : later.replies[0]]
        _, is_shown, own_end = template.render(stand_in).rpartition(ANSWER)
        _, is_kept, after = template.render(stand_in + inputs, True).rpartition(ANSWER)
        if not (is_shown and is_kept):
            raise template.refuse("drops an earlier reply of this completion. Keep one reply in each completion.")
        own_end = own_end.removesuffix(ending.conversation).removesuffix(ending.next_header)
        shared = shared_start(own_end, after)
        between = after.removeprefix(shared)
        if shared != own_end:
            between = between.removeprefix(first_piece(between))  # history has another end-of-turn token
        for message in inputs:
            if not holds(between, split_reasoning(message).answer):
                raise lost_text(template, message)
        kept = whole.text.removesuffix(ending.conversation)
        shift = len(kept) + len(between) - start
        whole = Rendered(
            kept + between + later.text[start:],
            [(a, min(b, len(kept))) for a, b in whole.trained] + [(a + shift, b + shift) for a, b in later.trained],
            whole.replies + later.replies,
            is_as_sampled=True,
        )
    return whole


def _stand_in(reply: Message) -> Message:
    """A reply that ends in ANSWER. With calls, that is an argument: a template may move the text after the results."""
    if "tool_calls" not in reply:
        return with_content(reply, ANSWER)
    *earlier, last = reply["tool_calls"]
    marked = last | {"function": last["function"] | {"arguments": {"key": ANSWER}}}
    return with_content(reply, "") | {"tool_calls": [*earlier, marked]}
