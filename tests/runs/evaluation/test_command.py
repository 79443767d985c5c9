"""`evaluate` with rewards, against the responses that the rewards were shown and against `generate_text`."""

import json

import datasets
import numpy as np
import pytest
from pytest import approx
from scipy import stats

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.errors import UserError
from rlhfjax.reports.comparison import comparison_table
from rlhfjax.runs.evaluation.results import Evaluated, check_paired
from tests.tiny import write_jsonl

PROMPTS = ["It", "It is the", "The film is", "A", "This one was"]
DATA = datasets.Dataset.from_dict({"prompt": PROMPTS, "number": range(5)})


def evaluate(model, **changes):
    options = {"data": DATA, "max_new_tokens": 5, "samples": 3, "batch_size": 16} | changes
    return training.evaluate(training.EvalSettings(model=model, **options))


def even(prompts, responses):
    return [float(len(text) % 2 == 0) for text in responses]


def length(prompts, responses, number):
    return [None if n == 0 else float(len(text)) for text, n in zip(responses, number, strict=True)]


@pytest.mark.slow
def test_figures_and_differences_are_those_of_the_responses(tiny_model, tiny_family, one_device):
    shown = []

    def seen(prompts, responses):
        shown.append(responses)
        return [0.0] * len(responses)

    models = [tiny_model, tiny_family("llama")]
    result = evaluate(models, reward=[even, length, seen], reward_weights=(2, 1, 0))
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert shown[0] == training.generate_text(
        training.GenerateSettings(model=tiny_model, max_new_tokens=5, temperature=0), PROMPTS
    )
    lengths = [np.array(list(map(len, texts))).reshape(5, 3) for texts in shown[1::2]]
    for found, own in zip(result["models"], lengths, strict=True):
        scored, passed = own[1:].mean(1), own % 2 == 0
        assert found["sampled"]["reward/length"] == approx({"mean": scored.mean(), "stderr": stats.sem(scored)})
        assert found["sampled"]["reward"]["mean"] == approx(2 * passed.mean() + own[1:].sum() / 15)
        assert found["sampled"]["pass@1/even"]["mean"] == approx(passed.mean())
        assert found["sampled"]["pass@3/even"]["mean"] == approx(passed.any(1).mean())
        assert not {"pass@1", "pass@1/length"} & found["sampled"].keys()
    assert [note.split()[0] for note in result["notes"]] == ["reward", "reward/length"]
    first, second = (own[1:].mean(1) for own in lengths)
    low, high = stats.ttest_rel(second, first).confidence_interval()
    expected = {"mean": (second - first).mean(), "low": low, "high": high}
    assert result["differences"][0]["sampled"]["reward/length"] == approx(expected)
    assert f"{expected['mean']:+.3f} [{low:+.3f}, {high:+.3f}]" in comparison_table(result)


@pytest.mark.slow
def test_a_response_depends_on_its_prompt_and_sample_number_alone(tiny_model):
    def responses(**changes):
        shown = []

        def seen(prompts, responses):
            shown.extend(responses)
            return [0.0] * len(responses)

        evaluate(tiny_model, reward=seen, **changes)
        return shown

    pmapped, sharded = responses(samples=3, batch_size=8), responses(samples=1, batch_size=4, mesh="fsdp=2,tensor=2")
    # Five greedy responses and three that fill their batch come first.
    assert sharded[:5] == pmapped[:5] and sharded[8:13] == pmapped[8:23:3]
    assert len(set(pmapped[8:23])) == 15


TWICE = """
class Twice:
    def reset(self):
        self.left = 2

    def step(self, reply):
        print("This is no JSON.")
        self.left -= 1
        return " is the" if self.left else None, len(reply)
"""


def test_the_command_prints_json_alone_and_counts_only_the_models_own_tokens(tiny_model, tmp_path, capsys, one_device):
    data = write_jsonl(tmp_path / "prompts.jsonl", DATA)
    (tmp_path / "twice.py").write_text(TWICE)
    flags = f"--model {tiny_model} --data {data} --environment {tmp_path}/twice.py:Twice --model {tiny_model} --json"
    assert main(["eval", *f"{flags} --max-turn-tokens 3 --max-new-tokens 16 --ignore-eos --samples 0".split()]) == 0
    result = json.loads(capsys.readouterr().out)
    greedy = result["models"][0]["greedy"]
    assert (greedy["response_length"], greedy["turns"]["mean"]) == ({"mean": 6, "stderr": 0}, 2)
    assert greedy["reward"]["mean"] > 0 and "sampled" not in result["models"][0]
    assert result["differences"][0]["greedy"]["reward/Twice"] == {"mean": 0, "low": 0, "high": 0}


def test_models_that_kept_different_rows_are_not_paired():
    with pytest.raises(UserError, match=r"one and other cannot be paired.*2 differ, and the first is row 2"):
        check_paired([Evaluated("one", np.array([0, 1, 3]), {})], "other", np.array([0, 2, 3]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "found no completions or pairs. To sample responses and score them, give a --reward"),
        ({"data": datasets.Dataset.from_dict({"chosen": ["a b"], "rejected": ["a c"]})}, "Name one with --reference"),
        ({"data": datasets.Dataset.from_dict({"text": ["a b"]}), "max_length": 65}, "passes the model's 64 positions"),
        ({"reward": even, "temperature": 0}, "give --samples 0"),
        ({"reward": even, "reference": "other"}, "--reference and --max-length are for data that holds"),
    ],
)
def test_mistakes_are_named(tiny_model, changes, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny_model, **changes)


def test_pass_at_k_by_a_threshold_on_the_sum_and_on_a_part(tiny_model, one_device):
    table = np.array([[0.7, 0.1, 0.2], [0.0, 0.69, 0.5], [0.9, 0.7, 1.0], [0.3, 0.3, 0.3], [0.8, 0.0, 0.7]])

    def credit(prompts, responses, number):
        return [table[n, row % 3] for row, n in enumerate(number)]

    def bonus(solution_str):
        return {"score": 0.5, "share": 0.25}

    result = evaluate(
        tiny_model, reward=[credit, bonus], pass_threshold=(1.35, "credit=0.7", "credits=1", "bonus/share=0.25")
    )
    found = {name: x["mean"] for name, x in result["models"][0]["sampled"].items() if name.startswith("pass")}
    expected = {"pass@1/credit": 6 / 15, "pass@2/credit": (2 / 3 + 1 + 1) / 5, "pass@3/credit": 3 / 5}
    expected |= {f"pass@{k}/bonus/share": 1 for k in (1, 2, 3)}
    assert found == approx(expected | {"pass@1": 2 / 15, "pass@2": 1 / 5, "pass@3": 1 / 5})
    assert "there is no reward/credits, only reward, reward/credit, reward/bonus" in result["notes"][0]
    with pytest.raises(UserError, match="a score or NAME=SCORE, not 'credit=most'"):
        evaluate(tiny_model, reward=credit, pass_threshold="credit=most")
