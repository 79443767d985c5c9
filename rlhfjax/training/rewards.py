"""From `--reward` to a function of text whose results can be trusted."""

import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from rlhfjax.data.columns import plain_name
from rlhfjax.errors import UserError, first_line, require
from rlhfjax.training.classifier_reward import ClassifierReward
from rlhfjax.training.run_folder import REWARD_CODE

RewardSource = str | Path | Callable[..., Any]
RESPONSE_NAMES = {"response", "responses", "completion", "completions"}


def is_function(source: RewardSource) -> bool:
    return callable(source) or ".py:" in str(source) or str(source).endswith(".py")


class Reward:
    """Calls `function(prompts, responses, **other_columns)`, and insists on one finite number a row."""

    def __init__(
        self,
        source: RewardSource,
        label: str | None,
        columns: Iterable[str],
        mesh: Mesh | None = None,
        separator: str = "",
    ) -> None:
        """A classifier gets `separator` between prompt and response."""
        self._separator = "" if is_function(source) else separator
        self._name = getattr(source, "__name__", type(source).__name__) if callable(source) else str(source)
        if callable(source) or is_function(source):
            require(label is None, "--reward-label is for classifiers, and this reward is a function.")
            self._function = source if callable(source) else _import_function(self._name)
        else:
            self._function = ClassifierReward(source, label, mesh=mesh)
        self._keywords = self._match_columns(list(columns))

    @property
    def truncated(self) -> int:
        return self._function.truncated if isinstance(self._function, ClassifierReward) else 0

    @property
    def digests(self) -> dict[str, str]:
        """Other weights make a different run. Other code earns only a note, since a reward may need mending."""
        if isinstance(self._function, ClassifierReward):
            return {"reward": self._function.digest}
        try:
            return {REWARD_CODE: f"{zlib.crc32(inspect.getsource(self._function).encode()):08x}"}
        except (OSError, TypeError):
            return {}

    def _match_columns(self, columns: list[str]) -> dict[str, str]:
        """The keyword for each column that the function takes: those that it names, or all with `**`."""
        signature = inspect.signature(self._function)
        parameters = list(signature.parameters.values())
        texts = [p.name for p in parameters[:2] if p.kind is not p.VAR_KEYWORD]
        require(
            not set(texts[:1]) & RESPONSE_NAMES and not {*texts[1:]} & ({*map(plain_name, columns)} - RESPONSE_NAMES),
            f"The reward {self._name} starts with ({', '.join(texts)}), but is called with the prompts first and the "
            "responses second. Write it as function(prompts, responses, **other_columns).",
        )
        named = {plain_name(p.name): p.name for p in parameters[2:] if p.kind is not p.VAR_KEYWORD}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        keywords = {
            column: named.get(plain_name(column), column)
            for column in columns
            if plain_name(column) in named or (takes_all and column not in texts)
        }
        try:
            signature.bind([], [], **dict.fromkeys(keywords.values()))
        except TypeError as error:
            raise UserError(
                f"The reward {self._name} cannot be called as function(prompts, responses, **other_columns): {error}. "
                f"The other columns are: {', '.join(columns) or 'none'}."
            ) from None
        return keywords

    def __call__(self, prompts: list[str], responses: list[str], columns: dict[str, list[Any]]) -> np.ndarray:
        keywords = {word: columns.get(column, [None] * len(prompts)) for column, word in self._keywords.items()}
        try:
            result = self._function([prompt + self._separator for prompt in prompts], list(responses), **keywords)
        except (Exception, SystemExit) as error:
            raise UserError(f"The reward {self._name} raised {_cause(error)}. Mend it and run again.") from error
        try:
            scores = np.asarray(result)
        except (TypeError, ValueError):
            scores = np.asarray(None)
        require(
            scores.shape == (len(prompts),),
            f"The reward {self._name} must return one number for each of {len(prompts)} rows, but returned "
            + (f"{len(scores)}." if scores.ndim == 1 else f"{repr(result)[:60]}."),
        )
        for index, score in enumerate(result):
            require(
                _is_finite(score),
                f"The reward {self._name} gave {str(score)[:40]!r}, not a finite number, for the prompt "
                f"{prompts[index][-60:]!r} and the response {responses[index][:60]!r}. Mend it and run again.",
            )
        return scores.astype(np.float32)


def _is_finite(score: Any) -> bool:
    try:
        return not isinstance(score, str | bytes) and abs(float(score)) <= float(np.finfo(np.float32).max)
    except (TypeError, ValueError, OverflowError):
        return False


def _cause(error: BaseException) -> str:
    """The error and the user's line that led to it, in place of a traceback."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<frozen")]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {first_line(error)}"


def _import_function(source: str) -> Callable[..., Any]:
    require(not source.endswith(".py"), f"--reward {source} names no function. Write {source}:function.")
    file, _, name = source.rpartition(":")
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(f"rlhfjax_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--reward: there is no file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"--reward: importing {file} raised {_cause(error)}") from error
    require(callable(getattr(module, name, None)), f"--reward: {file} has no function {name!r}.")
    return getattr(module, name)
