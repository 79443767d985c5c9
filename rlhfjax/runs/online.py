"""A PPO or GRPO run: prompts from a table, a rollout, its scores, and the step."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rlhfjax.algorithms import Rollout
from rlhfjax.algorithms.sampler import Snapshot
from rlhfjax.algorithms.state import Metrics, OnlineState
from rlhfjax.data.batching.buckets import prompt_widths
from rlhfjax.data.batching.order import batch_rows
from rlhfjax.data.reading.messages import Messages
from rlhfjax.errors import require
from rlhfjax.generation.sampling import Sampling, check_fits, check_positions
from rlhfjax.parallel import to_host
from rlhfjax.parallel.hosts import all_gather_hosts, all_gather_texts
from rlhfjax.recipes.defaults import response_tokens
from rlhfjax.recipes.online import EvalSampling, OnlineSettings
from rlhfjax.recipes.recipe import Recipe
from rlhfjax.rewards.responses import Scores, mean_where_scored
from rlhfjax.runs.dynamic_sampling import has_signal, refill_sources, refilled_scores
from rlhfjax.runs.episodes import Played
from rlhfjax.runs.evaluation.in_run import HeldOutPrompts
from rlhfjax.runs.evaluation.responses import Figures, reward_figures
from rlhfjax.runs.job import Job, Record, StepResult
from rlhfjax.runs.phases import Stopwatch
from rlhfjax.runs.samples import sample_records, transcript
from rlhfjax.runs.task import Answered, PromptBatch, Task
from rlhfjax.sections import section

# Every line has these. They are null without a value function, a reference or a clip.
ALWAYS_LOGGED = ("value_loss", "explained_variance", "kl", "kl_stderr", "kl_exact", "ref_logprob", "clipfrac")
KNOWN_WITHOUT_SCORES = ("loss", "grad_norm", "updates", "skipped", "kl_coef", "start_ratio_error")
"""The other metrics are means over the scored responses."""


class Scored(NamedTuple):
    rollout: Rollout
    scores: Scores
    episodes: dict[int, Messages]
    """Of this host's rows, by their place in the global batch."""


class OnlineJob(Job):
    settings: OnlineSettings

    def __init__(self, recipe: Recipe, s: OnlineSettings) -> None:
        remedy = "Give a --reward; or, to distil another model, a --reference."
        require(s.reward or s.reference or s.environment, remedy)
        super().__init__(recipe, s)
        s = self.settings
        self._task, self._own = Task(s, self.model, self.devices), self.devices.own_rows(s.batch_size)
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
        self._play = self._task.responder(section(s, Sampling), s.responses_per_prompt, with_entropy=s.no_reference)
        if "eval" in self.tables:
            self._held_out = HeldOutPrompts(s, self._task, self.model, self.devices, self.tables["eval"])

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
        s, own = self.settings, self._own
        rollout, answered = self._rollout(state, batch[0])
        # The reference pass runs while the host scores. Dynamic sampling must first know which rows stay.
        has_pass = not s.no_reference or s.importance_cap is not None
        measured = [self.algorithm._measure(state, self.frozen, rollout)] if has_pass and not batch[1:] else []
        meanwhile()
        watch.lap("sampling", rollout.tokens)
        scored = self._scored(rollout, answered)
        watch.lap("scoring", measured)
        truncated = self._task.rewards.truncated if self._task.rewards else 0
        counts: Record = {
            "reward_truncated": all_gather_hosts(np.array([truncated])).sum(),
            "bucket": np.int32(rollout.prompts.tokens.shape[1]),
        }
        if answered.played:
            counts["tool_seconds"] = all_gather_hosts(np.array([answered.played.tool_seconds])).max()
        if batch[1:]:
            counts["unfiltered_reward"] = mean_where_scored(scored.scores.values)
            scored, counts["sampling_rounds"] = self._resampled(state, scored, batch[1:], watch)
        rollout, scores, episodes = scored
        is_scored = ~np.isnan(scores.values)
        counts |= {name: mean_where_scored(x) for name, x in scores.figures.items()} | {"unscored": (~is_scored).sum()}
        trained = rollout
        if not is_scored.all():
            lengths, mask = to_host((rollout.lengths, rollout.mask))
            trained = rollout.replace(lengths=lengths, mask=mask).without_rows(~is_scored[own])
        values = np.nan_to_num(scores.values[own])
        if answered.played and not batch[1:]:  # dynamic sampling is GRPO's, which reads only a row's sum
            values = _on_turns(values, answered.played, s.max_new_tokens)
        state, metrics = self.algorithm.train_step(state, self.frozen, trained, values, *measured)
        rollout, token_kl = rollout.replace(hidden=None), metrics.pop("token_kl", None)
        samples = partial(sample_records, self.model.tokenizer, rollout, own, scores, episodes, token_kl)
        nulls: Record = dict.fromkeys(ALWAYS_LOGGED, np.float32("nan"))
        if not is_scored.any():
            metrics = {name: x if name in KNOWN_WITHOUT_SCORES else np.float32("nan") for name, x in metrics.items()}
        given = {"rollout": trained.replace(hidden=None), "scores": values}
        return state, StepResult(nulls | metrics | counts, given, samples)

    def close(self) -> None:
        self._task.close()

    def tokens(self, line: Record) -> float:
        return float(line["response_length"] * self.settings.batch_size)

    def _rollout(self, state: OnlineState, batch: PromptBatch) -> tuple[Rollout, Answered]:
        if not self.settings.has_episodes:
            rollout = self.algorithm.rollout(state, self.frozen, batch.prompts)
            return rollout, Answered(rollout, batch)
        answered = self._play(self._snapshot(state), batch)
        assert answered.played is not None
        values = self.algorithm._values and self.algorithm._values(state, self.frozen, answered.responses)
        observed = np.array([row.observed for row in answered.played.rows], np.int32)
        return Rollout(**vars(answered.responses), values=values, observed=observed), answered

    def _scored(self, rollout: Rollout, answered: Answered) -> Scored:
        episodes = map(transcript, answered.played.rows if answered.played else ())
        return Scored(rollout, self._task.scores(answered), dict(zip(self._own.tolist(), episodes, strict=False)))

    def _resampled(
        self, state: OnlineState, scored: Scored, batches: list[PromptBatch], watch: Stopwatch
    ) -> tuple[Scored, np.integer]:
        """Dynamic sampling. Returns the number of rollouts too."""
        group, rounds = self.settings.responses_per_prompt, 1
        for batch in batches:
            if has_signal(scored.scores.values, group).all():
                break
            rollout, answered = self._rollout(state.replace(key=state.key ^ rounds), batch)
            watch.lap("sampling", rollout.tokens)
            other = self._scored(rollout, answered)
            watch.lap("scoring")
            sources = refill_sources(scored.scores.values, other.scores.values, group)
            rollout = self.algorithm._refill(state, self.frozen, scored.rollout, other.rollout, sources[self._own])
            moved = [[row, other.episodes[x]] for row, x in enumerate(sources.tolist()) if x in other.episodes]
            episodes = dict(pair for text in all_gather_texts(json.dumps(moved)) for pair in json.loads(text))
            scored = Scored(rollout, refilled_scores(scored.scores, other.scores, sources), scored.episodes | episodes)
            rounds += 1
        return scored, np.int32(rounds)

    def evaluate(self, state: OnlineState) -> Metrics:
        """The mean of each reward; or in distillation, the mean KL per response."""

        def as_in_training(number: int, rows: np.ndarray) -> Figures:
            batch = self._prompt_batch("eval", rows, number, self._width("eval", rows))._replace(step=int(state.step))
            # The batch's number stands in for the step, so that every evaluation draws the same random numbers.
            rollout, answered = self._rollout(state.replace(step=state.step * 0 + number), batch)
            if self._task.has_rewards:
                return reward_figures(self._task, answered)
            kl = to_host(self.algorithm._measure(state, self.frozen, rollout)["kl_exact"])
            return {"kl_exact": self.devices.all_rows(kl.sum(-1))}

        means: Record = self._held_out.means(self._snapshot(state), self.steps, as_in_training)
        return means

    def evaluation_conditions(self) -> Record:
        return super().evaluation_conditions() | vars(section(self.settings, EvalSampling))

    def _snapshot(self, state: OnlineState) -> Snapshot:
        return Snapshot(state.params["model"], self.frozen.base, state.key, state.step)

    def _width(self, split: str, rows: np.ndarray) -> int:
        return next(width for width in self._widths[split] if width >= self._lengths[split][rows].max())

    def _prompt_batch(self, split: str, rows: np.ndarray, step: int, width: int) -> PromptBatch:
        s = self.settings
        batch = self._task.batch(self.tables[split], rows, width)._replace(step=step, total_steps=self.steps)
        if s.shortest_limit is None:
            return batch
        random = np.random.default_rng([s.seed, step, 1])
        limits = random.integers(s.shortest_limit, s.max_new_tokens + 1, len(rows) // s.responses_per_prompt)
        return batch._replace(prompts=batch.prompts.replace(limits=limits.repeat(s.responses_per_prompt)[self._own]))


def _on_turns(totals: np.ndarray, played: Played, width: int) -> np.ndarray:
    """`[B, T]`. A turn's reward lies on its last token, and the rest of the episode's on the last turn's."""
    scores = np.zeros((len(totals), width), np.float32)
    for own, total, row in zip(scores, totals, played.rows, strict=True):
        earlier = row.episode.rewards[:-1]
        own[[end - 1 for _, end in row.spans]] = *earlier, total - sum(earlier)
    return scores
