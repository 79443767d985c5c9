"""A PPO run: prompts from a table, a rollout, a reward on its text, and the step."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rlhfjax.algorithms import PPOConfig, PPOState, Rollout, make_ppo
from rlhfjax.algorithms.state import Metrics
from rlhfjax.algorithms.update import check_split
from rlhfjax.data.order import batch_rows, single_pass
from rlhfjax.data.prompts import KeepPrompt, PromptEncoder
from rlhfjax.data.rendering import Renderer
from rlhfjax.errors import require_between, require_positive
from rlhfjax.hub import export_model, load_policy
from rlhfjax.hub.load import weights_digest
from rlhfjax.models.generation import check_fits
from rlhfjax.training.console import say
from rlhfjax.training.loop import Record, run
from rlhfjax.training.optimizer import make_optimizer, make_schedule
from rlhfjax.training.rewards import Reward, RewardSource
from rlhfjax.training.run_folder import RunFolder
from rlhfjax.training.runtime import enable_compilation_cache, on_devices
from rlhfjax.training.settings import RunSettings
from rlhfjax.training.tables import load_tables
from rlhfjax.training.text import decode_rollout, padded_prompts

LEARNING_RATE = 1.41e-5
SAMPLES_LOGGED = 8


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PPOConfig, RunSettings):
    """Train a policy with PPO, against a classifier or a Python function."""

    command: ClassVar[str] = "ppo"

    reward: RewardSource
    """A classifier (hub name, folder or reward run), or file.py:function."""
    reward_label: str | None = None
    """The classifier's label whose logit is the score."""
    batch_size: int = 128
    """Rows a rollout, over all devices."""
    max_prompt_tokens: int = 128
    """Longer prompts are cut."""
    keep_prompt: KeepPrompt = "auto"
    """Which end of a long prompt stays. auto keeps the start of a column named text, and the end of any other."""
    shortest_limit: int | None = None
    """Give each row its own length limit, drawn evenly from this up to --max-new-tokens."""

    def __post_init__(self) -> None:
        PPOConfig.__post_init__(self)
        RunSettings.__post_init__(self)
        require_positive(self, "max_prompt_tokens")
        require_between(self, 1, self.max_new_tokens, "shortest_limit")


def train_ppo(settings: PPOSettings) -> list[Record]:
    """Runs or resumes PPO in `settings.out`, and returns the lines of its metrics.jsonl."""
    s = settings
    check_split(jax.device_count(), batch=s.batch_size, minibatch=s.minibatch_size, microbatch=s.microbatch_size)
    folder = RunFolder(settings)
    enable_compilation_cache()
    return run(settings, folder, _PPOJob(settings))


def kl_alarm(metrics: Metrics) -> str | None:
    """A warning if the sampled KL lies further below 0 than sampling noise and rounding explain."""
    kl, stderr = float(metrics["kl"]), float(metrics["kl_stderr"])
    if stderr == 0 or not kl < -(4 * stderr + 1e-3 * float(metrics["response_length"])):
        return None
    return (
        f"Warning: the sampled KL is {kl:.3f}, over four standard errors ({stderr:.3f}) below 0, while the exact KL "
        f"is {float(metrics['kl_exact']):.3f}. If this repeats, sampling and scoring disagree: try --dtype float32."
    )


class _PPOJob:
    headline: tuple[str, ...] = ("reward", "kl")

    def __init__(self, settings: PPOSettings) -> None:
        self._settings = s = settings
        self._model, self._params = load_policy(s.model, dtype=s.dtype, remat=s.remat)
        policy, tokenizer = self._model.network, self._model.tokenizer
        self._encoder = PromptEncoder(
            tokenizer, Renderer(tokenizer, s.chat_template), s.max_prompt_tokens, s.keep_prompt
        )
        self._tables = load_tables(s, self._encoder)
        self._widths = {name: int(table.column("length").max()) for name, table in self._tables.items()}
        check_fits(policy, s, max(self._widths.values()))
        self._reward = Reward(s.reward, s.reward_label, self._encoder.other_columns.values())

        self.steps = s.total_steps(len(self._tables["train"]))
        updates = s.ppo_epochs * s.batch_size // (s.minibatch_size or s.batch_size)
        rate = LEARNING_RATE if s.learning_rate is None else s.learning_rate
        self.schedule = make_schedule(s, rate, self.steps, updates)
        self._ppo = on_devices(make_ppo, policy, make_optimizer(s, self.schedule), s, debug=s.debug)
        self.digests = {"model": weights_digest(self._params), "data": self._tables["train"].digest}

    def fresh_state(self) -> PPOState:
        state, self._frozen = self._ppo.init(jax.random.key(self._settings.seed), self._params)
        del self._params
        return state

    def start(self, step: int) -> None:
        pass

    def step(self, state: PPOState, step: int) -> tuple[PPOState, Metrics, list[Record]]:
        rows = batch_rows(len(self._tables["train"]), self._settings.batch_size, self._settings.seed, step)
        rollout, scores, samples = self._play(state, "train", rows, step)
        state, metrics = self._ppo.train_step(state, self._frozen, rollout, scores)
        if warning := kl_alarm(metrics):
            say(warning)
        return state, {**metrics, "reward_truncated": np.int32(self._reward.truncated)}, samples[:SAMPLES_LOGGED]

    def evaluate(self, state: PPOState) -> Metrics:
        scores = []
        for i, (rows, real) in enumerate(single_pass(len(self._tables["eval"]), self._settings.batch_size)):
            # The batch's number stands in for the step, so that every evaluation draws the same random numbers.
            scores.append(self._play(state.replace(step=state.step * 0 + i), "eval", rows, i)[1][real])
        return {"reward": jnp.asarray(np.concatenate(scores).mean())}

    def export(self, state: PPOState, folder: Path) -> None:
        export_model(folder, self._model, state.params["model"], state.params["value_head"])

    def _play(
        self, state: PPOState, split: str, rows: np.ndarray, step: int
    ) -> tuple[Rollout, np.ndarray, list[Record]]:
        s, batch = self._settings, self._tables[split].take(rows)
        prompts = padded_prompts(batch["tokens"], self._widths[split])
        if s.shortest_limit is not None:
            random = np.random.default_rng([s.seed, step, 1])
            prompts = prompts.replace(limits=random.integers(s.shortest_limit, s.max_new_tokens + 1, len(rows)))
        rollout = self._ppo.rollout(state, self._frozen, prompts)
        texts = decode_rollout(self._model.tokenizer, rollout)
        scores = self._reward(*texts, self._encoder.unpack(batch["other_columns"]))
        samples = [
            {"prompt": prompt, "response": response, "reward": float(score)}
            for prompt, response, score in zip(*texts, scores, strict=True)
        ]
        return rollout, scores, samples
