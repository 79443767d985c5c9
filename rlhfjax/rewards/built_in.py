"""The usual rewards: a maths answer, an exact match, a format, and Reasoning Gym's own scores."""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rlhfjax.data.reading.columns import plain_name
from rlhfjax.data.reading.reasoning_gym import TASK_COLUMN, gym_task, require_gym
from rlhfjax.data.reading.tools import from_json
from rlhfjax.errors import UserError, require
from rlhfjax.rewards.responses import Sampled, Scores

FINAL_COLUMNS = (
    *("answer", "answers", "final_answer", "final_answers", "expected_answer", "correct_answer", "gold_answer"),
    *("reference_answer", "short_answer", "ground_truth", "reward_model", "target"),
)
WORKED_COLUMNS = ("solution", "completion", "response", "output")
"""They may hold the working too, so they are read only where no column may hold the final answer alone."""
MATH_SECONDS = 5
NAMES = ("math", "exact-match", "pattern", "reasoning-gym")
_HEADING = re.compile(r"^#{4,}(?=.*[^\W\d]{2}.*\n\s*\S)", re.MULTILINE)  # Markdown's: words, with text below
_BOLD = re.compile(r"(?<![\w)])\*\*(.+?)\*\*")
_DELIMITED = re.compile(r"(?<!\\)\$|\\[(\[]|\\boxed")
_WORD = re.compile(r"(?<![\\\w{+*/])(?:[^\W\d]{3,}\b(?![*/^]| ?\+)|(?i:it|is|so|we|of|to)\b)")


class UndecidedError(Exception):
    """The checker gave out, so the answer is not known to be right or wrong."""


def is_built_in(source: object) -> bool:
    """A folder of the same name is a classifier."""
    if not isinstance(source, str) or source.partition(":")[0] not in NAMES:
        return False
    return ":" in source or not Path(source).is_dir()


def tagged_answer(text: str) -> str:
    """What follows any reasoning; and of that, what the last answer tags hold, if it has any."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    tagged = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    return (tagged[-1] if tagged else text).strip()


def final_answer(text: str) -> str:
    """The tagged answer, or of that what follows GSM8K's ####."""
    return _HEADING.sub("", tagged_answer(text)).rpartition("####")[2].strip()


def _with_opening(prompt: str, response: str) -> str:
    """A template or a prefill may open a tag, which the response is then inside."""
    prompt = prompt.rstrip()
    if prompt.endswith("<think>"):
        return "<think>" + response
    is_in_answer = prompt.endswith("<answer>") and "<answer>" not in response and "</answer>" in response
    return "<answer>" + response if is_in_answer else response


def exact_match(response: str, answer: str) -> float:
    return float(final_answer(response) == final_answer(answer))


def math_match(response: str, answer: str) -> float | None:
    """None if the reference answer holds no mathematics."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # math-verify limits its time with an alarm, which only the main thread can set.
    seconds = MATH_SECONDS if threading.current_thread() is threading.main_thread() else None

    def parsed(text: str) -> list[Any]:
        text = _BOLD.sub(r"\1", final_answer(text))
        # It finds LaTeX only between delimiters, and data sets leave them out of a bare answer.
        is_bare = not (_DELIMITED.search(text) or _WORD.search(text))
        return parse(f"${text}$" if is_bare else text, parsing_timeout=seconds, raise_on_error=True)

    # Left to itself, math-verify calls an answer wrong when it crashes or runs out of time.
    errors: list[BaseException] = []
    try:
        if not (expected := parsed(answer)):
            return None
        readings = list(product(expected, parsed(response)))
    except (Exception, TimeoutException) as error:
        errors, readings = [error], []
    for reading in readings:
        try:
            if verify(*reading, timeout_seconds=seconds, raise_on_error=True):
                return 1.0
        except (Exception, TimeoutException) as error:
            errors.append(error)
    if errors:
        what = f"took over {seconds} s" if isinstance(errors[0], TimeoutException) else f"raised {errors[0]!r:.100}"
        raise UndecidedError(f"math-verify {what} on the answer {final_answer(response)[-60:]!r}")
    return 0.0


def gym_score(response: str, problem: dict[str, Any]) -> float:
    """As the problem's own task scores it, which may be with partial credit."""
    metadata = from_json(problem["metadata"])
    task = problem.get(TASK_COLUMN) or (isinstance(metadata, dict) and metadata.get("source_dataset"))
    require(task, "--reward reasoning-gym: a row's metadata must name its task, as source_dataset.")
    scorer, answer = gym_task(task), tagged_answer(response)
    try:
        return float(scorer.score_answer(answer, problem | {"metadata": metadata}))
    except Exception as error:
        raise UndecidedError(f"Reasoning Gym raised {error!r:.100} on the answer {answer[-60:]!r}") from error


@dataclass(frozen=True)
class BuiltInReward:
    name: str
    score: Callable[[str, Any], float | None]
    """(response, reference answer) -> score."""
    column: str | None = None

    @property
    def can_fail(self) -> bool:
        return self.score in (math_match, gym_score)

    def _accepted(self, batch: Sampled) -> Iterable[list[Any]]:
        """The reference answers of each row."""
        if self.score is gym_score:
            names = list(map(plain_name, batch.columns))
            return ([dict(zip(names, row, strict=True))] for row in zip(*batch.columns.values(), strict=True))
        return map(_answer_texts, batch.columns[self.column]) if self.column else [[""]] * len(batch)

    def __call__(self, batch: Sampled) -> Scores:
        answers = self._accepted(batch)
        responses = map(_with_opening, *batch.tagged) if self.column else batch.tagged.responses
        scores = Scores(np.full(len(batch), np.nan))
        for row, (response, accepted) in enumerate(zip(responses, answers, strict=True)):
            for answer in accepted:
                try:
                    score = self.score(response, answer)
                except UndecidedError as error:
                    scores.failures[row] = str(error)
                else:
                    scores.values[row] = np.fmax(scores.values[row], np.nan if score is None else score)
            if scores.values[row] == 1:
                scores.failures.pop(row, None)
        scores.values[list(scores.failures)] = np.nan
        return scores


def built_in_reward(source: str, columns: Iterable[str]) -> BuiltInReward:
    """`source` is reasoning-gym, pattern:REGEX, or math or exact-match with an optional :COLUMN."""
    name, _, argument = source.partition(":")
    if name == "reasoning-gym":
        require_gym("--reward reasoning-gym")
        present = {plain_name(column): column for column in columns}
        require(
            not argument and {"answer", "metadata"} <= present.keys(),
            "--reward reasoning-gym takes no task's name, and needs the columns answer and metadata, as "
            "--data reasoning-gym:NAME has them.",
        )
        return BuiltInReward(name, gym_score, present["answer"])
    if name == "pattern":
        require(argument, "--reward pattern needs a regular expression, as in pattern:'<answer>.+</answer>'.")
        try:
            pattern = re.compile(argument, re.DOTALL)
        except re.error as error:
            raise UserError(f"--reward {source} is not a regular expression: {error}.") from error
        return BuiltInReward(name, lambda response, _: float(bool(pattern.search(response))))

    require(
        name != "math" or find_spec("math_verify"),
        '--reward math needs math-verify. Install rlhfjax with its "math" extra.',
    )
    return BuiltInReward(name, math_match if name == "math" else exact_match, _answer_column(source, columns))


def _answer_column(source: str, columns: Iterable[str]) -> str:
    name, _, given = source.partition(":")
    present = {plain_name(column): column for column in columns}
    found = [x for x in present if x in ([plain_name(given)] if given else FINAL_COLUMNS)]
    if not (found or given) and (worked := [x for x in present if x in WORKED_COLUMNS]):
        found = worked + [x for x in present if {"answer", "answers"} & {*x.split("_")}]
    require(
        found,
        f"--reward {source} found no column of reference answers. Name one, as in {name}:COLUMN. "
        f"The other columns are: {', '.join(present.values()) or 'none'}.",
    )
    require(
        len(found) == 1,
        f"--reward {source}: the final answer could be in the column {' or '.join(repr(present[x]) for x in found)}. "
        f"Name one, as in {name}:COLUMN.",
    )
    return present[found[0]]


def _answer_texts(cell: Any) -> list[str]:
    """A list holds several accepted answers."""
    if isinstance(judge := from_json(cell), dict) and "ground_truth" in judge:  # as verl has it
        cell = judge["ground_truth"]
    answers = [x for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
    require(
        all(isinstance(x, str | int | float) for x in answers),
        f"A reference answer must be text or a number, not {repr(cell)[:60]}. Write a reward function for this data.",
    )
    texts = (np.format_float_positional(x, trim="-") if isinstance(x, float) else str(x) for x in answers)
    return [text for text in texts if text.strip()]
