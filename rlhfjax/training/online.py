"""A PPO or GRPO run: prompts from a table, a rollout, a reward on its text, and the step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax

from rlhfjax.algorithms import Rollout, make_grpo, make_ppo
from rlhfjax.algorithms.online import OnlineState
from rlhfjax.algorithms.online_config import check_slots
from rlhfjax.algorithms.state import Metrics
from rlhfjax.algorithms.update import check_split
from rlhfjax.data.buckets import prompt_widths
from rlhfjax.data.order import batch_rows, single_pass
from rlhfjax.data.prompts import PromptEncoder
from rlhfjax.data.rendering import Renderer
from rlhfjax.data.tokens import pad
from rlhfjax.models import Prompts
from rlhfjax.models.generation import check_fits
from rlhfjax.training.hosts import from_all, together
from rlhfjax.training.job import Job, Record, StepResult
from rlhfjax.training.loading import load_model
from rlhfjax.training.loop import run
from rlhfjax.training.online_settings import GRPOSettings, OnlineSettings, PPOSettings
from rlhfjax.training.rewards import Reward
from rlhfjax.training.runtime import Devices
from rlhfjax.training.self_check import check_rollout
from rlhfjax.training.text import decode_rollout, token_texts

SAMPLES_LOGGED = 8


def train_ppo(settings: PPOSettings) -> list[Record]:
    """Runs or resumes PPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OnlineJob(s, make_ppo))


def train_grpo(settings: GRPOSettings) -> list[Record]:
    """Runs or resumes GRPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, lambda s: _OnlineJob(s, make_grpo))


def with_faster_value_head(optimizer: optax.GradientTransformation, s: PPOSettings) -> optax.GradientTransformation:
    """The head starts at 0. At the policy's rate it lags the rising reward, and GAE then favours ending early."""
    multiple = s.value_rate_multiple or float(np.clip(1e-3 / max(s.peak_rate, 1e-4), 1, 10))
    return optax.chain(optimizer, optax.masked(optax.scale(multiple), {"model": False, "value_head": True}))


class _PromptBatch(NamedTuple):
    """This host's rows."""

    prompts: Prompts
    columns: dict[str, list[Any]]
    """For the reward."""


class _OnlineJob(Job):
    headline = ("reward", "kl")
    settings: OnlineSettings

    def __init__(self, s: OnlineSettings, make: Callable[..., Any]) -> None:
        check_split(1, batch=s.batch_size, group=s.responses_a_prompt)
        self.devices = Devices(s.mesh)
        self.devices.check(s.batch_size, minibatch=s.minibatch_size, microbatch=s.microbatch_size)
        check_slots(s.rollout_slots, self.devices.row_shards)
        model, params = load_model(s, self.devices.mesh)
        renderer = Renderer(model.tokenizer, s.chat_template)
        self._encoder = PromptEncoder(model.tokenizer, renderer, s.max_prompt_tokens, s.keep_prompt, s.chat)
        super().__init__(s, model, params, self._encoder)
        self._lengths = {name: table.column("length") for name, table in self.tables.items()}
        self._widths = {
            name: prompt_widths(lengths, s.batch_size // s.responses_a_prompt, s.max_new_tokens)
            for name, lengths in self._lengths.items()
        }
        check_fits(model.network, s, max(widths[-1] for widths in self._widths.values()))
        mesh = self.devices.mesh if self.devices.is_sharded else None
        self._reward = Reward(
            s.reward, s.reward_label, self._encoder.other_columns.values(), mesh, " " * model.config.is_encoder_decoder
        )
        self.digests |= self._reward.digests
        self.build(make, s, s.ppo_epochs * s.batch_size // (s.minibatch_size or s.batch_size))

    def optimizer(self) -> optax.GradientTransformation:
        plain, s = super().optimizer(), self.settings
        return with_faster_value_head(plain, s) if isinstance(s, PPOSettings) else plain

    def prepare(self, step: int) -> _PromptBatch:
        s, group = self.settings, self.settings.responses_a_prompt
        rows = batch_rows(len(self.tables["train"]), s.batch_size // group, s.seed, step)
        return self._prompt_batch("train", rows.repeat(group), step)

    def step(
        self, state: OnlineState, batch: _PromptBatch, meanwhile: Callable[[], None]
    ) -> tuple[OnlineState, StepResult]:
        rollout = self.algorithm.rollout(state, self.frozen, batch.prompts)
        meanwhile()
        texts, scores = self._scored(rollout, batch)
        counts = {
            "reward_truncated": from_all(np.array([self._reward.truncated])).sum(),
            "bucket": np.int32(batch.prompts.tokens.shape[1]),
        }
        state, metrics = self.algorithm.train_step(state, self.frozen, rollout, scores)
        rollout = rollout.replace(hidden=None)
        samples = partial(self._samples, rollout, texts, scores, metrics.pop("token_kl", None))
        nulls: Record = dict.fromkeys(("value_loss", "explained_variance"), np.float32("nan"))  # without a value head
        return state, StepResult(nulls | metrics | counts, {"rollout": rollout, "scores": scores}, samples)

    def _samples(
        self, rollout: Rollout, texts: tuple[list[str], ...], scores: np.ndarray, token_kl: Any
    ) -> list[Record]:
        samples = [
            {"prompt": prompt, "response": response, "reward": float(score)}
            for prompt, response, score in zip(*texts, scores[:SAMPLES_LOGGED], strict=False)
        ]
        if token_kl is not None:
            kl = np.asarray(token_kl)[self.devices.own_rows(self.settings.batch_size)]
            for sample, pieces, row in zip(samples, token_texts(self.model.tokenizer, rollout), kl, strict=False):
                sample |= {
                    "tokens": pieces,
                    "kl": [round(x, 3) if np.isfinite(x) else None for x in row[: len(pieces)].tolist()],
                }
        return samples

    def self_check(self, line: Record) -> str:
        return check_rollout(line, self.settings, self.settings.dtype)

    def evaluate(self, state: OnlineState) -> Metrics:
        scores, group = [], self.settings.responses_a_prompt
        for i, prompts in enumerate(single_pass(len(self.tables["eval"]), self.settings.batch_size // group)):
            rows, real = (x.repeat(group) for x in prompts)
            batch = self._prompt_batch("eval", rows, i)
            # The batch's number stands in for the step, so that every evaluation draws the same random numbers.
            rollout = self.algorithm.rollout(state.replace(step=state.step * 0 + i), self.frozen, batch.prompts)
            own = self._scored(rollout, batch)[1]
            every, is_real = from_all((own, real[self.devices.own_rows(len(rows))]))
            scores.append(every[is_real])
        return {"reward": np.concatenate(scores).mean()}

    def _prompt_batch(self, split: str, rows: np.ndarray, step: int) -> _PromptBatch:
        s, own = self.settings, self.devices.own_rows(len(rows))
        columns, longest = self.tables[split].take(rows[own]), self._lengths[split][rows].max()
        arrays: Any = pad(columns["tokens"], next(width for width in self._widths[split] if width >= longest))
        prompts = Prompts(*arrays)
        if s.shortest_limit is not None:
            random = np.random.default_rng([s.seed, step, 1])
            limits = random.integers(s.shortest_limit, s.max_new_tokens + 1, len(rows) // s.responses_a_prompt)
            prompts = prompts.replace(limits=limits.repeat(s.responses_a_prompt)[own])
        return _PromptBatch(prompts, self._encoder.unpack(columns["other_columns"]))

    def _scored(self, rollout: Rollout, batch: _PromptBatch) -> tuple[tuple[list[str], ...], np.ndarray]:
        """The texts of the prompts and responses, and their scores."""
        texts = decode_rollout(self.model.tokenizer, rollout)
        with together():
            return texts, self._reward(*texts, batch.columns)
