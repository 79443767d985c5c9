"""What a policy is asked, and how its answers are scored. Training and evaluation share it."""

import atexit
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from rlhfjax import event_loop
from rlhfjax.algorithms.sampler import Sampler, Snapshot, make_sampler
from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.data.tokenizing.tokens import pad
from rlhfjax.errors import require
from rlhfjax.generation import Prompts, Responses, Sampling
from rlhfjax.hub import Pretrained
from rlhfjax.parallel.devices import Devices
from rlhfjax.parallel.hosts import all_gather_hosts, all_gather_texts, fail_together
from rlhfjax.recipes.online import TaskOptions
from rlhfjax.reports.console import complain, say
from rlhfjax.rewards.environments import close_abandoned
from rlhfjax.rewards.episodes import COUNTS, Episode, World
from rlhfjax.rewards.responses import Scores, lacks_a_term
from rlhfjax.rewards.weighted import Rewards
from rlhfjax.runs.episodes import Played, Player, Row
from rlhfjax.runs.failures import Failures
from rlhfjax.runs.interrupts import before_a_fatal_signal
from rlhfjax.runs.text import as_sampled, of_episodes

NARROWEST_OPENED = 16


class PromptBatch(NamedTuple):
    """This host's rows."""

    prompts: Prompts
    columns: dict[str, list[Any]]
    sources: list[PromptSource]
    step: int = 0
    total_steps: int = 0
    table_rows: np.ndarray | None = None
    """Of the global batch. Responses to one prompt have the same."""


class Answered(NamedTuple):
    responses: Responses
    batch: PromptBatch
    """With whatever an environment added to the prompts."""
    played: Played | None = None


class Task:
    """Read the tables with `encoder`, and then call `load_rewards`, which checks the rewards against their columns."""

    def __init__(self, options: TaskOptions, model: Pretrained[Any], devices: Devices) -> None:
        self._options, self._model, self._devices = options, model, devices
        renderer = Renderer.for_data(model.tokenizer, options)
        self.world = World(options, complain) if options.has_episodes else None
        self._player = Player(self.world, model, renderer, options.keep_special_tokens) if self.world else None
        self.encoder = options.prompt_encoder(model.tokenizer, renderer, self.world.schemas if self.world else [])
        self.has_rewards = bool(options.reward or (self.world and self.world.gives_rewards))
        self.rewards: Rewards | None = None
        self._failures = Failures()
        self._open = ExitStack()
        """Closes the latest batch's environments."""
        atexit.register(self._open.close)

    def close(self) -> None:
        """Closes the environments of a batch that was never scored, and ends the tools' processes."""
        self._open.close()
        if self.world:
            self.world.processes.close()

    def load_rewards(self) -> dict[str, str]:
        """Returns the digests of the rewards, the tools and the environment."""
        if self._options.reward:
            mesh = self._devices.mesh if self._devices.is_sharded else None
            separator = " " if self._model.config.is_encoder_decoder else ""
            self.rewards = Rewards(self._options, self.encoder.other_columns.values(), mesh, separator, complain)
            for line in self.rewards.summary:
                say(line)
        return (self.rewards.digests if self.rewards else {}) | (self.world.digests if self.world else {})

    def batch(self, table: Table, rows: np.ndarray, width: int) -> PromptBatch:
        """`rows` are those of the global batch."""
        columns = table.take(rows[self._devices.own_rows(len(rows))])
        arrays: Any = pad(columns["tokens"], width)
        others, sources = self.encoder.unpack(columns["other_columns"]), self.encoder.sources(columns["source"])
        return PromptBatch(Prompts(*arrays), others, sources, table_rows=rows)

    def responder(
        self, sampling: Sampling, group: int, slots: int | None = None, with_entropy: bool = False
    ) -> Callable[[Snapshot, PromptBatch], Answered]:
        """A function that samples a response, or plays an episode, for each row. It compiles at its first call."""

        @cache
        def sampler(sharing: int) -> Sampler:
            return self._devices.sampler(
                partial(make_sampler, self._model.network, sampling, sharing, slots, with_entropy)
            )

        def respond(snapshot: Snapshot, batch: PromptBatch) -> Answered:
            if self._player is None:
                return Answered(sampler(group).sample(snapshot, batch.prompts), batch)
            self._open.close()
            with ExitStack() as until_read:
                episodes = self._episodes(len(batch.sources), until_read)
                batch, is_opened = self._reset(batch, episodes, sampling)
                p = batch.prompts
                limits = [sampling.max_new_tokens] * len(episodes) if p.limits is None else p.limits.tolist()
                prompts = [tokens[mask].tolist() for tokens, mask in zip(p.tokens, p.mask, strict=True)]
                rows = list(map(Row, episodes, batch.sources, prompts, limits))
                responses, played = self._player.play(sampler(1 if is_opened else group), snapshot, p, rows)
                if self.rewards:  # they may read the environments
                    self._open.push(until_read.pop_all())
            return Answered(responses, batch, played)

        return respond

    def _episodes(self, count: int, stack: ExitStack) -> list[Episode]:
        """`stack` closes them."""
        assert self.world is not None
        episodes = [Episode(self.world) for _ in range(count)]

        def close() -> None:
            for closing in [event_loop.start(episode.close()) for episode in episodes]:
                closing.result()

        if self.world.factory:
            stack.enter_context(before_a_fatal_signal(close))
            stack.enter_context(before_a_fatal_signal(close_abandoned))
            stack.callback(close)
        return episodes

    def _reset(self, batch: PromptBatch, episodes: list[Episode], sampling: Sampling) -> tuple[PromptBatch, bool]:
        """Also returns whether any environment added to its prompt. A group's rows may then differ."""
        p = batch.prompts
        tokens = [row[mask].tolist() for row, mask in zip(p.tokens, p.mask, strict=True)]
        with fail_together():
            started = []
            for i, (episode, source) in enumerate(zip(episodes, batch.sources, strict=True)):
                prompt = source.content or self._model.tokenizer.decode(tokens[i], skip_special_tokens=True)
                columns = {name: cells[i] for name, cells in batch.columns.items()}
                started.append(event_loop.start(episode.reset(prompt, columns)))
            openings = [future.result() for future in started]
            opened = list(map(self._opened, tokens, batch.sources, openings))
        found = all_gather_hosts(np.array([[any(openings), max(len(ids) for ids, _ in opened)]]))
        is_opened, longest = found.max(0).tolist()
        if not is_opened:
            return batch, False
        arrays = pad([ids for ids, _ in opened], self._opened_width(longest, sampling))
        prompts = p.replace(tokens=arrays[0], mask=arrays[1])
        return batch._replace(prompts=prompts, sources=[source for _, source in opened]), True

    def _opened(self, tokens: list[int], source: PromptSource, opening: str | None) -> tuple[list[int], PromptSource]:
        assert self._player is not None
        return self._player.opened(tokens, source, opening) if opening else (tokens, source)

    def _opened_width(self, longest: int, sampling: Sampling) -> int:
        """A power of two, or else the limit, so that few widths compile."""
        positions, given = self._model.network.max_positions, self._options.max_prompt_tokens
        problem = f"With what the environment's reset adds, a prompt has {longest} tokens"
        require(not given or longest <= given, f"{problem}. Raise --max-prompt-tokens.")
        room = positions - sampling.max_new_tokens
        require(
            longest <= room,
            f"{problem}, and with an episode of {sampling.max_new_tokens} it passes the model's {positions} positions. "
            "Lower --max-new-tokens.",
        )
        return min(max(1 << (longest - 1).bit_length(), NARROWEST_OPENED), given or room, room)

    def scores(self, answered: Answered) -> Scores:
        """Of the global batch, with the notes of this host's rows. A row that failed has NaN."""
        with fail_together(), self._open:
            own = self._own_scores(answered)
        # A function may log a figure on some hosts only.
        lists = map(json.loads, all_gather_texts(json.dumps([*own.figures])))
        names = dict.fromkeys(name for of_host in lists for name in of_host)
        arrays = [own.values, *(own.figures.get(name, np.full(len(own.values), np.nan)) for name in names)]
        values, *columns = self._devices.all_rows(np.stack(arrays, 1, dtype=np.float32)).T
        figures = dict(zip(names, columns, strict=True))
        prompts = np.arange(len(values)) if answered.batch.table_rows is None else answered.batch.table_rows
        if "failed" in figures:
            reason = next(iter(own.failures.values()), "")
            self._failures.check(figures["failed"] > 0, prompts, answered.batch.step, reason)
        terms = self.rewards.terms if self.rewards else []
        terms += [f"reward/{self.world.name}"] if self.world and self.world.gives_rewards else []
        for term in terms:
            values = np.where(lacks_a_term(figures[term], prompts), np.float32("nan"), values)
        return Scores(values, figures, own.notes)

    def _own_scores(self, answered: Answered) -> Scores:
        responses, batch, played = answered
        episodes = [row.episode for row in played.rows] if played else []
        failures = {i: episode.failure for i, episode in enumerate(episodes) if episode.failure}
        own = Scores(np.zeros(len(batch.sources), np.float32))
        if self.rewards:
            progress = {"step": batch.step, "total_steps": batch.total_steps}
            sampled = as_sampled(self._model, responses, batch.sources, columns=batch.columns, **progress)
            own = self.rewards(of_episodes(self._model, sampled, played.rows) if played else sampled, failures)
        if episodes and self.world:
            if self.world.gives_rewards:
                earned = own.figures[f"reward/{self.world.name}"] = np.array([x.earned for x in episodes], np.float32)
                # Beside rewards that do not apply, an environment that only gave None does not make a score of 0.
                applies = ~np.isnan(own.values if self.rewards else earned) | [x.is_rewarded for x in episodes]
                own.values = np.where(applies, np.nansum([own.values, earned], 0), np.nan)
            own.figures |= {name: np.array([x.counts[name] for x in episodes]) for name in COUNTS}
        own.failures |= failures
        own.values[list(own.failures)] = np.nan
        if episodes or (self.rewards and self.rewards.can_fail):
            own.figures["failed"] = np.array([i in own.failures for i in range(len(own.values))])
        return own
