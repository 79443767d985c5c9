"""An episode's replies as sequences to train on, and as a conversation to read."""

import numpy as np

from rlhfjax.data.reading.messages import Messages
from rlhfjax.sampling import Trajectory
from rlhfjax.tasks.agents.chats import without_credentials
from rlhfjax.tasks.agents.client import Reply


def as_sequences(replies: list[Reply]) -> list[Trajectory]:
    """As few as hold them all, with each reply's tokens trained in just one. The order of arrival does not matter."""
    sequences: list[Trajectory] = []
    for reply in sorted(replies, key=lambda x: (-len(x.trajectory.response.tokens), x.name)):
        own = slice(reply.start, len(reply.trajectory.response.tokens))
        holder = next((x for x in sequences if _holds(x, reply.trajectory, own)), None)
        if holder is None:
            untrained = reply.trajectory.response._replace(mask=np.zeros(own.stop, bool))
            holder = reply.trajectory._replace(response=untrained)
            sequences.append(holder)
        holder.response.mask[own] = True
    return sequences


def _holds(sequence: Trajectory, other: Trajectory, own: slice) -> bool:
    """Whether it goes on from that reply, and does not train an equal one there already."""
    mine, theirs = sequence.response, other.response
    return (
        sequence.prompt == other.prompt
        and np.array_equal(mine.tokens[: own.stop], theirs.tokens)
        and np.array_equal(mine.logprobs[own], theirs.logprobs[own])
        and not mine.mask[own].any()
    )


def as_transcript(replies: list[Reply]) -> Messages:
    """Each conversation that no other goes on from. A message with the role "fork" says where a later one starts."""
    digests = [[x.chat.digest([m]) for m in x.conversation] for x in replies]
    shown: list[list[str]] = []
    transcript: Messages = []
    for reply, own in zip(replies, digests, strict=True):
        if any(len(other) > len(own) and other[: len(own)] == own for other in digests):
            continue
        shared, number = max(((_shared(own, other), -i) for i, other in enumerate(shown, 1)), default=(0, 0))
        if shown:
            origin = f", from message {shared} of conversation {-number}" if shared else ""
            transcript.append({"role": "fork", "content": f"Conversation {len(shown) + 1}{origin}"})
        transcript += without_credentials(reply.conversation[shared:])
        shown.append(own)
    return transcript


def _shared(one: list[str], other: list[str]) -> int:
    """The messages that two conversations start with. The last of the first always stays its own."""
    return next(
        (i for i, (a, b) in enumerate(zip(one[:-1], other, strict=False)) if a != b), min(len(one) - 1, len(other))
    )
