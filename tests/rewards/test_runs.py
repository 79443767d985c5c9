import math

import numpy as np
from pytest import approx

from rlhfjax.cli import main
from rlhfjax.reports import charts
from rlhfjax.training import write_report
from tests.tiny import read_jsonl, write_jsonl

JUDGES = """
import os, time

def length(completions, kind, trainer_state, **kwargs):
    while trainer_state.global_step == 2 and os.path.exists(__file__ + ".stuck"):
        time.sleep(0.1)
    return [len(c[0]["content"]) if k else None for c, k in zip(completions, kind)]

async def constant(completions, kind):
    return [1 if k == 2 else None for k in kind]
"""


def test_several_rewards_are_logged_by_name_and_a_timeout_saves(
    tiny_model, tmp_path, capsys, monkeypatch, real_charts, one_device
):
    (tmp_path / "judges.py").write_text(JUDGES)
    (tmp_path / "judges.py.stuck").touch()
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "It", "kind": kind} for kind in (0, 1, 2, 2)])
    command = f"""grpo --model {tiny_model} --data {data} --out {tmp_path}/run --chat --steps 3 --batch-size 8
        --group-size 2 --max-new-tokens 4 --reward {tmp_path}/judges.py:length --reward {tmp_path}/judges.py:constant
        --reward-weights 0.5 3""".split()
    assert main([*command, "--reward-timeout", "1"]) == 2
    assert "judges.py, line 6" in capsys.readouterr().err and (tmp_path / "run/checkpoints/2").is_dir()
    (tmp_path / "judges.py.stuck").unlink()
    assert main(command) == 0

    lines, samples = (read_jsonl(tmp_path / "run" / name) for name in ("metrics.jsonl", "samples.jsonl"))
    for line in lines:
        assert (line["unscored"], line["reward/constant"]) == (2, 1) and math.isfinite(line["loss"])
        assert line["reward"] == approx(0.5 * line["reward/length"] + 3 * 4 / 6)
        scored = [x for x in samples if x["step"] == line["step"] and x["reward"] is not None]
        assert line["reward/length"] == approx(np.mean([len(x["response"]) for x in scored]))
    monkeypatch.setattr(charts, "charts", real_charts)
    page = write_report(tmp_path / "run").read_text()
    assert "<figcaption>reward/length<" in page and "Unscored responses" in page
