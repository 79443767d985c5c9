"""However a file was saved, it gives the clean file's tokens; or one message with its file, row and cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.sources import EVAL_SPLITS, records
from rlhfjax.data.reading.text_files import MAX_ROW_CHARS
from rlhfjax.data.tokenizing.table import prepare
from rlhfjax.errors import UserError
from tests.tiny import make_encoder, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [
    {"prompt": "Q: Who, or what; is Bond?\nA:", "completion": "007", "label": True},
    {"prompt": "Sodium\tis", "completion": "NA", "label": False},
    {"prompt": 'Say "nothing"', "completion": "null", "label": True},
    {"prompt": "Café\u2028☕", "completion": " prompt ", "label": False},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(header=("prompt", "completion", "label"), labels=("true", "false"), **dialect):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", **dialect)
    writer.writerows([header, *([row["prompt"], row["completion"], labels[not row["label"]]] for row in ROWS)])
    return text.getvalue()


def table_of(source, splits=("train",), command="kto", **options):
    return prepare(source, make_encoder(command, TOKENIZER, 64, None, False), DataOptions(**options), splits)


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def values_of(path, **options):
    return [list(row.values()) for _, row in records(path, DataOptions(**options))]


def assert_clean(table):
    rows = table.rows.data.to_pydict()
    assert [TOKENIZER.decode(row[0]) for row in rows["tokens"]] == [
        r["prompt"] + r["completion"] + "<|endoftext|>" for r in ROWS
    ]
    assert rows["label"] == [row["label"] for row in ROWS]
    assert table.digest == table_of(datasets.Dataset.from_list(ROWS)).digest


RESAVES = {
    "as it is": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-16-le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: "\n" + text + "\n \n",
    "no last newline": lambda text: text.rstrip("\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("resave", RESAVES)
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=2)), ("a.csv", as_csv())]
)
def test_resaves(tmp_path, name, text, resave):
    assert_clean(table_of(saved(tmp_path, name + ".gz" * (resave == "gzip"), RESAVES[resave](text))))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", as_csv(delimiter=";")),
        ("a.TSV", as_csv(delimiter="\t")),
        ("a.csv", as_csv(quoting=csv.QUOTE_ALL)),
        ("a.csv", ";;\n" + as_csv(delimiter=";") + ";;\n"),
        ("a.csv", as_csv(header=("prompt", "completion", "label", ""))),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.csv", as_csv(header=(" Prompt", "COMPLETION ", " Label"))),
        ("a.csv", as_csv(delimiter="|")),
        ("a.csv", as_csv(labels=("1", "0"))),
        ("a.csv", as_csv(labels=("Yes", " no"))),
        ("a.csv", as_csv(labels=("TRUE", "FALSE"))),
        ("a.jsonl", JSONL.replace("true", "1").replace("false", '"No"').replace('"label"', '"Label "')),
        ("a.json", JSONL),
        ("a.jsonl", "".join(json.dumps(row, indent=1) for row in ROWS)),
    ],
)
def test_other_ways_to_write_the_same_rows(tmp_path, name, text):
    assert_clean(table_of(saved(tmp_path, name, text)))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.jsonl.zst", lambda data: zstd(data[:9]) + zstd(data[9:])),
        ("a.jsonl.bz2", bz2.compress),
        ("a.JSONL.XZ", lzma.compress),
        ("a.jsonl", gzip.compress),
        ("a.jsonl.gz", bytes),
        ("a.jsonl.gz", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]) + bytes(8)),
    ],
)
def test_the_content_tells_the_compression(tmp_path, name, pack):
    assert_clean(table_of(saved(tmp_path, name, pack(JSONL.encode()))))


@pytest.mark.parametrize("text", ["1+1=2", "x=[{(a,b):c}];#$%^&*", "aB3dEf9xQ+/Zk==", "One\0two", "é" * 3000, "Да"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_odd_text_does_not_change_the_encoding(tmp_path, text, encoding):
    assert values_of(saved(tmp_path, "a.txt", (text + "\n").encode(encoding))) == [[text]]


def test_a_list_of_dictionaries_is_data():
    assert_clean(table_of(ROWS))
    with pytest.raises(UserError, match="Each row of a list must be a dictionary"):
        table_of(["a.jsonl", "b.jsonl"])


def test_a_byte_order_mark_comes_before_the_encoding_flag(tmp_path):
    assert values_of(saved(tmp_path, "a.txt", "Café".encode("utf-16")), encoding="cp1252") == [["Café"]]


def test_unmarked_utf16_that_starts_outside_latin1_needs_the_flag(tmp_path):
    path = saved(tmp_path, "a.txt", "“Hello”\n".encode("utf-16-le"))
    with pytest.raises(UserError, match=r"line 1: .*--encoding.*utf-16-le"):
        values_of(path)
    assert values_of(path, encoding="utf-16-le") == [["“Hello”"]]
    with pytest.raises(UserError, match="'wide' is not an encoding"):
        values_of(path, encoding="wide")


REVIEWS = "review\ngood film\nbad film\nText\nfine film\n"


def test_a_named_column_keeps_the_row_that_looks_like_a_header(tmp_path):
    table = table_of(saved(tmp_path, "a.csv", REVIEWS), command="sft", text_column="review")
    texts = [TOKENIZER.decode(row[0], skip_special_tokens=True) for row in table.rows.data["tokens"].to_pylist()]
    assert texts == ["good film", "bad film", "Text", "fine film"]


@pytest.mark.parametrize("title", ["Film reviews\n", "Feedback, exported 2026\n", "# By Al\n\n", "sep=,\n", "Text\n"])
def test_a_title_above_the_header_is_refused(tmp_path, title):
    with pytest.raises(UserError, match=r"line \d: 3 cells under a header of .*remove any title"):
        table_of(saved(tmp_path, "a.csv", title + as_csv()), command="sft")


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ('text\n"Stop she said\nIt rained\nThe nail is 3"\nWe left\n', 2, 4),
        ('prompt|completion\nA pet?| Cat\nRead it.|" No entry\nA tree?| Oak\nHow long?| Some 3"\n', 3, 5),
        ('prompt|completion|label\n"To be|Hamlet|true\n\nHow tall?|6\'2"|false\n', 2, 4),
        ('prompt|"note\nHow tall?|6\'2"\nWho|Bob\n', 1, 2),
    ],
)
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter, text, first, last):
    path = saved(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", text.replace("|", delimiter))
    with pytest.raises(UserError, match=f"line {first}: a quote runs on to line {last}.*--csv-quotes"):
        values_of(path)
    assert values_of(path, csv_quotes="text") == [line.split("|") for line in text.split("\n")[1:] if line]


@pytest.mark.parametrize(
    ("text", "quotes"),
    [
        ("Roses\nare red,\nand blue", None),
        ("def f():\n\treturn 1", None),
        ("Dear Al\nThanks, Bo", "cells"),
        ("Ten hundreds\n#### 1,000", "cells"),
    ],
)
def test_a_cell_of_several_lines_needs_the_flag_only_if_each_line_could_be_a_row(tmp_path, text, quotes):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], ["Write", text]])
    assert values_of(tmp_path / "a.csv", csv_quotes=quotes) == [["Write", text]]
    if quotes:
        with pytest.raises(UserError, match=r"line 2: .*If they are one row, pass --csv-quotes cells"):
            values_of(tmp_path / "a.csv")


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(tmp_path):
    assert values_of(saved(tmp_path, "a.csv", "prompt,completion\nWho, Bob\n")) == [["Who", " Bob"]]
    with pytest.raises(UserError, match="line 2: a space follows a separator"):
        values_of(saved(tmp_path, "a.csv", "prompt, completion\nWho, Bob\n"))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_conversations_in_cells(tmp_path, write):
    row = {"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "It's me"}]}
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([row, map(write, row.values())])
    assert (
        len({table_of(x, command="sft").digest for x in (tmp_path / "a.csv", datasets.Dataset.from_list([row]))}) == 1
    )


def test_column_flags(tmp_path):
    path = saved(tmp_path, "a.csv", as_csv(header=("Asked", "Best Answer", "Thumbs")))
    assert_clean(table_of(path, prompt_column="asked", completion_column="best_answer", label_column="Thumbs"))


def test_parquet_and_a_saved_dataset(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert_clean(table_of(tmp_path / "a.parquet"))
    assert_clean(table_of(tmp_path / "saved"))


def test_hub_names_and_their_splits(monkeypatch):
    def load_dataset(name, subset):
        if (name, subset) != ("team/feedback", "en"):
            raise ConnectionError("Couldn't reach it\nand more")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert_clean(table_of("team/feedback", subset="en"))
    assert (
        len(table_of("team/feedback:test", subset="en"))
        == len(table_of("team/feedback", EVAL_SPLITS, subset="en"))
        == 1
    )
    with pytest.raises(UserError, match=r"no dev split. Name one of train, test"):
        table_of("team/feedback:dev", subset="en")
    with pytest.raises(UserError, match=r"hub did not serve that data set\. Couldn't reach it and more$"):
        table_of("team/other")


def test_plain_text_in_another_encoding(tmp_path):
    table = table_of(saved(tmp_path, "a.txt", "Café, 007\r\n\r\nNA".encode("cp1252")), command="sft", encoding="cp1252")
    assert [TOKENIZER.decode(row[0], skip_special_tokens=True) for row in table.rows.data["tokens"].to_pylist()] == [
        "Café, 007",
        "NA",
    ]


GOOD = '{"prompt": "a", "completion": "b", "label": true}\n'
HEADER = "prompt,completion,label\n"
REFUSED = [
    ("a.jsonl", GOOD + GOOD.replace("true", "3"), "a.jsonl, line 2: 'label' is 3"),
    ("a.jsonl", GOOD + GOOD.replace('"b"', "null"), "line 2: 'completion' is missing"),
    ("a.jsonl", GOOD + GOOD.replace('"b"', "7"), "line 2: 'completion' holds 7, which is not text"),
    ("a.jsonl", GOOD + GOOD.replace('"b"', '"\\ud800"'), "line 2: this is not valid Unicode"),
    ("a.jsonl", GOOD + "\n" + GOOD[:20] + "\n" + GOOD, "line 3: broken JSON"),
    ("a.jsonl", GOOD + GOOD.replace("{", '{"label": false, '), "line 2: .*'label' is given twice"),
    ("a.jsonl", GOOD + "12\n", "line 2: a row must be a JSON object or string"),
    ("a.jsonl", GOOD.replace("completion", "reply"), "line 1: found no labelled completions.*'reply'"),
    ("a.jsonl", '{"a":' * 100_000, "line 1: broken JSON"),
    ("a.jsonl", GOOD + GOOD.replace('"b"', f'"{"b" * 8 * MAX_ROW_CHARS}"'), "line 2: the row is longer than the limit"),
    ("a.jsonl", "\n", "has no rows"),
    ("a.json", '{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "holds a whole table"),
    ("a.json", f"[{GOOD.strip()}, {GOOD[:20]}]", "line 1: broken JSON"),
    (
        "a.csv",
        HEADER + "a,b,1\n" * 60 + 'a,"b' + "b\n" * MAX_ROW_CHARS + '",1',
        "line 62: the row is longer than the limit",
    ),
    ("a.json", f"[{GOOD},{GOOD}", "line 2: broken JSON .Expecting ','"),
    ("a.json", f"[{GOOD},{GOOD.replace('true', '0.5')}]", "a.json, item 2: 'label' is 0.5"),
    ("a.csv", HEADER + '"a\nb",c,1\nd,e,maybe\n', "a.csv, line 4: 'label' is 'maybe'"),
    ("a.csv", HEADER + "a,,1\n", "line 2: 'completion' is missing"),
    ("a.csv", HEADER + "a,b\n", "line 2: 2 cells under a header of 3"),
    ("a.csv", "text,,\ngood,dull,\n", "line 2: 3 cells under a header of 1"),
    ("a.csv", HEADER + "a,b,1\n" + HEADER, "line 3: this is a row or a second header"),
    ("a.csv", "\nprompt;completion, long;label\n", "line 2: the separator could be ',' or ';'"),
    ("a.csv", HEADER + "a,b,c,1\n", "line 2: 4 cells under a header of 3"),
    ("a.csv", HEADER + 'a,"b,1\nc,d,0\n', "line 2: broken quoting"),
    ("a.csv", (HEADER + "a,b,1\nCafé,b,1\n").encode("cp1252"), "line 3: .*--encoding"),
    ("a.csv", HEADER + f"a,{'b' * 2 * MAX_ROW_CHARS},1\n", "line 2: the row is longer than the limit"),
    ("a.csv", "prompt,Prompt,completion,label\na,b,c,1\n", "two columns are named 'prompt'"),
    ("a.csv.gz", gzip.compress(as_csv().encode())[:-20], "Cannot read .*a.csv.gz"),
    ("a.parquet", "not parquet", "Cannot read .*a.parquet"),
    ("a.csv.gz", gzip.compress(as_csv().encode())[:10] + b"\xff" * 40, "Cannot read .*a.csv.gz: "),
    ("a.csv.xz", lzma.compress(as_csv().encode())[:30] + bytes(200), "Cannot read .*a.csv.xz"),
    ("a.csv.zst", zstd(as_csv().encode())[:-5], "Cannot read .*a.csv.zst"),
    ("a.csv", "\n", "a.csv has no rows"),
    ("a.csv", b"PK\x03\x04\x14\0\x06\0\x08\0\xdf\xa4", "a spreadsheet as CSV"),
    ("a.xlsx", "", "a.xlsx is a spreadsheet.*save as CSV"),
    ("a.ODS", "", "a.ODS is a spreadsheet.*save as CSV"),
    ("a.docx", "", "must end in one of"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_is_ambiguous_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        table_of(saved(tmp_path, name, content))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_cannot_be_told_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("你好\n世界\n", encoding)
    with pytest.raises(UserError, match="pass --encoding"):
        values_of(tmp_path / "a.txt")
