from dataclasses import replace

import math_verify.grader
import math_verify.parser
import numpy as np
import pytest
from math_verify.errors import TimeoutException

from rlhfjax.errors import UserError
from rlhfjax.rewards.responses import Texts
from tests.rewards.batches import sampled, scored, values


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
        ("She has 3 + 15 = 18 eggs. The answer is 18.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("The answer is 1000", "So 10 * 100.\n#### 1,000", 1),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        (r"$\pi / 2$", r"\frac{\pi}{2}", 1),
        ("<think>Perhaps 18.</think> It is 17.", 18, 0),
        ("<think>Perhaps 18", 18.0, 0),
        ("It is 18", "18", 1),
        ("**18**", "18", 1),
        (r"\boxed{18}", r"\$18", 1),
        (r"\boxed{18}", ["18"], 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{1}", "xyz + 1", 0),
        ("So \\boxed{5}.\n#### Check\n2 + 4 = 6", "5", 1),
        ("#### 5", '{"ground_truth": "5"}', 1),
        ("No idea.", "7", 0),
        ("7", "see the proof above", None),
        ("7", None, None),
    ],
)
def test_maths(response, answer, score):
    assert values("math", sampled([response], answer=[answer])) == [score]


def test_an_exact_match_reads_tags_and_verls_column():
    tagged = ["<think>Cusco?</think> Lima\n", "Well, <answer>Lima</answer>.", "lima", "Lima, or Cusco"]
    batch = sampled([""] * 4, tagged=tagged, reward_model=[{"ground_truth": "Lima"}] * 4, other=["lima"] * 4)
    assert values("exact-match", batch) == [1, 1, 0, 0]
    assert values("exact-match:other", batch) == [0, 0, 1, 0]


def test_a_response_is_inside_the_tag_that_its_prompt_ends_with():
    tagged = Texts(["Q<think>\n", "Q<think>\n", "Q<answer>"], ["Lima", "Hm.</think>Lima", "Lima</answer>"])
    assert values("exact-match", replace(sampled([""] * 3, answer=["Lima"] * 3), tagged=tagged)) == [0, 1, 1]


def test_a_pattern():
    assert values("pattern:^<a>.+</a>$", sampled(["<a>1\n2</a>", "<a>1</a> more"])) == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [("math", "no column of reference answers.*: id"), ("pattern:(", "not a regular"), ("pattern", "needs a regular")],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(UserError, match=message):
        values(source, sampled(id=[1, 2]))


def test_any_of_several_references_is_accepted():
    assert values("exact-match", sampled(["b", "c", "a"], answer=[["a", "b"], ["a", "b"], []])) == [1, 0, None]


@pytest.mark.parametrize("reward", ["math", "exact-match"])
def test_the_final_answers_column_is_read_and_not_the_worked_solution(reward):
    worked = ["Of $9$ eggs one breaks, so eight are left. To check: $8+1=9$."] * 2
    assert values(reward, sampled(["8", "9"], solution=worked, final_answer=[["8"]] * 2)) == [1, 0]
    assert values(reward, sampled(["8", "9"], solution=["8", "8"])) == [1, 0]


@pytest.mark.parametrize("columns", [("answer", "Final Answer"), ("solution", "output"), ("solution", "my_answer")])
def test_two_columns_that_could_hold_the_answer_are_refused(columns):
    batch = sampled(["1"], **{name: ["1"] for name in columns})
    with pytest.raises(UserError, match=f"could be in the column {columns[0]!r} or {columns[1]!r}"):
        values("math", batch)
    assert values(f"math:{columns[1]}", batch) == [1]


@pytest.mark.parametrize("error", [TimeoutException, RecursionError])
@pytest.mark.parametrize(
    ("module", "name"), [(math_verify.grader, "sympy_expr_eq"), (math_verify.parser, "extract_target_from_pred")]
)
def test_an_answer_that_math_verify_gives_out_on_has_no_score(monkeypatch, module, name, error):
    real = getattr(module, name)

    def gives_out(*arguments, **keywords):
        if "77" in str(arguments[:2]).partition("re.compile")[0]:
            raise error
        return real(*arguments, **keywords)

    monkeypatch.setattr(module, name, gives_out)
    scores = scored(["math", "pattern:."], sampled(["5", "6", "77"], answer=["5"] * 3))
    np.testing.assert_array_equal(scores.values, [2, 1, np.nan])
    assert list(scores.failures) == [2] and "math-verify" in scores.failures[2]
