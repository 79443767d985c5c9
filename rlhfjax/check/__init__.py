"""`rlhfjax check`: whether the fast paths are right on this machine's first device, and how fast they are there."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import jax

from rlhfjax.check.agreement import agreements
from rlhfjax.check.models import HEAD_SIZE
from rlhfjax.check.speed import speeds
from rlhfjax.errors import first_line
from rlhfjax.models.attention.trial import kernel_for, try_kernel
from rlhfjax.parallel.devices import default_dtype
from rlhfjax.reports.console import say


def check() -> dict[str, Any]:
    """It needs no network and no data. Speed is that of the path which a run would take."""
    device = jax.local_devices()[0]
    dtype = jax.numpy.dtype(default_dtype(device))
    report = {"device": device.device_kind, "jax": jax.__version__, "dtype": dtype.name}
    say(f"Holding the fast paths to the plain ones on {device.device_kind}, in {dtype.name}.")
    checks = agreements(dtype)
    try_kernel(HEAD_SIZE, dtype)
    say("Timing sampling and the update.")
    try:
        speed = speeds(device, dtype)
    except Exception as error:  # what was found so far is still worth a report
        speed = {"failure": first_line(error)}
    passed = all(x["passed"] for x in checks) and "failure" not in speed
    return report | {"attention": kernel_for(HEAD_SIZE, dtype) or "JAX", "passed": passed, "checks": checks, **speed}


def table(report: dict[str, Any]) -> str:
    def verdict(x: dict[str, Any]) -> str:
        return x["failure"] or f"{x['error']:.1e}, where {x['allowed']:g} is allowed"

    lines = [f"{report['device']}, jax {report['jax']}, {report['dtype']}, attention by {report['attention']}", ""]
    lines += [f"{'ok' if x['passed'] else 'FAILED':8}{x['name']:34}{verdict(x)}" for x in report["checks"]]
    if "failure" in report:
        return "\n".join([*lines, f"{'FAILED':8}{'timing':34}{report['failure']}"])
    peak = "not counted" if report["peak_device_bytes"] is None else f"{report['peak_device_bytes'] / 2**30:.1f} GiB"
    figures = {
        "Workload": report["workload"],
        "Sampling": f"{report['sampled_tokens_per_second']:,.0f} tokens a second",
        "Decoding": f"{report['bandwidth_share']:.0%} of {report['bandwidth'] / 1e9:,.0f} GB/s ({report['peaks']})",
        "Update": f"{report['update_mfu']:.0%} MFU of {report['peak_flops'] / 1e12:,.3g} TFLOP/s ({report['peaks']})",
        "Peak memory": peak,
    }
    return "\n".join([*lines, "", *(f"{name:13}{figure}" for name, figure in figures.items())])


def main(flags: Sequence[str]) -> int:
    """With argparse, so that it runs in an image that has no tyro."""
    summary = "Check and time this machine's first device, offline and on random weights. The status is 1 on a failure."
    parser = argparse.ArgumentParser("rlhfjax check", description=summary)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    as_json = parser.parse_args(flags).json
    report = check()
    print(json.dumps(report, indent=2, allow_nan=False) if as_json else table(report))
    return 0 if report["passed"] else 1
