"""Episodes with no model."""

from rlhfjax import event_loop
from rlhfjax.data.tokenizing.tool_calls import Turn
from rlhfjax.rewards.episodes import Episode, World
from rlhfjax.rewards.options import EpisodeOptions


def run(coroutine):
    return event_loop.start(coroutine).result(60)


def world(tell=lambda news: None, **options):
    return World(EpisodeOptions(**options), tell)


def episode(**options):
    return Episode(world(**options))


def calling(name, **arguments):
    return Turn("", "", [{"function": {"name": name, "arguments": arguments}}])


def results(shared, turn):
    """What the model reads of that turn's calls, in a new episode of this world."""
    return [message["content"] for message in run(Episode(shared).answer(turn, True))]
