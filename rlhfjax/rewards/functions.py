"""A user's function as a reward whose results can be trusted."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

import numpy as np

from rlhfjax.errors import UserError, error_and_place
from rlhfjax.rewards.conventions import convention_of
from rlhfjax.rewards.responses import Sampled, Scores
from rlhfjax.user_code import code_digest, event_loop
from rlhfjax.user_code.credentials import quoted, redacted, safe_cause

OF_SIGNALS = ("signal only works in main thread", "signal.alarm")
NO_SIGNALS = (
    "With --max-staleness a reward runs on a thread, which cannot set an alarm. Turn its time limit off, and give "
    "--reward-timeout; or use --reward math."
)


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str, columns: list[str], keeps_tags: bool = False) -> None:
        self.function, self.name, self.keeps_tags = function, name, keeps_tags
        self.convention = convention_of(function, name, columns)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.digest = code_digest(function)

    def __call__(self, batch: Sampled) -> Scores:
        return RewardCall(self, batch).result()


class RewardCall:
    """On one batch. `start` sets an async function going, and `result` waits for it, or runs one that is not async."""

    def __init__(self, reward: FunctionReward, batch: Sampled) -> None:
        self.name, self._reward, self._batch = reward.name, reward, batch
        self._scores = Scores(np.empty(0))
        self._awaited: list[tuple[Any, Future[Any]]] = []
        self._results: list[Any] = []

    @property
    def waiting_frame(self) -> FrameType | None:
        """Of the first coroutine that has not returned."""
        return next((getattr(call, "cr_frame", None) for call, future in self._awaited if not future.done()), None)

    def start(self) -> None:
        texts = self._batch.tagged if self._reward.keeps_tags else self._batch.texts
        for call in self._reward.convention.calls(self._batch, texts, self._scores):
            result = call()
            if inspect.iscoroutine(result):
                self._awaited.append((result, future := event_loop.start(result)))
                result = future
            self._results.append(result)

    def result(self) -> Scores:
        try:
            if not self._results:
                self.start()
            results = [x.result() if isinstance(x, Future) else x for x in self._results]
        except (Exception, SystemExit) as error:
            remedy = NO_SIGNALS if any(words in str(error) for words in OF_SIGNALS) else "Mend it and run again."
            message = f"The reward {self.name} raised {redacted(error_and_place(error))}. {remedy}"
            raise UserError(message) from safe_cause(error)
        self._scores.values = self._checked(self._reward.convention.values(results, self._scores), self._batch)
        return self._scores

    def cancel(self) -> None:
        for _, future in self._awaited:
            future.cancel()

    def _checked(self, result: Any, batch: Sampled) -> np.ndarray:
        try:
            scores = np.asarray(result)
        except (TypeError, ValueError):
            scores = np.asarray(None)
        if scores.shape != (len(batch),):
            raise UserError(
                f"The reward {self.name} must return one number for each of {len(batch)} rows, but returned "
                + (f"{len(scores)}." if scores.ndim == 1 else f"{quoted(result)}.")
            )
        for score, prompt, response in zip(result, *batch.texts, strict=True):
            if score is not None and not _is_finite(score):
                raise UserError(
                    f"The reward {self.name} gave {quoted(str(score))}, not a finite number, for the prompt "
                    f"{prompt[-60:]!r} and the response {response[:60]!r}. Mend it and run again."
                )
        return scores.astype(np.float32)


def _is_finite(score: Any) -> bool:
    try:
        return not isinstance(score, str | bytes) and abs(float(score)) <= float(np.finfo(np.float32).max)
    except (TypeError, ValueError, OverflowError):
        return False
