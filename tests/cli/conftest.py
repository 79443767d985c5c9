import pytest

from rlhfjax.cli.flags import parse
from rlhfjax.recipes import RECIPES


@pytest.fixture
def parsed(tmp_path):
    def parsed(command, text, *flags, name="config.yaml"):
        (tmp_path / name).write_text(text)
        return parse(RECIPES[command].settings, command, ["--config", str(tmp_path / name), *flags])

    return parsed
