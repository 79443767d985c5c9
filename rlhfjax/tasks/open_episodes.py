"""The episodes that are under way: they are opened, finished and closed here, and brought back after a restart."""

import atexit
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from rlhfjax.hub import Pretrained
from rlhfjax.parallel.hosts import fail_together
from rlhfjax.sampling.waiting import Steps, to_the_end, until_done
from rlhfjax.tasks.attempts import Attempt
from rlhfjax.tasks.environments import close_abandoned
from rlhfjax.tasks.episodes import Episode, Toolbox
from rlhfjax.tasks.interrupts import before_a_fatal_signal
from rlhfjax.tasks.runner import EpisodeCodec, EpisodeRunner
from rlhfjax.user_code import event_loop


class OpenEpisodes:
    def __init__(self, toolbox: Toolbox, codec: EpisodeCodec, model: Pretrained[Any]) -> None:
        self._toolbox, self._codec, self._tokenizer = toolbox, codec, model.tokenizer
        self._open: set[Episode] = set()
        self._guards = ExitStack()
        """Held while any environment is open."""
        atexit.register(self.close_all)

    def open(self, attempts: list[Attempt], max_new_tokens: int) -> Steps[None]:
        """Gives each attempt a runner, whose environment has been made and reset."""
        if self._toolbox.factory and attempts and not self._open:
            self._guards.enter_context(before_a_fatal_signal(self.close_all))
            self._guards.enter_context(before_a_fatal_signal(close_abandoned))
        started = []
        for x in attempts:
            x.runner = self._runner(x, max_new_tokens)
            self._open.add(x.runner.episode)
            prompt = x.source.content or self._tokenizer.decode(x.prompt, skip_special_tokens=True)
            started.append((x.runner, event_loop.start(x.runner.episode.reset(prompt, dict(x.columns)))))
        yield from until_done([future for _, future in started])
        with fail_together():
            for runner, future in started:
                if opening := future.result():
                    runner.prompt, runner.source = self._codec.opened(runner.prompt, runner.source, opening)

    def finish(self, attempts: list[Attempt]) -> Steps[None]:
        finishing = [event_loop.start(x.runner.episode.finish()) for x in attempts if x.runner]
        yield from until_done(finishing)
        with fail_together():
            for future in finishing:
                future.result()

    def close(self, attempts: Iterable[Attempt]) -> None:
        self._close({x.runner.episode for x in attempts if x.runner})

    def close_all(self) -> None:
        self._close(self._open)

    def _close(self, episodes: set[Episode]) -> None:
        for closing in [event_loop.start(episode.close()) for episode in episodes & self._open]:
            closing.result()
        self._open -= episodes
        if not self._open:
            self._guards.close()

    def restore(self, attempts: list[Attempt], max_new_tokens: int, needs_finished: bool) -> int:
        """For attempts that have a trajectory and a record, but no runner. Returns how many must start again.

        An environment is needed again if its episode goes on, or if a reward `needs_finished` ones. It then gets the
        recorded turns, and must answer as it did.
        """
        recorded = {}
        for x in attempts:
            assert x.trajectory and x.record
            x.runner = self._runner(x, max_new_tokens)
            x.runner.restore(x.record, x.trajectory.response.tokens.tolist())
            if self._toolbox.factory and not x.runner.episode.failure and (needs_finished or not x.is_finished):
                recorded[x] = x.runner
        to_the_end(self.open([*recorded], max_new_tokens))
        replays = {x: _replay(x, earlier) for x, earlier in recorded.items()}
        with fail_together():
            changed = [x for x, is_same in _in_turns(replays).items() if not is_same]
        self.close(changed)
        for x in changed:
            x.runner = x.trajectory = x.record = None
        return len(changed)

    def _runner(self, attempt: Attempt, max_new_tokens: int) -> EpisodeRunner:
        limit = attempt.limit or max_new_tokens
        return EpisodeRunner(self._codec, Episode(self._toolbox), attempt.source, attempt.prompt, limit)


def _replay(attempt: Attempt, earlier: EpisodeRunner) -> Steps[bool]:
    """Whether the attempt's new runner comes to the very tokens and rewards that the `earlier` one had."""
    runner, trajectory = attempt.runner, attempt.trajectory
    assert runner and trajectory
    if runner.prompt != earlier.prompt:
        return False
    tokens = earlier.tokens + (trajectory.paused.tokens if trajectory.paused else [])
    next_starts = [*(start for start, _ in earlier.spans[1:]), earlier.turn_start if trajectory.paused else None]
    for (_, end), next_start in zip(earlier.spans, next_starts, strict=False):
        yield [answer := runner.end_turn(tokens[:end])]
        observation = runner.observe(answer.result())
        read = None if observation is None else observation.tokens
        if read != (None if next_start is None else tokens[end:next_start]):
            return False
    if attempt.is_finished:
        yield [finishing := event_loop.start(runner.episode.finish())]
        finishing.result()
    return not runner.episode.failure and runner.episode.rewards == earlier.episode.rewards


def _in_turns(replays: dict[Attempt, Steps[bool]]) -> dict[Attempt, bool]:
    """All take a turn at once, so that their environments answer side by side."""
    results: dict[Attempt, bool] = {}
    while going_on := [x for x in replays if x not in results]:
        for x in going_on:
            try:
                next(replays[x])
            except StopIteration as end:
                results[x] = end.value
    return results
