"""What a policy is asked, and how its answers are scored. Training and evaluation share it."""

import json
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.data.tokenizing.prompts import PromptSource
from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.table import Table
from rlhfjax.errors import require
from rlhfjax.hub import Pretrained
from rlhfjax.parallel.devices import Devices
from rlhfjax.parallel.hosts import all_gather_hosts, all_gather_placed, all_gather_texts, fail_together
from rlhfjax.reports.console import complain, say
from rlhfjax.rewards.responses import Sampled, Scores, lacks_a_term
from rlhfjax.rewards.weighted import Rewards
from rlhfjax.sampling import Sampler, Sampling, Weights
from rlhfjax.sampling.waiting import Steps, to_the_end, until_done
from rlhfjax.tasks.attempts import Attempt, Collected
from rlhfjax.tasks.episodes import COUNTS, Toolbox
from rlhfjax.tasks.failures import Failures
from rlhfjax.tasks.open_episodes import OpenEpisodes
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.runner import EpisodeCodec
from rlhfjax.tasks.stop_texts import Vocabulary
from rlhfjax.tasks.text import as_sampled, of_episodes, token_ids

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


class Task:
    """Read the tables with `encoder`, and then call `load_rewards`, which checks the rewards against their columns."""

    def __init__(self, options: TaskOptions, model: Pretrained[Any], devices: Devices) -> None:
        self._options, self._model, self._devices = options, model, devices
        renderer = self._renderer = Renderer.for_data(model.tokenizer, options)
        self._vocabulary = Vocabulary(model)
        self.toolbox = Toolbox(options, complain) if options.has_toolbox else None
        self._episodes: OpenEpisodes | None = None
        if self.toolbox:
            codec = EpisodeCodec(self.toolbox, model, renderer, options.keep_special_tokens)
            self._episodes = OpenEpisodes(self.toolbox, codec, model)
        self.encoder = options.prompt_encoder(model.tokenizer, renderer, self.toolbox.schemas if self.toolbox else [])
        self.has_rewards = bool(options.reward or (self.toolbox and self.toolbox.gives_rewards))
        self.rewards: Rewards | None = None
        self._failures = Failures()

    @property
    def scores_on_devices(self) -> bool:
        return bool(self.rewards and self.rewards.has_classifier)

    def close(self) -> None:
        """Closes the environments of batches that were never scored, and ends the tools' processes."""
        if self._episodes and self.toolbox:
            self._episodes.close_all()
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

    def attempts(self, batch: PromptBatch, keys: np.ndarray) -> list[Attempt]:
        limits = [None] * len(keys) if batch.limits is None else batch.limits.tolist()
        columns = ({name: cells[i] for name, cells in batch.columns.items()} for i in range(len(keys)))
        return list(map(Attempt, batch.prompts, batch.sources, columns, keys, limits))

    def collect(self, sampler: Sampler, weights: Weights, batch: PromptBatch, keys: np.ndarray) -> Collected:
        """Samples a response, or plays an episode, for each row."""
        attempts, places = self.attempts(batch, keys), self._devices.own_rows(len(batch.table_rows))
        to_the_end(self.sample(sampler, sampler.prepared(weights), [[*attempts]], batch.width, batch.group))
        width = self.width(attempts, batch.width, sampler.sampling)
        return Collected(attempts, places, batch.table_rows, width, batch.step, batch.total_steps)

    def sample(
        self,
        sampler: Sampler,
        prepared: Weights,
        batches: list[list[Attempt | None]],
        width: int,
        group: int,
        version: int = 0,
        pauses: bool = False,
    ) -> Steps[None]:
        """One round for these attempts, which are new or paused. The arguments are those of `Sampler.steps`."""
        attempts, longest = [x for batch in batches for x in batch if x], sampler.sampling.max_new_tokens
        episodes, unneeded, stop = self._episodes, attempts, self._vocabulary.stop(self._options.stop)
        try:
            if episodes:
                yield from episodes.open([x for x in attempts if x.runner is None], longest)
            requests = [[x.request(longest, stop) if x else None for x in batch] for batch in batches]
            width = self.width(attempts, width, sampler.sampling)
            trajectories = yield from sampler.steps(prepared, requests, width, group, version, pauses)
            finished = [x for x, found in zip(attempts, trajectories, strict=True) if not found.paused]
            if episodes:
                yield from episodes.finish(finished)
            for attempt, trajectory in zip(attempts, trajectories, strict=True):
                attempt.reach(trajectory)
            unneeded = [] if self.rewards else finished  # rewards may read the environments
        finally:
            self.close_environments(unneeded)

    def close_environments(self, attempts: list[Attempt]) -> None:
        if self._episodes:
            self._episodes.close(attempts)

    def restore(self, attempts: list[Attempt], sampling: Sampling) -> int:
        """See `OpenEpisodes.restore`."""
        if self._episodes is None:
            return 0
        needs_finished = bool(self.rewards and self.rewards.reads_environments)
        return self._episodes.restore(attempts, sampling.max_new_tokens, needs_finished)

    def width(self, attempts: list[Attempt], of_data: int, sampling: Sampling) -> int:
        """For their prompts. If an environment added to any, it is a power of two or the limit, so that few compile."""
        if not (self.toolbox and self.toolbox.factory):
            return of_data
        found = [(x.runner.prompt != x.prompt, len(x.runner.prompt)) for x in attempts if x.runner]
        is_opened, longest = all_gather_hosts(np.max([(0, 0), *found], 0)[None]).max(0).tolist()
        if not is_opened:
            return of_data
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
        """Of the global batch, with the notes of this host's attempts. A row that failed has NaN."""
        scores = to_the_end(self.scoring(collected, in_background=False))
        self.check_failures(scores, collected)
        return scores

    def check_failures(self, scores: Scores, collected: Collected) -> None:
        """Raises if most of the latest batches have failed."""
        if "failed" in scores.figures:
            reason = next(iter(scores.failures.values()), "")
            self._failures.check(scores.figures["failed"] > 0, collected.table_rows, collected.step, reason)

    def scoring(self, collected: Collected, in_background: bool) -> Steps[Scores]:
        """As `scores`, without its check. The user's functions may run `in_background`, beside other batches'."""
        unseen, own = self._without_rewards(collected), Scores(np.zeros(len(collected.attempts), np.float32))
        started = None
        try:
            sampled = self._as_sampled(collected) if self.rewards else None
            if self.rewards and sampled is not None and in_background:
                started = self.rewards.start(sampled, unseen)
                yield None  # what follows may need the devices
                yield from until_done([started])
            with fail_together():  # before a classifier, which needs all hosts
                results = started.result() if started else None
            with fail_together():
                if self.rewards and sampled is not None:
                    own = self.rewards(sampled, unseen, results)
                own = self._with_episodes(own, collected)
        finally:
            self.close_environments(collected.attempts)
        return self._of_all_hosts(own, collected)

    def _without_rewards(self, collected: Collected) -> Container[int]:
        """The attempts that no reward is to see."""
        return {i for i, x in enumerate(collected.episodes) if x.episode.failure}

    def _as_sampled(self, collected: Collected) -> Sampled:
        sources = [(x.runner or x).source for x in collected.attempts]
        sampled = as_sampled(self._model, token_ids(collected.trajectories), sources, **collected.for_rewards)
        return of_episodes(self._model, sampled, collected.episodes) if self.toolbox else sampled

    def _with_episodes(self, own: Scores, collected: Collected) -> Scores:
        episodes = [x.episode for x in collected.episodes]
        if self.toolbox:
            if self.toolbox.gives_rewards:
                earned = own.figures[f"reward/{self.toolbox.name}"] = np.array([x.earned for x in episodes], np.float32)
                # Beside rewards that do not apply, an environment that only gave None does not make a score of 0.
                is_rewarded = np.array([x.is_rewarded for x in episodes], bool)
                applies = ~np.isnan(own.values if self.rewards else earned) | is_rewarded
                own.values = np.where(applies, np.nansum([own.values, earned], 0), np.nan)
            own.figures |= {name: np.array([x.counts[name] for x in episodes]) for name in COUNTS}
        own.failures |= {i: x.failure for i, x in enumerate(episodes) if x.failure}
        return own

    def _of_all_hosts(self, own: Scores, collected: Collected) -> Scores:
        own.values[list(own.failures)] = np.nan
        if self._options.has_episodes or (self.rewards and self.rewards.can_fail):
            own.figures["failed"] = np.array([i in own.failures for i in range(len(own.values))])
        # A function may log a figure on some hosts only.
        lists, seconds = zip(*map(json.loads, all_gather_texts(json.dumps([[*own.figures], own.seconds]))), strict=True)
        names = dict.fromkeys(name for of_host in lists for name in of_host)
        arrays = [own.values, *(own.figures.get(name, np.full(len(own.values), np.nan)) for name in names)]
        values, *columns = all_gather_placed(collected.places, np.stack(arrays, 1)).T
        figures, prompts = dict(zip(names, columns, strict=True)), collected.table_rows
        values = np.where(self._lacks_a_term(figures, prompts), np.float32("nan"), values)
        return Scores(values, figures, own.notes, own.failures, max(seconds))

    def _lacks_a_term(self, figures: dict[str, np.ndarray], prompts: np.ndarray) -> Any:
        terms = self.rewards.terms if self.rewards else []
        terms += [f"reward/{self.toolbox.name}"] if self.toolbox and self.toolbox.gives_rewards else []
        return np.any([lacks_a_term(figures[term], prompts) for term in terms], 0)
