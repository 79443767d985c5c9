"""From the text of a call, in each format, to the values that the tool gets."""

import enum
import json
from typing import Literal

import pytest

from rlhfjax.data.tokenizing.rendering import Renderer
from rlhfjax.data.tokenizing.tool_calls import CallParser
from tests.tasks.chat import chat_tokenizer
from tests.tasks.toolboxes import results, toolbox

ERROR = "Error"


@pytest.fixture(scope="module")
def shop():
    class Size(enum.Enum):
        SMALL = "small"

    def order(item: str, count: int = 1, gift: bool = False, note: str | None = None) -> str:
        """Orders.

        Args:
            item: Its code.
            count: How many.
            gift: Whether to wrap it.
            note: For the packer.
        """
        return repr((item, count, gift, note))

    def tag(labels: str | list[str] = "", size: Size = None, side: Literal["in", "out"] = "in") -> str:
        """Tags.

        Args:
            labels: One or more.
            size: Of the tag.
            side: Of the box.
        """
        return repr((labels, size is Size.SMALL, side))

    shared = toolbox(tools=[order, tag])
    yield shared
    shared.processes.close()


def as_json(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def as_xml(name, **arguments):
    return f"<function={name}>\n%s</function>\n" % "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )


@pytest.fixture(scope="module", params=["our parser", "response_template"])
def read(request, shop):
    tokenizer = chat_tokenizer()
    if request.param == "response_template":
        calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        calls["transform"] = {"type": "function", "function": "{content}"}
        fields = {"tool_calls": calls, "content": {"close": "<|endoftext|>", "content": "text"}}
        tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    parser = CallParser(tokenizer, Renderer(tokenizer), shop.schemas)

    def read(body):
        text = f"<tool_call>\n{body}\n</tool_call>"
        turn = parser.turn(text, tokenizer.encode("a:"), tokenizer.encode(text + "<|endoftext|>"))
        return [ERROR if x.startswith("Error: ") else x for x in results(shop, turn)]

    return read


@pytest.mark.parametrize("written", [as_json, as_xml])
@pytest.mark.parametrize(
    ("name", "arguments", "right"),
    [
        ("order", {"item": "007", "count": "3", "gift": "False"}, ("007", 3, False, None)),
        ("order", {"item": 12, "gift": "false", "note": None}, ("12", 1, False, None)),
        ("order", {"item": "1.50", "gift": True, "note": "true"}, ("1.50", 1, True, "true")),
        ("order", {"item": "None", "count": 2.0}, ("None", 2, False, None)),
        ("order", {"item": "a", "count": 2.5}, ERROR),
        ("order", {"item": "a", "gift": "perhaps"}, ERROR),
        ("order", {"item": "a", "colour": "red"}, ERROR),
        ("tag", {"labels": "1.50", "size": "small"}, ("1.50", True, "in")),
        ("tag", {"labels": [], "size": None}, ([], False, "in")),
        ("tag", {"side": "top"}, ERROR),
    ],
)
def test_arguments_get_the_types_of_the_signature(read, written, name, arguments, right):
    assert read(written(name, **arguments)) == [str(right)]


def test_two_functions_in_one_tag_are_two_calls(read):
    both = as_xml("tag", labels=12) + as_xml("order", item=30)
    assert read(both) == ["('12', False, 'in')", "('30', 1, False, None)"]


def test_xml_inside_a_json_argument_is_text(read):
    assert read(as_json("tag", labels=as_xml("order", item=1))) == [repr((as_xml("order", item=1), False, "in"))]


@pytest.mark.parametrize(
    "body",
    [
        as_xml("order", item=1, note="a").replace("</parameter>", "", 1),
        as_xml("order", item=1, count=2).replace("2\n</parameter>", "2"),
        as_xml("order", item=1, note=2).replace("note", "item"),
        as_xml("order", item=1).replace("</function>", "") + as_xml("order", count=2),
        as_json("order", item="1") + " and " + as_json("tag"),
        as_json("order", item="1") + ', "count": 2}',
        '{"name": "tag", "side": "out"}',
        '{"name": "order", "arguments": {"item": "1", "item": "2"}}',
        '{"name": "tag", "arguments": {"labels": %s}}' % ("[" * 700 + "]" * 700),
    ],
    ids=range(9),
)
def test_a_call_that_cannot_run_as_it_was_meant_is_an_error(read, body):
    assert read(body) == [ERROR]
