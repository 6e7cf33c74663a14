"""Converts every kind of `data` argument to a local path."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from keras_nanochat.data.discovery import remote
from keras_nanochat.data.readers.files import create_temporary_file
from keras_nanochat.run_store.mirror import get_remote_url

if TYPE_CHECKING:
    import datasets
    import pandas

type DataSource = str | os.PathLike | datasets.Dataset | datasets.DatasetDict | pandas.DataFrame


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, but without importing the module, which is not a dependency."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_table(value: object) -> bool:
    """Returns whether `value` is a DataFrame, a `datasets.Dataset` or a `datasets.DatasetDict`."""
    classes = (("pandas", "DataFrame"), ("datasets", "Dataset"), ("datasets", "DatasetDict"))
    return any(_is_instance(value, *names) for names in classes)


def is_source(value: object) -> bool:
    """Returns whether `resolve_source` accepts the type of `value`."""
    return isinstance(value, str | os.PathLike) or is_table(value)


def get_source_name(data: object) -> str:
    """Returns the text that a run's settings store for `data`."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else f"<{type(data).__name__}>"


def resolve_source(data: DataSource) -> Path:
    """Returns a local file or directory with the contents of `data`.

    A local path is returned whether or not it exists. A URL, or a Hub dataset id as a
    `str`, is downloaded into the cache. A table is copied to JSONL, until the process exits.
    """
    if isinstance(data, str) and remote.is_remote(data):
        return remote.download_source(data)
    if isinstance(data, str | os.PathLike):
        url = get_remote_url(data)
        return remote.download_source(url) if url else Path(data).expanduser()
    if not is_table(data):
        raise ValueError(
            f"data has the type {type(data).__name__}. Pass a path, a gs:// URL, a Hub dataset id, "
            "a pandas DataFrame, or a `datasets.Dataset` or `DatasetDict` that is not streaming."
        )
    name = type(data).__name__
    if not isinstance(data, dict):
        with create_temporary_file(f"{name}.jsonl", name) as path:
            _write_table(data, path)
        return path
    with create_temporary_file(name, name) as directory:
        directory.mkdir()
        for split, dataset in data.items():
            _write_table(dataset, directory / f"{split}.jsonl")
    return directory


def _write_table(table: "datasets.Dataset | pandas.DataFrame", path: Path) -> None:
    """Writes JSONL, which unlike Arrow accepts a column of mixed types. Line N is row N."""
    table.to_json(path, orient="records", lines=True, force_ascii=False, date_format="iso")
