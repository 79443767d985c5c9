"""Episodes with no model."""

from rlhfjax.data.tokenizing.tool_calls import Turn
from rlhfjax.tasks.episodes import Episode, Toolbox
from rlhfjax.tasks.options import EpisodeOptions
from rlhfjax.user_code import event_loop


def run(coroutine):
    return event_loop.start(coroutine).result(60)


def toolbox(tell=lambda news: None, **options):
    return Toolbox(EpisodeOptions(**options), tell)


def episode(**options):
    return Episode(toolbox(**options))


def calling(name, **arguments):
    return Turn("", "", [{"function": {"name": name, "arguments": arguments}}])


def results(shared, turn):
    """What the model reads of that turn's calls, in a new episode of this toolbox."""
    return [message["content"] for message in run(Episode(shared).answer(turn, True))]
