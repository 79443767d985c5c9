"""What a policy is asked, and how its answers are scored. Training and evaluation share it."""

import atexit
import json
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained
from rlhfjax.parallel.devices import Devices
from rlhfjax.parallel.hosts import all_gather_hosts, all_gather_texts, fail_together
from rlhfjax.reports.console import complain, say
from rlhfjax.rewards.responses import Scores, lacks_a_term
from rlhfjax.rewards.weighted import Rewards
from rlhfjax.sampling import Request, Sampler, Sampling, Trajectory, Weights
from rlhfjax.tasks.environments import close_abandoned
from rlhfjax.tasks.episodes import COUNTS, Episode, Toolbox
from rlhfjax.tasks.failures import Failures
from rlhfjax.tasks.interrupts import before_a_fatal_signal
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.runner import EpisodeCodec, EpisodeRunner
from rlhfjax.tasks.text import as_sampled, of_episodes, token_ids
from rlhfjax.user_code import event_loop

NARROWEST_OPENED = 16


class PromptBatch(NamedTuple):
    """This host's rows."""

    prompts: list[list[int]]
    width: int
    """What they are padded to."""
    columns: dict[str, list[Any]]
    sources: list[PromptSource]
    table_rows: np.ndarray
    """Of the global batch. Responses to one prompt have the same."""
    group: int
    """How many adjacent rows have one prompt."""
    limits: np.ndarray | None = None
    """Each row's longest response, if not the sampler's."""
    step: int = 0
    total_steps: int = 0


class Collected(NamedTuple):
    trajectories: list[Trajectory]
    batch: PromptBatch
    """With whatever an environment added to the prompts."""
    episodes: list[EpisodeRunner]
    """Empty without tools or an environment."""
    idle_seconds: float


class Task:
    """Read the tables with `encoder`, and then call `load_rewards`, which checks the rewards against their columns."""

    def __init__(self, options: TaskOptions, model: Pretrained[Any], devices: Devices) -> None:
        self._options, self._model, self._devices = options, model, devices
        renderer = Renderer.for_data(model.tokenizer, options)
        self.toolbox = Toolbox(options, complain) if options.has_episodes else None
        self._codec = EpisodeCodec(self.toolbox, model, renderer, options.keep_special_tokens) if self.toolbox else None
        self.encoder = options.prompt_encoder(model.tokenizer, renderer, self.toolbox.schemas if self.toolbox else [])
        self.has_rewards = bool(options.reward or (self.toolbox and self.toolbox.gives_rewards))
        self.rewards: Rewards | None = None
        self._failures = Failures()
        self._environments = ExitStack()
        """Closes the latest batch's environments."""
        atexit.register(self._environments.close)

    def close(self) -> None:
        """Closes the environments of a batch that was never scored, and ends the tools' processes."""
        self._environments.close()
        if self.toolbox:
            self.toolbox.processes.close()

    def load_rewards(self) -> dict[str, str]:
        """Returns the digests of the rewards, the tools and the environment."""
        if self._options.reward:
            mesh = self._devices.mesh if self._devices.is_sharded else None
            separator = " " if self._model.config.is_encoder_decoder else ""
            self.rewards = Rewards(self._options, self.encoder.other_columns.values(), mesh, separator, complain)
            for line in self.rewards.summary:
                say(line)
        return (self.rewards.digests if self.rewards else {}) | (self.toolbox.digests if self.toolbox else {})

    def batch(self, table: Table, rows: np.ndarray, width: int, group: int) -> PromptBatch:
        """`rows` are those of the global batch."""
        columns = table.take(rows[self._devices.own_rows(len(rows))])
        others, sources = self.encoder.unpack(columns["other_columns"]), self.encoder.sources(columns["source"])
        return PromptBatch(columns["tokens"], width, others, sources, rows, group)

    def collect(self, sampler: Sampler, weights: Weights, batch: PromptBatch, keys: np.ndarray) -> Collected:
        """Samples a response, or plays an episode, for each row."""
        limits = [sampler.sampling.max_new_tokens] * len(keys) if batch.limits is None else batch.limits.tolist()
        runners: list[EpisodeRunner] = []
        if self._codec is None:
            found, idle = sampler.sample(
                weights, list(map(Request, batch.prompts, keys, limits)), batch.width, batch.group
            )
        else:
            found, batch, runners, idle = self._play(sampler, weights, batch, keys, limits)
        if batch.limits is not None:
            found = [x._replace(limit=limit) for x, limit in zip(found, limits, strict=True)]
        return Collected(found, batch, runners, idle)

    def _play(
        self, sampler: Sampler, weights: Weights, batch: PromptBatch, keys: np.ndarray, limits: list[int]
    ) -> Collected:
        assert self._codec is not None
        self._environments.close()
        with ExitStack() as cleanup:
            episodes = self._episodes(len(keys), cleanup)
            batch = self._reset(batch, episodes, sampler.sampling)
            runners = list(map(partial(EpisodeRunner, self._codec), episodes, batch.sources, batch.prompts, limits))
            requests = [Request(x.prompt, key, x.turn_end, responder=x) for x, key in zip(runners, keys, strict=True)]
            found, idle_seconds = sampler.sample(weights, requests, batch.width, batch.group)
            with fail_together():
                for finishing in [event_loop.start(episode.finish()) for episode in episodes]:
                    finishing.result()
            if self.rewards:  # they may read the environments
                self._environments.push(cleanup.pop_all())
        found = [x._replace(ended=x.ended and not own.is_truncated) for x, own in zip(found, runners, strict=True)]
        return Collected(found, batch, runners, idle_seconds)

    def _episodes(self, count: int, stack: ExitStack) -> list[Episode]:
        """`stack` closes them."""
        assert self.toolbox is not None
        episodes = [Episode(self.toolbox) for _ in range(count)]

        def close() -> None:
            for closing in [event_loop.start(episode.close()) for episode in episodes]:
                closing.result()

        if self.toolbox.factory:
            stack.enter_context(before_a_fatal_signal(close))
            stack.enter_context(before_a_fatal_signal(close_abandoned))
            stack.callback(close)
        return episodes

    def _reset(self, batch: PromptBatch, episodes: list[Episode], sampling: Sampling) -> PromptBatch:
        tokens = batch.prompts
        with fail_together():
            started = []
            for i, (episode, source) in enumerate(zip(episodes, batch.sources, strict=True)):
                prompt = source.content or self._model.tokenizer.decode(tokens[i], skip_special_tokens=True)
                columns = {name: cells[i] for name, cells in batch.columns.items()}
                started.append(event_loop.start(episode.reset(prompt, columns)))
            openings = [future.result() for future in started]
            opened = list(map(self._with_reset_text, tokens, batch.sources, openings))
        found = all_gather_hosts(np.array([[any(openings), max(len(ids) for ids, _ in opened)]]))
        is_opened, longest = found.max(0).tolist()
        if not is_opened:
            return batch
        prompts, sources = map(list, zip(*opened, strict=True))
        return batch._replace(prompts=prompts, sources=sources, width=self._width_after_reset(longest, sampling))

    def _with_reset_text(
        self, tokens: list[int], source: PromptSource, opening: str | None
    ) -> tuple[list[int], PromptSource]:
        assert self._codec is not None
        return self._codec.opened(tokens, source, opening) if opening else (tokens, source)

    def _width_after_reset(self, longest: int, sampling: Sampling) -> int:
        """A power of two, or else the limit, so that few widths compile."""
        positions, given = self._model.network.max_positions, self._options.max_prompt_tokens
        problem = f"With what the environment's reset adds, a prompt has {longest} tokens"
        require(not given or longest <= given, f"{problem}. Raise --max-prompt-tokens.")
        budget = positions - sampling.max_new_tokens
        require(
            longest <= budget,
            f"{problem}, and with an episode of {sampling.max_new_tokens} it passes the model's {positions} positions. "
            "Lower --max-new-tokens.",
        )
        return min(max(1 << (longest - 1).bit_length(), NARROWEST_OPENED), given or budget, budget)

    def scores(self, collected: Collected) -> Scores:
        """Of the global batch, with the notes of this host's rows. A row that failed has NaN."""
        with fail_together(), self._environments:
            own = self._own_scores(collected)
        # A function may log a figure on some hosts only.
        lists = map(json.loads, all_gather_texts(json.dumps([*own.figures])))
        names = dict.fromkeys(name for of_host in lists for name in of_host)
        arrays = [own.values, *(own.figures.get(name, np.full(len(own.values), np.nan)) for name in names)]
        values, *columns = self._devices.all_rows(np.stack(arrays, 1, dtype=np.float32)).T
        figures = dict(zip(names, columns, strict=True))
        prompts = collected.batch.table_rows
        if "failed" in figures:
            reason = next(iter(own.failures.values()), "")
            self._failures.check(figures["failed"] > 0, prompts, collected.batch.step, reason)
        terms = self.rewards.terms if self.rewards else []
        terms += [f"reward/{self.toolbox.name}"] if self.toolbox and self.toolbox.gives_rewards else []
        for term in terms:
            values = np.where(lacks_a_term(figures[term], prompts), np.float32("nan"), values)
        return Scores(values, figures, own.notes)

    def _own_scores(self, collected: Collected) -> Scores:
        trajectories, batch, runners, _ = collected
        episodes = [runner.episode for runner in runners]
        failures = {i: episode.failure for i, episode in enumerate(episodes) if episode.failure}
        own = Scores(np.zeros(len(batch.sources), np.float32))
        if self.rewards:
            progress = {"step": batch.step, "total_steps": batch.total_steps}
            sampled = as_sampled(self._model, token_ids(trajectories), batch.sources, columns=batch.columns, **progress)
            own = self.rewards(of_episodes(self._model, sampled, runners) if runners else sampled, failures)
        if episodes and self.toolbox:
            if self.toolbox.gives_rewards:
                earned = own.figures[f"reward/{self.toolbox.name}"] = np.array([x.earned for x in episodes], np.float32)
                # Beside rewards that do not apply, an environment that only gave None does not make a score of 0.
                applies = ~np.isnan(own.values if self.rewards else earned) | [x.is_rewarded for x in episodes]
                own.values = np.where(applies, np.nansum([own.values, earned], 0), np.nan)
            own.figures |= {name: np.array([x.counts[name] for x in episodes]) for name in COUNTS}
        own.failures |= failures
        own.values[list(own.failures)] = np.nan
        if episodes or (self.rewards and self.rewards.can_fail):
            own.figures["failed"] = np.array([i in own.failures for i in range(len(own.values))])
        return own
