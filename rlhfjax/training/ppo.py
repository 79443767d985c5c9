"""A PPO run: prompts from a table, a rollout, a reward on its text, and the step."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import optax

from rlhfjax.algorithms import PPOConfig, PPOState, Rollout, make_ppo
from rlhfjax.algorithms.state import Metrics
from rlhfjax.data.order import batch_rows, single_pass
from rlhfjax.data.prompts import KeepPrompt, PromptEncoder
from rlhfjax.data.rendering import Renderer
from rlhfjax.errors import require_between, require_positive
from rlhfjax.models.generation import check_fits
from rlhfjax.training.hosts import from_all, together
from rlhfjax.training.job import Job, Record
from rlhfjax.training.loading import load_model
from rlhfjax.training.loop import run
from rlhfjax.training.rewards import Reward, RewardSource
from rlhfjax.training.runtime import Devices
from rlhfjax.training.self_check import check_rollout
from rlhfjax.training.settings import RunSettings
from rlhfjax.training.text import decode_rollout, padded_prompts, token_texts

SAMPLES_LOGGED = 8


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PPOConfig, RunSettings):
    """Train a policy with PPO, against a classifier or a Python function."""

    command: ClassVar[str] = "ppo"
    usual_rate: ClassVar[float] = 1.41e-5

    reward: RewardSource
    """A classifier (hub name, folder or reward run), or file.py:function."""
    reward_label: str | None = None
    """The classifier's label whose logit is the score."""
    batch_size: int = 128
    """Rows a rollout, over all devices."""
    max_prompt_tokens: int = 128
    """Longer prompts are cut."""
    keep_prompt: KeepPrompt = "auto"
    """Which end of a long prompt stays. auto keeps the start for T5 or a column named text, and otherwise the end."""
    chat: bool = False
    """Send each plain prompt as a user's message, through the chat template."""
    shortest_limit: int | None = None
    """Give each row its own length limit, drawn evenly from this up to --max-new-tokens."""

    token_kl: bool = True
    """Log the KL of each token of the samples."""
    value_rate_multiple: float | None = None
    """The value head's learning rate, as a multiple of the policy's; none takes 10, or less above a rate of 1e-4."""

    def __post_init__(self) -> None:
        PPOConfig.__post_init__(self)
        RunSettings.__post_init__(self)
        require_positive(self, "max_prompt_tokens", "value_rate_multiple")
        require_between(self, 1, self.max_new_tokens, "shortest_limit")


def train_ppo(settings: PPOSettings) -> list[Record]:
    """Runs or resumes PPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    return run(settings, _PPOJob)


def with_faster_value_head(optimizer: optax.GradientTransformation, s: PPOSettings) -> optax.GradientTransformation:
    """The head starts at 0. At the policy's rate it lags the rising reward, and GAE then favours ending early."""
    multiple = s.value_rate_multiple or float(np.clip(1e-3 / max(s.peak_rate, 1e-4), 1, 10))
    return optax.chain(optimizer, optax.masked(optax.scale(multiple), {"model": False, "value_head": True}))


class _PPOJob(Job):
    headline = ("reward", "kl")
    settings: PPOSettings

    def __init__(self, s: PPOSettings) -> None:
        self.devices = Devices(s.mesh)
        self.devices.check(s.batch_size, minibatch=s.minibatch_size, microbatch=s.microbatch_size)
        model, params = load_model(s, self.devices.mesh)
        renderer = Renderer(model.tokenizer, s.chat_template)
        self._encoder = PromptEncoder(model.tokenizer, renderer, s.max_prompt_tokens, s.keep_prompt, s.chat)
        super().__init__(s, model, params, self._encoder)
        self._widths = {name: int(table.column("length").max()) for name, table in self.tables.items()}
        check_fits(model.network, s, max(self._widths.values()))
        mesh = self.devices.mesh if self.devices.is_sharded else None
        self._reward = Reward(
            s.reward, s.reward_label, self._encoder.other_columns.values(), mesh, " " * model.config.is_encoder_decoder
        )
        self.digests |= self._reward.digests
        self.build(make_ppo, s, s.ppo_epochs * s.batch_size // (s.minibatch_size or s.batch_size))

    def optimizer(self) -> optax.GradientTransformation:
        return with_faster_value_head(super().optimizer(), self.settings)

    def step(self, state: PPOState, step: int) -> tuple[PPOState, Metrics, list[Record]]:
        rows = batch_rows(len(self.tables["train"]), self.settings.batch_size, self.settings.seed, step)
        rollout, scores, samples = self._play(state, "train", rows, step)
        state, metrics = self.algorithm.train_step(state, self.frozen, rollout, scores)
        self.last_batch = {"rollout": rollout.replace(hidden=None), "scores": scores}
        samples = samples[:SAMPLES_LOGGED]
        if "token_kl" in metrics:
            kl = np.asarray(metrics.pop("token_kl"))[self.devices.own_rows(len(rows))]
            for sample, pieces, row in zip(samples, token_texts(self.model.tokenizer, rollout), kl, strict=False):
                sample |= {
                    "tokens": pieces,
                    "kl": [round(x, 3) if np.isfinite(x) else None for x in row[: len(pieces)].tolist()],
                }
        truncated = from_all(np.array([self._reward.truncated])).sum()
        return state, {**metrics, "reward_truncated": truncated}, samples

    def self_check(self, line: Record) -> str:
        return check_rollout(line, self.settings, self.settings.dtype)

    def evaluate(self, state: PPOState) -> Metrics:
        scores = []
        for i, (rows, real) in enumerate(single_pass(len(self.tables["eval"]), self.settings.batch_size)):
            # The batch's number stands in for the step, so that every evaluation draws the same random numbers.
            own = self._play(state.replace(step=state.step * 0 + i), "eval", rows, i)[1]
            every, is_real = from_all((own, real[self.devices.own_rows(len(rows))]))
            scores.append(every[is_real])
        return {"reward": np.concatenate(scores).mean()}

    def _play(
        self, state: PPOState, split: str, rows: np.ndarray, step: int
    ) -> tuple[Rollout, np.ndarray, list[Record]]:
        s, own = self.settings, self.devices.own_rows(len(rows))
        batch = self.tables[split].take(rows[own])
        prompts = padded_prompts(batch["tokens"], self._widths[split])
        if s.shortest_limit is not None:
            random = np.random.default_rng([s.seed, step, 1])
            prompts = prompts.replace(limits=random.integers(s.shortest_limit, s.max_new_tokens + 1, len(rows))[own])
        rollout = self.algorithm.rollout(state, self.frozen, prompts)
        texts = decode_rollout(self.model.tokenizer, rollout)
        with together():
            scores = self._reward(*texts, self._encoder.unpack(batch["other_columns"]))
        samples = [
            {"prompt": prompt, "response": response, "reward": float(score)}
            for prompt, response, score in zip(*texts, scores, strict=True)
        ]
        return rollout, scores, samples
