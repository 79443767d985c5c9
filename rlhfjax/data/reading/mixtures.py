"""The data sets that a recipe's YAML file mixes, in the forms of TRL, open-r1 and the alignment handbook."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from rlhfjax.errors import UserError, require
from rlhfjax.storage.hub_errors import hub_failure

MIXTURE_SUFFIXES = (".yaml", ".yml")
Splits = dict[str, Any]


def open_mixture(path: Path) -> Splits:
    """Its train split, and its test split if it has one."""
    options = yaml.safe_load(path.read_bytes())
    name = next((name for name in FORMS if isinstance(options, dict) and options.get(name)), None)
    require(name, f"{path} mixes no data sets: it has none of {', '.join(FORMS)}.")
    try:
        return FORMS[str(name)](options)
    except UserError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{path}: its {name} cannot be made: {error}") from error


def _load(name: str, subset: str | None, split: str, columns: list[str] | None = None, **files: Any) -> Any:
    from datasets import load_dataset  # files and lists do without the package

    try:
        rows = load_dataset(name, subset, split=split, **files)
    except Exception as error:  # the library's errors and those of its transport share no base class
        raise UserError(f"The mixture's data set {name}:{split} cannot be read. {hub_failure(error, name)}") from error
    return rows.select_columns(columns) if columns else rows


def _joined(parts: list[Any]) -> Any:
    from datasets import concatenate_datasets

    return concatenate_datasets(parts)


def _with_test_split(rows: Any, size: float | None, seed: int) -> Splits:
    return dict(rows.train_test_split(test_size=size, seed=seed)) if size else {"train": rows}


def _of_trl(options: dict[str, Any]) -> Splits:
    """A `fraction` is a share of the mixture, which is as large as it can be without repeating a row."""

    def part(path: str, name: str | None = None, split: str = "train", fraction: Any = None, **others: Any) -> Any:
        return _load(path, name, split, **others), fraction

    parts, fractions = zip(*(part(**entry) for entry in options["datasets"]), strict=True)
    if any(fraction is not None for fraction in fractions):
        if None in fractions:
            raise ValueError("give a fraction for every data set, or for none")
        sized = [(rows, fraction / sum(fractions)) for rows, fraction in zip(parts, fractions, strict=True)]
        total = min(len(rows) / share for rows, share in sized if share)
        parts = tuple(rows.select(range(round(share * total))) for rows, share in sized)
    return _with_test_split(_joined(list(parts)), options.get("test_split_size"), seed=0)


def _of_open_r1(options: dict[str, Any]) -> Splits:
    """A `weight` is the share of its own data set that is drawn."""

    def part(
        seed: int, id: str, config: str | None = None, split: str = "train", columns: Any = None, weight: Any = None
    ) -> Any:
        rows = _load(id, config, split, columns)
        return rows if weight is None else rows.shuffle(seed=seed).select(range(int(weight * len(rows))))

    def whole(datasets: list[dict[str, Any]], seed: int = 0, test_split_size: float | None = None) -> Splits:
        rows = _joined([part(seed, **entry) for entry in datasets]).shuffle(seed=seed)
        return _with_test_split(rows, test_split_size, seed)

    return whole(**options["dataset_mixture"])


def _of_the_first_handbook(options: dict[str, Any]) -> Splits:
    """Each name has the share of its first rows that is trained on. Test splits are whole."""
    shares, parts = options["dataset_mixer"], dict[str, list[Any]]()
    for (name, share), subset in zip(
        shares.items(), options.get("dataset_configs") or [None] * len(shares), strict=True
    ):
        for split in options.get("dataset_splits") or ("train", "test"):
            if "train" not in split and "test" not in split:
                raise ValueError(f"the name of the split {split!r} holds neither train nor test")
            rows = _load(name, subset, split)
            role, count = ("train", int(share * len(rows))) if "train" in split else ("test", len(rows))
            parts.setdefault(role, []).append(rows.select(range(count)))
    return {role: _joined(rows) for role, rows in parts.items()}


FORMS: dict[str, Callable[[dict[str, Any]], Splits]] = {
    "datasets": _of_trl,
    "dataset_mixture": _of_open_r1,
    "dataset_mixer": _of_the_first_handbook,
}
