"""A plan as text."""

from typing import Any

from rlhfjax.plan.measure import Plan
from rlhfjax.plan.pods import GIB

DISK_WARNING = "Warning: a host's 100 GiB disk is too small. Copy the models to a bucket, and name them as gs://."


def plan_table(plan: Plan) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in plan["mesh"].items())
    layout = f"as {mesh}"
    if samplers := plan["sampler_chips"]:
        layout = f"of which {samplers} sample, and the others train {layout}"
    memory, apart = (
        {f"during {name}": x["working_bytes"] for name, x in plan["phases"].items() if x["is_apart"] == is_apart}
        for is_apart in (False, True)
    )
    memory = plan["resident_bytes"] | memory
    chip_lines = _sizes("Memory on each chip" + " that trains" * bool(apart), memory)
    chip_lines += _sizes("Memory on each chip that samples", apart) if apart else []
    chip_lines += _sizes("", {"peak": plan["peak_bytes"]})[1:]
    chip_lines[-1] += f" of {plan['capacity_bytes'] / GIB:.2f}"
    verdict = "It fits" if plan["fits"] else "It does not fit"
    verdict += f" with {plan['proposal']}" if plan["proposal"] else "."
    sections = [
        [f"Compiled, not run, for {plan['chips']} chips {layout}.", *_data_lines(plan["data"])],
        chip_lines,
        _sizes("Each of the sampler's programs counts these", plan["sampling_bytes"]) if plan["sampling_bytes"] else [],
        _host_lines(plan["hosts"]),
        _flop_lines(plan),
        estimate_lines(plan["estimates"]) if plan["estimates"] else [],
        _collective_lines(plan["phases"]),
        [verdict, *(f"  {text}" for text in plan["advice"])],
        [] if plan["hosts"]["fits_boot_disk"] else [DISK_WARNING],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _sizes(title: str, sizes: dict[str, int]) -> list[str]:
    return [title, *(f"  {name:20}{size / GIB:8.2f} GiB" for name, size in sizes.items())]


def _data_lines(data: dict[str, Any] | None) -> list[str]:
    if data is None:
        return ["Every row is taken to be full. Give --data for the real lengths."]
    return [
        f"Of {data['rows']:,} rows, memory is planned for the longest, of {data['longest_tokens']:,} tokens, and time "
        f"for the mean, of {data['mean_tokens']:,.0f}."
    ]


def _host_lines(hosts: dict[str, Any]) -> list[str]:
    each = f"each of {hosts['count']} hosts" if hosts["count"] > 1 else "the host"
    where = "a bucket" if hosts["out_is_bucket"] else "a disk that all hosts share, or a bucket"
    return [
        *_sizes(f"Estimated memory of {each}, at different times", hosts["memory_bytes"]),
        *_sizes(f"Estimated disk of {each}", hosts["disk_bytes"]),
        *_sizes(f"Estimated size of --out, in {where}", hosts["out_bytes"]),
    ]


def _flop_lines(plan: Plan) -> list[str]:
    if not (flops := plan["flops"]):
        return []
    return [f"Matrix products per step: {flops:.3g} FLOPs, {flops / plan['needed_flops']:.2f} times the model's count"]


def _collective_lines(phases: dict[str, Any]) -> list[str]:
    lines = []
    for name, phase in phases.items():
        if phase["collectives"]:
            lines.append(f"Collectives of {name} in a step, on each chip")
        lines += [
            f"  {kind:36}{x['calls']:10,} calls{x['bytes'] / GIB:10.2f} GiB" for kind, x in phase["collectives"].items()
        ]
    return lines


def estimate_lines(estimates: dict[str, Any]) -> list[str]:
    decode, update = estimates["decode"], estimates["update"]
    rows = {name: f"{x['seconds']:.3g} s, bound by {x['bound']}" for name, x in estimates["phases"].items()}
    if estimates["step_seconds"]:
        rows["whole step"] = f"{estimates['step_seconds']:.3g} s"
    if estimates.get("tokens_per_second"):
        rows["tokens per second"] = f"{estimates['tokens_per_second']:,.0f}"
        rows["MFU of the whole step"] = f"{estimates['mfu']:.1%}"
        rows["whole run"] = _run_time(estimates["steps"], estimates["run_seconds"])
    if update:
        rows["MFU of the update"] = f"{update['mfu']:.1%}"
        if update["mfu_shared_prompts"] != update["mfu"]:
            rows["  with a group's prompt once"] = f"{update['mfu_shared_prompts']:.1%}"
        rows["  HBM traffic per chip"] = _gb(update["hbm_bytes"])
        rows["  outside products, attention"] = _gb(update["other_bytes"])
        rows |= _launches(update, "")
    if decode:
        rows |= {
            "decode step": f"{decode['seconds'] * 1e3:.3g} ms",
            **_launches(decode, " in a token"),
            "  HBM traffic in a token": f"{_mib(decode['hbm_bytes'])}, {decode['bytes_ratio']:.2f} times the next line",
            "  weights and live KV cache": _mib(decode["needed_bytes"]),
            "  largest copy": f"{_mib(decode['largest_copy_bytes'])}; the KV cache is {_mib(decode['cache_bytes'])}",
            "  widest sort": f"{decode['widest_sort']:,} elements" if decode["widest_sort"] else "none",
        }
        if decode["bytes_ratio_unshared"] != decode["bytes_ratio"]:
            rows["  HBM traffic in a token"] += f" ({decode['bytes_ratio_unshared']:.2f} with a prompt for every row)"
    if not rows:
        return []
    lines = [estimates["note"], *(f"  {name:32}{value}" for name, value in rows.items())]
    if ops := estimates["underpriced_ops"]:
        lines.append(f"  These times are too low, since these ops are priced by their bytes alone: {', '.join(ops)}.")
    return lines


def _launches(figures: dict[str, Any], where: str) -> dict[str, str]:
    if figures["launches"] is None:
        return {}
    return {f"  {name.replace('_', ' ')}{where}": f"{figures[name]:,.0f}" for name in ("launches", "host_waits")}


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def _run_time(steps: int | None, seconds: float | None) -> str:
    if steps is None or seconds is None:
        return "unknown without --steps or --data"
    unit, size = ("days", 86400) if seconds > 2 * 86400 else ("hours", 3600) if seconds > 3600 else ("minutes", 60)
    return f"{seconds / size:.3g} {unit} for {steps:,} steps"


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
