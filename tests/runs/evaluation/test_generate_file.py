"""`generate --data --out`."""

import pytest

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.runs.generate import Generator
from tests.tiny import read_jsonl, write_jsonl

ROWS = [{"Id": i, "prompt": text, "note": "é\n"} for i, text in enumerate(["The film is", "A", "It is"])]


@pytest.fixture
def generate(tiny_model, tmp_path):
    def generate(rows=ROWS, flags=""):
        files = f"--model {tiny_model} --data {write_jsonl(tmp_path / 'in.jsonl', rows)} --out {tmp_path}/out.jsonl"
        return main(["generate", *f"{files} --max-new-tokens 4 --samples 2 --batch-size 4 {flags}".split()])

    return generate


def test_rows_keep_their_order_and_columns_and_a_file_is_never_replaced(generate, tiny_model, tmp_path, capsys):
    assert generate() == 0
    lines, rows = read_jsonl(tmp_path / "out.jsonl"), [row for row in ROWS for _ in range(2)]
    settings = training.GenerateSettings(model=tiny_model, max_new_tokens=4, batch_size=4)
    texts = training.generate_text(settings, [row["prompt"] for row in rows])
    assert lines == [
        row | {"completion": text, "completion_ended": False, "completion_sample": i % 2}
        for i, (row, text) in enumerate(zip(rows, texts, strict=True))
    ]
    assert generate() == 2 and "out.jsonl exists" in capsys.readouterr().err
    assert read_jsonl(tmp_path / "out.jsonl") == lines


def test_a_finished_batch_is_on_disk_before_the_next_is_drawn(generate, tmp_path, monkeypatch, capsys):
    sample = Generator.sample

    def interrupted(*arguments):
        if read_jsonl(tmp_path / "out.jsonl"):
            raise KeyboardInterrupt
        return sample(*arguments)

    monkeypatch.setattr(Generator, "sample", interrupted)
    assert generate() == 130 and "holds 4 of the 6 responses" in capsys.readouterr().err
    assert [line["Id"] for line in read_jsonl(tmp_path / "out.jsonl")] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "It" + " is" * 70}, "pass the model's 64 positions"),
        ({"prompt": "It", "Completion": "mine"}, "would replace the column 'Completion'"),
    ],
)
def test_nothing_of_a_row_is_cut_or_replaced(generate, tmp_path, capsys, row, message):
    assert generate([*ROWS, row]) == 2 and not (tmp_path / "out.jsonl").exists()
    said = capsys.readouterr().err
    assert "line 4" in said and message in said
