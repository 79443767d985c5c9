"""Reasoning Gym's problems, NeMo Gym's rows, and the mixtures of recipe files."""

import json

import datasets
import pytest
import reasoning_gym
import yaml

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.shapes import Shape
from rlhfjax.data.reading.sources import EVAL_SPLITS, TRAIN_SPLITS, records
from rlhfjax.errors import UserError
from tests.rewards.batches import sampled, scored, values
from tests.tiny import write_jsonl


def rows_of(source, splits=TRAIN_SPLITS):
    return [row for _, row in records(source, DataOptions(), splits)]


def examples(source):
    found = list(records(source, DataOptions()))
    return list(map(Shape.of(found[0], "prompts", DataOptions()).read, found))


def batch_of(responses, rows):
    return sampled(responses, **{name: [row[name] for row in rows] for name in rows[0] if name != "question"})


def test_reasoning_gyms_problems_with_their_options_and_a_test_split_of_other_seeds():
    source = "reasoning-gym:basic_arithmetic,size=6,min_digits=3,operators=('+', '-'),allow_parentheses=false"
    options = {"size": 6, "min_digits": 3, "operators": ("+", "-"), "allow_parentheses": False}
    theirs = [x["question"] for x in reasoning_gym.create_dataset("basic_arithmetic", seed=0, **options)]
    assert [example.prompt for example in examples(source)] == theirs
    held_out = rows_of(source, EVAL_SPLITS)
    assert held_out == rows_of(f"{source}:test")
    assert len(held_out) == 6 and not {row["question"] for row in held_out} & {*theirs}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("reasoning-gym:chain_sums", "Did you mean chain_sum"),
        ("reasoning-gym:chain_sum,terms=3", "no option 'terms', only min_terms"),
        ("reasoning-gym:chain_sum,min_terms=0", "cannot be made: min_terms must be positive"),
    ],
)
def test_a_task_that_cannot_be_made_says_why(source, message):
    with pytest.raises(UserError, match=message):
        rows_of(source)


@pytest.mark.parametrize("task", ["leg_counting", "countdown", "word_sorting"])
def test_the_reward_is_the_tasks_own_score_of_the_tagged_answer(task):
    rows, theirs = rows_of(f"reasoning-gym:{task},size=3"), reasoning_gym.create_dataset(task, seed=0, size=3)
    answers = [rows[0]["answer"], f"About {rows[1]['answer']}", "none"]
    responses = [f"<think>{rows[0]['answer']}?</think> So: <answer>\n{x}</answer>" for x in answers]
    expected = [theirs.score_answer(answer, theirs[i]) for i, answer in enumerate(answers)]
    assert expected[0] == 1 > expected[2]
    assert values("reasoning-gym", batch_of(responses, rows)) == pytest.approx(expected)
    saved = [{"answer": x["answer"], "metadata": json.dumps(x["metadata"])} for x in theirs]
    assert values("reasoning-gym", batch_of(answers, saved)) == pytest.approx(expected)


def test_a_scorer_that_raises_gives_no_score_and_data_of_another_kind_is_refused():
    broken = scored(
        "reasoning-gym", batch_of(["3"], [{"answer": None, "metadata": {"source_dataset": "leg_counting"}}])
    )
    assert "Reasoning Gym raised TypeError" in broken.failures[0]
    with pytest.raises(UserError, match="needs the columns answer and metadata"):
        values("reasoning-gym", sampled(answer=["1", "2"]))


@pytest.mark.parametrize("form", ["jsonl", "arrow", "text"])
def test_nemo_gyms_rows_give_their_messages_tools_and_answers(form, tmp_path):
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    asked = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    requests = [{"input": asked, "tools": [{"type": "function"} | tool]}, {"input": asked[1:], "temperature": 0.5}]
    requests += [] if form == "arrow" else [{"input": "Why?", "instructions": "Be kind."}]
    rows = [
        {"responses_create_params": json.dumps(x) if form == "text" else x, "question": "?", "expected_answer": "So."}
        for x in requests
    ]
    found = examples(datasets.Dataset.from_list(rows) if form == "arrow" else write_jsonl(tmp_path / "x.jsonl", rows))
    expected = [asked, asked[1:], [{"role": "system", "content": "Be kind."}, asked[1]]]
    assert [x.prompt for x in found] == expected[: len(rows)]
    assert [x.template_options for x in found[:2]] == [{"tools": [{"type": "function", "function": tool}]}, {}]
    assert found[0].other_columns == {"question": "?", "expected_answer": "So."}
    assert found[1].notes == {"with the unused request key 'temperature'"}


def test_a_request_with_no_input_is_refused():
    with pytest.raises(UserError, match="row 1: 'responses_create_params' holds no messages"):
        examples([{"responses_create_params": {"input": []}}])


def test_the_mixtures_of_open_r1_and_the_handbook(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in "ab":
        (tmp_path / name).mkdir()
        for split, count in (("train", 10), ("test", 2)):
            write_jsonl(
                tmp_path / name / f"{split}.jsonl", [{"text": f"{name} {split} {i}", "n": i} for i in range(count)]
            )

    def splits(**options):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(options))
        return [[row["text"] for row in rows_of(tmp_path / "recipe.yaml", x)] for x in (TRAIN_SPLITS, EVAL_SPLITS)]

    parts = [{"id": str(tmp_path / name), "columns": ["text"], "weight": x} for name, x in (("a", 1.0), ("b", 0.5))]
    train, test = splits(dataset_mixture={"datasets": parts, "test_split_size": 3})
    assert (len(train), len(test)) == (12, 3)
    assert sorted(text[0] for text in {*train, *test}) == ["a"] * 10 + ["b"] * 5
    assert [row["text"] for row in rows_of(f"{tmp_path}/recipe.yaml:test")] == test
    train, test = splits(dataset_mixer={str(tmp_path / "a"): 0.2}, dataset_splits=["train", "test"])
    assert (train, test) == (["a train 0", "a train 1"], ["a test 0", "a test 1"])
    with pytest.raises(UserError, match=r"its dataset_mixture cannot be made: .*'wieght'"):
        splits(dataset_mixture={"datasets": [{"id": "a", "wieght": 1}]})
    with pytest.raises(UserError, match="mixes no data sets"):
        splits(dataset_name="a")
