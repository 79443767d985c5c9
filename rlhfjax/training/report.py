"""report.html: a run's curves, samples and settings on one page that needs no network."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from rlhfjax.errors import UserError
from rlhfjax.training.run_folder import METRICS, SAMPLES, read_config, read_log

WIDTH, HEIGHT, MOST_POINTS, SAMPLES_SHOWN = 300, 100, 600, 8
FIRST = ("reward", "kl", "kl_exact", "loss", "eval_loss", "eval_reward", "eval_auc", "eval_accuracy", "accuracy")


def _curve(name: str, lines: list[dict[str, Any]]) -> dict[str, Any] | None:
    points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
    if not points:
        return None
    low, high = min(y for _, y in points), max(y for _, y in points)
    # Thinning keeps each stretch's extremes, or it would hide the very spikes that one looks for.
    stride = -(-len(points) // MOST_POINTS)
    stretches = (points[i : i + stride] for i in range(0, len(points), stride))
    shown = sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})
    last_step = max(lines[-1]["step"], 1)
    drawn = [(x / last_step * WIDTH, HEIGHT * ((high - y) / (high - low) if high > low else 0.5)) for x, y in shown]
    return {"name": name, "low": low, "high": high, "last": points[-1][1], "points": drawn}


def write_report(run: str | Path, path: Path | None = None) -> Path:
    """Writes report.html into a run folder, finished or not, and returns its path."""
    folder = Path(run).expanduser()
    config = read_config(folder)
    if config is None:
        raise UserError(f"{run} is not a run folder. Name one that a training command had as --out.")
    lines, samples = read_log(folder / METRICS), read_log(folder / SAMPLES)
    names = sorted({name for line in lines for name in line} - {"step"})
    names = [name for name in FIRST if name in names] + [name for name in names if name not in FIRST]
    shown_steps = sorted({sample["step"] for sample in samples[:1] + samples[-1:]})
    template = jinja2.Template(files(__package__).joinpath("report.html.jinja").read_text("utf-8"), autoescape=True)
    page = template.render(
        config=config,
        steps=len(lines),
        curves=[curve for name in names if (curve := _curve(name, lines))],
        samples={step: [s for s in samples if s["step"] == step][:SAMPLES_SHOWN] for step in shown_steps},
        width=WIDTH,
        height=HEIGHT,
    )
    path = path or folder / "report.html"
    path.write_text(page, "utf-8", errors="replace")
    return path
