import json

import jax.numpy as jnp
import pytest

from rlhfjax import check
from rlhfjax.check import agreement
from rlhfjax.cli import main
from rlhfjax.models.attention import cudnn
from rlhfjax.models.attention.softmax import DISTRUSTED
from tests.pretend import pretend

pytestmark = pytest.mark.slow


def test_it_passes_on_a_cpu_and_reports_its_speeds(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["checks"]) == 11 and all(x["error"] < 1e-3 for x in report["checks"])
    assert min(report[name] for name in ("sampled_tokens_per_second", "bandwidth_share", "update_mfu")) > 0
    assert "tokens a second" in check.table(report)


def test_it_names_what_a_wrong_kernel_spoils_and_survives_a_failure(monkeypatch, capsys, own_programs):
    def reads_one_too_few(queries, keys, values, lengths, right=cudnn.over_cache, **options):
        return right(queries, keys, values, lengths - 1, **options)

    def is_full(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")

    pretend(monkeypatch, "gpu")
    monkeypatch.setattr(cudnn, "over_cache", reads_one_too_few)
    monkeypatch.setattr(check, "default_dtype", lambda _: jnp.bfloat16)
    monkeypatch.setattr(check, "speeds", is_full)
    monkeypatch.setattr(agreement, "Sampler", is_full)
    with pytest.warns(UserWarning, match="cuDNN is wrong"):
        assert check.main([]) == 1
    DISTRUSTED.clear()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("attention by JAX")
    assert [line.split()[0] for line in lines[2:9]] == ["ok", "ok", "ok", "ok", "FAILED", "FAILED", "ok"]
    assert all("RESOURCE_EXHAUSTED" in line for line in lines[9:]) and len(lines) == 14
