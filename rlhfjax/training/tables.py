"""Preparing a run's data, and telling the user what was understood."""

from rlhfjax.data.sources import EVAL_SPLITS
from rlhfjax.data.table import Encoder, Table, prepare
from rlhfjax.training.console import say
from rlhfjax.training.settings import RunSettings


def load_tables(settings: RunSettings, encoder: Encoder) -> dict[str, Table]:
    """The "train" table, and "eval" if there is held-out data."""
    tables = {"train": prepare(settings.data, encoder, settings)}
    if settings.eval_data is not None:
        tables["eval"] = prepare(settings.eval_data, encoder, settings, EVAL_SPLITS)
    for table in tables.values():
        say(table.summary)
    return tables
