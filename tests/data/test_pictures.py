"""A row whose text is about a picture is refused, since the model would be trained without it."""

from base64 import b64encode

import pytest

from rlhfjax.errors import UserError
from tests.data.chats import TEXT_ONLY, Prepared, bot, user


@pytest.mark.parametrize("command", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [user([{"type": "image", "image": "cat.png"}]), bot("A")]}, "image"),
        ({"messages": [user([{"text": "Q", "image": "cat.png"}]), bot("A")]}, "image"),
        ({"messages": [user("Q", images=["aGk="]), bot("A")]}, "images"),
        ({"prompt": "<image>Q", "completion": "A", "images": [{"bytes": b"hi", "path": None}]}, "images"),
        ({"prompt": "Q", "completion": "A", "Image": "cats/1.JPG"}, "Image"),
        ({"prompt": "Q", "completion": "A", "video": ["cat.mp4"]}, "video"),
        ({"prompt": "Q", "completion": "A", "image_url": "https://example.com/cats/1"}, "image_url"),
        ({"prompt": "Q", "completion": "A", "image": b64encode(b"\x89PNG\r\n\x1a\n\0").decode()}, "image"),
        ({"prompt": "Q", "completion": "A", "image": b64encode(b"\xff\xd8\xff\xe0").decode()}, "image"),
    ],
)
def test_a_picture_is_refused_by_name(command, row, name):
    with pytest.raises(UserError, match=f"row 1: .*'{name}'.*nly text can be trained on"):
        Prepared([row], command, TEXT_ONLY)


@pytest.mark.parametrize("cell", ["python:3.11", [], None, 2])
def test_a_column_that_only_has_such_a_name_is_none(cell):
    assert Prepared([{"prompt": "Q", "image": cell}], "grpo", TEXT_ONLY).texts == ["Q"]
