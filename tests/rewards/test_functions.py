import asyncio
import json
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from rlhfjax.errors import UserError
from tests.rewards.batches import sampled, scored, values


@pytest.mark.parametrize("result", [[1, 0.0], (True, False), np.array([1, 0]), jnp.array([1.0, 0.0])])
def test_any_sequence_of_numbers_will_do(result):
    assert values(lambda prompts, responses: result) == [1, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "each of 2 rows, but returned 1"),
        (None, "returned None"),
        (1.0, "returned 1.0"),
        ([[1.0], [2.0, 3.0]], "one number for each"),
        ([1.0, float("nan")], "'nan', not a finite number, for the prompt 'b' and the response 'y'"),
        ([1e39, 1.0], "not a finite number"),
        (["1", "2"], "not a finite number"),
    ],
)
def test_anything_else_is_named(result, message):
    with pytest.raises(UserError, match=message):
        values(lambda prompts, responses: result)


def test_a_function_from_a_file_gets_the_columns_that_it_names(tmp_path):
    (tmp_path / "math.py").write_text(
        "import math\ndef same(p, r, best_answer):\n    return [math.e * (a == b) > 2 for a, b in zip(r, best_answer)]"
    )
    assert values(f"{tmp_path}/math.py:same", sampled(**{"Best Answer": ["x", "z"], "Source": [1, 2]})) == [1, 0]


@pytest.mark.parametrize(
    ("code", "source", "message"),
    [
        ("", "missing.py:f", "there is no file"),
        ("", "judge.py", "names no function"),
        ("", "judge.py:f", "has no function or class 'f'"),
        ("\nimport not_installed", "judge.py:f", "ModuleNotFoundError at .*judge.py, line 2"),
        ("def f(responses, prompts): pass", "judge.py:f", "prompts first and the responses second"),
        ("def f(texts, id): pass", "judge.py:f", "prompts first and the responses second"),
        ("def f(", "judge.py:f", "SyntaxError"),
        ("def f(prompts, responses, answer): pass", "judge.py:f", "'answer'. The other columns are: id"),
        ("def f(completions, solution, **kwargs): pass", "judge.py:f", "'solution'. The other columns are: id"),
        ("def f(solution_str, ground_truth): pass", "judge.py:f", "no column ground_truth or reward_model"),
        ("def f(prompts, responses):\n    return 1 / 0", "judge.py:f", "ZeroDivisionError at .*judge.py, line 2"),
        ("async def f(completions):\n    return 1 / 0", "judge.py:f", "ZeroDivisionError at .*judge.py, line 2"),
        ("async def f(completions):\n    raise SystemExit(3)", "judge.py:f", r"sys.exit\(3\) was called"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused(tmp_path, code, source, message):
    (tmp_path / "judge.py").write_text(code)
    with pytest.raises(UserError, match=message):
        values(f"{tmp_path}/{source}", sampled(id=[1, 2]))


def test_rewards_are_weighted_and_named_and_none_does_not_apply():
    def first(completions):
        return [1, None, None]

    def second(prompts, responses):
        return [10, 20, None]

    batch = sampled("xyz")
    assert values([first, second, first], batch, reward_weights=(2, 0.5, 1)) == [8, 10, None]
    assert list(scored([first, second, first], batch).figures) == ["reward/first", "reward/second", "reward/first_2"]
    assert values([first, second], batch, reward_weights=(1, 0)) == [1, None, None], "a watched reward gives no score"
    with pytest.raises(UserError, match="has 1 weights for 2 rewards"):
        values([first, second], reward_weights=(1,))


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_of_trls_gets_its_keywords(chat):
    seen = {}

    def judge(completions, answer, **kwargs):
        seen.update(kwargs, completions=completions, answer=answer)
        kwargs["log_metric"]("share", 0.5)
        kwargs["log_extra"]("parsed", ["p", "q"])
        return [0, 1]

    scores = scored(judge, sampled(chat=chat, answer=[4, 5], id=[6, 7]))
    assert seen["completions"][1] == ([{"role": "assistant", "content": "y"}] if chat else "y")
    assert seen["prompts"][1] == ([{"role": "user", "content": "b"}] if chat else "b")
    assert (seen["completion_ids"], seen["answer"], seen["id"]) == ([[120], [121]], [4, 5], [6, 7])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 10)
    assert scores.figures["reward/judge/share"].mean() == 0.5 and scores.notes == {"parsed": ["p", "q"]}


def swallowing(prompts, completions, **kwargs):
    def length(completion):
        try:
            return len(completion[-1].get("content"))
        except Exception:
            return 0

    return list(map(length, completions))


async def awaiting(prompts, completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, completions: [len(completion[0]["content"]) for completion in completions],
        lambda prompts, completions: [sum(len(m["content"]) for m in completion) for completion in completions],
        lambda prompts, completions, **kwargs: list(map(len, kwargs.get("completion_ids", ()))),
        lambda completion_ids, **kwargs: list(map(len, completion_ids)),
        partial(lambda prompts, completions, n, **kwargs: [len(kwargs["completion_ids"][i]) for i in range(n)], n=2),
        lambda prompts, completions: [len((c + c[:0] + list(c))[0]["content"]) for c in completions],
        lambda prompts, completions: [
            len((p + c)[-1].get("content")) for p, c in zip(prompts, completions, strict=True)
        ],
        swallowing,
        awaiting,
    ],
)
def test_completions_are_messages(function):
    assert values(function, sampled(["", "abc"], chat=True)) == [0, 3]


def test_the_name_of_the_second_parameter_alone_decides_between_messages_and_texts():
    calls = []

    def tests_only(prompts, completions, **kwargs):
        return ["tool_calls" in completion[0] for completion in completions]

    def ours(prompts, responses, **columns):
        calls.append(json.dumps([prompts, responses, columns]))
        return [response[0] == "x" for response in responses]

    turns = [[{"role": "assistant", "content": "", "tool_calls": []}], [{"role": "assistant", "content": "y"}]]
    batch = replace(sampled(chat=True, id=[1, 2]), episodes=turns)
    assert values(tests_only, batch) == values(ours, batch) == [1, 0]
    assert calls == ['[["a", "b"], ["x", "y"], {"id": [1, 2]}]']


def test_verls_function_gets_each_row_and_may_give_further_figures():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {
            "score": (solution_str == ground_truth) + extra_info["bonus"],
            "acc": data_source == "a",
            "pred": "text",
        }

    judges = [{"style": "rule", "ground_truth": "x"}] * 2
    batch = sampled(data_source=["a", "b"], reward_model=judges, extra_info=[{"bonus": 2}, {"bonus": 5}])
    figures = {name: x.tolist() for name, x in scored(compute_score, batch).figures.items()}
    assert figures == {"reward/compute_score": [3, 5], "reward/compute_score/acc": [1, 0]}


def test_async_functions_and_rows_all_run_at_once():
    barrier = asyncio.Barrier(64 + 2)

    async def of_batch(completions):
        await barrier.wait()
        return [1, 2]

    async def of_row(solution_str):
        await barrier.wait()
        return 1

    assert values([of_batch] * 64 + [of_row], reward_timeout=60) == [65, 129]


def test_special_tags_reach_a_function_on_request():
    batch = sampled(["4"], tagged=["<answer>4</answer>"])
    for keeps, length in ((False, 1), (True, 18)):
        assert values(lambda prompts, responses: [len(responses[0])], batch, keep_special_tokens=keeps) == [length]


def test_a_column_may_be_named_completions_or_hold_verls_json():
    assert values(lambda queries, responses, completions: completions, sampled(completions=[4, 5])) == [4, 5]
    batch = sampled(reward_model=['{"ground_truth": "x"}'] * 2)
    assert values(lambda solution_str, ground_truth: solution_str == ground_truth, batch) == [1, 0]


def test_a_metric_that_is_logged_for_each_row_is_their_mean():
    def logs(completions, log_metric):
        return [log_metric("length", len(completion)) or 0 for completion in completions]

    assert scored(logs, sampled(["a", "abc"])).figures["reward/logs/length"].tolist() == [2, 2]
