"""The script that judges templates passes what is right, and notices what is not."""

import pytest

from scripts import check_templates
from scripts.check_templates import ROWS, judge
from tests.data.chats import LATE_SYSTEM, MARKED, STRIPS, TEXT_ONLY, THINKS, TOOLS_AND_CALLS


@pytest.mark.parametrize("template", [TOOLS_AND_CALLS, THINKS, STRIPS, LATE_SYSTEM, MARKED], ids=range(5))
def test_a_conversation_is_refused_only_where_the_template_cannot_write_it(template):
    for name, row in ROWS.items():
        verdict, cause, same_mask = judge(template, row)
        lacks_calls = "tools" in row and template != TOOLS_AND_CALLS
        lacks_system = name == "a later system message" and template == LATE_SYSTEM
        assert verdict.startswith("refused" if lacks_calls or lacks_system else "right"), (name, cause)
        assert same_mask is not False


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda context, text: (context, text.replace("<|end|>", "")), "end of turn"),
        (lambda context, text: (context.replace("SystemA", ""), text), "SystemA is lost"),
        (lambda context, text: (context[:-1], context[-1] + text), "not trained from the end of the prompt"),
        (lambda context, text: (context, "QuestionA " + text), "QuestionA is trained"),
    ],
)
def test_a_spoilt_sequence_is_wrong(monkeypatch, spoil, fault):
    real = check_templates.stretches
    monkeypatch.setattr(check_templates, "stretches", lambda *arguments: (spoil(*x) for x in real(*arguments)))
    verdict, cause, _ = judge(TEXT_ONLY, ROWS["system"])
    assert verdict == "wrong"
    assert fault in cause


def test_text_that_another_command_loses_is_wrong(monkeypatch):
    monkeypatch.setattr(check_templates.Renderer, "prompt", lambda *arguments: "QuestionA")
    assert judge(TEXT_ONLY, ROWS["system"])[:2] == ("wrong", "SystemA is lost in grpo")
