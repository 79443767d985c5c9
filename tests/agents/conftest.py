import jax
import pytest

from rlhfjax import training
from tests.agents.chat_model import WORDS, save_chat_model

ROWS = [{"question": " the" + word, "number": i} for i, word in enumerate(WORDS)]


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_count", lambda: 1)
        return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def grpo(chat_model, tmp_path):
    def run(agent, out="run", kind=training.GRPOSettings, **changes):
        settings = {"model": chat_model, "data": ROWS, "agent": agent, "steps": 2, "batch_size": 8}
        settings |= {"max_prompt_tokens": 96, "max_new_tokens": 32, "optimizer": "sgd", "learning_rate": 0.02}
        settings |= {"group_size": 2} if kind is training.GRPOSettings else {}
        return getattr(training, f"train_{kind.command}")(kind(out=tmp_path / out, **settings | changes))

    return run
