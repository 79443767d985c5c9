import ctypes
import json

import pytest

from rlhfjax import training
from rlhfjax.cli.flags import parse
from rlhfjax.errors import UserError
from rlhfjax.runs.identity import new_config

PLACES = "model_name_or_path: m\ndataset_name: d\noutput_dir: o\n"


@pytest.mark.parametrize("text", ["a: [1", "- 1\n- 2", ""])
def test_a_file_that_holds_no_settings(parsed, text):
    with pytest.raises(UserError, match=r"--config .*config\.yaml"):
        parsed("sft", text)


def test_a_runs_config_gives_back_the_flags_that_overrode_its_preset(parsed):
    flags = "--model m --data d --out o --preset dapo --no-dynamic-sampling --clip-high none --max-new-tokens 32"
    s = parse(training.GRPOSettings, "grpo", flags.split())
    assert (s.dynamic_sampling, s.clip_high, s.max_new_tokens, s.group_size) == (False, None, 32, 16)
    assert parsed("grpo", json.dumps(new_config(s)), name="config.json") == s
    with pytest.raises(UserError, match="--preset would change nothing"):
        parsed("grpo", json.dumps(new_config(s)), "--preset=gspo", name="config.json")


def test_a_kl_coefficient_is_refused_without_a_reference_even_at_its_default(parsed):
    with pytest.raises(UserError, match="--kl-coef needs a reference"):
        parsed("grpo", PLACES, "--no-reference", "--kl-coef=0.05")


def test_a_library_call_leaves_the_allocator_alone(tiny_model, tmp_path, monkeypatch, one_device):
    opened, load = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *a, **k: opened.append(name) or load(name, *a, **k))
    monkeypatch.setattr("rlhfjax.cli.allocator._glibc", lambda *_: None)  # an earlier test's command may have tuned it
    (tmp_path / "texts.txt").write_text("It is")
    training.train_sft(training.SFTSettings(model=tiny_model, data=tmp_path / "texts.txt", out=tmp_path / "run"))
    assert "libc.so.6" not in opened
