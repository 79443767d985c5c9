"""A report's charts, as SVG. They hold no text of a user's: the page names the runs."""

import io
from typing import Any, NamedTuple

import numpy as np

from rlhfjax.reports.logs import Lines
from rlhfjax.reports.noise import FLOAT32_ROUNDING

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
STYLES = ("-", "--", ":", "-.")
MOST_POINTS = 600


class Panel(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    across: str = "step"
    labels: tuple[str, ...] = ()
    """For the legend, in place of names that a user chose."""


PANELS = (
    Panel("Reward", ("reward", "eval_reward", "unfiltered_reward")),
    Panel("KL, penalised and exact", ("kl", "kl_exact", "eval_kl_exact")),
    Panel("Reward against KL", ("reward",), "kl_exact"),
    Panel("Losses", ("loss", "eval_loss", "policy_loss", "value_loss")),
    Panel("Entropy per token", ("entropy",)),
    Panel("Response length", ("response_length",)),
    Panel("Share of responses that were cut off", ("cut_off",)),
    Panel("Share of groups with equal rewards", ("equal_groups",)),
    Panel("Turns and calls per episode", ("turns", "eval_turns", "tool_calls", "eval_tool_calls")),
    Panel("An agent's calls and sequences per episode", ("calls", "sequences")),
    Panel("Share of later calls that continued", ("continued",)),
    Panel("Tool trouble per episode", ("tool_errors", "eval_tool_errors", "tool_timeouts", "observations_cut")),
    Panel("Share of responses whose scoring failed", ("failed", "eval_failed")),
    Panel("Share of episodes cut short", ("out_of_turns", "eval_out_of_turns", "out_of_tokens", "eval_out_of_tokens")),
    Panel("Seconds waiting for tools", ("tool_seconds",)),
    Panel("Seconds that each side waits for the other", ("learner_wait_seconds", "sampler_wait_seconds")),
    Panel("Staleness, in steps", ("staleness",)),
    Panel("Masked tokens, and the KL from the sampler", ("masked_share", "sampler_approx_kl")),
    Panel("Accuracy", ("accuracy", "eval_accuracy", "eval_longer_accuracy")),
    Panel("Held-out AUC", ("eval_auc",)),
    Panel("Rewards of pairs", ("chosen_reward", "rejected_reward")),
    Panel("Rewards by label", ("desirable_reward", "undesirable_reward")),
    Panel("Reference point", ("z0", "z0_unclamped")),
    Panel("Busiest expert's load over the mean", ("expert_load_max",)),
    Panel("Unused experts and changed routing", ("experts_unused", "router_disagreement")),
    Panel("Gradient norm", ("grad_norm",)),
    Panel("Size of the updates", ("clipfrac", "approx_kl")),
)


def _points(lines: Lines, across: str, name: str) -> np.ndarray:
    points = np.array([(x[across], x[name]) for x in lines if None not in (x.get(across), x.get(name))]).reshape(-1, 2)
    if len(points) <= MOST_POINTS:
        return points
    # Thinning keeps each stretch's extremes, or it would hide the very spikes that one looks for.
    stretches = np.array_split(np.arange(len(points)), MOST_POINTS // 2)
    return points[sorted({rows[pick(points[rows, 1])] for rows in stretches for pick in (np.argmin, np.argmax)})]


def charts(runs: list[Lines]) -> dict[str, str]:
    """By title, for the panels that any run has figures for."""
    runs = [[x if x.get("ended") is None else x | {"cut_off": 1 - x["ended"]} for x in lines] for lines in runs]
    names = list(dict.fromkeys(name for lines in runs for line in lines for name in line if name.startswith("reward/")))
    by_name = [Panel(name, (name, f"eval_{name}"), labels=("training", "held out")) for name in names if names[1:]]
    drawn = {panel.title: _chart(panel, runs) for panel in (PANELS[0], *by_name, *PANELS[1:])}
    return {title: svg for title, svg in drawn.items() if svg}


def _chart(panel: Panel, runs: list[Lines]) -> str | None:
    curves = [
        (run, name, _points(lines, panel.across, name)) for run, lines in enumerate(runs) for name in panel.metrics
    ]
    curves = [curve for curve in curves if len(curve[2])]
    if not curves:
        return None
    # Imported late, so that no command waits for it at its start.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    style: Any = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style):
        figure = Figure((3.8, 2.4))
        # The margin above is for the axis's multiplier, without which a KL of 1e-6 would read as 1.
        axes = figure.add_axes((0.15, 0.18, 0.82, 0.74), xlabel=panel.across)
        legend: dict[str, Any] = {}
        for run, name, points in curves:
            kind = panel.metrics.index(name)
            is_scatter = panel.across != "step"
            marker = "." if is_scatter or len(points) < 3 or name.startswith("eval_") else ""
            colour = COLOURS[(run if len(runs) > 1 else kind) % len(COLOURS)]
            (line,) = axes.plot(*points.T, marker + ("" if is_scatter else STYLES[kind]), color=colour, linewidth=1.3)
            legend.setdefault((panel.labels or panel.metrics)[kind], line)
        heights = np.concatenate([points[:, 1] for _, _, points in curves])
        if np.ptp(heights) < FLOAT32_ROUNDING * (size := np.abs(heights).max()):
            axes.set_ylim(heights[0] - size / 20, heights[0] + size / 20)  # or a constant's last bits would fill it
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=panel.across == "step"))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.grid(alpha=0.2)
        if len(legend) > 1:
            axes.legend(legend.values(), legend, edgecolor="none", framealpha=0.75, fontsize=8, labelspacing=0.2)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]
