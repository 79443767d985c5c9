"""A PPO or GRPO run: prompts from a table, a rollout, its scores, and the step."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from rlhfjax.core.sections import section
from rlhfjax.data.batching.buckets import prompt_widths
from rlhfjax.data.batching.order import batch_rows, single_pass
from rlhfjax.errors import require
from rlhfjax.learning.rollouts import Rollout, to_rollout
from rlhfjax.learning.state import Metrics, OnlineState, sampling_keys, sampling_weights
from rlhfjax.parallel import to_host
from rlhfjax.parallel.hosts import all_gather_hosts
from rlhfjax.recipes.defaults import response_tokens
from rlhfjax.recipes.online import EvalSampling, OnlineSettings
from rlhfjax.recipes.recipe import Recipe
from rlhfjax.reports.console import say
from rlhfjax.rewards.responses import Scores, mean_where_scored
from rlhfjax.runs.evaluation.responses import Part, PromptPass, joined, reward_figures
from rlhfjax.runs.in_flight import Draw, InFlight
from rlhfjax.runs.job import Job, Record, StepResult, Stopwatch
from rlhfjax.runs.memory import swap_bytes
from rlhfjax.runs.orders import Orders
from rlhfjax.runs.scored_rows import Scored
from rlhfjax.sampling import Sampler, Sampling, Trajectory, check_fits, check_positions
from rlhfjax.tasks.making import make_task
from rlhfjax.tasks.options import TaskOptions, with_agents_limit
from rlhfjax.tasks.row_facts import check_numbers
from rlhfjax.tasks.task import PromptBatch

# Every line has these. They are null without a value function, a reference or a clip.
ALWAYS_LOGGED = ("value_loss", "explained_variance", "kl", "kl_stderr", "kl_exact", "ref_logprob", "clipfrac")
KNOWN_WITHOUT_SCORES = ("loss", "grad_norm", "updates", "skipped", "kl_coef", "start_ratio_error")
"""The other metrics are means over the scored responses."""


def _logged(metrics: Metrics, scores: Scores) -> Record:
    unscored, null = np.isnan(scores.values), np.float32("nan")
    known = {name: null if unscored.all() and name not in KNOWN_WITHOUT_SCORES else x for name, x in metrics.items()}
    means = {name: mean_where_scored(x) for name, x in scores.figures.items()}
    return dict.fromkeys(ALWAYS_LOGGED, null) | known | means | {"unscored": unscored.sum()}


class OnlineJob(Job):
    settings: OnlineSettings

    def __init__(self, recipe: Recipe, s: OnlineSettings) -> None:
        remedy = "Give a --reward; or, to distil another model, a --reference."
        require(s.reward or s.reference or s.environment or s.agent, remedy)
        super().__init__(recipe, s)
        if s.agent:
            self.choose(max_prompt_tokens=with_agents_limit(s, self.model.network.max_positions).max_prompt_tokens)
        s = self.settings
        self._task, self._own = (
            make_task(section(s, TaskOptions), self.model, self.devices),
            self.devices.own_rows(s.batch_size),
        )
        require(self._task.has_rewards or s.reference, f"--environment has no step and no get_reward. {remedy}")
        require(
            self._task.has_rewards or not s.evaluates_differently,
            "With no reward, evaluation measures the KL of the distribution that trains. Leave out its sampling flags.",
        )
        self.read_data(self._task.encoder)
        check_numbers(self.tables["train"], self._task.encoder, s.loss_columns)
        self._lengths = {name: table.column("length") for name, table in self.tables.items()}
        widest = max(int(lengths.max()) for lengths in self._lengths.values())
        positions = min(model.network.max_positions for model, _ in self.models.values())
        self.choose(max_new_tokens=response_tokens(s, positions, widest))
        s = self.settings
        self._widths = {
            name: prompt_widths(lengths, s.batch_size // s.responses_per_prompt, s.max_new_tokens)
            for name, lengths in self._lengths.items()
        }
        check_fits(self.model.network, s, widest)
        for role, (model, _) in self.models.items():
            check_positions(model.network.max_positions, s, widest, role)
        self.digests |= self._task.load_rewards()
        self.fit_to_memory()
        s = self.settings
        self.make_algorithm(s)
        sampler = partial(
            Sampler,
            self.model.network,
            mesh=self.devices.sampling_mesh,
            slots=s.rollout_slots,
            swap_bytes=swap_bytes() // s.rounds_at_once,
            weights_mesh=self.devices.split and self.devices.split.learner,
        )
        self._sampler = sampler(section(s, Sampling), pause_after=s.partial_rollout_tokens, top_tokens=s.top_tokens)
        self._held_out, self._restarted = None, 0
        self._prompts = lru_cache(2 * s.rollouts_per_step)(self._training_prompts)
        if s.evaluates_differently:
            sizes = s.eval_responses_per_prompt, s.batch_size
            self._held_out = PromptPass(self._task, sampler(s.eval_sampling), self.devices, self.tables["eval"], *sizes)

    def start(self, state: OnlineState, in_flight: bytes | None) -> None:
        self._key, step = jax.device_get(state.key), int(state.step)
        groups = InFlight(self._task, self._sampler, self._prompts, self._own, step)
        self._orders = Orders(self.settings, self._task, self._sampler, groups, self._own, self.steps)
        if in_flight and (restarted := groups.restore(in_flight)):
            self._restarted = restarted
            say(f"{restarted} episodes start again, since their environments now answer the same turns otherwise.")

    def in_flight(self) -> bytes | None:
        return self._orders.saved() if self.settings.overlaps else None

    def prepare(self, step: int) -> int:
        if not self.settings.partial_rollout_tokens:
            self._prompts((step + self.settings.max_staleness, 0))
        return step

    def step(
        self, state: OnlineState, step: int, meanwhile: Callable[[], None], watch: Stopwatch
    ) -> tuple[OnlineState, StepResult]:
        """Orders batches up to --max-staleness steps ahead, waits for this step's, and trains on it."""
        s, overlap = self.settings, self._orders.overlap
        watch.begin("sampling")
        order, given = self._orders.place(step, state, self.frozen), None
        if not s.overlaps and s.rollouts_per_step == 1:  # the devices run the reference while the host scores
            overlap.until(order, lambda: order.collected, watch)
            given = self._for_the_learner(state, order.collected[0].sequences, order.collected[0].width)
            watch.begin("scoring")
        meanwhile()
        watch.lap("sampling")
        if not self.devices.split:  # so that the later batches' tools and rewards run during the update
            overlap.while_busy(watch)
        overlap.until(order, lambda: order.result, watch)
        watch.lap("scoring", given)
        watch.begin("updating")
        self._orders.check_failures(order)
        (scored, counts), learner_wait = order.result, sum(watch.seconds.values())

        rollout, *reference_pass = given or self._for_the_learner(
            state, [x.trajectories for x in scored.rows], scored.width
        )
        scores = scored.scores.values[self._own].repeat(rollout.sequences)
        rollout, scores = rollout.without_rows(np.isnan(scores)), np.nan_to_num(scores)
        columns = {name: np.array([x.columns[name] for x in scored.rows], np.float32) for name in s.loss_columns}
        rollout = rollout.replace(columns={name: x.repeat(rollout.sequences) for name, x in columns.items()})
        if s.has_toolbox and "value_head" in state.params:  # a sum by turns would round equal totals apart
            scores = scored.token_scores(self._own, s.max_new_tokens)
        state, metrics = self.algorithm.train_step(state, self.frozen, rollout, scores, *reference_pass)
        self._orders.release(step)
        if self.devices.split:
            watch.lap("update")
            learner_wait += overlap.beside(state.step, watch, may_score=not self._task.scores_on_devices)

        samples = partial(scored.samples, self.model.tokenizer, self._own, metrics.pop("token_kl", None))
        watch.lap("update", metrics)
        logged = _logged(metrics, scored.scores) | counts | self._of_overlap(scored, step, learner_wait, watch)
        return state, StepResult(logged, {"rollout": rollout, "scores": scores}, samples)

    def _for_the_learner(self, state: OnlineState, episodes: list[list[Trajectory]], width: int) -> list[Any]:
        """The rollout, and its reference pass. With dynamic sampling, the step makes that pass itself."""
        rollout = self._rollout(episodes, width)
        if self.settings.rollouts_per_step > 1:
            return [rollout]
        return [rollout, self.algorithm.reference_pass(state, self.frozen, rollout)]

    def _of_overlap(self, scored: Scored, step: int, learner_wait: float, watch: Stopwatch) -> Record:
        s, figures = self.settings, {"reward_seconds": np.float32(scored.scores.seconds)}
        if s.has_episodes:
            figures["tool_seconds"] = all_gather_hosts(np.array([self._orders.overlap.tool_seconds])).max()
        if s.overlaps or self.devices.split:
            figures["staleness"] = scored.staleness(step, self._own)
            figures["learner_wait_seconds"] = np.float32(learner_wait)
            figures["sampler_wait_seconds"] = np.float32(
                sum(watch.seconds.values()) - watch.seconds["sampling_seconds"]
            )
        if s.overlaps and s.environment:
            figures["restarted"] = np.float32(self._restarted)
        self._orders.overlap.tool_seconds = self._restarted = 0
        return figures

    def _training_prompts(self, draw: Draw) -> tuple[PromptBatch, np.ndarray]:
        """Later rounds of dynamic sampling have an order of their own, and the first round's width."""
        s, group, (number, round) = self.settings, self.settings.responses_per_prompt, draw
        seeds = (s.seed + (round << 32) for round in range(s.rollouts_per_step))
        rounds = [batch_rows(len(self.tables["train"]), s.batch_size // group, seed, number) for seed in seeds]
        width = self._width("train", np.concatenate(rounds))
        return self._prompt_batch("train", rounds[round].repeat(group), number, width), self._keys(number, round)

    def _keys(self, number: int, round: int = 0) -> np.ndarray:
        """A row's key follows from the seed, its batch's number, the round of dynamic sampling and its place."""
        with jax.default_device(jax.local_devices()[-1]):  # not one that may be busy with an update
            return np.asarray(sampling_keys(self._key ^ round, np.int32(number), self._own))

    def _rollout(self, episodes: list[list[Trajectory]], width: int) -> Rollout:
        """Each gets as many rows as any has sequences, rounded up to a power of two so that few sizes compile."""
        most = int(all_gather_hosts(np.array([max(map(len, episodes))])).max()) if self.settings.agent else 1
        count = 1 << (most - 1).bit_length()
        rows = [own[i] if i < len(own) else own[0].emptied() for own in episodes for i in range(count)]
        sizes = width, self.settings.max_new_tokens, self.model.network.vocab_size
        return to_rollout(rows, *sizes, self.devices.put).replace(sequences=count)

    def close(self) -> None:
        if hasattr(self, "_orders"):  # a run may end before it starts
            self._orders.overlap.close()
        self._task.close()

    def tokens(self, line: Record) -> float:
        return float(line["response_length"] * self.settings.batch_size)

    def evaluate(self, state: OnlineState) -> Metrics:
        """The mean of each reward; or in distillation, the mean KL per response. It always draws the same numbers."""
        self._orders.overlap.finish_sampling()  # its caches would leave no room
        if self._held_out is None:
            parts = self._evaluated_as_in_training(state)
        else:
            weights, measure = sampling_weights(state, self.frozen), partial(reward_figures, self._task)
            parts = self._held_out.parts(weights, self._key, measure, int(state.step), self.steps)
        means: Record = {name: mean_where_scored(x) for name, x in joined(parts).items()}
        return means

    def _evaluated_as_in_training(self, state: OnlineState) -> Iterator[Part]:
        """With the programs that the run has compiled. A batch's number stands in for the step."""
        group = self.settings.responses_per_prompt
        for number, (rows, is_real) in enumerate(
            single_pass(len(self.tables["eval"]), self.settings.batch_size // group)
        ):
            batch = self._prompt_batch("eval", rows.repeat(group), number, self._width("eval", rows))
            batch, weights = batch._replace(step=int(state.step)), sampling_weights(state, self.frozen)
            collected = self._task.collect(self._sampler, weights, batch, self._keys(number))
            if self._task.has_rewards:
                figures = reward_figures(self._task, collected)
            else:  # without the sampler's entropy, the policy passes over every row
                rollout = self._rollout(collected.sequences, collected.width).replace(entropy=None)
                measured = self.algorithm.reference_pass(state, self.frozen, rollout)
                figures = {"kl_exact": self.devices.all_rows(to_host(measured["kl_exact"]).sum(-1))}
            yield Part(figures, is_real.repeat(group))

    def evaluation_conditions(self) -> Record:
        return super().evaluation_conditions() | vars(section(self.settings, EvalSampling))

    def _width(self, split: str, rows: np.ndarray) -> int:
        return next(width for width in self._widths[split] if width >= self._lengths[split][rows].max())

    def _prompt_batch(self, split: str, rows: np.ndarray, step: int, width: int) -> PromptBatch:
        s = self.settings
        batch = self._task.batch(self.tables[split], rows, width, s.responses_per_prompt)
        batch = batch._replace(step=step, total_steps=self.steps)
        if s.shortest_limit is None:
            return batch
        random = np.random.default_rng([s.seed, step, 1])
        limits = random.integers(s.shortest_limit, s.max_new_tokens + 1, len(rows) // s.responses_per_prompt)
        return batch._replace(limits=limits.repeat(s.responses_per_prompt)[self._own])
