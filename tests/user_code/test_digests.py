"""The digests by which a resumed run notes that a user's code has changed."""

import sys
import threading
from functools import partial

import pytest

from rlhfjax.rewards.options import RewardOptions
from rlhfjax.rewards.weighted import Rewards
from rlhfjax.user_code import code_digest, import_function, importing
from tests.tasks.toolboxes import toolbox

FILES = {
    "mine.py": """
import functools, os, time
from digested.scale import SCALE
STARTED, HERE, CALLS = time.time_ns(), os.path.dirname(__file__), []

def _weighted(prompts, responses, weight, started):
    import digested_late
    return [weight * SCALE]

reward = functools.partial(_weighted, weight=2, started=STARTED)

def tool() -> int:
    '''Counts.'''
    CALLS.append((STARTED, HERE))

class Game:
    def step(self, reply):
        return None, SCALE
""",
    "digested/__init__.py": "",
    "digested/scale.py": "from .base import BASE\nSCALE = 3 * BASE",
    "digested/base.py": "BASE = 5",
    "digested_late.py": "OFFSET = 7",
}


@pytest.fixture
def digests(tmp_path, monkeypatch):
    """Writes the files to a new folder, with one change, and loads them as a new process would."""

    def digests(folder, old="", new=""):
        (tmp_path / folder / "digested").mkdir(parents=True)
        for name, code in FILES.items():
            (tmp_path / folder / name).write_text(code.replace(old, new))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path / folder), *sys.path])
            file = tmp_path / folder / "mine.py"
            for _ in folder:
                import_function("--tools", f"{file}:tool")()
            found = Rewards(RewardOptions(reward=f"{file}:reward"), []).digests
            found |= toolbox(tools=file, environment=f"{file}:Game").digests
        for name in [name for name in sys.modules if name.startswith("digested")]:
            del sys.modules[name]
        return found

    importing._loaders_folder()  # it joins the real path, and not the patched one
    return digests


@pytest.mark.parametrize(("old", "new"), [("BASE = 5", "BASE = 6"), ("= 7", "= 8"), ("weight=2", "weight=1")])
def test_a_changed_constant_is_noted_wherever_it_is_imported_from(digests, old, new):
    before, after = digests("a"), digests("b", old, new)
    assert len(before) == 3 and all(before[name] != after[name] for name in before)


def test_places_comments_and_state_are_not(digests):
    assert digests("a") == digests("elsewhere", "BASE = 5", "BASE  =  5  # a remark")


def test_a_function_from_python_is_its_code_and_plain_data():
    def typed(code, **names):
        exec(code, notebook := {"__name__": "__main__", **names})
        return code_digest(notebook["f"])

    def bound(**keywords):
        return code_digest(partial(typed, **keywords))

    code = "def f(x): return [SCALE * y + 1 for y in x]"
    assert typed(code, SCALE=2) == typed(code, SCALE=2, other=3)
    assert len({typed(code, SCALE=2), typed(code, SCALE=3), typed(code.replace("1", "2"), SCALE=2)}) == 3
    assert bound(a=1) != bound(a=2)
    assert [*{0, 8}] != [*{8, 0}] and bound(a={0, 8}, b=1) == bound(b=1, a={8, 0})
    first, second = ({"lock": threading.Lock(), "mark": object(), "file": x} for x in (__file__, sys.executable))
    assert bound(**first) == bound(**second)
