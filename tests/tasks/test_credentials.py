"""No credential reaches the model, a file or the terminal. All keys here are made up, and nothing is sent."""

import json
import traceback
from urllib.parse import quote, quote_plus

import pytest

from rlhfjax.errors import UserError
from rlhfjax.user_code.credentials import redacted
from tests.rewards.batches import values
from tests.tasks.scripted import TOKENIZER, scripted

KEY = "zq81/Made+Up=key 55"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    harmless = {"MAX_TOKEN": "4096", "SORT_KEY": "name", "TOKENIZERS_PARALLELISM": "disabled", "KEY_FILE": "keys.json"}
    for name, value in (harmless | {"SEARCH_KEY": KEY, "DATABASE_URL": "sql://me:zq81pass@db.invalid"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *(("It is %s.", x) for x in (KEY, quote(KEY), quote_plus(KEY), KEY.replace("/", r"\/"), "zq81pass")),
        ("401 for url: https://a.invalid/v1?q=cats&key=%s&page=2", "AbC123xyz"),
        ("https://a.invalid/o?X-Amz-Signature=%s", "0a1b2c3d4e"),
        ("Cannot reach redis://user:%s@a.invalid:1/0", "word"),
        ("Authorization: Basic %s", "dXNlcjpwYXNz"),
        ("{'Authorization': 'Bearer %s', 'Accept': '*/*'}", "sk-1234.abcd"),
        ('[["x-api-key", "%s"]]', "sk-1234abcd"),
        ("Cookie: %s\nHost: a.invalid", "session=abc; id=2"),
    ],
)
def test_credentials_are_taken_out_and_the_rest_stays(text, secret):
    assert redacted(text % secret) == text % "[redacted]"


@pytest.mark.parametrize(
    "text",
    [
        "4096 names are disabled in keys.json.",
        "sorted(rows, key=len); token = next(tokens)",
        "https://a.invalid:8080/find?key=colour&page_token=Ab12Cd34&api_key=YOUR_API_KEY, ada@a.invalid",
        "Authorization: required. Bearer bonds. Cookie: chocolate.",
        '{"key": "a1b2c3d4e5", "commit": "0a1b2c3d4e5f60718293a4b5c6d7e8f901234567"}',
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redacted(text) == text


def test_no_part_of_an_episode_shows_a_key(capsys):
    def search() -> str:
        """Fails."""
        raise OSError(f"401 for url: https://search.invalid/v1?k={quote_plus(KEY)}")

    def settings() -> dict:
        """Tells too much."""
        return {"search": KEY}

    class Leaky:
        def reset(self):
            return f" Use {KEY}."

        def step(self, reply):
            if reply == "fail":
                raise OSError("." * 390 + KEY)
            return {"one": KEY, "two": [{"role": "user", "content": KEY}], "end": None}[reply], 0

        def close(self):
            raise OSError(KEY)

    def reward(completions, log_extra):
        log_extra("asked", [{"key": KEY}])
        return [0]

    calls = "".join(f'<tool_call>{{"name": "{x}", "arguments": {{}}}}</tool_call>' for x in ("search", "settings"))
    options = {"tools": [search, settings], "environment": Leaky, "reward": reward, "max_new_tokens": 512}
    task, play = scripted([[calls, "one", "two", "end"], ["fail"]], **options)
    row = (answered := play()).episodes[0]
    notes = task.scores(answered).notes
    shown = [TOKENIZER.decode(row.prompt + row.tokens), json.dumps([row.transcript(), notes]), capsys.readouterr().err]
    assert not any("zq8" in text for text in shown)
    assert [text.count("[redacted]") for text in shown] == [5, 5, 2]


@pytest.mark.parametrize(
    "code",
    [
        "raise OSError(KEY)",
        "def f(prompts, responses): raise OSError(KEY)",
        "async def f(solution_str): raise OSError('No.') from OSError(KEY)",
        "def f(prompts, responses): return '.' * 50 + KEY",
        "def f(prompts, responses): return [KEY, KEY]",
    ],
)
def test_no_error_of_a_reward_shows_a_key(tmp_path, code):
    (tmp_path / "judge.py").write_text(f"import os\nKEY = os.environ['SEARCH_KEY']\n{code}")
    with pytest.raises(UserError) as raised:
        values(f"{tmp_path}/judge.py:f")
    assert "zq8" not in "".join(traceback.format_exception(raised.value))
