"""From a file, a folder, a bucket, a hub name, a list or a `Dataset` to rows that know where they came from."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow.parquet as pq

from rlhfjax.data.reading import reasoning_gym
from rlhfjax.data.reading.columns import DataOptions
from rlhfjax.data.reading.csv_files import csv_records
from rlhfjax.data.reading.json_files import json_records
from rlhfjax.data.reading.mixtures import MIXTURE_SUFFIXES, open_mixture
from rlhfjax.data.reading.text_files import Record, plain_records
from rlhfjax.errors import UserError, reading, require
from rlhfjax.storage.hub_errors import hub_failure
from rlhfjax.storage.locations import is_address, local_copy, locate

Source: TypeAlias = str | Path | Iterable[dict[str, Any]]
"""Rows in memory are a list or a `Dataset`."""
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
TRAIN_SPLITS, EVAL_SPLITS = ("train",), ("validation", "test", "dev")


def source_name(source: Source) -> str:
    return str(source) if isinstance(source, str | Path) else "the list" if isinstance(source, list) else "the Dataset"


def records(source: Source, options: DataOptions, splits: tuple[str, ...] = TRAIN_SPLITS) -> Iterator[Record]:
    """Of a data set with splits, the first of `splits` that it has, or the one named as in "stanfordnlp/imdb:test"."""
    with reading(source_name(source)):
        if isinstance(source, str) and source.startswith(reasoning_gym.PREFIX):
            yield from _numbered(source, reasoning_gym.gym_rows(source, splits))
        elif isinstance(source, str) and is_address(source):
            yield from _bucket_records(source, options, splits)
        else:
            yield from _records(source, options, splits)


def _bucket_records(address: str, options: DataOptions, splits: tuple[str, ...]) -> Iterator[Record]:
    """From a temporary copy, which no message names."""
    location = locate(address)
    if isinstance(location, Path):
        yield from _records(location, options, splits)
        return
    name, colon, split = (location.name, "", "") if location.exists() else location.name.partition(":")
    require((location.parent / name).exists(), f"{address}: there is no such file.")
    copy, shown = local_copy(location.parent, {name}), str(location.parent).rstrip("/")
    try:
        for where, row in _records(f"{copy / name}{colon}{split}", options, splits):
            yield where.replace(str(copy), shown), row
    except UserError as error:
        raise UserError(str(error).replace(str(copy), shown)) from error
    finally:
        shutil.rmtree(copy)


def _records(source: Source, options: DataOptions, splits: tuple[str, ...]) -> Iterator[Record]:
    if isinstance(source, list):
        require(all(isinstance(row, dict) for row in source), "Each row of a list must be a dictionary of columns.")
        return _numbered(source_name(source), map(dict, source))
    if not isinstance(source, str | Path):
        return _dataset_records(source_name(source), source, splits)
    path = Path(os.path.expanduser(source))
    suffix = Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()
    require(suffix not in SPREADSHEETS, f"{path} is a spreadsheet. Open it, save as CSV (UTF-8), and pass that file.")
    if not path.is_file() or suffix in MIXTURE_SUFFIXES:
        name, _, split = str(source).partition(":")
        dataset = _open_dataset(name, suffix, options)
        require(not split or isinstance(dataset, dict), f"{name} has no splits. Leave out :{split}.")
        return _dataset_records(name, dataset, (split,) if split else splits)
    require(suffix in SUFFIXES, f"{path}: the name must end in one of {', '.join(SUFFIXES)}, with or without .gz.")
    if suffix in (".csv", ".tsv"):
        return csv_records(path, options.encoding, options.csv_quotes, "\t" if suffix == ".tsv" else ",")
    if suffix == ".parquet":
        batches = pq.ParquetFile(path).iter_batches(256)
        return _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    return plain_records(path, options.encoding) if suffix == ".txt" else json_records(path, options.encoding)


def _open_dataset(name: str, suffix: str, options: DataOptions) -> Any:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
        require(saved, f"{name} is a folder, and not one from Dataset.save_to_disk. Name a file in it.")
        from datasets import load_from_disk  # files and lists do without the package

        return load_from_disk(str(path))
    if path.is_file() and path.suffix.lower() in MIXTURE_SUFFIXES:
        return open_mixture(path)
    is_hub_name = suffix not in SUFFIXES and len(path.parts) <= 2 and not name.startswith(("/", ".", "~"))
    require(is_hub_name and name, f"{name}: there is no such file.")
    from datasets import load_dataset

    try:
        return load_dataset(name, options.subset)
    except Exception as error:  # the library's errors and those of its transport share no base class
        raise UserError(
            f"{name} is no file, and the hub did not serve that data set. {hub_failure(error, name)}"
        ) from error


def _dataset_records(name: str, dataset: Any, splits: tuple[str, ...]) -> Iterator[Record]:
    from datasets import Dataset

    if isinstance(dataset, dict):
        split = next((split for split in splits if split in dataset), None)
        require(split, f"{name} has no {splits[0]} split. Name one of {', '.join(dataset)}, as in {name}:SPLIT.")
        dataset = dataset[split]
    require(isinstance(dataset, Dataset), f"Data must be a path, a name, a list or a Dataset, not {type(dataset)}.")
    return _numbered(name, dataset.with_format(None))


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
