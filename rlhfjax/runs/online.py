"""A PPO or GRPO run: prompts from a table, a rollout, its scores, and the step."""

from collections.abc import Callable, Iterator
from functools import partial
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
from rlhfjax.rewards.responses import Scores, mean_where_scored
from rlhfjax.runs.evaluation.responses import Part, PromptPass, joined, reward_figures
from rlhfjax.runs.job import Job, Record, StepResult, Stopwatch
from rlhfjax.runs.memory import swap_bytes
from rlhfjax.runs.scored_rows import Scored
from rlhfjax.sampling import Sampler, Sampling, Trajectory, check_fits, check_positions
from rlhfjax.tasks.options import TaskOptions
from rlhfjax.tasks.task import Collected, PromptBatch, Task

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
        require(s.reward or s.reference or s.environment, remedy)
        super().__init__(recipe, s)
        s = self.settings
        self._task, self._own = (
            Task(section(s, TaskOptions), self.model, self.devices),
            self.devices.own_rows(s.batch_size),
        )
        require(self._task.has_rewards or s.reference, f"--environment has no step and no get_reward. {remedy}")
        require(
            self._task.has_rewards or not s.evaluates_differently,
            "With no reward, evaluation measures the KL of the distribution that trains. Leave out its sampling flags.",
        )
        self.read_data(self._task.encoder)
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
            Sampler, self.model.network, mesh=self.devices.sampling_mesh, slots=s.rollout_slots, swap_bytes=swap_bytes()
        )
        self._sampler, self._held_out = sampler(section(s, Sampling)), None
        if s.evaluates_differently:
            sizes = s.eval_responses_per_prompt, s.batch_size
            self._held_out = PromptPass(self._task, sampler(s.eval_sampling), self.devices, self.tables["eval"], *sizes)

    def prepare(self, step: int) -> list[PromptBatch]:
        """A batch for each rollout that the step may need. The later ones have an order of their own."""
        s, group = self.settings, self.settings.responses_per_prompt
        seeds = (s.seed + (round << 32) for round in range(s.rollouts_per_step))
        rounds = [batch_rows(len(self.tables["train"]), s.batch_size // group, seed, step) for seed in seeds]
        width = self._width("train", np.concatenate(rounds))
        return [self._prompt_batch("train", rows.repeat(group), step, width) for rows in rounds]

    def step(
        self, state: OnlineState, batch: list[PromptBatch], meanwhile: Callable[[], None], watch: Stopwatch
    ) -> tuple[OnlineState, StepResult]:
        """Collects trajectories, scores them, and trains on them in `Learner.train_step`."""
        first, *spare_batches = batch
        collected, reference_pass = self._collect(state, first, state.step), []
        if not spare_batches:  # dynamic sampling must first know which rows stay
            rollout = self._rollout(collected.trajectories, collected.batch.width)
            reference_pass.append(self.algorithm.reference_pass(state, self.frozen, rollout))  # while the host scores
        meanwhile()
        watch.lap("sampling")
        scored = Scored.of(collected, self._task.scores(collected))
        watch.lap("scoring", reference_pass)
        counts = self._counts(collected)
        if spare_batches:
            counts["unfiltered_reward"] = mean_where_scored(scored.scores.values)
            scored, counts["sampling_rounds"] = self._resampled(state, scored, spare_batches, watch)
            rollout = self._rollout([row.trajectory for row in scored.rows], scored.width)
        scores = scored.scores.values[self._own]
        rollout, scores = rollout.without_rows(np.isnan(scores)), np.nan_to_num(scores)
        if self.settings.has_episodes and "value_head" in state.params:  # a sum by turns would round equal totals apart
            scores = scored.token_scores(self._own, self.settings.max_new_tokens)
        state, metrics = self.algorithm.train_step(state, self.frozen, rollout, scores, *reference_pass)
        samples = partial(scored.samples, self.model.tokenizer, self._own, metrics.pop("token_kl", None))
        return state, StepResult(
            _logged(metrics, scored.scores) | counts, {"rollout": rollout, "scores": scores}, samples
        )

    def _collect(self, state: OnlineState, batch: PromptBatch, step: Any, round: int = 0) -> Collected:
        """A row's key follows from the seed, the step, the round of dynamic sampling and its place in the batch."""
        key, step = jax.device_get((state.key, step))
        keys = np.asarray(sampling_keys(key ^ round, step, self._own))
        return self._task.collect(self._sampler, sampling_weights(state, self.frozen), batch, keys)

    def _rollout(self, trajectories: list[Trajectory], width: int) -> Rollout:
        sizes = width, self.settings.max_new_tokens, self.model.network.vocab_size
        return to_rollout(trajectories, *sizes, self.devices.put)

    def _counts(self, collected: Collected) -> Record:
        truncated = self._task.rewards.truncated if self._task.rewards else 0
        counts: Record = {
            "reward_truncated": all_gather_hosts(np.array([truncated])).sum(),
            "bucket": np.int32(collected.batch.width),
        }
        if collected.episodes:
            counts["tool_seconds"] = all_gather_hosts(np.array([collected.idle_seconds])).max()
        return counts

    def _resampled(
        self, state: OnlineState, scored: Scored, batches: list[PromptBatch], watch: Stopwatch
    ) -> tuple[Scored, np.integer]:
        """Dynamic sampling. Returns the number of rounds too."""
        group, rounds = self.settings.responses_per_prompt, 1
        while rounds <= len(batches) and not scored.has_signal(group).all():
            collected = self._collect(state, batches[rounds - 1], state.step, rounds)
            watch.lap("sampling")
            scored = scored.refilled(Scored.of(collected, self._task.scores(collected)), self._own, group)
            watch.lap("scoring")
            rounds += 1
        return scored, np.int32(rounds)

    def close(self) -> None:
        self._task.close()

    def tokens(self, line: Record) -> float:
        return float(line["response_length"] * self.settings.batch_size)

    def evaluate(self, state: OnlineState) -> Metrics:
        """The mean of each reward; or in distillation, the mean KL per response. It always draws the same numbers."""
        if self._held_out is None:
            parts = self._evaluated_as_in_training(state)
        else:
            weights, measure = sampling_weights(state, self.frozen), partial(reward_figures, self._task)
            parts = self._held_out.parts(weights, jax.device_get(state.key), measure, int(state.step), self.steps)
        means: Record = {name: mean_where_scored(x) for name, x in joined(parts).items()}
        return means

    def _evaluated_as_in_training(self, state: OnlineState) -> Iterator[Part]:
        """With the programs that the run has compiled. A batch's number stands in for the step."""
        group = self.settings.responses_per_prompt
        for number, (rows, is_real) in enumerate(
            single_pass(len(self.tables["eval"]), self.settings.batch_size // group)
        ):
            batch = self._prompt_batch("eval", rows.repeat(group), number, self._width("eval", rows))
            collected = self._collect(state, batch._replace(step=int(state.step)), np.int32(number))
            if self._task.has_rewards:
                figures = reward_figures(self._task, collected)
            else:  # without the sampler's entropy, the policy passes over every row
                rollout = self._rollout(collected.trajectories, collected.batch.width).replace(entropy=None)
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
