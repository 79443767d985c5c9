import dataclasses
import re

import pytest

from rlhfjax import training
from rlhfjax.cli import main
from rlhfjax.cli.flags import parse
from rlhfjax.errors import flag


def boxes(page):
    """The flags that start a line in each. tyro draws their borders only where the output can show them."""
    parts = re.split(r"^\W*([\w-]+ options)\W*$", page, flags=re.MULTILINE)[1:]
    return {
        title: re.findall(r"^.{1,3}(--[\w-]+)", box, re.MULTILINE)
        for title, box in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.fixture(autouse=True)
def one_column(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def test_help_has_five_flags_first_and_every_other_in_the_group_of_its_section(capsys):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NextYearOptions:
        novelty: int = 0

    kind = dataclasses.make_dataclass("Later", [], bases=(NextYearOptions, training.GRPOSettings), frozen=True)
    with pytest.raises(SystemExit):
        parse(kind, "grpo", ["--help"])
    page = capsys.readouterr().out
    groups = boxes(page)
    assert next(iter(groups)) == "main options"
    assert groups["main options"] == ["--model", "--data", "--reward", "--out", "--steps"]
    assert groups["next-year options"] == ["--novelty"]
    assert "--lora-alpha" in groups["model options"] and "--max-new-tokens" in groups["sampling options"]
    every = [flag(field.name) for field in dataclasses.fields(kind)]
    assert sorted(x for flags in groups.values() for x in flags) == sorted([*every, "--with-reference"])
    assert "--no-no-" not in page


def test_with_reference_undoes_a_presets_no_reference():
    flags = ["--model=m", "--data=d", "--out=o", "--preset=dapo"]
    assert parse(training.GRPOSettings, "grpo", flags).no_reference
    assert not parse(training.GRPOSettings, "grpo", [*flags, "--with-reference"]).no_reference


@pytest.mark.parametrize(
    ("command", "words"),
    [("dpo", "The peak learning rate. (default: 5e-06, or 5e-05"), ("grpo --preset gspo", "(default: 0.0003)")],
)
def test_help_shows_real_defaults(command, words, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert words in " ".join(capsys.readouterr().out.replace("│", " ").split())
