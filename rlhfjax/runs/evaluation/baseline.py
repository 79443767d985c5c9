"""The evaluation before a run's first update, which lies on the line of step 0, and what it may be compared with."""

from pathlib import Path
from typing import Any

from rlhfjax.parallel.hosts import all_gather_texts, is_leader
from rlhfjax.reports.logs import METRICS, json_line
from rlhfjax.runs.migration import open_run
from rlhfjax.runs.run_folder import RunFolder

BASELINE, SET_ASIDE = "baseline_", "earlier_baseline_"


def record_conditions(folder: RunFolder, step: int, conditions: dict[str, Any] | None) -> list[str]:
    """Puts what evaluation depends on into the run's config. Returns what to tell the user.

    If a resumed run evaluates differently, its baseline is renamed, so that no reader of the log compares the two.
    """
    stored = (open_run(folder.path) or {}).get("evaluation") if step and is_leader() else None
    folder.config["evaluation"] = conditions or stored
    lines = folder.each_line()
    first = next(lines, {})
    has_baseline = any(name.startswith(BASELINE) for name in first)
    is_outdated = bool(step and has_baseline and conditions and not (stored and conditions | stored == conditions))
    if all_gather_texts(str(is_outdated))[0] != "True":
        return []

    def write(path: Path) -> None:
        if is_leader():
            renamed = {
                SET_ASIDE + name.removeprefix(BASELINE) if name.startswith(BASELINE) else name: value
                for name, value in first.items()
            }
            path.write_text("".join(map(json_line, [renamed, *lines])), "utf-8")

    folder.publish(METRICS, write)
    return [
        f"Evaluation's data, settings or code changed at step {step}, so later eval_ metrics cannot be compared with "
        f"earlier ones. The baseline stays in the log as {SET_ASIDE}NAME. `rlhfjax eval` compares two models alike."
    ]


def before_and_after(lines: list[dict[str, Any]], headline: tuple[str, ...]) -> str | None:
    """One sentence on the held-out figures that say the most, or None if the log lacks either side."""
    first, last = (lines[0], lines[-1]) if lines else ({}, {})
    rewards = [name.removeprefix("eval_") for name in last if name.startswith("eval_reward/") and name.count("/") == 1]
    names = (*headline, "auc", "kl_exact", *(rewards if rewards[1:] else ()))
    pairs = {name: (first.get(BASELINE + name), last.get(f"eval_{name}")) for name in names}
    changes = [f"{name} {pair[0]:.3f} -> {pair[1]:.3f}" for name, pair in pairs.items() if None not in pair]
    return f"Held out, before and after training: {', '.join(changes)}." if changes else None
