"""The three ways in which a reward function is called: ours, TRL's and verl's. Its parameters tell which it is."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.tools import from_json
from rlhfjax.errors import UserError, require
from rlhfjax.rewards.responses import Sampled, Scores, Texts
from rlhfjax.user_code.credentials import redacted

Call = Callable[[], Any]
RESPONSE_NAMES = {"response", "responses", "completion", "completions"}
TRL_EXTRAS = {"completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}


class Convention(ABC):
    reads_environments = False

    @abstractmethod
    def calls(self, batch: Sampled, texts: Texts, scores: Scores) -> list[Call]:
        """They may add figures and notes to `scores`."""

    def values(self, results: list[Any], scores: Scores) -> Any:
        """From the calls' results to what should be one number per row."""
        return results[0]


def convention_of(function: Callable[..., Any], name: str, columns: list[str]) -> Convention:
    signature = _Signature(function, name, columns)
    if "solution_str" in signature.names:
        return VerlConvention(signature)
    return TRLConvention(signature) if signature.is_trls else OwnConvention(signature)


class _Signature:
    def __init__(self, function: Callable[..., Any], name: str, columns: list[str]) -> None:
        self.function, self.name, self.columns = function, name, columns
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self.names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
        self.positional = [p.name for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self.takes_all = len(self.names) < len(parameters)

    @property
    def is_trls(self) -> bool:
        """Whether it names one of TRL's keywords, or leaves the completions to its `**`."""
        if self.positional[1:2] in (["responses"], ["response"]):
            return False
        leaves_them = self.takes_all and self.names in ([], ["prompts"])
        return leaves_them or bool({"completions", *TRL_EXTRAS} & {*self.names})

    @property
    def plain_columns(self) -> set[str]:
        return {*map(plain_name, self.columns)}

    def keywords(self, taken: list[str]) -> dict[str, str]:
        """The keyword for each column that the function takes: those that it names, or all with `**`."""
        named = {plain_name(name): name for name in self.names if name not in taken}
        return {
            column: named.get(plain_name(column), column)
            for column in self.columns
            if plain_name(column) in named or (self.takes_all and column not in taken)
        }

    def wanted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_all or name in self.names}

    def check(self, form: str, *arguments: Any, **keywords: Any) -> None:
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(
                f"The reward {self.name} cannot be called as {form}: {error}. "
                f"The other columns are: {', '.join(self.columns) or 'none'}."
            ) from None


def _column_keywords(keywords: dict[str, str], batch: Sampled) -> dict[str, list[Any]]:
    return {word: list(batch.columns.get(column, [None] * len(batch))) for column, word in keywords.items()}


class OwnConvention(Convention):
    """function(prompts, responses, **other_columns), on lists of texts."""

    def __init__(self, signature: _Signature) -> None:
        texts, form = signature.names[:2], "function(prompts, responses, **other_columns)"
        require(
            not set(texts[:1]) & RESPONSE_NAMES and not {*texts[1:]} & (signature.plain_columns - RESPONSE_NAMES),
            f"The reward {signature.name} starts with ({', '.join(texts)}), but is called with the prompts first and "
            f"the responses second. Write it as {form}.",
        )
        self._function, self._keywords = signature.function, signature.keywords(texts)
        signature.check(form, [], [], **dict.fromkeys(self._keywords.values()))

    def calls(self, batch: Sampled, texts: Texts, scores: Scores) -> list[Call]:
        return [partial(self._function, *map(list, texts), **_column_keywords(self._keywords, batch))]


class TRLConvention(Convention):
    """All by keyword. The prompts and completions of conversations are lists of messages."""

    def __init__(self, signature: _Signature) -> None:
        own = ["prompts", "completions", *TRL_EXTRAS]
        self._signature, self._keywords = signature, signature.keywords(own)
        given = signature.wanted(dict.fromkeys(own)) | dict.fromkeys(self._keywords.values())
        self.reads_environments = "environments" in given
        signature.check("TRL calls it, with prompts, completions and the other columns by keyword", **given)

    def calls(self, batch: Sampled, texts: Texts, scores: Scores) -> list[Call]:
        logged: dict[str, list[float]] = {}

        def log_metric(name: str, value: float) -> None:
            logged.setdefault(name, []).append(float(value))
            scores.figures[redacted(str(name))] = np.full(len(batch), np.mean(logged[name]))

        def log_extra(column: str, values: list[Any]) -> None:
            scores.notes[redacted(str(column))] = [redacted(str(value)) for value in values]

        prompts, completions = copy.deepcopy(batch.prompts_and_replies(texts))
        offered = {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(ids) for ids in batch.response_ids],
            "trainer_state": SimpleNamespace(global_step=batch.step, max_steps=batch.total_steps),
            "log_metric": log_metric,
            "log_extra": log_extra,
        } | ({"environments": batch.environments} if batch.environments else {})
        keywords = _column_keywords(self._keywords, batch) | self._signature.wanted(offered)
        return [partial(self._signature.function, **keywords)]


class VerlConvention(Convention):
    """compute_score(data_source, solution_str, ground_truth, extra_info), once per row."""

    def __init__(self, signature: _Signature) -> None:
        self._signature = signature
        require(
            "ground_truth" not in signature.names or signature.plain_columns & {"reward_model", "ground_truth"},
            f"The reward {signature.name} takes a ground_truth, but the data has no column ground_truth or "
            f"reward_model. The other columns are: {', '.join(signature.columns) or 'none'}.",
        )
        signature.check("verl calls compute_score", **self._arguments("", {}))

    def calls(self, batch: Sampled, texts: Texts, scores: Scores) -> list[Call]:
        rows = ({plain_name(name): cells[i] for name, cells in batch.columns.items()} for i in range(len(batch)))
        return [partial(self._signature.function, **x) for x in map(self._arguments, texts.responses, rows)]

    def values(self, results: list[Any], scores: Scores) -> Any:
        """A result is a number, or a dictionary with a "score" and other figures."""
        for row, result in enumerate(results):
            for key, value in result.items() if isinstance(result, Mapping) else ():
                if key != "score" and isinstance(value, int | float | np.number | np.bool_):
                    scores.figures.setdefault(str(key), np.full(len(results), np.nan))[row] = value
        return [result.get("score", result) if isinstance(result, Mapping) else result for result in results]

    def _arguments(self, response: str, row: dict[str, Any]) -> dict[str, Any]:
        judge = from_json(row.get("reward_model"))  # a CSV holds it as JSON
        offered = {
            "data_source": row.get("data_source"),
            "solution_str": response,
            "ground_truth": judge.get("ground_truth") if isinstance(judge, Mapping) else row.get("ground_truth"),
            "extra_info": row.get("extra_info") or {},
        }
        return self._signature.wanted(offered)
